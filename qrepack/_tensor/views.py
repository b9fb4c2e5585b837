"""Runs the operators that have no quantized form on the dequantized weight, views and writes included.

Note [Views]
All views of a weight look into one dequantized copy, its mirror, so they overlap as a dense tensor's views do. Every
operator on a view comes here. The mirror is refreshed before the operator if the weight may have changed, and quantized
back into the cell after an operator that wrote to it.
"""

import threading
import weakref
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from optimum.quanto import QTensor, WeightQBytesTensor
from torch import Tensor, nn

from .._errors import LayoutError
from .._runtime import torch_private
from .._runtime.torch_private import (
    Arguments,
    Keywords,
    Operator,
    inference,
    is_traced,
    map_arguments,
    storage_id,
    wrapper_tensor,
)
from .._weight.weight import Weight
from .attributes import QUANTIZED_WEIGHTS
from .cell import Cell, cell_of, check_shape

aten = torch.ops.aten
_ADDITIONS = (aten.add_, aten.sub_, aten.addmm_, aten.addr_, aten.addcmul_, aten._foreach_add_, aten._foreach_sub_)
_UNDECLARED_VIEWS = (aten.unsafe_split, aten.unsafe_split_with_sizes, aten._unsafe_view)
# A write reads and replaces the whole weight, so two threads that wrote to different rows would lose one of them.
_write_lock = threading.RLock()


class _Mirror:
    """The dequantized values that the views of one weight share.

    The mirror of a stock weight has no cell, and is never refreshed. `shown` is the `Weight` that the values come from.
    """

    def __init__(self, values: Tensor, stride: Sequence[int], cell: Cell | None = None) -> None:
        # The values need the strides that the weight reports, because torch computes its views from those.
        if values.stride() != stride:
            values = values.new_empty_strided(values.shape, stride).copy_(values)
        self.values, self.cell = values, cell
        self.shown: Weight | None = cell.weight if cell else None

    @staticmethod
    def of(cell: Cell) -> "_Mirror":
        if (mirror := cell.mirror()) is None:
            mirror = _Mirror(cell.weight.dequantize(), cell.weight.stride, cell)
            cell.mirror = weakref.ref(mirror)
        return mirror  # type: ignore[no-any-return]

    def refresh(self) -> None:
        with _write_lock:
            if self.cell is not None and (self.cell.weight is not self.shown or self.cell.has_lent_tensors):
                self.values.copy_((weight := self.cell.weight).dequantize())
                self.shown = weight


class WeightView(Tensor):
    """A view of a quantized weight. It reads and writes like a view of a dense one."""

    _mirror: _Mirror
    _dense: Tensor
    _is_writable: bool
    __torch_function__ = torch_private.NO_TORCH_FUNCTION

    @staticmethod
    def over(values: Tensor, mirror: _Mirror, is_writable: bool) -> "WeightView":
        # The view must really hold the mirror's memory, because `dense.data = view` takes a tensor's memory without
        # calling any of its methods.
        view: WeightView = torch_private.subclass_over(WeightView, values)
        view._dense, view._mirror, view._is_writable = values, mirror, is_writable
        return view

    @staticmethod
    def of(tensor: QTensor) -> "WeightView":
        """Return a view of the whole of a quantized tensor."""
        if isinstance(tensor, WeightView):
            return tensor
        with _write_lock, inference(False), torch.no_grad():
            if isinstance(tensor, Transposed):
                mirror = _Mirror.of(tensor._base_cell)
                return WeightView.over(mirror.values.t(), mirror, False)
            cell = cell_of(tensor)
            mirror = _Mirror.of(cell) if cell else _Mirror(tensor.dequantize(), tensor.stride())
            return WeightView.over(mirror.values.detach(), mirror, cell is not None)

    def current(self) -> Tensor:
        """Return the view's part of the mirror, up to date."""
        self._mirror.refresh()
        return self._dense

    @classmethod
    def __torch_dispatch__(cls, op: Operator, types: object, args: Arguments, kwargs: Keywords | None = None) -> Any:  # type: ignore[override]
        return run_on_values(op, args, kwargs or {})

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        """Stop being a view, as in torch, unless this is the last step of `view.data += change`."""
        if not (isinstance(value, WeightView) and value._dense.is_set_to(self._dense)):
            value = value.detach().clone() if isinstance(value, WeightView) else value.detach()
            value = nn.Parameter(value, False) if isinstance(self, nn.Parameter) else value
            torch_private.rebind_with_class(self, value, ("_mirror", "_dense", "_is_writable"))

    def numpy(self, *, force: bool = False) -> Any:
        return read_only_array(self.current())

    def tolist(self) -> Any:
        return self.current().tolist()

    def data_ptr(self) -> int:
        return self.current().data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return self.current().untyped_storage()

    def __repr__(self, **_: object) -> str:  # type: ignore[override]
        return repr(self.current())

    def __format__(self, specification: str) -> str:
        return format(self.current(), specification)

    def __reduce_ex__(self, protocol: object) -> Any:
        return self.__deepcopy__({}).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: object) -> Tensor:
        copy = self.current().clone()
        return nn.Parameter(copy, self.requires_grad) if isinstance(self, nn.Parameter) else copy

    def apply_(self, *args: object, **kwargs: object) -> Any:
        raise LayoutError(
            "This needs floats in memory, which a quantized weight lacks. `dequantize()` or `clone()` it."
        )

    map_ = map2_ = __dlpack__ = apply_


class TracedView(Tensor):
    """A view that compiled code takes of a weight. It is a copy, so a write to it raises rather than get lost."""

    copy: Tensor
    __torch_function__ = torch_private.NO_TORCH_FUNCTION

    @staticmethod
    def over(values: Tensor) -> "TracedView":
        view: TracedView = wrapper_tensor(
            TracedView, values.shape, values.stride(), values.dtype, values.device, int(values.storage_offset())
        )
        view.copy = values
        return view

    @classmethod
    def __torch_dispatch__(cls, op: Operator, types: object, args: Arguments, kwargs: Keywords | None = None) -> Any:  # type: ignore[override]
        if any(isinstance(tensor, TracedView) for tensor in torch_private.written_by(op, args, kwargs or {})):
            raise LayoutError(f"Compiled code cannot write through a view of a quantized weight ({op}). Do it outside.")
        args, kwargs = map_arguments(lambda view: view.copy, TracedView, (args, kwargs or {}))
        result = op(*args, **kwargs)
        return map_arguments(TracedView.over, Tensor, result) if op.is_view else result

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["copy"], None

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], *_: object) -> Tensor:
        return TracedView.over(inner["copy"])

    def __repr__(self, **_: object) -> str:  # type: ignore[override]
        return repr(self.copy)


class Transposed(WeightQBytesTensor):
    """The transpose of a plain 8-bit weight. It stays quantized, so that quanto can multiply with its codes."""

    _base_cell: Cell
    __torch_function__ = torch_private.NO_TORCH_FUNCTION

    @staticmethod
    def of(cell: Cell, is_inference: bool) -> "Transposed":
        weight = cell.weight
        with inference(is_inference):
            tensor: Transposed = wrapper_tensor(
                Transposed, weight.shape[::-1], weight.stride[::-1], weight.dtype, weight.device
            )
        tensor._base_cell = cell
        return tensor

    def __getattr__(self, name: str) -> Any:
        if name not in ("_data", "_scale", "_axis", "_qtype", "activation_qtype"):
            raise AttributeError(name)
        if not self._base_cell.weight.packing.is_unpacked:
            raise LayoutError("The weight has got another qtype since it was transposed. Transpose it again.")
        value = self._base_cell.attribute(name)
        return value.t() if isinstance(value, Tensor) else -1 if name == "_axis" and value == 0 else value

    @classmethod
    def __torch_dispatch__(cls, op: Operator, types: object, args: Arguments, kwargs: Keywords | None = None) -> Any:
        if op is aten.detach.default:
            return Transposed.of(args[0]._base_cell, args[0].is_inference())
        return run_on_values(op, args, kwargs or {})

    def tolist(self) -> Any:
        return self.dequantize().tolist()

    def weight_qbytes_tensor(self) -> Any:
        parts = self._data, self._scale, self.activation_qtype
        return WeightQBytesTensor(self._qtype, self._axis, self.shape, self.stride(), *parts)

    def __reduce_ex__(self, protocol: object) -> Any:
        return self.weight_qbytes_tensor().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: object) -> Any:
        return self.detach().clone()


def read_only_array(values: Tensor) -> object:
    """Convert to numpy so that a write, which could not reach the weight, raises."""
    array = values.cpu().numpy()
    array.flags.writeable = False
    return array


def values_of(tensor: Tensor) -> Tensor:
    """Return the dense values of any tensor, for reading."""
    if isinstance(tensor, WeightView):
        return tensor.current()
    return tensor.dequantize() if isinstance(tensor, QTensor) else tensor


def run_on_values(op: Operator, args: Arguments, kwargs: Keywords) -> object:
    """Run an operator on dense values. Its views stay tied to their weight, and its writes take effect or raise."""
    if torch_private.is_composite(op):
        return torch_private.decomposed(op, args, kwargs)
    written = [t for t in torch_private.written_by(op, args, kwargs) if isinstance(t, (*QUANTIZED_WEIGHTS, WeightView))]
    with _write_lock if written else nullcontext():
        if written and op.overloadpacket in (aten.add_, aten.sub_) and (cell := cell_of(args[0])):
            return _add(op, cell, args, kwargs)
        return _run_on_mirrors(op, args, kwargs, written)


def _run_on_mirrors(op: Operator, args: Arguments, kwargs: Keywords, written: list[Tensor]) -> object:
    is_view = op.is_view or op.overloadpacket in _UNDECLARED_VIEWS
    viewed = [args[0]] if is_view and isinstance(args[0], QUANTIZED_WEIGHTS) and not is_traced(args[0]) else []
    views = {id(tensor): WeightView.of(tensor) for tensor in (*written, *viewed)}
    if written and (torch.Tag.inplace_view in op.tags or not all(view._is_writable for view in views.values())):
        raise LayoutError(
            f"{op} cannot write to this quantized weight. Write to the module's `weight`, or to a dequantized copy."
        )

    def unwrap(tensor: Tensor) -> Tensor:
        view = views.setdefault(id(tensor), tensor) if isinstance(tensor, WeightView) else views.get(id(tensor))
        # An alias is passed, so that an operator that resizes its `out` leaves the view's own shape alone.
        return values_of(tensor) if view is None else dense.setdefault(id(tensor), view.current().detach())

    def rewrap(output: Tensor) -> Tensor:
        if original := [tensor for tensor in written if dense[id(tensor)] is output]:
            return original[0]
        for view in views.values():
            if type(output) is Tensor and storage_id(output) == storage_id(view._dense):
                with inference(False):  # torch refuses an inference tensor as a view of a normal one.
                    return WeightView.over(output, view._mirror, view._is_writable)
        return output

    dense: dict[int, Tensor] = {}
    dense_args, dense_kwargs = map_arguments(unwrap, (QTensor, WeightView), (args, kwargs))
    mirrors = dict.fromkeys(views[id(tensor)]._mirror for tensor in written)
    for mirror in mirrors:
        # The mirror is marked as stale first, so that it is refreshed even if the operator fails half way.
        mirror.shown = None
    result = op(*dense_args, **dense_kwargs)
    if resized := [dense[id(tensor)].shape for tensor in written if dense[id(tensor)].shape != tensor.shape]:
        raise LayoutError(f"{op} cannot resize a quantized weight to the shape {list(resized[0])}. Pass another `out`.")
    for mirror in mirrors:
        assert mirror.cell is not None
        write = mirror.cell.write_sum if op.overloadpacket in _ADDITIONS else mirror.cell.write_values
        write(mirror.values)
    if is_view and not views and isinstance(args[0], QUANTIZED_WEIGHTS):
        return map_arguments(TracedView.over, Tensor, result)
    return map_arguments(rewrap, Tensor, result) if views else result


def _add(op: Operator, cell: Cell, args: Arguments, kwargs: Keywords) -> object:
    """Add to or subtract from a whole weight, in float32, since a 16-bit dtype would erase a small change."""
    values = cell.weight.dequantize()
    values = values.to(torch.promote_types(values.dtype, torch.float32))
    op(values, *map_arguments(values_of, Tensor, args[1:]), **kwargs)
    check_shape(cell.weight, values.shape)
    cell.write_sum(values)
    return args[0]
