"""Meets the libraries that expect something else of a weight than quanto gives them.

Note [Callers]
quanto flattens each weight in `state_dict()`. accelerate's offloading and diffusers' FLUX LoRA loader then look the
weight up whole, and neither offers a way in. Both do call the weight first, so the call stack shows who is asking. Only
that one hook or dict is changed. If a library renames the function, its own KeyError comes back.
"""

import sys
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any

from torch import Tensor, nn

from .._core.weight import Weight
from .._errors import QRepackError
from .cell import read, why_unreadable
from .stored import WeightSpec
from .tensor import FUNCTIONS, REBUILD, SAVE, build, handles, inference


def _caller(module: str, function: str) -> FrameType | None:
    frame: FrameType | None = sys._getframe() if module in sys.modules else None
    while frame is not None and (frame.f_code.co_name != function or frame.f_globals.get("__name__") != module):
        frame = frame.f_back
    return frame


@handles(FUNCTIONS, SAVE)
def _meet_lora_loader(tensor: Tensor, destination: dict[str, Any], prefix: str) -> Any:
    if not _caller("diffusers.loaders.lora_pipeline", "_maybe_expand_lora_state_dict"):
        return NotImplemented
    destination[prefix.removesuffix(".")] = tensor
    return None


class _WholeWeights(Mapping[str, Any]):
    """An accelerate hook's weights, with quantized ones put together again, on the device that runs them."""

    def __init__(self, stored: Mapping[str, Any], module: nn.Module, device: Any) -> None:
        self._stored, self._module, self._device = stored, module, device

    def __getitem__(self, name: str) -> Any:
        try:
            return self._stored[name]
        except KeyError:
            skeleton = dict(self._module.named_parameters(remove_duplicate=False)).get(name)
            if skeleton is None or why_unreadable(skeleton):
                raise
        spec = WeightSpec.of_weight(read(skeleton, Weight))
        weight = spec.assemble(name, {key: self._stored[key] for key in spec.keys(name)}, skeleton)
        with inference(False):
            return build(weight.to(weight.device if self._device is None else self._device))

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored)

    def __len__(self) -> int:
        return len(self._stored)


@handles(FUNCTIONS, REBUILD)
def _meet_accelerate(value: Tensor) -> None:
    if value.is_meta and (frame := _caller("accelerate.hooks", "init_hook")):
        hook, module = frame.f_locals["self"], frame.f_locals["module"]
        if hook.offload_buffers and getattr(module, "activation_qtype", None) is not None:
            raise QRepackError(
                "Quantized activations need their scales on the device. Pass offload_buffers=False, or use "
                "qrepack.offload."
            )
        if getattr(hook, "weights_map", None) is not None and not isinstance(hook.weights_map, _WholeWeights):
            hook.weights_map = _WholeWeights(hook.weights_map, module, hook.execution_device)


@handles(FUNCTIONS, Tensor.untyped_storage, Tensor.storage)
def _refuse_raw_files(func: Any, tensor: Tensor) -> Any:
    if _caller("diffusers.hooks.group_offloading", "_offload_to_disk"):
        raise QRepackError(
            "Group offloading to disk cannot store quantized weights. Leave out offload_to_disk_path, or use "
            "accelerate's disk_offload, or 'disk' in the device_map of qrepack.load."
        )
    return NotImplemented
