"""accelerate: its offloading hooks, and the device maps that it plans and runs."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from .._core.torch_private import inference
from .._errors import QRepackError
from .._tensor.cell import read, why_unreadable
from .._tensor.stored import WeightSpec
from .._tensor.tensor import build, whole_weights


def require() -> ModuleType:
    try:
        import accelerate
    except ImportError as error:
        raise QRepackError("This device_map needs accelerate. Run `pip install accelerate`.") from error
    return accelerate  # type: ignore[no-any-return]


def has_hook(module: nn.Module) -> bool:
    return "_hf_hook" in vars(module)


def offloaded_tensors(module: nn.Module) -> dict[str, Callable[[], Tensor]]:
    """Map each tensor that the module's hooks keep on `meta` between calls to a function that fetches it."""
    hook = vars(module).get("_hf_hook")
    hooks: list[Any] = [hook for hook in getattr(hook, "hooks", [hook]) if getattr(hook, "offload", None) is True]
    return {name: partial(hook.weights_map.__getitem__, name) for hook in hooks for name in hook.original_devices}


def infer_device_map(model: nn.Module, strategy: str, memory: Mapping[int | str, int | str] | None) -> dict[str, Any]:
    utils = require().utils
    whole = sorted({name for module in model.modules() for name in getattr(module, "_no_split_modules", None) or ()})
    if strategy != "sequential":
        memory = utils.get_balanced_memory(model, memory, whole, low_zero=strategy == "balanced_low_0")
    return dict(utils.infer_auto_device_map(model, memory, whole)) or {"": "cpu"}


def dispatch(
    model: nn.Module, places: Mapping[str, object], main: torch.device, weights: Mapping[str, Tensor], skip_keys: object
) -> None:
    """Have accelerate pass the activations between the devices, and fetch offloaded weights from `weights`."""
    main_device = "cpu" if main.type == "cpu" else main
    with whole_weights():  # accelerate calls `state_dict()` on every module, only for the keys.
        require().dispatch_model(model, places, main_device, weights, offload_index={}, skip_keys=skip_keys)


def init_hook(
    original: Callable[..., nn.Module], hook: Any, module: nn.Module, *args: Any, **options: Any
) -> nn.Module:
    """Let an offloading hook find a quantized weight, of which its state dict has only the parts."""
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
        spec = WeightSpec.of(read(skeleton))
        weight = spec.assemble(name, self._stored, skeleton)
        with inference(False):
            return build(weight.to(weight.device if self._device is None else self._device))

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored)

    def __len__(self) -> int:
        return len(self._stored)
