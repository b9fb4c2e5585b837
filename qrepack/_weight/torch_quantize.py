"""Quantizes with torch's own operators, for what no native kernel covers. See Note [Quantizing] in csrc/codes.h."""

import torch
from torch import Tensor

from .packings import Packing
from .scheme import CodeType


def quantize_rows(rows: Tensor, packing: Packing, zero_points: bool = False) -> list[Tensor]:
    """Return the plain codes, the scales and any shifts of a tensor that has one group in each row."""
    across = dimensions_of_a_group(rows, packing.codes)
    low, high = rows.amin(across, keepdim=True), rows.amax(across, keepdim=True)
    nan_unless_finite = (low - low) + (high - high)
    if not packing.codes.has_offsets:
        dtype = packing.codes.dtype
        limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
        scale = torch.maximum(low.abs(), high.abs()) / limits.max + nan_unless_finite
        codes = _divided(rows, scale)
        return [(codes if dtype.is_floating_point else codes.round_()).clamp_(limits.min, limits.max).to(dtype), scale]
    top = 2**packing.bits - 1
    if zero_points:  # A zero-point is a code, so the range of the codes must include zero.
        low, high = low.clamp(max=0), high.clamp(min=0)
    scale, shift = (high - low) / top + nan_unless_finite, -low
    if zero_points:
        shift = _divided(shift, scale).round_().clamp_(0, top).to(torch.uint8)
    codes = _divided(rows, scale).round_() + shift if zero_points else _divided(rows + shift, scale).round_()
    return [packed(codes.clamp_(0, top).to(torch.uint8), packing.bits), scale, shift]


def dimensions_of_a_group(rows: Tensor, codes: CodeType) -> tuple[int, ...]:
    """Name the dimensions over which a scale is shared.

    These are all but the first. As an exception, quanto gives a single row under 8 bits one scale for each index of its
    last dimension.
    """
    return tuple(range(rows.ndim - 1) if len(rows) == 1 and codes.has_groups else range(1, rows.ndim))


def packed(codes: Tensor, bits: int) -> Tensor:
    """Stack uint8 codes inside bytes, as the plain layout does."""
    height = (len(codes) * bits + 7) // 8
    data = codes[:height].clone()
    for position, part in enumerate(codes.split(height)[1:], start=1):
        data[: len(part)] |= part * 2 ** (bits * position)
    return data


def unpacked(data: Tensor, bits: int, rows: int) -> Tensor:
    """Undo `packed`."""
    return torch.cat([(data >> offset) & (2**bits - 1) for offset in range(0, 8, bits)])[:rows]


def _divided(values: Tensor, scale: Tensor) -> Tensor:
    """Divide, with 0 in place of NaN: a constant group has the scale 0."""
    return (values / scale).nan_to_num_(0)
