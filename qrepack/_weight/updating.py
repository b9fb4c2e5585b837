"""Rounds a changed weight to qint8 so that the change survives.

Note [Keeping an update]
A fine-tune moves most values by less than a step between two codes. Rounding to the nearest code of the old grid puts
them all back. The grid of qint8 is fine enough for a second rounding to cost little, so every update ends there. If the
old values were not on that grid, the nearest codes keep the update on average, and have the least error. Otherwise each
value is rounded up or down at random, with the chances that make its mean exact. That doubles the squared error, which
is why it is a second choice, and why it is never done at 4 bits.
"""

import random
from collections.abc import Iterator
from functools import cache

import torch
from torch import Tensor

from .._runtime.devices import CPU
from .packings import PLAIN
from .quantizing import check_scale
from .weight import Weight

_TOP = 127
_SLAB_VALUES = 1 << 18  # A slab's temporaries stay in the cache.
_TOLERANCE = 0.02  # The nearest codes are taken if they keep the update to within this share.
_LEAST_TOP = 120  # A row keeps its old scale while its largest code is at least this.


def updated(old: Weight, values: Tensor, dtype: torch.dtype | None = None) -> Weight:
    """Round the changed values of `old` to a plain qint8 weight. The same arguments always give the same bits."""
    rows = values.detach().reshape(len(values), -1)
    before = exact_values(old).to(rows.device).reshape(rows.shape)
    scale = _scales(old, rows, dtype or old.dtype)
    codes = torch.empty(rows.shape, dtype=torch.int8, device=rows.device)
    sides = scale.view(-1, *[1] * (values.ndim - 1)) if len(rows) > 1 else scale.view(())
    shaped = codes.view(values.shape)
    weight = Weight(shaped, sides, None, values.shape, None, PLAIN["qint8"], old.stride, old.activation_qtype)
    check_scale(float((scale + (scale - scale)).amax()), weight)  # An infinite value counts as a NaN.
    steps = torch.where(scale > 0, scale.float(), 1.0)
    share = _round_to_nearest(rows, before, steps, codes)
    if abs(share - 1) > _TOLERANCE:
        _round_at_random(rows, steps, codes)
    return weight


def exact_values(weight: Weight) -> Tensor:
    """Dequantize into float32, where a small update can be added without being rounded away."""
    is_narrow = weight.dtype.itemsize < torch.float32.itemsize
    return (weight.cast(torch.float32) if is_narrow else weight).dequantize()


def _scales(old: Weight, rows: Tensor, dtype: torch.dtype) -> Tensor:
    """Give each row a scale. A qint8 row keeps its own if that still fits, so that most values keep their codes."""
    largest = torch.maximum(rows.amax(1, keepdim=True), -rows.amin(1, keepdim=True)).float()
    scale = (largest / _TOP).to(dtype)
    # A scale that was rounded down would clip the largest value.
    scale = torch.where(scale.float() * (_TOP + 0.5) < largest, scale.nextafter(scale + 1), scale)
    if old.qtype != "qint8" or old.scale.numel() != len(rows):
        return scale
    old_scale = old.scale.reshape(-1, 1).to(rows.device, dtype)
    top = largest / old_scale.float()
    return torch.where((top >= _LEAST_TOP) & (top <= _TOP + 0.5), old_scale, scale)


def _slabs(*matrices: Tensor) -> Iterator[tuple[Tensor, ...]]:
    height = max(1, _SLAB_VALUES // matrices[0].shape[1])
    return zip(*(matrix.split(height) for matrix in matrices), strict=True)


def _round_to_nearest(rows: Tensor, before: Tensor, steps: Tensor, codes: Tensor) -> float:
    """Fill in the codes, and return the share of the update that they keep, which is NaN if there is no update."""
    kept, whole = rows.new_zeros(2, dtype=torch.float32)
    for wanted, old, step, target in _slabs(rows, before, steps, codes):
        rounded = (wanted / step).round_().clamp_(-_TOP, _TOP)
        target.copy_(rounded)
        update = (wanted - old).flatten()
        kept = kept + rounded.mul_(step).sub_(old).flatten().to(update.dtype).dot(update)
        whole = whole + update.dot(update)
    return float(kept / whole)


def _round_at_random(rows: Tensor, steps: Tensor, codes: Tensor) -> None:
    """Replace the nearest codes. They seed the choice, so that one merge after another does not repeat its errors."""
    starts = random.Random(int(codes.sum(dtype=torch.int64)))
    noise = _noise(max(_SLAB_VALUES, rows.shape[1])).to(rows.device)
    for wanted, step, target in _slabs(rows, steps, codes):
        start = starts.randrange(len(noise) // 2)
        nudges = noise[start : start + wanted.numel()].view(wanted.shape)
        target.copy_((wanted / step).add_(nudges).round_().clamp_(-_TOP, _TOP))


@cache
def _noise(count: int) -> Tensor:
    """Draw twice `count` numbers between -0.5 and 0.5. Drawing one for each value would take most of a merge's time.

    They keep clear of both ends, so that a value which is already on a code stays there.
    """
    generator = torch.Generator(CPU).manual_seed(0)
    return torch.empty(2 * count, dtype=torch.float32, device=CPU).uniform_(-0.4999, 0.4999, generator=generator)
