"""Writes to a quantized weight. Each takes effect or raises. See Note [Shared fields]."""

import math
import sys
from dataclasses import replace
from typing import Any

import torch
from optimum.quanto import QTensor
from torch import Tensor
from torch.utils._pytree import tree_map_only

from .._core.choice import why_not_held, why_not_run
from .._core.devices import describe
from .._core.quantize import surviving_share, with_values
from .._core.rebind import rebind
from .._core.streamed import Streamed, written_by
from .._core.weight import Weight
from .._errors import LayoutError, warn
from .cell import INNER_TENSORS, QUANTIZED_WEIGHTS, Fields, fields_of, format_of, read, why_unreadable
from .offloaded import is_streamed
from .stored import SCALE_DTYPES
from .tensor import FUNCTIONS, OPERATORS, WRITE, Repackable, adopt, alias, build, class_for, handles, inference

aten = torch.ops.aten
_ADDITIONS = (aten.add_, aten.sub_)
_LEAST_SURVIVAL = 0.5
_LACKS_GUARDS = torch.__version__ < "2.13"


def _like(old: Weight, new: Weight, device: torch.device, copy: bool = False) -> Weight:
    """`new` on the device, in the layout of `old` if that was there and can run it."""
    format, traits = old.format, new.traits()
    is_kept = (old.device, old.traits()) == (device, traits)
    if not is_kept and format is not format.plain and (old.device, old.qtype) == (device, new.qtype):
        is_kept = not (why_not_held(format, traits) or why_not_run(format, traits, describe(device)))
    return new.converted(format if is_kept else new.format_for(device), device, copy)


def _overwritten(old: Weight, new: Weight) -> Weight:
    """An offloaded weight has a fixed place on the host."""
    forms = [(w.format, w.device, [(part.shape, part.dtype) for part in w.tensors()]) for w in (old, new)]
    if forms[0] != forms[1]:
        raise LayoutError(f"An offloaded weight, {old}, cannot become {new}. Call `remove()` on the handle first.")
    targets: list[Any] = old.tensors()
    return new.with_tensors(target.succeeded_by(source) for target, source in zip(targets, new.tensors(), strict=True))


def _forget_graphs_if_reformed(old: Fields, new: Fields) -> None:
    """torch 2.6 goes on running a graph that was compiled for other inner tensors. 2.13 notices by itself."""
    forms = [(fields.get("_format"), fields.keys() & INNER_TENSORS) for fields in (old, new)]
    if (
        _LACKS_GUARDS
        and forms[0] != forms[1]
        and old["_data"].device == new["_data"].device
        and "torch._dynamo" in sys.modules
    ):
        torch.compiler.reset()


def rebind_weight(tensor: Any, value: Any) -> None:
    """Makes the tensor an alias of the value."""
    _forget_graphs_if_reformed(tensor._fields, value._fields)
    rebind(tensor, alias(value))
    tensor._fields, tensor.__class__ = value._fields, class_for(format_of(value._fields))


def _store(tensor: Any, weight: Weight) -> None:
    """The weight has the tensor's shape, dtype and device."""
    if isinstance((old := read(tensor, Weight)).data, Streamed):
        weight = _overwritten(old, weight)
    fields = fields_of(weight) | {"_write": object()}  # Views can tell by it that they are stale.
    _forget_graphs_if_reformed(tensor._fields, fields)
    tensor._fields.update(fields)
    for name in tensor._fields.keys() - fields.keys():
        del tensor._fields[name]
    tensor.__class__ = class_for(weight.format)


def _check_shape(tensor: Any, shape: torch.Size) -> None:
    if shape != tensor.shape:
        raise LayoutError(
            f"A quantized weight of shape {list(tensor.shape)} cannot take values of shape {list(shape)}. "
            "Quantize them, and assign the module a new Parameter."
        )


def _quantized_into(old: Weight, values: Tensor, before: Tensor | None, dtype: torch.dtype, measure: bool) -> Weight:
    """`values` may be more precise than `dtype`, which shows what that rounding loses too."""
    new = _like(old, with_values(old, values.to(dtype), before), values.device)
    if measure and before is not None and not values.is_meta:
        share = surviving_share(before, values, new.dequantize())
        if share < _LEAST_SURVIVAL:  # In steps, so that Python shows one warning for many layers.
            wider = '"qint8" or "float"' if old.format.bits < 8 else '"float"'
            warn(
                f"Under {max(1, math.ceil(share * 10))}0% of a change to a {old.qtype} weight survives its rounding. "
                f"If this merges an adapter, leave it unmerged, or first call qrepack.widen(model, {wider})."
            )
    return new


def write_values(tensor: Any, values: Tensor, before: Tensor | None = None, measure: bool = True) -> None:
    """Quantizes values of the tensor's shape into it. `before` is its dequantized form, if that is at hand."""
    with inference(False), torch.no_grad():
        old = read(tensor, Weight)
        before = old.dequantize() if before is None else before
        _store(tensor, _quantized_into(old, values.to(old.device), before, old.dtype, measure))


def write_weight(tensor: Any, new: Weight) -> None:
    """Copies a weight into the tensor, which keeps its dtype and device."""
    _check_shape(tensor, new.shape)
    with inference(False):
        old = read(tensor, Weight)
        new = replace(new.cast(old.dtype), stride=old.stride, activation_qtype=old.activation_qtype)
        _store(tensor, _like(old, new, old.device, copy=True))


@handles(FUNCTIONS, Tensor.data.__get__)  # type: ignore[attr-defined]
def _get_data(func: Any, tensor: Any) -> Any:
    with inference(False):
        return alias(tensor)


@handles(FUNCTIONS, Tensor.data.__set__)  # type: ignore[attr-defined]
def set_data(func: Any, tensor: Any, value: Any) -> None:
    """As in torch, the tensor takes the value's dtype and device, and its earlier aliases keep what they had."""
    if not isinstance(value, Tensor):
        raise TypeError(f"A weight's data must be a tensor, not a {type(value).__name__}.")
    _check_shape(tensor, value.shape)
    with inference(False), torch.no_grad():
        adopt(value)
        if not isinstance(value, Repackable):
            old, values = read(tensor, Weight), value.dequantize() if isinstance(value, QTensor) else value.detach()
            dtype = values.dtype if values.dtype in SCALE_DTYPES else old.dtype
            before = old.dequantize() if (old.device, old.dtype) == (values.device, dtype) else None
            value = build(_quantized_into(old, values, before, dtype, measure=True))
        if value._fields is tensor._fields:
            tensor.__class__ = class_for(format_of(tensor._fields))
        elif is_streamed(tensor):
            rebind_weight(tensor, build(_overwritten(read(tensor, Weight), read(value, Weight))))
        else:
            rebind_weight(tensor, value)


@handles(OPERATORS, aten.copy_)
def _copy(op: Any, target: Any, source: Any, non_blocking: bool = False) -> Any:
    if not isinstance(target, QUANTIZED_WEIGHTS):
        return NotImplemented
    if isinstance(target, Repackable) and not why_unreadable(source):
        write_weight(target, read(source, Weight))
        return target
    return _write(op, target, source)


def refuse_write(what: object) -> LayoutError:
    return LayoutError(
        f"{what} cannot write to this quantized weight. Write to the module's `weight`, or to a dequantized copy."
    )


@handles(OPERATORS, WRITE)
def _write(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs the operator on the dequantized weights, and quantizes the results."""
    targets = [tensor for tensor in written_by(op, args, kwargs) if isinstance(tensor, QUANTIZED_WEIGHTS)]
    if not targets:
        return NotImplemented
    if torch.Tag.inplace_view in op.tags or not all(isinstance(target, Repackable) for target in targets):
        raise refuse_write(op)
    before = {id(target): read(target, Weight).dequantize() for target in targets}
    is_addition = op.overloadpacket in _ADDITIONS
    after = {
        key: values.to(torch.promote_types(values.dtype, torch.float32) if is_addition else values.dtype, copy=True)
        for key, values in before.items()
    }
    dense_args, dense_kwargs = tree_map_only(
        QTensor, lambda tensor: after[id(tensor)] if id(tensor) in after else tensor.dequantize(), (args, kwargs)
    )
    result = op(*dense_args, **dense_kwargs)
    for target in targets:
        _check_shape(target, after[id(target)].shape)
        write_values(target, after[id(target)], before[id(target)])
    originals = {id(after[id(target)]): target for target in targets}
    return tree_map_only(Tensor, lambda tensor: originals.get(id(tensor), tensor), result)
