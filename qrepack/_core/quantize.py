"""Puts new values into a weight. The arithmetic is that of quanto's `freeze`, so the bits are too."""

from dataclasses import replace

import torch
from torch import Tensor

from .formats import PLAIN
from .weight import Weight


def quantized(
    values: Tensor, qtype: str, group_size: int | None, zero_points: bool = False, activations: str | None = None
) -> Weight:
    """A plain weight, in the dtype and on the device of `values`."""
    format, values = PLAIN[qtype], values.contiguous()
    rows = values if group_size is None else values.view(-1, group_size)
    across = tuple(range(1, rows.ndim))
    shift = None
    if format.bits == 8:
        dtype = format.storage(0, 0)[1]
        limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
        scale = rows.abs().amax(across, keepdim=True) / limits.max
        codes = _divided(rows, scale)
        data = (codes if dtype.is_floating_point else codes.round_()).clamp_(limits.min, limits.max).to(dtype)
    else:
        top = 2**format.bits - 1
        low, high = rows.amin(across, keepdim=True), rows.amax(across, keepdim=True)
        if zero_points:  # Their range always includes zero.
            low, high = low.clamp(max=0), high.clamp(min=0)
        scale, shift = (high - low) / top, -low
        if zero_points:
            shift = _divided(shift, scale).round_().clamp_(0, top).to(torch.uint8)
        codes = _divided(rows, scale).round_() + shift if zero_points else _divided(rows + shift, scale).round_()
        data = packed(codes.clamp_(0, top).to(torch.uint8), format.bits)
    return Weight(data, scale, shift, values.shape, group_size, format, values.stride(), activations)


def _divided(values: Tensor, scale: Tensor) -> Tensor:
    """A constant group has the scale 0, and must not get NaN codes."""
    return values / scale.masked_fill(scale == 0, 1)


def packed(codes: Tensor, bits: int) -> Tensor:
    height = (len(codes) * bits + 7) // 8
    data = codes[:height].clone()
    for position, part in enumerate(codes.split(height)[1:], start=1):
        data[: len(part)] |= part * 2 ** (bits * position)
    return data


def with_values(weight: Weight, values: Tensor, before: Tensor | None) -> Weight:
    """A plain weight like `weight`. Groups that equal those of `before`, its dequantized form, keep their bits."""
    new = quantized(values, weight.qtype, weight.group_size, weight.traits().zero_points, weight.activation_qtype)
    new = replace(new, stride=weight.stride)
    if before is None or values.is_meta:
        return new
    kept = (values == before).reshape(new.scale.numel(), -1).all(1).view_as(new.scale)
    if not kept.any() or (old := weight.repack("plain")).scale.shape != kept.shape:
        return new
    bits = weight.format.bits
    mask = packed(kept.to(torch.uint8) * (2**bits - 1), bits)
    data = (old.data.view(torch.uint8) & mask | new.data.view(torch.uint8) & ~mask).view(new.data.dtype)
    return new.with_tensors(
        [data, *(torch.where(kept, *pair) for pair in zip(old.tensors()[1:], new.tensors()[1:], strict=True))]
    )


def surviving_share(before: Tensor, wanted: Tensor, stored: Tensor) -> float:
    """How much of a change is left after rounding: the stored change, projected onto the wanted one. NaN for none."""
    change = (wanted.float() - before).flatten()
    return float((stored.float() - before).flatten().dot(change) / change.dot(change))
