"""Fills a model's tensors on the CPU straight from their files, in one native pass, with little Python for each.

It takes the entries that no pass has touched, or that are only quantized. The others are left to Python.
"""

import math
from dataclasses import replace
from functools import cache, lru_cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from .._entries.lazy import Lazy, LazyTensor, LazyWeight
from .._files.file_contents import Header
from .._files.reading import Batch
from .._matmul.layout_choice import wanted_packing
from .._model.inventory import Slot
from .._runtime.devices import CPU
from .._runtime.native import FLOAT_TYPES, buffer
from .._weight.capabilities import describe
from .._weight.first_use_quantize import quantize_kernel_agrees
from .._weight.packings import PLAIN, Packing
from .._weight.parts import plain_weight
from .._weight.quantizing import check_scale
from .._weight.scheme import WeightTraits
from .._weight.weight import Weight
from .placement import Placement
from .planning import Plan


class BatchedRead(NamedTuple):
    entry: Lazy
    packing: Packing | None = None  # A dense tensor has none.

    @property
    def has_stored_scales(self) -> bool:
        return isinstance(self.entry, LazyWeight) and self.entry.floats is None


def plan_batched_reads(plan: Plan, placement: Placement) -> dict[Slot, BatchedRead]:
    # A twin on another device gets a copy at once, when a batch has not yet filled the memory.
    copied = {twin for slot, twin in plan.twins.items() if placement.device_of(slot.key) != CPU}
    packing_of = cache(_packing_of)  # A model has few kinds of layer.
    reads = {}
    for slot in plan.slots:
        entry = plan.entries.get(slot.key)
        if entry is None or slot in plan.twins or slot in copied:
            continue
        if placement.device_of(slot.key) != CPU or not _has_usual_strides(slot.tensor):
            continue
        if isinstance(entry, LazyTensor):
            if entry.place is not None:
                reads[slot] = BatchedRead(entry)
            continue
        is_quantized_now = entry.floats is not None
        packing = packing_of(WeightTraits(entry.scheme, entry.shape, entry.dtype), is_quantized_now)
        if packing is not None and _lies_in_files(entry, packing):
            reads[slot] = BatchedRead(entry, packing)
    return reads


def _lies_in_files(weight: LazyWeight, packing: Packing) -> bool:
    if weight.floats is not None:
        return weight.floats.place is not None
    # Python may make the scales of plain codes, which are only copied.
    parts = weight.parts[:1] if packing is packing.plain else weight.parts
    return all(part.place is not None for part in parts) and not weight.is_borrowed


def _has_usual_strides(tensor: Tensor) -> bool:
    """`is_contiguous` ignores the strides of a dimension of size 1, by which torch tells a memory format."""
    return tensor.layout == torch.strided and tensor.stride() == _usual_strides(tensor.shape)


@lru_cache(maxsize=1024)
def _usual_strides(shape: torch.Size) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _packing_of(traits: WeightTraits, is_quantized_now: bool) -> Packing | None:
    """Return the packing that the CPU wants for a weight, if a batch can make it."""
    scheme, shape, dtype = traits
    plain = PLAIN[scheme.qtype]
    if is_quantized_now:
        # quanto gives a lone row other scales, and packs an odd number of rows by groups.
        is_odd = shape[0] < 2 or not all(shape) or shape[0] * scheme.codes.bits % 8
        if is_odd or dtype not in FLOAT_TYPES or not quantize_kernel_agrees(plain, dtype, CPU):
            return None
    packing = wanted_packing(traits, describe(CPU))
    if packing is not plain and (shape[0] % (2 * packing.block_rows) or scheme.has_zero_points):
        return None
    return packing


def start_read(slot: Slot, read: BatchedRead, batch: Batch) -> Weight | Tensor:
    """Allocate what a slot gets, and have the batch fill it."""
    entry, packing = read
    if isinstance(entry, LazyTensor):
        return _copied(entry, batch)
    assert packing is not None
    if entry.floats is None and packing is packing.plain:
        return plain_weight(entry.scheme, [_copied(part, batch) for part in entry.parts], slot.tensor)

    weight = _allocated(slot, entry, packing, batch)
    sources = entry.parts[:2] if entry.floats is None else (entry.floats,)
    values, *scales = [batch.source(source.place) for source in sources if source.place is not None]
    stored = values, next(iter(scales), None), (buffer(weight.data), packing.native)
    sides = buffer(weight.scale), buffer(weight.plain_shift())
    sizes = weight.shape[0], math.prod(weight.shape[1:])
    if_not_finite = partial(_check, slot, weight) if entry.floats is not None else lambda: None
    batch.add_weight((*stored, *sides, FLOAT_TYPES[weight.dtype], sizes, weight.groups()), if_not_finite)
    return weight


def _copied(tensor: LazyTensor, batch: Batch) -> Tensor:
    if tensor.place is None:
        return tensor.read()
    copy = _empty(tensor.header)
    batch.add_tensor(tensor.place, copy)
    return copy


def _empty(header: Header) -> Tensor:
    return torch.empty(header.shape, dtype=header.dtype, device=CPU)


def _allocated(slot: Slot, entry: LazyWeight, packing: Packing, batch: Batch) -> Weight:
    if packing is packing.plain:
        return plain_weight(entry.scheme, [_empty(part.header) for part in entry.parts], slot.tensor)
    _, scale, shift = entry.parts
    rows = entry.shape[0]
    data = _empty(Header(*packing.storage(*entry.shape)))
    scales = _empty(Header(tuple(packing.scale_shape(rows, scale.shape[0] // rows)), entry.dtype))
    shifts = _copied(shift, batch) if entry.floats is None else _empty(shift.header)
    weight = plain_weight(entry.scheme, [data, scales], slot.tensor)
    return replace(weight, packing=packing, original_shift=shifts)


def _check(slot: Slot, weight: Weight) -> None:
    scale = weight.scale[..., 0] if weight.packing.interleaves_scales else weight.scale
    check_scale(float(scale.amax()), weight, slot.key.rpartition(".")[0])
