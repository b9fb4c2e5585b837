"""Checks tensors that other code packed, such as Marlin's or torchao's, and makes a weight of them."""

import math

import torch
from torch import Tensor

from .._errors import LayoutError
from .._runtime.devices import CPU
from .._weight.capabilities import describe
from .._weight.packings import Packing, find_packing, why_not_held
from .._weight.parts import plain_weight, why_not_parts_of
from .._weight.scheme import QTYPE_NAMES, Scheme
from .._weight.weight import Weight

_NAMES = ("data", "scale", "shift")
_REMEDY = "Check the layout, the qtype and the shape against docs/layouts.md."


def weight_over(
    tensors: list[Tensor],
    layout: str,
    qtype: str,
    shape: torch.Size,
    group_size: int | None,
    variant: str | None,
    inner_k_tiles: int | None,
) -> Weight:
    """Make a weight of the codes, the scales and any shifts. `PackedWeight.from_tensors` describes the arguments."""
    if not all(type(t) in (Tensor, torch.nn.Parameter) and t.device == tensors[0].device for t in tensors):
        raise LayoutError("data, scale and shift must be ordinary tensors on one device. Unwrap or move them first.")
    if len(shape) < 2 or min(shape) < 1:
        raise LayoutError(f"shape is {list(shape)}. Pass that of the dequantized weight, such as (outputs, inputs).")
    data, scale, *shifts = tensors = [tensor.detach().contiguous() for tensor in tensors]
    if layout == "tinygemm_cuda" and inner_k_tiles is None and data.ndim == 4:
        inner_k_tiles = 2 * data.shape[-1]
    if layout == "tinygemm_cpu" and variant is None:
        variant = getattr(describe(CPU).tinygemm, "variant", "unknown")
    name = getattr(qtype, "name", qtype)
    packing = find_packing(layout, QTYPE_NAMES.get(name, name), variant, inner_k_tiles)
    if bool(shifts) != (packing.codes.has_offsets and not packing.interleaves_scales):
        remedy = "Leave it out" if shifts else "Pass it"
        raise LayoutError(f"A {packing.key} weight has {'no' if shifts else 'a'} tensor of shifts. {remedy}.")
    group_size = _group_size(packing, shape, scale, group_size)
    skeleton = torch.empty(shape, device="meta")
    if packing is packing.plain:
        scheme, parts = Scheme(packing.qtype, group_size), dict(zip(_NAMES, tensors, strict=False))
        if misfit := why_not_parts_of(scheme, shape, parts):
            raise LayoutError(f"{misfit}. {_REMEDY}")
        return plain_weight(scheme, tensors, skeleton)
    weight = Weight(data, scale, next(iter(shifts), None), shape, group_size, packing, skeleton.stride())
    if reason := why_not_held(packing, weight.traits()):
        raise LayoutError(f"The {layout} layout cannot hold this weight: {reason}. {_REMEDY}")
    side = packing.scale_shape(shape[0], weight.groups()), scale.dtype
    for name, tensor, expected in zip(_NAMES, tensors, (packing.storage(*shape), side, side), strict=False):
        if (tensor.shape, tensor.dtype) != expected:
            raise LayoutError(
                f"{name}: expected shape {list(expected[0])} and dtype {expected[1]} for a {packing.key} weight of "
                f"shape {list(shape)}, found shape {list(tensor.shape)} and dtype {tensor.dtype}. {_REMEDY}"
            )
    return weight


def _group_size(packing: Packing, shape: torch.Size, scale: Tensor, given: int | None) -> int | None:
    """Return the group size as quanto has it, where None stands for one group in each row."""
    row = math.prod(shape[1:])
    groups = max(1, scale.numel() // (shape[0] * (2 if packing.interleaves_scales else 1)))
    is_lone_row = packing is packing.plain and len(scale.shape) > 0 and scale.shape[0] == 1
    size = given if given is not None else row if is_lone_row else row // groups
    if size < 1 or row % size or (not packing.codes.has_groups and size != row):
        raise LayoutError(f"A {packing.qtype} row of {row} values cannot be in groups of {size}. {_REMEDY}")
    return None if not packing.codes.has_groups or (size == row and given is None) else size
