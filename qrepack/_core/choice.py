"""Which layout can hold a weight, and which one a device wants."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import NamedTuple

import torch

from .formats import PLAIN, Format
from .verification import local_tinygemm_cpu


class WeightTraits(NamedTuple):
    """All that the choice of a layout depends on, of a weight."""

    qtype: str
    bits: int
    shape: tuple[int, ...]
    group_size: int | None
    dtype: torch.dtype
    zero_points: bool


def why_not(layout: str, weight: WeightTraits) -> str | None:
    """The rule that keeps a weight out of a layout, with the offending value, or None."""
    if layout == "plain":
        return None
    if weight.bits != 4:
        return f"it holds 4-bit codes, and the weight is {weight.qtype}"
    if len(weight.shape) != 2:
        return f"it holds matrices, and the weight's shape is {list(weight.shape)}"
    if weight.dtype not in (torch.bfloat16, torch.float16):
        return f"it holds bfloat16 or float16 scales, and the weight's are {weight.dtype}"
    n, k = weight.shape
    if n % 16:
        return f"it needs a multiple of 16 output features, and the weight has {n}"
    if k % 2:
        return f"it needs a multiple of 2 input features, and the weight has {k}"
    return None


def preferred_format(weight: WeightTraits, device: torch.device) -> Format:
    """quanto's choice, less the cases in which that choice fails."""
    suits_tinygemm = weight.dtype == torch.bfloat16 and weight.group_size == 128 and not weight.zero_points
    if device.type == "cpu" and suits_tinygemm and not why_not("tinygemm_cpu", weight) and optimizations_enabled():
        return local_tinygemm_cpu() or PLAIN[4]
    return PLAIN[weight.bits]


@dataclass
class _Scope:
    # A task started inside a block inherits its scope, and may outlive the block.
    is_open: bool = True


_plain_scopes: ContextVar[tuple[_Scope, ...]] = ContextVar("qrepack_plain_scopes", default=())


def optimizations_enabled() -> bool:
    return not any(scope.is_open for scope in _plain_scopes.get())


@contextmanager
def only_plain() -> Iterator[None]:
    """Makes every device prefer the plain layout, in this thread or task."""
    scope = _Scope()
    _plain_scopes.set((*(outer for outer in _plain_scopes.get() if outer.is_open), scope))
    try:
        yield
    finally:
        scope.is_open = False
