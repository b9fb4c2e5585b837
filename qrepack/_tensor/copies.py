"""Aliases, copies, moves, casts and pickles of a quantized weight, and questions about its memory."""

from copy import deepcopy
from dataclasses import replace
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor, nn

from .._core.streamed import UNREADABLE
from .._core.weight import Weight
from .._errors import LayoutError
from .cell import flattened, read, unflattened
from .stored import SCALE_DTYPES
from .tensor import (
    FUNCTIONS,
    OPERATORS,
    REPACKABLE_CLASSES,
    Repackable,
    alias,
    build,
    handles,
    inference,
    stock_plain,
    unpickle,
    wrap,
)

aten = torch.ops.aten


@handles(OPERATORS, aten.detach, aten.alias)
def _detach(op: Any, tensor: Any) -> Any:
    with inference(tensor.is_inference()):
        return alias(tensor)


# These arrive undecomposed in inference mode.
@handles(OPERATORS, aten.to, aten._has_compatible_shallow_copy_type, aten.pin_memory, aten.type_as)
def _decompose(op: Any, *args: Any, **kwargs: Any) -> Any:
    return op.decompose(*args, **kwargs)


def _in_memory_format(weight: Weight, memory_format: torch.memory_format | None) -> Weight:
    """Only unpacked codes have one."""
    if memory_format in (None, torch.preserve_format) or weight.format.bits < 8 or weight.layout != "plain":
        return weight
    return replace(weight, data=weight.data.contiguous(memory_format=memory_format))


@handles(OPERATORS, aten.clone)
def _clone(op: Any, tensor: Any, memory_format: torch.memory_format | None = None) -> Any:
    with inference(False):
        weight = _in_memory_format(read(tensor, Weight), memory_format)
        if memory_format not in (None, torch.preserve_format):
            weight = replace(
                weight, stride=torch.empty(weight.shape, device="meta", memory_format=memory_format).stride()
            )
        return build(weight.converted(weight.format, weight.device, copy=True))


@handles(OPERATORS, aten._to_copy)
def _to_copy(
    op: Any,
    tensor: Any,
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
    non_blocking: bool = False,
    memory_format: torch.memory_format | None = None,
    **_: Any,
) -> Any:
    if dtype is not None and dtype not in SCALE_DTYPES:
        raise LayoutError(
            f"A quantized weight's scales cannot become {dtype}. Use one of {list(SCALE_DTYPES)}, or `dequantize()` it."
        )
    with inference(False):
        # The memory format changes before the move, whose result may still be in flight.
        weight = _in_memory_format(read(tensor, Weight), memory_format).cast(dtype)
        return build(weight.to(device or weight.device, non_blocking=non_blocking, copy=True))


@handles(OPERATORS, aten.empty_like)
def _empty_like(op: Any, tensor: Any, dtype: Any = None, device: Any = None, **options: Any) -> Any:
    weight = read(tensor, Weight)
    if dtype not in (None, weight.dtype):
        return torch.empty(weight.shape, dtype=dtype, device=device or weight.device)
    with inference(False):
        return build(weight.empty_like(device or weight.device))


@handles(OPERATORS, aten._pin_memory)
def _pin_memory(op: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    weight = read(tensor, Weight)
    with inference(False):
        return build(weight.with_tensors(inner.pin_memory() for inner in weight.tensors()))


@handles(OPERATORS, aten.is_pinned)
def _is_pinned(op: Any, tensor: Any, *args: Any, **kwargs: Any) -> bool:
    return all(inner.is_pinned() for inner in read(tensor, Weight).tensors())


@handles(OPERATORS, aten.record_stream)
def _record_stream(op: Any, tensor: Any, stream: Any) -> None:
    for inner in flattened(tensor)[0].values():
        inner.record_stream(stream)


@handles(FUNCTIONS, Tensor.share_memory_)
def _share_memory(func: Any, tensor: Any) -> Any:
    for inner in read(tensor, Weight).tensors():
        inner.share_memory_()
    return tensor


@handles(FUNCTIONS, Tensor.is_shared)
def _is_shared(func: Any, tensor: Any) -> bool:
    return all(inner.is_shared() for inner in read(tensor, Weight).tensors())


@handles(FUNCTIONS, Tensor.data_ptr)
def _data_ptr(func: Any, tensor: Any) -> int:
    """accelerate finds tied tensors by this address, which is 0 for each of quanto's."""
    address = read(tensor, Weight).data.data_ptr()
    return address and address | UNREADABLE


@handles(FUNCTIONS, Tensor.apply_, Tensor.map_, Tensor.map2_, Tensor.__dlpack__)
def _refuse_raw_memory(func: Any, *args: Any, **kwargs: Any) -> None:
    raise LayoutError(f"{func.__name__} needs floats in memory, which a quantized weight lacks. `dequantize()` it.")


@handles(FUNCTIONS, Tensor.__repr__)
def _repr(func: Any, tensor: Any, **_: Any) -> str:
    return Repackable.__repr__(tensor)


@handles(FUNCTIONS, Tensor.tolist)
def _tolist(func: Any, tensor: Any) -> Any:
    return tensor.dequantize().tolist()


@handles(FUNCTIONS, Tensor.__deepcopy__)
def _deepcopy(func: Any, tensor: Any, memo: dict[int, Any]) -> Any:
    copy = memo[id(tensor)] = _clone(None, tensor).requires_grad_(tensor.requires_grad)
    vars(copy).update(deepcopy({name: value for name, value in vars(tensor).items() if name != "_fields"}, memo))
    return copy


@handles(FUNCTIONS, Tensor.__reduce_ex__)
def _reduce(func: Any, tensor: Any, protocol: int) -> Any:
    # Pickled plain, because the bytes of tinygemm_cpu mean other weights on another CPU.
    optimize = read(tensor, Weight).layout != "plain"
    return unpickle, (stock_plain(tensor), optimize, tensor.requires_grad, isinstance(tensor, nn.Parameter))


def _send_to_process(tensor: Any) -> Any:
    """torch then shares the inner tensors' memory with the other process."""
    inner, description = flattened(tensor)
    return _receive, (list(inner.values()), description, tensor.requires_grad, isinstance(tensor, nn.Parameter))


def _receive(inner: list[Tensor], description: str, requires_grad: bool, is_parameter: bool) -> Any:
    tensor = wrap(unflattened(inner, description)[0])
    return nn.Parameter(tensor, requires_grad) if is_parameter else tensor.requires_grad_(requires_grad)


for _cls in REPACKABLE_CLASSES:
    ForkingPickler.register(_cls, _send_to_process)
