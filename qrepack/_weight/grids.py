"""Fits the scales and the offsets of packed codes by least squares, where quanto takes each group's extremes.

Note [Fitting a grid]
A group's grid is the 16 values, or 4, that its codes can stand for. An error costs more in a column whose inputs are
large, so each column has an importance, and the best grid has the least sum of squared errors weighted by it. For given
codes, that grid is a straight-line fit of the values to the codes. For a given grid, the best codes are the nearest
ones. Alternating the two only finds a local minimum, so it starts from several ranges, and the best result is kept.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._runtime import native
from .packings import PLAIN
from .quantizing import check_scale
from .scheme import Scheme
from .torch_fit import Offsets, Search, fit_with_torch
from .weight import Weight

_STARTS = (1.0, 0.93, 0.84)  # These are shares of a group's range.
_STEPS = 5
_LARGEST_NATIVE_GROUP = 512
_LEAST_SHARE = 1e-3  # No column counts for less than this share of its group's mean, which keeps the fit stable.
_CPU_SLAB_VALUES = 1 << 18  # A slab stays in a core's cache.
_DEVICE_SLAB_VALUES = 1 << 23
_TINY = 1e-30


class Grid(NamedTuple):
    """The scales and the offsets of some rows, as they are stored. Both have the shape [rows, groups, 1]."""

    scale: Tensor
    offset: Tensor  # These are shifts in the scales' dtype, or zero-points in uint8.


def can_be_fitted(scheme: Scheme, shape: Sequence[int]) -> bool:
    """8-bit codes gain nothing from a fit, and quanto stores the scales of a lone group in another shape."""
    values = math.prod(shape)
    return scheme.codes.has_offsets and values > (scheme.group_size or math.prod(shape[1:]))


def slab_height(shape: Sequence[int], device: torch.device) -> int:
    """Say how many of a weight's rows to give to the functions here at once."""
    values = _CPU_SLAB_VALUES if device.type == "cpu" else _DEVICE_SLAB_VALUES
    return max(16, values // math.prod(shape[1:]) // 16 * 16)


def fit_grid(rows: Tensor, scheme: Scheme, importance: Tensor | None, *, is_symmetric: bool = False) -> Grid:
    """Find the grid of each group in some rows. `importance` has a number for each column.

    Without it, the grid spans the extremes. A symmetric grid has the middle code as its zero-point.
    """
    grouped = _grouped(rows, scheme)
    shares = rows.new_ones(rows.shape[1:]) if importance is None else importance
    shares = shares.to(rows.device, torch.float32).view(grouped.shape[1:])
    shares = shares + _LEAST_SHARE * shares.mean(1, keepdim=True) + _TINY
    shares /= shares.sum(1, keepdim=True)
    offsets: Offsets = "shifts" if not scheme.has_zero_points else "middle" if is_symmetric else "zero_points"
    search = Search(shares, _STARTS, 0 if importance is None else _STEPS, scheme.codes.bits, offsets)
    has_kernel = rows.is_cpu and rows.dtype in native.FLOAT_TYPES and grouped.shape[2] <= _LARGEST_NATIVE_GROUP
    scale, centered_shift, mean = (_fit_natively if has_kernel else fit_with_torch)(grouped, search)

    shift = centered_shift - mean
    stored_scale = scale.to(rows.dtype)
    if offsets == "shifts":  # The shift makes up for the rounding of the scale, at the mean of the values.
        mean_code = (centered_shift / scale).nan_to_num_(0, 0, 0)
        return Grid(stored_scale, (shift + mean_code * (stored_scale - scale)).to(rows.dtype))
    if offsets == "middle":
        return Grid(stored_scale, torch.full_like(scale, 2 ** (scheme.codes.bits - 1), dtype=torch.uint8))
    zero_points = (shift / scale).nan_to_num_(0).round_().clamp_(0, 2**scheme.codes.bits - 1)
    return Grid(stored_scale, zero_points.to(torch.uint8))


def _fit_natively(grouped: Tensor, search: Search) -> Tensor:
    rows, groups, size = grouped.shape
    values = grouped.contiguous()
    starts = torch.tensor(search.starts, dtype=torch.float32, device=values.device)
    result = values.new_empty(3, rows, groups, 1, dtype=torch.float32)
    offsets = native.lib.Offsets.__members__[search.offsets]
    native.lib.fit(
        native.buffer(values),
        native.FLOAT_TYPES[values.dtype],
        (rows, groups * size),
        groups,
        (native.buffer(search.shares), native.buffer(starts), search.steps, search.bits, offsets),
        native.buffer(result),
        native.cpu_launch(),
    )
    return result


def codes_on(grid: Grid, rows: Tensor, scheme: Scheme) -> Tensor:
    """Return the nearest codes, as floats of the shape [rows, groups, group size]."""
    values = _grouped(rows, scheme).to(torch.float32, copy=True)
    scale = grid.scale.float()
    shift = grid.offset * scale if scheme.has_zero_points else grid.offset.float()
    codes = values.add_(shift).div_(scale.clamp(min=_TINY))
    return codes.round_().clamp_(0, 2**scheme.codes.bits - 1)


def values_on(grid: Grid, rows: Tensor, scheme: Scheme) -> Tensor:
    """Round rows to their grid, with the arithmetic by which a weight is dequantized."""
    codes = codes_on(grid, rows, scheme).to(rows.dtype)
    if scheme.has_zero_points:
        return codes.sub_(grid.offset).mul_(grid.scale).view(rows.shape)
    return codes.mul_(grid.scale).sub_(grid.offset).view(rows.shape)


def fitted_weight(
    slabs: Iterable[Tensor],
    like: Tensor,
    scheme: Scheme,
    importance: Tensor | None,
    name: str,
    *,
    is_symmetric: bool = False,
) -> Weight:
    """Quantize a weight whose rows come in slabs. `like` has its shape and strides, and may be on `meta`."""
    group_shape = like.shape[1:] if scheme.group_size is None else (scheme.group_size,)
    count = like.numel() // math.prod(group_shape)
    bits = scheme.codes.bits
    parts: list[Tensor] = []
    done = 0
    for rows in slabs:
        grid = fit_grid(rows, scheme, importance, is_symmetric=is_symmetric)
        codes = codes_on(grid, rows, scheme).to(torch.uint8).view(-1, *group_shape)
        if not parts:
            parts = [codes.new_zeros((count * bits + 7) // 8, *group_shape)]
            parts += [side.new_empty(count, *[1] * len(group_shape)) for side in grid]
        _pack_into(parts[0], codes, first=done, bits=bits)
        for part, side in zip(parts[1:], grid, strict=True):
            part.view(-1)[done : done + len(codes)] = side.view(-1)
        done += len(codes)
    data, scale, offset = parts
    packing = PLAIN[scheme.qtype]
    weight = Weight(data, scale, offset, like.shape, scheme.group_size, packing, like.stride(), scheme.activation_qtype)
    check_scale(float(scale.amax()), weight, name)
    return weight


def _pack_into(data: Tensor, codes: Tensor, *, first: int, bits: int) -> None:
    """Add some groups' codes to the plain layout's bytes, each of which holds codes of groups that lie far apart."""
    while len(codes):
        position, start = divmod(first, len(data))
        count = min(len(codes), len(data) - start)
        data[start : start + count] |= codes[:count] << (bits * position)
        codes = codes[count:]
        first += count


def _grouped(rows: Tensor, scheme: Scheme) -> Tensor:
    return rows.reshape(len(rows), -1, scheme.group_size or rows[0].numel())
