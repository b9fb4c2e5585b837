"""Reads a `Weight` out of quanto's tensors, and builds quanto's tensors around one. Nothing is copied."""

import math
from ast import literal_eval
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from optimum.quanto import WeightQBitsTensor, WeightQBytesTensor, qtypes
from optimum.quanto.tensor.packed import PackedTensor
from optimum.quanto.tensor.weights.awq import AWQPackedTensor, AWQPacking
from optimum.quanto.tensor.weights.marlin import MarlinF8PackedTensor, MarlinInt4PackedTensor
from optimum.quanto.tensor.weights.tinygemm import TinyGemmPackedTensor
from torch import Tensor

from .._core.devices import describe
from .._core.formats import AWQ, MARLIN, MARLIN8, PLAIN, TINYGEMM_CUDA, Format
from .._core.weight import Weight
from .._errors import LayoutError

QUANTIZED_WEIGHTS = (WeightQBitsTensor, WeightQBytesTensor)
INNER_TENSORS = ("_data", "_scale", "_shift", "_scale_shift", "_original_shift", "_workspace")
LABELS = ("_qtype", "_axis", "_group_size", "activation_qtype")
_Weight = TypeVar("_Weight", bound=Weight)


def _format_of(tensor: Any) -> Format | None:
    codes, qtype = tensor._data, tensor._qtype
    if isinstance(codes, PackedTensor):
        return PLAIN[qtype.name]
    if isinstance(codes, TinyGemmPackedTensor):  # The bytes depend on the device.
        local = describe(codes.device).tinygemm
        if local is None or codes.shape[0] % local.multiples[0]:
            return None
        return TINYGEMM_CUDA.get(2 * codes._data.shape[-1]) if local.inner_k_tiles else local
    if isinstance(codes, AWQPackedTensor):
        return AWQ if codes._packing == AWQPacking.V2 else None
    if isinstance(codes, MarlinInt4PackedTensor):
        return MARLIN
    if isinstance(codes, MarlinF8PackedTensor):
        return MARLIN8[qtype.name]
    return PLAIN[qtype.name] if qtype.bits == 8 and codes.dtype == qtype.dtype else None


def why_unreadable(tensor: Any) -> str | None:
    if not isinstance(tensor, QUANTIZED_WEIGHTS):
        return f"it is a {type(tensor).__name__}, not a packed weight. Pass the `weight` of a module after `freeze`"
    if tensor._axis != 0:
        return f"it is quantized along axis {tensor._axis}, and layouts are defined for axis 0. Quantize it along that"
    if _format_of(tensor) is None:
        return f"the bytes of this {type(tensor._data).__name__} are unknown. Convert it with `qrepack.to_device` first"
    return None


def read(tensor: Any, cls: type[_Weight]) -> _Weight:
    if reason := why_unreadable(tensor):
        raise LayoutError(f"Cannot read this tensor: {reason}.")
    format = _format_of(tensor)
    assert format is not None
    with torch._C.DisableTorchFunctionSubclass():
        shape, stride = tensor.shape, tensor.stride()
    is_unpacked = format.bits == 8 and format is format.plain
    # quanto's Marlin class claims quantized activations, which it never has.
    activations = tensor.activation_qtype.name if is_unpacked and tensor.activation_qtype else None
    return cls(
        tensor._data if is_unpacked else tensor._data._data,
        _leaf(tensor._scale_shift if format.interleaves_scales else tensor._scale),
        _leaf(getattr(tensor, "_shift", None)),
        shape,
        getattr(tensor, "_group_size", None),
        format,
        stride,
        activations,
        getattr(tensor, "_original_shift", None),
    )


def _leaf(tensor: Any) -> Any:
    """A weight that is quantized on the fly has scales that still hang on the float weight's graph."""
    return tensor.detach() if tensor is not None and tensor.requires_grad else tensor


def assemble(cls: type, size: Sequence[int], stride: Sequence[int], dtype: torch.dtype, /, **fields: Any) -> Any:
    """One of quanto's wrapper tensors. Their constructors would pack, and some of them fail on what is packed."""
    tensor: Any = Tensor._make_wrapper_subclass(cls, size, strides=stride, dtype=dtype, device=fields["_data"].device)
    vars(tensor).update(fields)
    return tensor


def labels_as_text(tensor: Any) -> dict[str, str]:
    """The metadata of `__tensor_flatten__`, spelled as quanto spells it."""
    meta = {
        "qtype": tensor._qtype.name,
        "axis": "0",
        "size": str(list(tensor.shape)),
        "stride": str(list(tensor.stride())),
    }
    if tensor._qtype.bits == 8:
        return meta | {"activation_qtype": tensor.activation_qtype.name if tensor.activation_qtype else "none"}
    return meta | {"group_size": str(tensor._group_size)}


def labels_from_text(meta: dict[str, str]) -> dict[str, Any]:
    return {
        name if name == "activation_qtype" else f"_{name}": qtypes.get(text) if "qtype" in name else literal_eval(text)
        for name, text in meta.items()
    }


class AWQCodes(AWQPackedTensor):
    """quanto's class cannot unflatten, which torch.compile needs."""

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], meta: Any, size: Any, stride: Any) -> Any:
        n, k = 4 * inner["_data"].shape[0], inner["_data"].shape[1]
        return assemble(AWQCodes, (n, k), (k, 1), torch.uint8, **inner, _packing=AWQPacking.V2, _reorder=False)


def _codes(weight: Weight) -> Any:
    format, data, shape = weight._format, weight.data, weight.shape
    if format is AWQ:
        return AWQCodes.__tensor_unflatten__({"_data": data}, None, None, None)
    if format is not format.plain:
        cls = {"marlin": MarlinInt4PackedTensor, "marlin8": MarlinF8PackedTensor}.get(
            format.layout, TinyGemmPackedTensor
        )
        return assemble(cls, shape, (shape[1], 1), torch.int32 if format.bits == 8 else torch.uint8, _data=data)
    if format.bits == 8:
        return data
    if weight.group_size is None:
        return PackedTensor(data, format.bits, shape, weight._stride)
    return PackedTensor(
        data, format.bits, (math.prod(shape) // weight.group_size, weight.group_size), (weight.group_size, 1)
    )


def build(weight: Weight, cls: type) -> Any:
    """`cls` is the quanto class of the weight's layout, or a subclass of it."""
    format, shape = weight._format, weight.shape
    fields = {"_qtype": qtypes[format.qtype], "_axis": 0, "_data": _codes(weight)}
    fields["_scale_shift" if format.interleaves_scales else "_scale"] = weight.scale
    if format.bits == 8:
        fields["activation_qtype"] = weight._activation_qtype and qtypes[weight._activation_qtype]
    else:  # The matmuls want a number even for one group.
        fields["_group_size"] = weight.group_size if format is format.plain else weight.group_size or shape[1]
    if weight.shift is not None:
        fields["_shift"] = weight.shift
    if weight._original_shift is not None:
        fields["_original_shift"] = weight._original_shift
    if format.layout in ("marlin", "marlin8"):
        locks = 16 * (shape[0] // (128 if format is MARLIN else 64))
        fields["_workspace"] = torch.zeros(locks, dtype=torch.int32, device=weight.device)
    return assemble(cls, shape, weight._stride, weight.dtype, **fields)


def plain_through_quanto(tensor: Any) -> Any:
    """The stock plain form of a weight whose packing only quanto knows."""
    if type(tensor) in QUANTIZED_WEIGHTS:
        return tensor
    return tensor.weight_qbits_tensor() if isinstance(tensor, WeightQBitsTensor) else tensor.weight_qbytes_tensor()
