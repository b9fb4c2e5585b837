"""Lets accelerate's offloading hooks work on quantized weights."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._errors import QRepackError
from .._formats.quanto_keys import assembled
from .._matmul.layout_choice import placed
from .._runtime.torch_private import inference
from .._tensor.cell import weight_of, why_unreadable
from .._tensor.tensor import tensor_for


def init_hook(
    original: Callable[..., nn.Module], hook: Any, module: nn.Module, *args: Any, **options: Any
) -> nn.Module:
    """Let an offloading hook find a quantized weight by its key, although the hook's state dict has only its parts."""
    inside = list(module.modules()) if hook.place_submodules else [module]
    quantized = [inner for inner in inside if not why_unreadable(inner._parameters.get("weight"))]
    if not (hook.offload and quantized):
        return original(hook, module, *args, **options)
    if hook.offload_buffers and any(getattr(inner, "activation_qtype", None) is not None for inner in quantized):
        raise QRepackError(
            "Quantized activations need their scales on the device. Pass offload_buffers=False, or use qrepack.offload."
        )
    result = original(hook, module, *args, **options)
    if not isinstance(hook.weights_map, _WholeWeights):
        hook.weights_map = _WholeWeights(hook.weights_map, module, hook.execution_device)
    return result


class _WholeWeights(Mapping[str, Tensor]):
    """A hook's weights, with the quantized ones put together again, on the device that runs them."""

    def __init__(self, stored: Mapping[str, Tensor], module: nn.Module, device: torch.device | None) -> None:
        self._stored, self._module, self._device = stored, module, device

    def __getitem__(self, name: str) -> Tensor:
        try:
            return self._stored[name]
        except KeyError:
            skeleton = dict(self._module.named_parameters(remove_duplicate=False)).get(name)
            if skeleton is None or why_unreadable(skeleton):
                raise
        scheme = weight_of(skeleton).scheme
        weight = assembled(name, self._stored, scheme, skeleton)
        with inference(False):
            return tensor_for(placed(weight, weight.device if self._device is None else self._device))

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored)

    def __len__(self) -> int:
        return len(self._stored)
