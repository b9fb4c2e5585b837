"""The operators that make a new quantized weight out of another: clones, moves, casts and pinned copies."""

from collections.abc import Callable
from dataclasses import replace

import torch

from .._errors import LayoutError
from .._matmul.layout_choice import packing_for, placed
from .._runtime.devices import META, resolve_device
from .._weight.scheme import SCALE_DTYPES
from .._weight.weight import Weight

aten = torch.ops.aten


def _in_memory_format(weight: Weight, memory_format: torch.memory_format | None) -> Weight:
    """Arrange the codes in a memory format. Packed codes have none, and stay as they are."""
    if memory_format in (None, torch.preserve_format) or not weight.packing.is_unpacked:
        return weight
    return replace(weight, data=weight.data.contiguous(memory_format=memory_format))


def clone(weight: Weight, memory_format: torch.memory_format | None = None) -> Weight:
    weight = _in_memory_format(weight, memory_format)
    if memory_format not in (None, torch.preserve_format):
        weight = replace(weight, stride=torch.empty(weight.shape, device="meta", memory_format=memory_format).stride())
    return weight.converted(weight.packing, weight.device, copy=True)


def _to_copy(
    weight: Weight,
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
    non_blocking: bool = False,
    memory_format: torch.memory_format | None = None,
    **_: object,
) -> Weight:
    if dtype is not None and dtype not in SCALE_DTYPES:
        raise LayoutError(
            f"A quantized weight's scales cannot become {dtype}. Use one of {list(SCALE_DTYPES)}, or `dequantize()` it."
        )
    # The memory format is changed first, because the result of a non-blocking move cannot be read yet.
    weight = _in_memory_format(weight, memory_format).cast(dtype)
    return placed(weight, device or weight.device, non_blocking=non_blocking, copy=True)


def _empty_like(
    weight: Weight, dtype: torch.dtype | None = None, device: torch.device | None = None, **_: object
) -> Weight | torch.Tensor:
    if dtype not in (None, weight.dtype):
        return torch.empty(weight.shape, dtype=dtype, device=device or weight.device)
    device = resolve_device(device or weight.device)
    shapes = weight.converted(packing_for(weight, device), META)
    return shapes.with_tensors(torch.empty_like(tensor, device=device) for tensor in shapes.tensors())


def _pin_memory(weight: Weight, *_: object) -> Weight:
    return weight.with_tensors(tensor.pin_memory() for tensor in weight.tensors())


def _is_pinned(weight: Weight, *_: object) -> bool:
    return all(tensor.is_pinned() for tensor in weight.tensors())


def _record_stream(weight: Weight, stream: torch.Stream) -> None:
    for tensor in weight.tensors():
        tensor.record_stream(stream)


# Each handler takes a `Weight` where the operator has its first tensor.
WEIGHT_OPERATORS: dict[object, Callable[..., object]] = {
    aten.clone.default: clone,
    aten._to_copy.default: _to_copy,
    aten.empty_like.default: _empty_like,
    aten._pin_memory.default: _pin_memory,
    aten.is_pinned.default: _is_pinned,
    aten.record_stream.default: _record_stream,
}
