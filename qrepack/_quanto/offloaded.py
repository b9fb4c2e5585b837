"""Quantized weights under offloading: qrepack's own, accelerate's and diffusers'.

Note [Callers]
accelerate offloads from `state_dict()`, where quanto has flattened each weight, and then asks for the weight whole.
It offers no way in for that, but it rebuilds each parameter through its class. The call stack then shows qrepack which
of accelerate's hooks is being set up, and only that hook is changed.
"""

import sys
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any

from torch import Tensor, nn

from .._core.streamed import Streamed
from .._core.weight import Weight
from .._errors import QRepackError
from .fields import read, why_unreadable
from .stored_weights import WeightSpec
from .tensors import FUNCTIONS, REBUILD, build, handles, inference

_CALL_DEPTH = 12


def is_streamed(tensor: Any) -> bool:
    """Whether `qrepack.offload` holds it."""
    return isinstance(tensor if why_unreadable(tensor) else read(tensor, Weight).data, Streamed)


def offloading_hooks(module: nn.Module) -> list[Any]:
    """accelerate's hooks on this module that keep its weights on `meta` between calls."""
    hook = vars(module).get("_hf_hook")
    return [hook for hook in getattr(hook, "hooks", [hook]) if getattr(hook, "offload", None) is True]


def _caller(module: str, function: str) -> FrameType | None:
    frame: FrameType | None = sys._getframe()
    for _ in range(_CALL_DEPTH):
        if frame is None or (frame.f_code.co_name == function and frame.f_globals.get("__name__") == module):
            return frame
        frame = frame.f_back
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
        empty = read(skeleton, Weight)
        spec = WeightSpec(empty.qtype, empty.group_size, empty._activation_qtype)
        weight = spec.assemble(name, {key: self._stored[key] for key in spec.keys(name)}, skeleton)
        with inference(False):
            return build(weight.to(weight.device if self._device is None else self._device))

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored)

    def __len__(self) -> int:
        return len(self._stored)


@handles(FUNCTIONS, REBUILD)
def _meet_accelerate(value: Tensor) -> None:
    """See Note [Callers]."""
    if value.is_meta and (frame := _caller("accelerate.hooks", "init_hook")):
        hook, module = frame.f_locals["self"], frame.f_locals["module"]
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
