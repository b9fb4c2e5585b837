"""Asks accelerate what its hooks have offloaded, and has it plan and run a device map."""

from collections.abc import Callable, Mapping
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from .._errors import QRepackError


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
    require().dispatch_model(model, places, main_device, weights, offload_index={}, skip_keys=skip_keys)
