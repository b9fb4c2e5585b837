"""Splits, joins and reshapes entries by whole rows, which keeps the codes of a quantized weight exact."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from .._errors import CheckpointError
from .._files.file_contents import Header
from .._runtime import memory
from .._runtime.devices import CPU
from .._weight.torch_quantize import packed, unpacked
from .lazy import Lazy, LazyTensor, LazyWeight, together

Span = tuple[int, int]  # The first row, and the one after the last.


def as_tensor(value: Lazy) -> LazyTensor:
    """Give up the codes of a weight, for a step that does not keep its rows whole."""
    return value if isinstance(value, LazyTensor) else replace(value.values(), encoding="rearranged across its rows")


def pieces(value: Lazy, spans: Sequence[Span]) -> list[Lazy]:
    if isinstance(value, LazyTensor) or not _has_own_scales(value) or any(start == end for start, end in spans):
        return list(_tensor_pieces(as_tensor(value), spans))
    groups = value.parts[1].shape[0] // value.shape[0]
    cuts = [_tensor_pieces(part, [(start * groups, end * groups) for start, end in spans]) for part in _by_group(value)]
    return [_from_groups(value, end - start, parts) for (start, end), *parts in zip(spans, *cuts, strict=True)]


def joined(values: Sequence[Lazy]) -> Lazy:
    first, weights = values[0], [value for value in values if isinstance(value, LazyWeight) and _has_own_scales(value)]
    if len(values) == 1:
        return first
    if len(weights) < len(values) or len({(weight.scheme, weight.dtype) for weight in weights}) > 1:
        return _joined_tensors(list(map(as_tensor, values)))
    parts = [_joined_tensors(same) for same in zip(*map(_by_group, weights), strict=True)]
    return _from_groups(weights[0], sum(weight.shape[0] for weight in weights), parts)


def reshaped(value: Lazy, shape: Sequence[int]) -> Lazy:
    if tuple(shape) == value.shape:
        return value
    if isinstance(value, LazyTensor) or len(shape) < 2 or shape[0] != value.shape[0] or not _has_own_scales(value):
        return as_tensor(value).reshaped(shape)
    if value.scheme.group_size is not None:
        return LazyWeight(value.scheme, tuple(shape), value.parts)
    data, *sides = value.parts
    ones = [1] * (len(shape) - 1)
    parts = data.reshaped((data.shape[0], *shape[1:])), *(side.reshaped((shape[0], *ones)) for side in sides)
    return LazyWeight(value.scheme, tuple(shape), parts)


def _has_own_scales(weight: LazyWeight) -> bool:
    """quanto gives a weight of one row a scale for each column, or a single number."""
    return weight.shape[0] > 1


def _by_group(weight: LazyWeight) -> list[LazyTensor]:
    """Describe the parts with one group in each row. A byte of packed codes mixes distant rows."""
    (data, *sides), codes = weight.parts, weight.scheme.codes
    if codes.is_packed:
        count = sides[0].shape[0]
        data = data.then(lambda tensor: unpacked(tensor, codes.bits, count), (count, *data.shape[1:]))
    return [data, *sides]


def _from_groups(model: LazyWeight, height: int, parts: Sequence[LazyTensor]) -> LazyWeight:
    (data, *sides), codes = parts, model.scheme.codes
    if codes.is_packed:
        shape = (data.shape[0] * codes.bits + 7) // 8, *data.shape[1:]
        data = data.then(lambda tensor: packed(tensor, codes.bits), shape)
    return LazyWeight(model.scheme, (height, *model.shape[1:]), (data, *sides))


def _tensor_pieces(tensor: LazyTensor, spans: Sequence[Span]) -> list[LazyTensor]:
    headers = [Header((end - start, *tensor.shape[1:]), tensor.dtype) for start, end in spans]
    if tensor.place is not None:
        row_bytes = math.prod(tensor.shape[1:]) * tensor.dtype.itemsize
        places = [tensor.place.part(span[0] * row_bytes, header) for span, header in zip(spans, headers, strict=True)]
        return [LazyTensor.at(place, tensor.key) for place in places]

    def cut() -> list[Tensor]:
        whole = tensor.read()
        views = [whole[start:end] for start, end in spans]
        return views if tensor.is_borrowed else [view.clone() for view in views]

    return together(cut, headers, encoding=tensor.encoding, is_borrowed=tensor.is_borrowed, key=tensor.key)


def _joined_tensors(tensors: Sequence[LazyTensor]) -> LazyTensor:
    heights = [tensor.shape[0] for tensor in tensors]
    shape = sum(heights), *tensors[0].shape[1:]
    dtype = tensors[0].dtype
    for tensor in tensors:
        dtype = dtype if tensor.dtype == dtype else torch.promote_types(dtype, tensor.dtype)
        if tensor.shape[1:] != shape[1:]:
            raise CheckpointError(
                f"{tensor.key} has the shape {list(tensor.shape)}, and cannot be joined to {tensors[0].key} of shape "
                f"{list(tensors[0].shape)}. Is the checkpoint whole?"
            )

    def read() -> Tensor:
        if any(tensor.is_borrowed for tensor in tensors):  # They may lie on any device.
            return torch.cat([tensor.read() for tensor in tensors]).contiguous()
        whole = memory.empty(shape, dtype, CPU)
        for tensor, rows in zip(tensors, whole.split(heights), strict=True):
            if tensor.place is not None and tensor.dtype == dtype:
                tensor.place.read_into(rows)
            else:
                rows.copy_(tensor.read())
        return whole

    encoding = next(filter(None, (tensor.encoding for tensor in tensors)), None)
    is_borrowed = any(tensor.is_borrowed for tensor in tensors)
    return LazyTensor(shape, dtype, read, encoding=encoding, is_borrowed=is_borrowed, key=tensors[0].key)


def matrices_of(stack: LazyTensor) -> list[LazyTensor]:
    """Cut a stack of matrices apart. Of a stored stack, each reads only its own bytes."""
    spans = [(number, number + 1) for number in range(stack.shape[0])]
    return [piece.reshaped(stack.shape[1:]) for piece in _tensor_pieces(stack, spans)]


def stacked(matrices: Sequence[LazyTensor]) -> LazyTensor:
    return _joined_tensors([matrix.reshaped((1, *matrix.shape)) for matrix in matrices])
