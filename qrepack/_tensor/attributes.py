"""Translates between a `Weight` and the attributes that quanto's tensors have. Nothing is copied."""

import math
from dataclasses import replace
from typing import Any

import torch
from optimum.quanto import QTensor, WeightQBitsTensor, WeightQBytesTensor, qtypes
from optimum.quanto.tensor.packed import PackedTensor
from optimum.quanto.tensor.weights.awq import AWQPackedTensor, AWQPacking
from optimum.quanto.tensor.weights.marlin import MarlinF8PackedTensor, MarlinInt4PackedTensor
from optimum.quanto.tensor.weights.tinygemm import TinyGemmPackedTensor
from torch import Tensor

from .._errors import LayoutError
from .._matmul.gpu_matmuls import marlin_workspace
from .._runtime.torch_private import inference, without_torch_function, wrapper_tensor
from .._weight.capabilities import describe
from .._weight.packings import AWQ, MARLIN, MARLIN8, PLAIN, TINYGEMM_CUDA, Packing
from .._weight.scheme import CODE_TYPES
from .._weight.weight import Weight, same_bytes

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


def _packing_of(codes: Any, qtype: str) -> Packing | None:
    """Recognize the packing of a `_data` attribute, or return None."""
    if isinstance(codes, PackedTensor):
        return PLAIN[qtype]
    # quanto has one class for both TinyGemm layouts, so the device tells which this is.
    if isinstance(codes, TinyGemmPackedTensor):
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
    return PLAIN[qtype] if PLAIN[qtype].is_unpacked and codes.dtype == CODE_TYPES[qtype].dtype else None


def why_stock_is_unreadable(tensor: object) -> str | None:
    if not isinstance(tensor, QUANTIZED_WEIGHTS):
        return f"it is a {type(tensor).__name__}, not a packed weight. Pass the `weight` of a module after `freeze`"
    # quanto gives an 8-bit weight of one row no axis.
    is_one_row = tensor._axis is None and tensor._data.ndim > 1 and tensor._data.shape[0] == 1
    if tensor._axis != 0 and not is_one_row:
        return f"it is quantized along axis {tensor._axis}, and layouts are defined for axis 0. Quantize it along that"
    if _packing_of(tensor._data, tensor._qtype.name) is None:
        return f"the bytes of this {type(tensor._data).__name__} are unknown. Convert it with `qrepack.to_device` first"
    return None


def read_stock(tensor: QTensor) -> Weight:
    """Return the weight inside a tensor that quanto built."""
    if reason := why_stock_is_unreadable(tensor):
        raise LayoutError(f"Cannot read this tensor: {reason}.")
    packing, found = _packing_of(tensor._data, tensor._qtype.name), vars(tensor)
    assert packing is not None
    with without_torch_function():
        shape, stride = tensor.shape, tensor.stride()
    # quanto's Marlin class claims quantized activations, which it never has.
    activations = tensor.activation_qtype if packing.is_unpacked else None
    data = tensor._data if packing.is_unpacked else tensor._data._data
    scale, shift = _leaf(found["_scale_shift" if packing.interleaves_scales else "_scale"]), _leaf(found.get("_shift"))
    return Weight(
        data, scale, shift, shape, found.get("_group_size"), packing, stride, activations and activations.name
    )


def _leaf(tensor: QTensor) -> Any:
    """Detach the scales of a weight that is quantized on the fly, which still hang on the float weight's graph."""
    return tensor.detach() if tensor is not None and tensor.requires_grad else tensor


def _packed_codes(weight: Weight) -> Tensor:
    """Wrap the codes in the class that quanto has as `_data`. Most constructors would pack again, and are skipped."""
    packing, data, shape, group_size = weight.packing, weight.data, weight.shape, weight.group_size
    codes: Tensor = data
    if packing is not packing.plain:
        cls = _PACKED_CLASSES.get(packing.layout, TinyGemmPackedTensor)
        codes = wrapper_tensor(
            cls, shape, (shape[1], 1), torch.uint8 if packing.codes.is_packed else torch.int32, data.device
        )
        vars(codes).update({"_packing": AWQPacking.V2, "_reorder": False} if packing is AWQ else {}, _data=data)
    elif packing.codes.is_packed:
        grouped = ((math.prod(shape) // group_size, group_size), (group_size, 1)) if group_size else None
        codes = PackedTensor(data, packing.bits, *grouped or (shape, weight.stride))
    return codes


def attributes_of(weight: Weight) -> dict[str, Any]:
    """Return exactly the attributes that quanto's own tensor has for this weight."""
    packing = weight.packing
    with inference(False):
        found = {
            "_qtype": qtypes[packing.qtype],
            "_axis": 0 if weight.scale.ndim else None,
            "_data": _packed_codes(weight),
        }
        if packing.layout in ("marlin", "marlin8"):
            found["_workspace"] = marlin_workspace(weight)
    found["_scale_shift" if packing.interleaves_scales else "_scale"] = weight.scale
    if not packing.codes.has_groups:
        found["activation_qtype"] = weight.activation_qtype and qtypes[weight.activation_qtype]
    else:  # quanto's matmuls need a group size even if each row is one group.
        found["_group_size"] = weight.group_size if packing is packing.plain else weight.group_size or weight.shape[1]
    return found if weight.shift is None else found | {"_shift": weight.shift}


def plain_side(weight: Weight, name: str) -> Tensor:
    """Compute the plain `_scale` or `_shift` of a TinyGemm weight, which stores only pairs of the two.

    The result is a copy, so a write to it would be lost. It is made an inference tensor, so that a write raises
    instead.
    """
    with inference(True):
        side = weight.scales_in(weight.packing.plain)[name == "_shift"]
        assert side is not None
        return side.clone()


def with_attribute(weight: Weight, name: str, value: Any) -> Weight:
    """Return what a weight becomes when one of quanto's attributes is assigned."""
    packing = weight.packing
    if name == "_data":
        new = _packing_of(value, weight.qtype)
        if new is not None and (new is packing or (new.interleaves_scales and packing.interleaves_scales)):
            return replace(weight, data=value if new.is_unpacked else value._data, packing=new)
    elif name in ("_scale", "_shift") and packing.interleaves_scales:
        return _with_plain_side(weight, name[1:], _leaf(value))
    elif name in ("_scale", "_scale_shift") or (name == "_shift" and weight.shift is not None):
        return _with_side(weight, "shift" if name == "_shift" else "scale", _leaf(value))
    elif name == "activation_qtype" and packing.is_unpacked:
        return replace(weight, activation_qtype=value and value.name)
    elif name == "_qtype" and packing is packing.plain and value.bits == packing.bits:
        return replace(weight, packing=PLAIN[value.name])
    elif name == "_group_size" and packing is packing.plain:
        return replace(weight, group_size=value)
    elif name == "_workspace" or attributes_of(weight).get(name) == value:
        return weight
    raise LayoutError(
        f"A weight in the {packing.key} layout cannot take this {name}. Assign a copy of the one that it has, or "
        "assign a whole quantized weight to its `data`."
    )


def _with_side(weight: Weight, field: str, value: Any) -> Weight:
    """Replace the scales or the shifts. `original_shift` is kept only if the new tensor has the old one's bytes."""
    original = weight.original_shift
    if original is not None:
        original = original.to(value.device) if same_bytes(value, getattr(weight, field)) else None
    return replace(weight, **{field: value}, original_shift=original)


def _with_plain_side(weight: Weight, field: str, value: Any) -> Weight:
    """Replace the scales or the shifts inside TinyGemm's pairs."""
    sides = dict(zip(("scale", "shift"), weight.scales_in(weight.packing.plain), strict=True))
    if same_bytes(value, sides[field]):
        return _with_side(weight, "scale", weight.scale.to(value.device))
    moved: dict[str, Any] = {name: side.to(value.device) for name, side in sides.items() if side is not None}
    plain = replace(weight, **moved | {field: value}, packing=weight.packing.plain, original_shift=None)
    return replace(weight, scale=plain.scales_in(weight.packing)[0], original_shift=plain.shift)


def build_stock(weight: Weight, cls: type | None = None) -> Tensor:
    """Build a tensor of exactly one of quanto's classes, by default that of a plain weight."""
    cls = cls or (WeightQBitsTensor if weight.packing.codes.is_packed else WeightQBytesTensor)
    tensor: Tensor = wrapper_tensor(cls, weight.shape, weight.stride, weight.dtype, weight.device)
    vars(tensor).update(attributes_of(weight))
    return tensor


def plain_through_quanto(tensor: QTensor) -> QTensor:
    """Have quanto unpack a weight whose packing only it knows."""
    if type(tensor) in QUANTIZED_WEIGHTS:
        return tensor
    return tensor.weight_qbits_tensor() if isinstance(tensor, WeightQBitsTensor) else tensor.weight_qbytes_tensor()
