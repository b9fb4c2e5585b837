"""Operators without a quantized form run on the dequantized weight. Views of that pass writes back to the weight."""

import threading
from dataclasses import dataclass
from typing import Any

import torch
from optimum.quanto import QTensor, WeightQBytesTensor
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from .._core.weight import Weight
from .cell import QUANTIZED_WEIGHTS, assemble, fields_in, read
from .tensor import FUNCTIONS, OPERATORS, OTHER, Repackable, alias, call_operator, handles, inference, is_traced
from .writes import refuse_write, write_values

# These write through views of their own, which no operator shows.
WRITES_THROUGH_A_VIEW = (Tensor.__setitem__, Tensor.fill_diagonal_)


@dataclass
class _Origin:
    values: Tensor
    weight: Any  # None if it cannot be written to.
    write: Any  # The weight's latest when `values` last matched it.

    @staticmethod
    def of(tensor: Any) -> "_Origin":
        with inference(False), torch.no_grad():
            weight = alias(tensor) if isinstance(tensor, Repackable) else None
            return _Origin(tensor.dequantize(), weight, fields_in(tensor).get("_write"))

    def refresh(self) -> None:
        if self.weight is not None and (write := self.weight._fields.get("_write")) is not self.write:
            self.values.data.copy_(read(self.weight, Weight).dequantize())
            self.write = write

    def write_back(self, func: Any) -> None:
        if self.weight is None:
            raise refuse_write(getattr(func, "__name__", func))
        write_values(self.weight, self.values)

    def wrap(self, result: Tensor) -> Tensor:
        is_dense = type(result) is Tensor and result.layout == torch.strided and not result.is_inference()
        if not is_dense or result.untyped_storage()._cdata != self.values.untyped_storage()._cdata:
            return result
        view = result.as_subclass(WeightView)
        view._origin = self
        return view


class _Call(threading.local):
    origins: list[_Origin] | None = None  # The weights that the torch function now running has had dequantized.


_call = _Call()


@handles(FUNCTIONS, OTHER)
def call_guarded(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    origins: list[_Origin] = []
    outer, _call.origins = _call.origins, origins
    try:
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs)
            for origin in origins:
                result = tree_map_only(Tensor, origin.wrap, result)
    finally:
        _call.origins = outer
    return result


@handles(OPERATORS, OTHER)
def _on_values(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    origins, _call.origins = _call.origins, None

    def values_of(tensor: Any) -> Any:
        if origins is None or not isinstance(tensor, QUANTIZED_WEIGHTS) or tensor.is_inference() or is_traced(tensor):
            return tensor.dequantize()
        origins.append(_Origin.of(tensor))
        return origins[-1].values

    try:
        # torch refuses an inference tensor as a view of a normal one.
        with inference(args[0].is_inference() if op.is_view else torch.is_inference_mode_enabled()):
            dense_args, dense_kwargs = tree_map_only(QTensor, values_of, (args, kwargs))
            return op(*dense_args, **dense_kwargs)
    finally:
        _call.origins = origins


class WeightView(Tensor):
    _origin: _Origin

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        views = [view for view in tree_leaves((args, kwargs)) if isinstance(view, WeightView)]
        with torch._C.DisableTorchFunctionSubclass():
            for view in views:
                view._origin.refresh()
            if func in (Tensor.__deepcopy__, Tensor.__reduce_ex__, Tensor.__repr__):
                return func(args[0].detach().clone(), *args[1:])
            versions = [view._version for view in views]
            result = func(*args, **kwargs or {})
            if func in (Tensor.numpy, Tensor.__array__):
                result.flags.writeable = False
            for view, version in zip(views, versions, strict=True):
                if view._version != version:
                    view._origin.write_back(func)
                result = tree_map_only(Tensor, view._origin.wrap, result)
        return result


@handles(FUNCTIONS, *WRITES_THROUGH_A_VIEW)
def _write_through_a_view(func: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(tensor, QTensor):
        return NotImplemented
    if tensor.requires_grad and torch.is_grad_enabled():
        raise RuntimeError("A weight that requires grad is written to in place. Do it under torch.no_grad().")
    origin = _Origin.of(tensor)
    func(origin.values, *args, **kwargs)
    origin.write_back(func)
    return tensor if func is Tensor.fill_diagonal_ else None


@handles(FUNCTIONS, Tensor.t, torch.t)
def _transpose(func: Any, input: Any) -> Any:
    is_quantized = input._qtype.bits == 8 and input.ndim == 2 and input._data.dtype == input._qtype.dtype
    return _Transpose.apply(input) if is_quantized and not is_traced(input) else NotImplemented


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
        shape, stride = tensor.shape[::-1], tensor.stride()[::-1]
        return assemble(ReadOnlyQBytesTensor, shape, stride, tensor.dtype, tensor.device, **fields)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        return gradients[0].t()


class ReadOnlyQBytesTensor(WeightQBytesTensor):
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return read_only_function(WeightQBytesTensor.__torch_function__, func, types, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = read_only_operator(WeightQBytesTensor.__torch_dispatch__, op, types, args, kwargs or {})
        if op.is_view and type(result) is WeightQBytesTensor:
            result.__class__ = cls
        return result

    def weight_qbytes_tensor(self) -> Any:
        return assemble(WeightQBytesTensor, self.shape, self.stride(), self.dtype, self.device, **vars(self))


def read_only_function(stock: Any, func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """`__torch_function__` for one of quanto's own weights. A write through a view raises."""
    if torch.compiler.is_dynamo_compiling():
        return stock(func, types, args, kwargs)
    if func in WRITES_THROUGH_A_VIEW and isinstance(args[0], QTensor):
        raise refuse_write(func.__name__)
    is_quantos = func in (torch.nn.functional.linear, torch.equal)
    return stock(func, types, args, kwargs) if is_quantos else call_guarded(func, args, kwargs)


def read_only_operator(stock: Any, op: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """`__torch_dispatch__` for one of quanto's own weights. A write raises."""
    aten = torch.ops.aten
    if op.overloadpacket in (aten.to, aten._has_compatible_shallow_copy_type):  # Whole only in inference mode.
        return op.decompose(*args, **kwargs)
    if op.overloadpacket in (aten.detach, aten._to_copy) or (op is aten.t.default and args[0]._qtype.bits == 8):
        with inference(args[0].is_inference() if op.is_view else torch.is_inference_mode_enabled()):
            return stock(op, types, args, kwargs)
    return call_operator(op, args, kwargs) if op._schema.is_mutable else _on_values(op, args, kwargs)
