"""Views of a quantized weight. They are views of its dequantized values, and pass writes back to it."""

from dataclasses import dataclass
from typing import Any

import torch
from optimum.quanto import QTensor, WeightQBytesTensor
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from .._core.weight import Weight
from .._errors import LayoutError
from .fields import assemble, fields_in, read
from .tensors import FUNCTIONS, Repackable, alias, call_operator, handles, inference, is_traced
from .writes import refuse_write, write_values

_VIEW_NAMES = """
    __getitem__ adjoint as_strided broadcast_to chunk diagonal dsplit expand expand_as flatten hsplit moveaxis movedim
    narrow permute ravel reshape reshape_as select split split_with_sizes squeeze swapaxes swapdims t tensor_split
    transpose unbind unflatten unfold unsafe_chunk unsafe_split unsqueeze view view_as vsplit
"""
VIEW_FUNCTIONS = (
    *(getattr(owner, name) for name in _VIEW_NAMES.split() for owner in (Tensor, torch) if hasattr(owner, name)),
    *(getattr(Tensor, name).__get__ for name in ("T", "mT", "H", "mH")),
)
# These write through views of their own, which no operator shows.
WRITES_THROUGH_A_VIEW = (Tensor.__setitem__, Tensor.fill_diagonal_)


@dataclass
class _Origin:
    values: Tensor
    weight: Any  # None if it cannot be written to.
    write: Any  # The weight's latest when `values` last matched it.

    def write_back(self, func: Any) -> None:
        if self.weight is None:
            raise refuse_write(getattr(func, "__name__", func))
        if self.weight._fields.get("_write") is not self.write:
            raise LayoutError("The quantized weight has changed since this view of it was taken. Take the view again.")
        write_values(self.weight, self.values)
        self.write = self.weight._fields["_write"]
        self.values.data.copy_(read(self.weight, Weight).dequantize())

    def wrap(self, result: Tensor) -> Tensor:
        is_dense = type(result) is Tensor and result.layout == torch.strided
        if not is_dense or result.untyped_storage()._cdata != self.values.untyped_storage()._cdata:
            return result
        view = result.as_subclass(WeightView)
        view._origin = self
        return view


class WeightView(Tensor):
    _origin: _Origin

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if func in (Tensor.__deepcopy__, Tensor.__reduce_ex__, Tensor.__repr__):
                return func(args[0].detach().clone(), *args[1:])
            if func in (Tensor.numpy, Tensor.__array__):
                array = func(*args, **kwargs or {})
                array.flags.writeable = False
                return array
        return _call_on_values(func, args, kwargs or {})


def _call_on_values(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    views = [view for view in tree_leaves((args, kwargs)) if isinstance(view, WeightView)]
    with torch._C.DisableTorchFunctionSubclass():
        versions = [view._version for view in views]
        result = func(*args, **kwargs)
        for view, version in zip(views, versions, strict=True):
            if view._version != version:
                view._origin.write_back(func)
            result = tree_map_only(Tensor, view._origin.wrap, result)
    return result


def _whole_view(tensor: Any) -> Tensor:
    with inference(False):
        values = tensor.dequantize()
        weight = alias(tensor) if isinstance(tensor, Repackable) else None
        return _Origin(values.detach(), weight, fields_in(tensor).get("_write")).wrap(values)


@handles(FUNCTIONS, *VIEW_FUNCTIONS, *WRITES_THROUGH_A_VIEW)
def view_of(func: Any, tensor: Any = None, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(tensor, QTensor) or is_traced(tensor):
        return NotImplemented
    if func in WRITES_THROUGH_A_VIEW and tensor.requires_grad and torch.is_grad_enabled():
        raise RuntimeError("A weight that requires grad is written to in place. Do it under torch.no_grad().")
    if func in (Tensor.t, torch.t) and _has_quantized_transpose(tensor):
        return _Transpose.apply(tensor)
    result = func(_whole_view(tensor), *args, **kwargs)
    return tensor if func is Tensor.fill_diagonal_ else result


def _has_quantized_transpose(tensor: Any) -> bool:
    return bool(tensor._qtype.bits == 8 and tensor.ndim == 2 and tensor._data.dtype == tensor._qtype.dtype)


class _Transpose(torch.autograd.Function):
    """quanto keeps the transpose of an 8-bit weight quantized, and multiplies quantized activations with it."""

    @staticmethod
    def forward(ctx: Any, tensor: Any) -> Any:
        fields = {
            "_data": tensor._data.t(),
            "_scale": tensor._scale.t(),
            "_axis": {0: -1, -1: 0}.get(tensor._axis),
            "_qtype": tensor._qtype,
            "activation_qtype": tensor.activation_qtype,
        }
        return assemble(
            ReadOnlyQBytesTensor, tensor.shape[::-1], tensor.stride()[::-1], tensor.dtype, tensor.device, **fields
        )

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        return gradients[0].t()


class ReadOnlyQBytesTensor(WeightQBytesTensor):
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return read_only_function(WeightQBytesTensor.__torch_function__, func, types, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op._schema.is_mutable:
            return call_operator(op, args, kwargs or {})
        result = WeightQBytesTensor.__torch_dispatch__(op, types, args, kwargs)
        if op is torch.ops.aten.detach.default:
            result.__class__ = cls
        return result

    def weight_qbytes_tensor(self) -> Any:
        return assemble(WeightQBytesTensor, self.shape, self.stride(), self.dtype, self.device, **vars(self))


def read_only_function(stock: Any, func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """`__torch_function__` for a weight that has no `PackedWeight`, so that writes through its views raise."""
    is_view = not torch.compiler.is_dynamo_compiling() and FUNCTIONS.get(func) is view_of
    result = view_of(func, *args, **kwargs) if is_view else NotImplemented
    return stock(func, types, args, kwargs) if result is NotImplemented else result
