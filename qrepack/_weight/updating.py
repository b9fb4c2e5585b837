"""Rounds a changed weight to 8 bits so that the change survives.

Note [Keeping an update]
A fine-tune moves most values by less than a step between two codes. Rounding to the nearest code of the old grid puts
them all back. The grid of qint8 is fine enough for a second rounding to cost little, so an update usually ends there.
If the old values were not on that grid, the nearest codes keep the update on average, and have the least error.
Otherwise each value is rounded up or down at random, with the chances that make its mean exact. That doubles the
squared error, which is why it is a second choice, and why it is never done at 4 bits.

A float8 weight can also be rounded at random on its own grid, where a small update moves few codes. That is much closer
for a layer with outliers, which make the steps of qint8 coarse, and a model is most sensitive in just those layers.
"""

import random
from collections.abc import Iterator
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from .._runtime.devices import CPU
from .packings import PLAIN
from .quantizing import check_scale
from .scheme import CODE_TYPES
from .weight import Weight, on_host

_TOP = 127
_SLAB_VALUES = 1 << 18  # A slab's temporaries stay in the cache.
_TOLERANCE = 0.02  # The nearest codes are taken if they keep the update to within this share.
_LEAST_TOP = 120  # A row keeps its old scale while its largest code is at least this.
_SPREAD = 0.03  # The scales of rows that were float8 are larger than they need to be, by up to this share.
_GOLDEN_RATIO = 0.618034  # The fractions of its multiples are spread evenly.
_EXPONENT_BITS = 0x7F800000  # These are a float32's.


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


def closest_update(old: Weight, values: Tensor) -> Weight:
    """Round as `updated` does, except that a float8 weight keeps its qtype if that has the smaller error."""
    as_qint8 = updated(old, values)
    if not _is_float8(old):
        return as_qint8
    rows = values.detach().reshape(len(values), -1)
    scale = _float8_scales(old, rows)
    if scale is None:
        return as_qint8
    codes = _float8_codes(rows, scale, CODE_TYPES[old.qtype].dtype, seed=_seed_of(as_qint8.data))
    as_float8 = replace(
        as_qint8, data=codes.view(values.shape), scale=scale.view(as_qint8.scale.shape), packing=PLAIN[old.qtype]
    )
    return min(as_qint8, as_float8, key=lambda weight: _squared_error(weight, rows))


def exact_values(weight: Weight) -> Tensor:
    """Dequantize into float32, where a small update can be added without being rounded away."""
    is_narrow = weight.dtype.itemsize < torch.float32.itemsize
    return (weight.cast(torch.float32) if is_narrow else weight).dequantize()


def _is_float8(weight: Weight) -> bool:
    return CODE_TYPES[weight.qtype].dtype.is_floating_point


def _largest(rows: Tensor) -> Tensor:
    return torch.maximum(rows.amax(1, keepdim=True), -rows.amin(1, keepdim=True)).float()


def _scales(old: Weight, rows: Tensor, dtype: torch.dtype) -> Tensor:
    """Give each row a scale. A qint8 row keeps its own if that still fits, so that most values keep their codes."""
    largest = _largest(rows)
    if _is_float8(old):
        # All float8 rows have the same few values, relative to their largest. With equally tight scales, those would
        # fall on the same places between two codes in every row, and the nearest codes would not keep an update.
        numbers = torch.arange(len(rows), dtype=torch.float32, device=rows.device)[:, None]
        largest = largest * (1 + _SPREAD * (numbers * _GOLDEN_RATIO).frac())
    scale = (largest / _TOP).to(dtype)
    # A scale that was rounded down would clip the largest value.
    scale = torch.where(scale.float() * (_TOP + 0.5) < largest, scale.nextafter(scale + 1), scale)
    if old.qtype != "qint8" or old.scale.numel() != len(rows):
        return scale
    old_scale = old.scale.reshape(-1, 1).to(rows.device, dtype)
    top = largest / old_scale.float()
    return torch.where((top >= _LEAST_TOP) & (top <= _TOP + 0.5), old_scale, scale)


def _float8_scales(old: Weight, rows: Tensor) -> Tensor | None:
    """Give each row a scale that keeps its old values on the grid. Return None if the new values do not fit one."""
    scale = on_host(old.repack("plain").scale).reshape(-1, 1).to(rows.device)
    if len(scale) != len(rows):
        return None
    largest = _largest(rows)
    top = torch.finfo(CODE_TYPES[old.qtype].dtype).max
    scale = torch.where(largest > top * scale.float(), 2 * scale, scale)  # Half of a float8 code is a code too.
    return scale if (largest <= top * scale.float()).all() else None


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
    for nudges, wanted, step, target in _slabs_with_noise(rows, steps, codes, seed=_seed_of(codes)):
        target.copy_((wanted / step).add_(nudges).round_().clamp_(-_TOP, _TOP))


def _float8_codes(rows: Tensor, scale: Tensor, dtype: torch.dtype, seed: int) -> Tensor:
    """Round each value at random, to one of the two codes around it."""
    limits = torch.finfo(dtype)
    codes = torch.empty(rows.shape, dtype=dtype, device=rows.device)
    steps = torch.where(scale > 0, scale.float(), 1.0)
    for nudges, wanted, step, target in _slabs_with_noise(rows, steps, codes, seed=seed):
        exact = (wanted / step).float()
        powers_of_two = (exact.view(torch.int32) & _EXPONENT_BITS).view(torch.float32)
        gaps = powers_of_two.clamp_(min=limits.smallest_normal).mul_(limits.eps)
        rounded = exact.div_(gaps).add_(nudges).round_().mul_(gaps)
        target.copy_(rounded.clamp_(limits.min, limits.max))
    return codes


def _squared_error(weight: Weight, rows: Tensor) -> float:
    total = rows.new_zeros((), dtype=torch.float32)
    for wanted, codes, scale in _slabs(rows, weight.data.view(rows.shape), weight.scale.view(-1, 1)):
        errors = codes.float().mul_(scale).sub_(wanted).flatten()
        total = total + errors.dot(errors)
    return float(total)


def _seed_of(codes: Tensor) -> int:
    return int(codes.sum(dtype=torch.int64))


def _slabs_with_noise(rows: Tensor, *others: Tensor, seed: int) -> Iterator[tuple[Tensor, ...]]:
    """Yield each slab's noise, and then its part of each matrix."""
    starts = random.Random(seed)
    noise = _noise(max(_SLAB_VALUES, rows.shape[1])).to(rows.device)
    for wanted, *parts in _slabs(rows, *others):
        start = starts.randrange(len(noise) // 2)
        yield noise[start : start + wanted.numel()].view(wanted.shape), wanted, *parts


@cache
def _noise(count: int) -> Tensor:
    """Draw twice `count` numbers between -0.5 and 0.5. Drawing one for each value would take most of a merge's time.

    They keep clear of both ends, so that a value which is already on a code stays there.
    """
    generator = torch.Generator(CPU).manual_seed(0)
    return torch.empty(2 * count, dtype=torch.float32, device=CPU).uniform_(-0.4999, 0.4999, generator=generator)
