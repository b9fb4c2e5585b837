"""Reads a `Weight` out of quanto's tensors, and builds quanto's tensors around one. Nothing is copied.

Note [Shared fields]
quanto keeps a weight's inner tensors as attributes. qrepack's subclasses keep them in one dict, `_fields`, which
`detach` and `.data` pass on. A write replaces the dict's contents, so every alias sees it, and no byte changes.
"""

import math
from ast import literal_eval
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, TypeVar

import torch
from optimum.quanto import WeightQBitsTensor, WeightQBytesTensor, qtypes
from optimum.quanto.tensor.packed import PackedTensor
from optimum.quanto.tensor.weights.awq import AWQPackedTensor, AWQPacking
from optimum.quanto.tensor.weights.marlin import MarlinF8PackedTensor, MarlinInt4PackedTensor
from optimum.quanto.tensor.weights.tinygemm import TinyGemmPackedTensor
from torch import Tensor

from .._core.devices import describe
from .._core.formats import AWQ, FORMATS, MARLIN, MARLIN8, PLAIN, TINYGEMM_CUDA, Format
from .._core.weight import Weight
from .._errors import LayoutError

Fields = dict[str, Any]
QUANTIZED_WEIGHTS = (WeightQBitsTensor, WeightQBytesTensor)
INNER_TENSORS = ("_data", "_scale", "_shift", "_scale_shift", "_original_shift", "_workspace")
LABELS = ("_qtype", "_axis", "_group_size", "activation_qtype")
_Weight = TypeVar("_Weight", bound=Weight)
_parsed = lru_cache(maxsize=1024)(literal_eval)


def fields_in(tensor: Any) -> Fields:
    attributes: Fields = vars(tensor)
    fields: Fields = attributes.get("_fields", attributes)
    return fields


def format_of(fields: Fields) -> Format | None:
    if format := fields.get("_format"):
        return format  # type: ignore[no-any-return]
    codes, qtype = fields["_data"], fields["_qtype"]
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
    fields = fields_in(tensor)
    # quanto gives an 8-bit weight of one row no axis.
    is_one_row = fields["_axis"] is None and fields["_data"].ndim > 1 and fields["_data"].shape[0] == 1
    if fields["_axis"] != 0 and not is_one_row:
        return f"it is quantized along axis {tensor._axis}, and layouts are defined for axis 0. Quantize it along that"
    if format_of(fields) is None:
        return f"the bytes of this {type(tensor._data).__name__} are unknown. Convert it with `qrepack.to_device` first"
    return None


def read(tensor: Any, cls: type[_Weight]) -> _Weight:
    if reason := why_unreadable(tensor):
        raise LayoutError(f"Cannot read this tensor: {reason}.")
    fields = fields_in(tensor)
    format = format_of(fields)
    assert format is not None
    with torch._C.DisableTorchFunctionSubclass():
        shape, stride = tensor.shape, tensor.stride()
    is_unpacked = format.bits == 8 and format is format.plain
    # quanto's Marlin class claims quantized activations, which it never has.
    activations = fields["activation_qtype"] if is_unpacked else None
    return cls(
        fields["_data"] if is_unpacked else fields["_data"]._data,
        _leaf(fields["_scale_shift" if format.interleaves_scales else "_scale"]),
        _leaf(fields.get("_shift")),
        shape,
        fields.get("_group_size"),
        format,
        stride,
        activations and activations.name,
        fields.get("_original_shift"),
    )


def _leaf(tensor: Any) -> Any:
    """A weight that is quantized on the fly has scales that still hang on the float weight's graph."""
    return tensor.detach() if tensor is not None and tensor.requires_grad else tensor


def assemble(
    cls: type,
    size: Sequence[int],
    stride: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
    /,
    **attributes: Any,
) -> Any:
    """One of quanto's wrapper tensors. Their constructors would pack, and some of them fail on what is packed."""
    tensor: Any = Tensor._make_wrapper_subclass(cls, size, strides=stride, dtype=dtype, device=device)
    vars(tensor).update(attributes)
    return tensor


def _codes(weight: Weight) -> Any:
    format, data, shape = weight.format, weight.data, weight.shape
    if format is format.plain:
        if format.bits == 8:
            return data
        if (group_size := weight.group_size) is None:
            return PackedTensor(data, format.bits, shape, weight.stride)
        return PackedTensor(data, format.bits, (math.prod(shape) // group_size, group_size), (group_size, 1))
    classes = {"awq": AWQPackedTensor, "marlin": MarlinInt4PackedTensor, "marlin8": MarlinF8PackedTensor}
    labels = {"_packing": AWQPacking.V2, "_reorder": False} if format is AWQ else {}
    dtype = torch.int32 if format.bits == 8 else torch.uint8
    return assemble(
        classes.get(format.layout, TinyGemmPackedTensor), shape, (shape[1], 1), dtype, data.device, _data=data, **labels
    )


def fields_of(weight: Weight, workspace: Tensor | None = None) -> Fields:
    format, shape = weight.format, weight.shape
    fields = {
        "_format": format,
        "_qtype": qtypes[format.qtype],
        "_axis": 0 if weight.scale.ndim else None,
        "_data": _codes(weight),
    }
    fields["_scale_shift" if format.interleaves_scales else "_scale"] = weight.scale
    if format.bits == 8:
        fields["activation_qtype"] = weight.activation_qtype and qtypes[weight.activation_qtype]
    else:  # The matmuls want a number even for one group.
        fields["_group_size"] = weight.group_size if format is format.plain else weight.group_size or shape[1]
    if weight.shift is not None:
        fields["_shift"] = weight.shift
    if weight.original_shift is not None:
        fields["_original_shift"] = weight.original_shift
    if format.layout in ("marlin", "marlin8"):
        locks = 16 * (shape[0] // (128 if format is MARLIN else 64))
        fields["_workspace"] = (
            torch.zeros(locks, dtype=torch.int32, device=weight.device) if workspace is None else workspace
        )
    return fields


def build_stock_plain(weight: Weight) -> Any:
    """A tensor of exactly quanto's own class for a plain weight."""
    fields = fields_of(weight)
    del fields["_format"]
    cls = WeightQBytesTensor if weight.shift is None else WeightQBitsTensor
    return assemble(cls, weight.shape, weight.stride, weight.dtype, weight.device, **fields)


def flattened(tensor: Any) -> tuple[dict[str, Tensor], str]:
    """The plain tensors inside, by attribute, and all else about the weight as text. `_codes` is `Weight.data`."""
    weight, fields = read(tensor, Weight), fields_in(tensor)
    inner = {"_codes": weight.data} | {name: _leaf(fields[name]) for name in INNER_TENSORS[1:] if name in fields}
    shape, stride = (tuple(map(int, sizes)) for sizes in (weight.shape, weight.stride))
    return inner, repr((list(inner), weight.format.key, shape, stride, weight.group_size, weight.activation_qtype))


def unflattened(tensors: Sequence[Tensor], description: str) -> tuple[Weight, Tensor | None]:
    """The weight, and Marlin's workspace."""
    names, key, shape, stride, group_size, activations = _parsed(description)
    inner = dict(zip(names, tensors, strict=True))
    data, scale, *_ = tensors
    shift, original = inner.get("_shift"), inner.get("_original_shift")
    weight = Weight(data, scale, shift, torch.Size(shape), group_size, FORMATS[key], stride, activations, original)
    return weight, inner.get("_workspace")


def names_in(description: str) -> list[str]:
    names: list[str] = _parsed(description)[0]
    return names


def plain_through_quanto(tensor: Any) -> Any:
    """The stock plain form of a weight whose packing only quanto knows."""
    if type(tensor) in QUANTIZED_WEIGHTS:
        return tensor
    return tensor.weight_qbits_tensor() if isinstance(tensor, WeightQBitsTensor) else tensor.weight_qbytes_tensor()
