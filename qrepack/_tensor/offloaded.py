"""Tells whether a weight or a module is offloaded."""

from typing import Any

from torch import nn

from .._core.streamed import Streamed
from .._core.weight import Weight
from .cell import read, why_unreadable


def is_streamed(tensor: Any) -> bool:
    """Whether `qrepack.offload` holds it."""
    return isinstance(tensor if why_unreadable(tensor) else read(tensor, Weight).data, Streamed)


def offloading_hooks(module: nn.Module) -> list[Any]:
    """accelerate's hooks on this module that keep its weights on `meta` between calls."""
    hook = vars(module).get("_hf_hook")
    return [hook for hook in getattr(hook, "hooks", [hook]) if getattr(hook, "offload", None) is True]
