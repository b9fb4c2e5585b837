"""Reads a `Weight` out of quanto's tensors, and builds quanto's tensors around one. Nothing is copied."""

import math
from typing import Any, TypeVar

import torch
from optimum.quanto import WeightQBitsTensor, WeightQBytesTensor, qtypes
from optimum.quanto.tensor.packed import PackedTensor
from optimum.quanto.tensor.weights.tinygemm import TinyGemmPackedTensor, TinyGemmWeightQBitsTensor
from torch import Tensor

from .._core.formats import PLAIN
from .._core.verification import local_tinygemm_cpu
from .._core.weight import Weight
from .._errors import LayoutError

QUANTIZED_WEIGHTS = (WeightQBitsTensor, WeightQBytesTensor)
_Weight = TypeVar("_Weight", bound=Weight)


def why_unreadable(tensor: Any) -> str | None:
    if not isinstance(tensor, QUANTIZED_WEIGHTS):
        return f"it is a {type(tensor).__name__}, and only quanto's frozen weights are packed. Call `freeze` first"
    if tensor.axis != 0:
        return f"it is quantized along axis {tensor.axis}, and layouts are defined for axis 0. Quantize it along that"
    packing = type(tensor._data)
    if packing is TinyGemmPackedTensor and tensor._data._data.is_cpu:
        if local_tinygemm_cpu():
            return None
    elif packing is PackedTensor or (
        isinstance(tensor, WeightQBytesTensor) and tensor._data.dtype == tensor.qtype.dtype
    ):
        return None
    return f"the bytes of a {packing.__name__} on this device are unknown. Convert it with `qrepack.to_device` first"


def read(tensor: Any, cls: type[_Weight]) -> _Weight:
    if reason := why_unreadable(tensor):
        raise LayoutError(f"Cannot read this tensor: {reason}.")
    with torch._C.DisableTorchFunctionSubclass():
        shape, stride, qtype = tensor.shape, tensor.stride(), tensor._qtype
    if isinstance(tensor, WeightQBytesTensor):
        activations = tensor.activation_qtype and tensor.activation_qtype.name
        return cls(tensor._data, _leaf(tensor._scale), None, shape, qtype.name, None, PLAIN[8], stride, activations)
    data, group_size = tensor._data._data, tensor._group_size
    if isinstance(tensor, TinyGemmWeightQBitsTensor):
        format, original = local_tinygemm_cpu(), getattr(tensor, "_original_shift", None)
        assert format is not None
        return cls(
            data, _leaf(tensor._scale_shift), None, shape, qtype.name, group_size, format, stride, None, original
        )
    scale, shift = _leaf(tensor._scale), _leaf(tensor._shift)
    return cls(data, scale, shift, shape, qtype.name, group_size, PLAIN[qtype.bits], stride)


def _leaf(tensor: Tensor) -> Tensor:
    """A weight that is quantized on the fly has scales that still hang on the float weight's graph."""
    return tensor.detach() if tensor.requires_grad else tensor


def build(weight: Weight, cls: type) -> Any:
    """`cls` is the quanto class of the weight's layout, or a subclass of it."""
    qtype, shape, stride = qtypes[weight.qtype], weight.shape, weight._stride
    if qtype.bits == 8:
        activations = weight._activation_qtype and qtypes[weight._activation_qtype]
        return cls(qtype, 0, shape, stride, weight.data, weight.scale, activations)
    if weight.layout == "plain":
        group_size = weight.group_size
        size, steps = (
            (shape, stride) if group_size is None else ((math.prod(shape) // group_size, group_size), (group_size, 1))
        )
        codes = PackedTensor(weight.data, qtype.bits, size, steps)
        return cls(qtype, 0, group_size, shape, stride, codes, weight.scale, weight.shift)
    codes = TinyGemmPackedTensor(weight.data, shape, (shape[1], 1))
    tensor = cls(qtype, 0, weight.group_size or shape[1], shape, stride, codes, weight.scale)
    tensor._original_shift = weight._original_shift
    return tensor


def plain_through_quanto(tensor: Any) -> Any:
    """The stock plain form of a weight whose packing only quanto knows."""
    if type(tensor) in QUANTIZED_WEIGHTS:
        return tensor
    if isinstance(tensor, WeightQBitsTensor):
        return tensor.weight_qbits_tensor()
    # Marlin's float8 class wrongly claims quantized activations, and unpacks to transposed memory.
    plain = tensor.weight_qbytes_tensor()
    return WeightQBytesTensor(plain.qtype, 0, plain.shape, plain.stride(), plain._data.contiguous(), plain._scale, None)
