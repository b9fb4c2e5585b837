"""Fills a model's tensors on the CPU straight from their files, with little Python for each.

It takes only what it is sure of. Anything else, a tensor that does not fit included, is left to the general way.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, lru_cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from .._files.file_contents import Header
from .._files.reading import Batch
from .._files.weight_files import WeightFile
from .._matmul.layout_choice import wanted_packing
from .._model.conversion import Conversion
from .._model.inventory import Slot
from .._model.state_reader import StateReader
from .._runtime.devices import CPU
from .._runtime.native import FLOAT_TYPES, buffer
from .._weight.capabilities import describe
from .._weight.first_use_quantize import quantize_kernel_agrees
from .._weight.packings import PLAIN, Packing
from .._weight.parts import plain_weight, why_not_parts_of
from .._weight.quantizing import check_scale
from .._weight.scheme import Scheme, WeightTraits
from .._weight.weight import Weight
from .plans import GroupPlan, Placement

_Shapes = list[tuple[Sequence[int], torch.dtype]]


class BatchedRead(NamedTuple):
    """How one slot is read."""

    homes: list[tuple[WeightFile, str]]
    shapes: _Shapes  # These are those of the tensors that the model gets.
    packing: Packing | None = None  # A dense tensor has none.


def plan_batched_reads(
    plans: list[GroupPlan], placement: Placement, reader: StateReader, conversion: Conversion
) -> dict[Slot, BatchedRead]:
    reads, weight_form = {}, cache(_weight_form)  # A model has few kinds of layer.
    for plan in plans:
        if len(plan.stored) != 1 or plan.borrowed or plan.missing:
            continue
        ((slot, keys),), skeleton = plan.stored.items(), next(iter(plan.stored)).tensor
        homes = [home for home in map(reader.home_for_batch, keys) if home]
        if len(homes) < len(keys) or placement.device_of(slot.key) != CPU or not _has_usual_strides(skeleton):
            continue
        headers, is_whole = tuple(file.headers[key] for file, key in homes), keys[0] == slot.key
        dtype = headers[0 if is_whole else 1].dtype
        is_alike = dtype == skeleton.dtype or (dtype.is_floating_point and skeleton.is_floating_point())
        if conversion.dtype_for(slot, dtype) != dtype or (
            is_whole and not (is_alike and headers[0].shape == skeleton.shape)
        ):
            continue
        if (scheme := conversion.scheme_for(slot) if is_whole else slot.scheme) is None:
            reads[slot] = BatchedRead(homes, list(headers))
        elif form := weight_form(scheme, skeleton.shape, headers):
            reads[slot] = BatchedRead(homes, *form)
    return reads


def _has_usual_strides(tensor: Tensor) -> bool:
    """`is_contiguous` ignores the strides of a dimension of size 1, by which torch tells a memory format."""
    return tensor.layout == torch.strided and tensor.stride() == _usual_strides(tensor.shape)


@lru_cache(maxsize=1024)
def _usual_strides(shape: torch.Size) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _weight_form(scheme: Scheme, shape: torch.Size, headers: tuple[Header, ...]) -> tuple[_Shapes, Packing] | None:
    """Return the shapes and the packing of a weight that is stored as these floats or parts, if a batch can make it."""
    codes, (n, *rest), plain = scheme.codes, shape, PLAIN[scheme.qtype]
    if len(headers) > 1:
        if why_not_parts_of(scheme, shape, {str(number): header for number, header in enumerate(headers)}):
            return None
        scheme = scheme._replace(has_zero_points=not headers[-1].dtype.is_floating_point)
        dtype, shapes = headers[1].dtype, _Shapes(headers)
    else:
        dtype = headers[0].dtype
        # quanto gives a lone row other scales, and packs an odd number of rows by groups.
        if (
            n < 2
            or not all(shape)
            or n * codes.bits % 8
            or dtype not in FLOAT_TYPES
            or not quantize_kernel_agrees(plain, dtype, CPU)
        ):
            return None
        rows, *rest = (math.prod(shape) // scheme.group_size, scheme.group_size) if scheme.group_size else shape
        shapes = [
            ((rows * codes.bits // 8, *rest), codes.dtype),
            *[((rows, *[1] * len(rest)), dtype)] * (1 + codes.has_offsets),
        ]
    if (packing := wanted_packing(WeightTraits(scheme, shape, dtype), describe(CPU))) is plain:
        return shapes, packing
    if n % (2 * packing.block_rows) or scheme.has_zero_points:
        return None
    groups = shapes[1][0][0] // n
    return [packing.storage(*shape), (packing.scale_shape(n, groups), dtype), shapes[2]], packing


def start_read(slot: Slot, read: BatchedRead, batch: Batch) -> Weight | Tensor:
    """Allocate what a slot gets, and have the batch fill it."""
    places = [batch.place_of(*home) for home in read.homes]
    tensors = [torch.empty(shape, dtype=dtype, device=CPU) for shape, dtype in read.shapes]
    if (packing := read.packing) is None or (len(places) > 1 and packing is packing.plain):
        for place, tensor in zip(places, tensors, strict=True):
            batch.add_tensor(place, tensor)
    if packing is None:
        return tensors[0]
    assert slot.scheme is not None
    weight = plain_weight(slot.scheme, tensors, slot.tensor)
    if packing is not packing.plain:
        weight = replace(weight, packing=packing, shift=None, original_shift=weight.shift)
        if len(places) > 1:
            batch.add_tensor(places[2], tensors[2])
    elif len(places) > 1:
        return weight
    sizes, sides = (weight.shape[0], math.prod(weight.shape[1:])), (buffer(weight.scale), buffer(weight.plain_shift()))
    stored = places[0], places[1] if places[1:] else None, (buffer(weight.data), packing.native)
    batch.add_weight(
        (*stored, *sides, FLOAT_TYPES[weight.dtype], sizes, weight.groups()), partial(_check, slot, weight)
    )
    return weight


def _check(slot: Slot, weight: Weight) -> None:
    scale = weight.scale[..., 0] if weight.packing.interleaves_scales else weight.scale
    check_scale(float(scale.amax()), weight, slot.key.rpartition(".")[0])
