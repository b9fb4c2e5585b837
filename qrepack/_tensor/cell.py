"""The cell that holds a quantized tensor's state, and the writes that replace it.

Note [One state per weight]
A `Weight` never changes. A tensor holds a `Cell` with the current one, and `detach`, `.data` and views share that
cell. A write puts a new `Weight` into it, so every alias sees the write, while a state dict or an autograd graph
keeps the bytes that it took. `tensor.data = value` gives the tensor another cell, and its aliases keep the old one.
"""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .._errors import LayoutError, QRepackError, warn
from .._matmul.layout_choice import packing_for
from .._matmul.shortcut import Shortcut
from .._matmul.table import why_not_run
from .._runtime.scoped import set_to
from .._runtime.torch_private import inference
from .._weight.capabilities import describe
from .._weight.packings import why_not_held
from .._weight.quantizing import surviving_share, with_values
from .._weight.updating import closest_update, exact_values, updated
from .._weight.weight import RemoteTensor, Weight
from .attributes import attributes_of, plain_side, read_stock, why_stock_is_unreadable, with_attribute

CANNOT_BE_TRAINED = (
    "A quantized weight cannot be trained, because rounding erases most of each step. Train adapters instead, as with "
    "peft.get_peft_model. Or call requires_grad_(False) on the quantized weights to train the others, or "
    'qrepack.widen(model, "float") to train them all.'
)
_LEAST_SURVIVAL = 0.5
_LEAST_SURVIVAL_OF_SUM = 0.9
# Before 2.13, torch does not recompile a graph when the tensors inside a weight change their form.
_LACKS_GUARDS = torch.__version__ < "2.13"
_keeps_updates = ContextVar("qrepack_keeps_updates", default=False)


class Cell:
    def __init__(self, weight: Weight) -> None:
        self._weight = weight
        self._attributes: dict[str, Any] | None = None  # quanto's attributes are derived when someone first asks.
        # This becomes a weak reference to the views' mirror. See Note [Views].
        self.mirror: Callable[[], Any] = lambda: None
        self.shortcut: tuple[Shortcut, list[Tensor]] | None = None  # It comes with the weight's tensors.
        self.is_compiled = False
        self.is_shard = False  # FSDP2's processes must all keep the same qtype.
        # This is set once a caller holds `_scale`, `_data` or another inner tensor, and so could write to it unnoticed.
        self.has_lent_tensors = False
        # This is set once a caller has read the weight's gradient, until it is cleared. A write is then a step.
        self.has_gradient = False

    @property
    def weight(self) -> Weight:
        # mmgp replaces the codes by assigning `_data._data`. No setter of qrepack's sees that, so each read of the
        # weight looks for it.
        if self._attributes is not None:
            data = vars(self._attributes["_data"]).get("_data", self._weight.data)
            if data is not self._weight.data:
                self._weight = replace(self._weight, data=data)
        return self._weight

    @weight.setter
    def weight(self, weight: Weight) -> None:
        old, attributes = self.weight, self._attributes
        self.forget_graphs_unless_like(weight)
        self._weight, self._attributes, self.shortcut = weight, None, None
        if attributes is not None and weight.data is old.data and weight.packing is old.packing:
            self._attributes = attributes_of(weight) | {"_data": attributes["_data"]}

    def attribute(self, name: str) -> Any:
        """Derive one of quanto's attributes from the weight."""
        weight = self.weight
        if name in ("_scale", "_shift") and weight.packing.interleaves_scales:
            return plain_side(weight, name)
        self._attributes = self._attributes or attributes_of(weight)
        if name not in self._attributes:
            raise AttributeError(name)
        if isinstance(self._attributes[name], Tensor):
            self.has_lent_tensors, self.shortcut = True, None
        return self._attributes[name]

    def set_attribute(self, name: str, value: object) -> None:
        if isinstance(value, Tensor) and isinstance(self.weight.data, RemoteTensor):
            raise LayoutError(f"An offloaded weight cannot take another {name}. Call `remove()` on the handle first.")
        self.weight = with_attribute(self.weight, name, value)
        self.has_lent_tensors |= isinstance(value, Tensor)

    def forget_graphs_unless_like(self, new: Weight) -> None:
        """Drop the compiled graphs if they hold this weight, and torch would not notice that its layout changes."""
        old = self.weight
        forms = [(weight.packing, weight.group_size, len(weight.tensors())) for weight in (old, new)]
        is_reformed = forms[0] != forms[1]
        if _LACKS_GUARDS and self.is_compiled and is_reformed and old.device == new.device:
            warn("A compiled weight changed its layout, so every graph will be compiled again. torch 2.13 avoids that.")
            torch.compiler.reset()

    def write_values(self, values: Tensor, measure: bool = True) -> None:
        """Quantize values of the weight's shape into the cell. With `measure`, warn if rounding erases the change."""
        with inference(False), torch.no_grad():
            old = self.weight
            self.store(self.quantized(values.to(old.device), old.dtype, measure))

    def write_sum(self, values: Tensor) -> None:
        """Write the weight's values plus an update, as a merge by hand does. See Note [Keeping an update].

        If the weight's own grid would lose part of the update, it is rounded as in a merge, and may become qint8.
        """
        old = self.weight
        if self.has_gradient or _keeps_updates.get() or values.is_meta or old.data.is_meta:
            self.write_values(values)
            return
        with inference(False), torch.no_grad():
            values = values.to(old.device)
            before = old.dequantize()
            new = with_values(old, values.to(old.dtype), before)
            if surviving_share(before, values, new.dequantize()) < _LEAST_SURVIVAL_OF_SUM:
                new = closest_update(old, exact_values(old) + (values.float() - before))
            if self.is_shard and new.qtype != old.qtype:
                raise LayoutError(f"A sharded {old.qtype} weight would lose this change. Add it before `fully_shard`.")
            self.store(_in_layout_of(old, new, old.device))
        if new.packing.bits > old.packing.bits:
            warn(f"An addition turns a {old.qtype} weight into qint8, because its own codes would lose the change.")

    def quantized(self, values: Tensor, dtype: torch.dtype, measure: bool = True) -> Weight:
        """Cast values to `dtype`, and quantize them with the weight's scheme.

        With `measure`, check that at least half of the change survives the cast and the quantizing.
        """
        old = self.weight
        if _keeps_updates.get() and not (values.is_meta or old.data.is_meta):
            return _in_layout_of(old, updated(old, values, dtype), values.device)
        before = old.dequantize() if (old.device, old.dtype) == (values.device, dtype) else None
        new = _in_layout_of(old, with_values(old, values.to(dtype), before), values.device)
        if measure and before is not None and not values.is_meta:
            share = surviving_share(before, values, new.dequantize())
            if share < _LEAST_SURVIVAL and self.has_gradient:
                raise QRepackError(CANNOT_BE_TRAINED)
            if share < _LEAST_SURVIVAL:
                _warn_of_erased_change(old, share)
        return new

    def write_weight(self, new: Weight) -> None:
        """Copy another quantized weight into the cell, which keeps its dtype and device."""
        old = self.weight
        check_shape(old, new.shape)
        with inference(False):
            new = replace(new.cast(old.dtype), stride=old.stride, activation_qtype=old.activation_qtype)
            self.store(_in_layout_of(old, new, old.device, copy=True))

    def store(self, new: Weight) -> None:
        """Take a weight as it is, or copy it into the place of an offloaded one."""
        self.weight = in_place_of(self.weight, new) if isinstance(self.weight.data, RemoteTensor) else new


def keeping_updates() -> AbstractContextManager[None]:
    """Have each write of floats in this thread make its weight qint8. See Note [Keeping an update]."""
    return set_to(_keeps_updates, True)


def cell_of(tensor: object) -> Cell | None:
    """Return the cell of a weight that qrepack built, and None for anything else."""
    return getattr(tensor, "_cell", None)


def why_unreadable(tensor: object) -> str | None:
    """Say why `weight_of` would refuse a tensor, or return None."""
    return None if cell_of(tensor) else why_stock_is_unreadable(tensor)


def weight_of(tensor: object) -> Weight:
    """Return the weight inside a quantized tensor, whoever built it."""
    return cell.weight if (cell := cell_of(tensor)) else read_stock(tensor)


def is_offloaded(tensor: object) -> bool:
    """Tell whether `qrepack.offload` holds a tensor, quantized or not."""
    return isinstance(cell.weight.data if (cell := cell_of(tensor)) else tensor, RemoteTensor)


def check_shape(weight: Weight, shape: torch.Size) -> None:
    if shape != weight.shape:
        raise LayoutError(
            f"A quantized weight of shape {list(weight.shape)} cannot take values of shape {list(shape)}. "
            "Quantize them, and assign the module a new Parameter."
        )


def _warn_of_erased_change(weight: Weight, share: float) -> None:
    # The share is rounded up to a tenth, so that many layers give the same text and Python shows it once.
    warn(
        f"Under {max(1, math.ceil(share * 10))}0% of a change to a {weight.qtype} weight survives its rounding. "
        'Add the change in place, as in `weight.data += change`, or first call qrepack.widen(model, "float").'
    )


def _in_layout_of(old: Weight, new: Weight, device: torch.device, copy: bool = False) -> Weight:
    """Bring `new` to the device. It gets the layout of `old` if `old` is on that device and the layout can run it."""
    packing, traits = old.packing, new.traits()
    is_kept = (old.device, old.traits()) == (device, traits)
    if not is_kept and packing is not packing.plain and (old.device, old.qtype) == (device, new.qtype):
        is_kept = not (why_not_held(packing, traits) or why_not_run(packing, traits, describe(device)))
    return new.converted(packing if is_kept else packing_for(new, device), device, copy)


def in_place_of(old: Weight, new: Weight) -> Weight:
    """Put `new` where the offloaded weight `old` has its bytes. That place has a fixed size and layout."""
    if (old.traits(), old.device) == (new.traits(), new.device):
        new = new.converted(old.packing, new.device).with_plain_shift()
    forms = [(w.packing, w.device, [(part.shape, part.dtype) for part in w.tensors()]) for w in (old, new)]
    if forms[0] != forms[1]:
        raise LayoutError(f"An offloaded weight, {old}, cannot become {new}. Call `remove()` on the handle first.")
    places: list[Any] = old.tensors()
    return new.with_tensors(place.replaced_by(part) for place, part in zip(places, new.tensors(), strict=True))
