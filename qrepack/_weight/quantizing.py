"""Quantizes float values to a `Weight`. The arithmetic is that of quanto's `freeze`, so the bits are too."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace

import torch
from torch import Tensor

from .._errors import LayoutError, warn
from .._runtime import native
from .._runtime.scoped import set_to
from .._runtime.torch_private import is_traced
from . import ops
from .capabilities import describe
from .first_use_quantize import quantize_kernel_agrees
from .packings import PLAIN, Packing
from .scheme import WeightTraits
from .torch_quantize import dimensions_of_a_group, packed, quantize_rows, unpacked
from .weight import Weight

_SLAB_VALUES = 1 << 20


def quantized(
    values: Tensor,
    qtype: str,
    group_size: int | None,
    zero_points: bool = False,
    activations: str | None = None,
    name: str | None = None,
) -> Weight:
    """Quantize values to a plain weight of their dtype, on their device. A NaN or an infinity raises LayoutError."""
    packing, values = PLAIN[qtype], values.detach()
    if group_size is not None and math.prod(values.shape[1:]) % group_size:
        raise LayoutError(f"Groups of {group_size} do not divide the rows of a weight of shape {list(values.shape)}.")
    data, scale, *shifts = _plain_tensors(values, packing, group_size, zero_points)
    if not packing.codes.has_groups and len(values) == 1:  # quanto quantizes a lone row as a whole tensor.
        scale = scale.view(())
    weight = Weight(
        data, scale, next(iter(shifts), None), values.shape, group_size, packing, values.stride(), activations
    )
    _check_scales(weight, name)
    return weight


def _has_kernel(values: Tensor, packing: Packing) -> bool:
    if values.dtype not in native.FLOAT_TYPES or not describe(values.device).has_qrepack_kernels:
        return False
    return quantize_kernel_agrees(packing, values.dtype, values.device)


def _rows(values: Tensor, group_size: int | None) -> Tensor:
    return values if group_size is None else values.reshape(-1, group_size)


def _plain_tensors(values: Tensor, packing: Packing, group_size: int | None, zero_points: bool) -> list[Tensor]:
    """Return the codes, the scales and any shifts."""
    rows, *row_shape = values.shape if group_size is None else (values.numel() // group_size, group_size)
    # The kernels leave three cases to torch: zero-points, empty values, and a single group under 8 bits, to which
    # quanto gives scales of another shape.
    is_odd = zero_points or (rows == 1 and packing.codes.has_groups) or values.numel() == 0
    if is_odd or not _has_kernel(values, packing):
        return quantize_rows(_rows(values, group_size), packing, zero_points)
    k = math.prod(row_shape)
    data, *sides = (
        ops.quantize(values.view(-1, k), packing.key) if values.is_contiguous() else _in_slabs(values, packing, k)
    )
    data = data.view(-1, *row_shape)
    if (
        not packing.codes.is_packed and not values.is_contiguous()
    ):  # As in quanto, the codes keep the values' memory format.
        data = torch.empty_like(values, dtype=data.dtype).copy_(data)
    return [data, *(side.view(-1, *[1] * len(row_shape)) for side in sides)]


def _in_slabs(values: Tensor, packing: Packing, k: int) -> list[Tensor]:
    """Quantize strided values in groups of `k`, copying only a few rows of them at a time."""
    slabs = []
    for slab in values.split(max(1, _SLAB_VALUES // values[0].numel())):
        data, *sides = ops.quantize(slab.reshape(-1, k), packing.key)
        slabs.append([unpacked(data.view(torch.uint8), packing.bits, len(sides[0])), *sides])
    codes, *sides = map(torch.cat, zip(*slabs, strict=True))
    return [packed(codes, packing.bits).view(packing.codes.dtype), *sides]


def check_scale(largest: float, weight: Weight | WeightTraits, name: str | None = None) -> None:
    """Raise or warn if the largest scale of a newly quantized weight is not finite."""
    dtype, qtype = weight.dtype, weight.scheme.qtype
    if math.isnan(largest):
        raise LayoutError(
            f"{f'Cannot quantize {name}. ' if name else ''}The weight has NaN or infinite values as {dtype}, which "
            f"{qtype} cannot hold. Check the weights that it came from, and that this dtype is wide enough for them."
        )
    if math.isinf(largest):
        warn(
            f"Some values of a weight are too far apart for {dtype} to hold their difference. As in quanto, "
            f"their {qtype} group gets an infinite scale, and dequantizes to NaN. Use a wider dtype, or 8 bits."
        )


_unchecked = ContextVar[list[tuple[Tensor, WeightTraits, str | None]] | None]("qrepack_unchecked", default=None)


@contextmanager
def checking_later() -> Iterator[None]:
    """Put off the checks of the scales that a GPU computes until the block ends, since each makes the host wait."""
    with set_to(_unchecked, waiting := list[tuple[Tensor, WeightTraits, str | None]]()):
        yield
    for largest, traits, name in waiting:
        check_scale(float(largest), traits, name)


def _check_scales(weight: Weight, name: str | None) -> None:
    if (scale := weight.scale).is_meta or is_traced(scale) or scale.numel() == 0:
        return
    if scale.is_cpu or (waiting := _unchecked.get()) is None:
        check_scale(float(scale.amax()), weight, name)
    else:
        waiting.append((scale.amax(), weight.traits(), name))


def with_values(weight: Weight, values: Tensor, before: Tensor | None) -> Weight:
    """Quantize values to a plain weight with the scheme of `weight`.

    `before` is `weight` dequantized, or None. A group whose values equal those in `before` keeps its old codes and
    scale, so that a write to a few rows does not round the others again.
    """
    values = values.contiguous()
    new = quantized(values, weight.qtype, weight.group_size, weight.scheme.has_zero_points, weight.activation_qtype)
    new = replace(new, stride=weight.stride)
    if before is None or values.is_meta:
        return new
    bits, same = weight.packing.bits, _rows(values == before, weight.group_size)
    kept = same.all(dimensions_of_a_group(same, weight.packing.codes), keepdim=True)
    if not kept.any() or (old := weight.repack("plain")).scale.shape != new.scale.shape:
        return new
    mask = packed(kept.to(torch.uint8) * (2**bits - 1), bits)
    data = (old.data.view(torch.uint8) & mask | new.data.view(torch.uint8) & ~mask).view(new.data.dtype)
    sides = zip(old.tensors()[1:], new.tensors()[1:], strict=True)
    return new.with_tensors([data, *(torch.where(kept.view_as(new.scale), *pair) for pair in sides)])


def surviving_share(before: Tensor, wanted: Tensor, stored: Tensor) -> float:
    """Return the share of a change that is left after rounding, or NaN if nothing was to change.

    The share is the stored change, projected onto the wanted one.
    """
    change = (wanted.float() - before).flatten()
    return float((stored.float() - before).flatten().dot(change) / change.dot(change))
