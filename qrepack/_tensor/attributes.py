"""Translates between a `Weight` and the attributes that quanto's tensors have. Nothing is copied."""

import math
from dataclasses import replace
from typing import Any

import torch
from optimum.quanto import WeightQBitsTensor, WeightQBytesTensor, qtypes
from optimum.quanto.tensor.packed import PackedTensor
from optimum.quanto.tensor.weights.awq import AWQPackedTensor, AWQPacking
from optimum.quanto.tensor.weights.marlin import MarlinF8PackedTensor, MarlinInt4PackedTensor
from optimum.quanto.tensor.weights.tinygemm import TinyGemmPackedTensor
from torch import Tensor

from .._core.devices import describe
from .._core.formats import AWQ, MARLIN, MARLIN8, PLAIN, TINYGEMM_CUDA, Format
from .._core.torch_private import inference, without_torch_function, wrapper_tensor
from .._core.weight import Weight, same_bytes
from .._errors import LayoutError

QUANTIZED_WEIGHTS = (WeightQBitsTensor, WeightQBytesTensor)
ATTRIBUTES = (
    "_data",
    "_scale",
    "_shift",
    "_scale_shift",
    "_workspace",
    "_qtype",
    "_axis",
    "_group_size",
    "activation_qtype",
)
_PACKED_CLASSES = {"awq": AWQPackedTensor, "marlin": MarlinInt4PackedTensor, "marlin8": MarlinF8PackedTensor}


def _format_of(codes: Any, qtype: str) -> Format | None:
    """Recognize the format of a `_data` attribute, or return None."""
    if isinstance(codes, PackedTensor):
        return PLAIN[qtype]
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
        return MARLIN8[qtype]
    return PLAIN[qtype] if PLAIN[qtype].bits == 8 and codes.dtype == qtypes[qtype].dtype else None


def why_stock_is_unreadable(tensor: Any) -> str | None:
    if not isinstance(tensor, QUANTIZED_WEIGHTS):
        return f"it is a {type(tensor).__name__}, not a packed weight. Pass the `weight` of a module after `freeze`"
    # quanto gives an 8-bit weight of one row no axis.
    is_one_row = tensor._axis is None and tensor._data.ndim > 1 and tensor._data.shape[0] == 1
    if tensor._axis != 0 and not is_one_row:
        return f"it is quantized along axis {tensor._axis}, and layouts are defined for axis 0. Quantize it along that"
    if _format_of(tensor._data, tensor._qtype.name) is None:
        return f"the bytes of this {type(tensor._data).__name__} are unknown. Convert it with `qrepack.to_device` first"
    return None


def read_stock(tensor: Any) -> Weight:
    """Return the weight inside a tensor that quanto built."""
    if reason := why_stock_is_unreadable(tensor):
        raise LayoutError(f"Cannot read this tensor: {reason}.")
    format, found = _format_of(tensor._data, tensor._qtype.name), vars(tensor)
    assert format is not None
    with without_torch_function():
        shape, stride = tensor.shape, tensor.stride()
    # quanto's Marlin class claims quantized activations, which it never has.
    activations = tensor.activation_qtype if format.is_unpacked else None
    data = tensor._data if format.is_unpacked else tensor._data._data
    scale, shift = _leaf(found["_scale_shift" if format.interleaves_scales else "_scale"]), _leaf(found.get("_shift"))
    return Weight(data, scale, shift, shape, found.get("_group_size"), format, stride, activations and activations.name)


def _leaf(tensor: Any) -> Any:
    """Detach the scales of a weight that is quantized on the fly, which still hang on the float weight's graph."""
    return tensor.detach() if tensor is not None and tensor.requires_grad else tensor


def _packed_codes(weight: Weight) -> Tensor:
    """Wrap the codes as quanto's `_data`. Its constructors would pack them again, so most are bypassed."""
    format, data, shape, group_size = weight.format, weight.data, weight.shape, weight.group_size
    codes: Tensor = data
    if format is not format.plain:
        cls = _PACKED_CLASSES.get(format.layout, TinyGemmPackedTensor)
        codes = wrapper_tensor(cls, shape, (shape[1], 1), torch.int32 if format.bits == 8 else torch.uint8, data.device)
        vars(codes).update({"_packing": AWQPacking.V2, "_reorder": False} if format is AWQ else {}, _data=data)
    elif format.bits < 8:
        grouped = ((math.prod(shape) // group_size, group_size), (group_size, 1)) if group_size else None
        codes = PackedTensor(data, format.bits, *grouped or (shape, weight.stride))
    return codes


def marlin_workspace(weight: Weight) -> Tensor:
    """Allocate the locks that Marlin's matmuls need."""
    locks = 16 * (weight.shape[0] // (128 if weight.format is MARLIN else 64))
    return torch.zeros(locks, dtype=torch.int32, device=weight.device)


def attributes_of(weight: Weight) -> dict[str, Any]:
    """Return exactly the attributes that quanto's own tensor has for this weight."""
    format = weight.format
    with inference(False):
        found = {
            "_qtype": qtypes[format.qtype],
            "_axis": 0 if weight.scale.ndim else None,
            "_data": _packed_codes(weight),
        }
        if format.layout in ("marlin", "marlin8"):
            found["_workspace"] = marlin_workspace(weight)
    found["_scale_shift" if format.interleaves_scales else "_scale"] = weight.scale
    if format.bits == 8:
        found["activation_qtype"] = weight.activation_qtype and qtypes[weight.activation_qtype]
    else:  # The matmuls want a number even for one group.
        found["_group_size"] = weight.group_size if format is format.plain else weight.group_size or weight.shape[1]
    return found if weight.shift is None else found | {"_shift": weight.shift}


def plain_side(weight: Weight, name: str) -> Tensor:
    """Compute the `_scale` or `_shift` that TinyGemm lacks. It is an inference tensor, so that a write to it raises."""
    with inference(True):
        side = weight.scales_in(weight.format.plain)[name == "_shift"]
        assert side is not None
        return side.clone()


def with_attribute(weight: Weight, name: str, value: Any) -> Weight:
    """Return what a weight becomes when one of quanto's attributes is assigned."""
    format = weight.format
    if name == "_data":
        new = _format_of(value, weight.qtype)
        if new is not None and (new is format or (new.interleaves_scales and format.interleaves_scales)):
            return replace(weight, data=value if new.is_unpacked else value._data, format=new)
    elif name in ("_scale", "_shift") and format.interleaves_scales:
        return _with_plain_side(weight, name[1:], _leaf(value))
    elif name in ("_scale", "_scale_shift") or (name == "_shift" and weight.shift is not None):
        return _with_side(weight, "shift" if name == "_shift" else "scale", _leaf(value))
    elif name == "activation_qtype" and format.is_unpacked:
        return replace(weight, activation_qtype=value and value.name)
    elif name == "_qtype" and format is format.plain and value.bits == format.bits:
        return replace(weight, format=PLAIN[value.name])
    elif name == "_group_size" and format is format.plain:
        return replace(weight, group_size=value)
    elif name == "_workspace" or attributes_of(weight).get(name) == value:
        return weight
    raise LayoutError(
        f"A weight in the {format.key} layout cannot take this {name}. Assign a copy of the one that it has, or "
        "assign a whole quantized weight to its `data`."
    )


def _with_side(weight: Weight, field: str, value: Any) -> Weight:
    """Replace the scales or the shifts. The exact plain shifts stay valid only if the value is a mere copy."""
    original = weight.original_shift
    if original is not None:
        original = original.to(value.device) if same_bytes(value, getattr(weight, field)) else None
    return replace(weight, **{field: value}, original_shift=original)


def _with_plain_side(weight: Weight, field: str, value: Any) -> Weight:
    """Replace the scales or the shifts inside TinyGemm's pairs."""
    sides = dict(zip(("scale", "shift"), weight.scales_in(weight.format.plain), strict=True))
    if same_bytes(value, sides[field]):
        return _with_side(weight, "scale", weight.scale.to(value.device))
    moved: dict[str, Any] = {name: side.to(value.device) for name, side in sides.items() if side is not None}
    plain = replace(weight, **moved | {field: value}, format=weight.format.plain, original_shift=None)
    return replace(weight, scale=plain.scales_in(weight.format)[0], original_shift=plain.shift)


def build_stock(weight: Weight, cls: type | None = None) -> Tensor:
    """Build a tensor of exactly one of quanto's classes, by default that of a plain weight."""
    cls = cls or (WeightQBytesTensor if weight.format.bits == 8 else WeightQBitsTensor)
    tensor: Tensor = wrapper_tensor(cls, weight.shape, weight.stride, weight.dtype, weight.device)
    vars(tensor).update(attributes_of(weight))
    return tensor


def plain_through_quanto(tensor: Any) -> Any:
    """Have quanto unpack a weight whose packing only it knows."""
    if type(tensor) in QUANTIZED_WEIGHTS:
        return tensor
    return tensor.weight_qbits_tensor() if isinstance(tensor, WeightQBitsTensor) else tensor.weight_qbytes_tensor()
