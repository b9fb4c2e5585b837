"""What `patch()` puts in place of quanto's methods.

A stock weight becomes one of qrepack's, in place, when a call reaches it that quanto gets wrong or does slowly. Weights
that qrepack cannot read keep quanto's code, except that writes to them raise.
"""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import optimum.quanto
import torch
from optimum.quanto import QTensor, WeightQBitsTensor, WeightQBytesTensor
from optimum.quanto.nn import QModuleMixin
from optimum.quanto.tensor.weights.awq import AWQWeightQBitsTensor
from optimum.quanto.tensor.weights.marlin import MarlinF8QBytesTensor, MarlinInt4WeightQBitsTensor
from optimum.quanto.tensor.weights.tinygemm import TinyGemmWeightQBitsTensor
from torch.nn import functional
from torch.utils._pytree import tree_leaves

from .._core.switch import optimizations_enabled
from .._model.module_methods import freeze, load_from_state_dict
from .._tensor.cell import QUANTIZED_WEIGHTS, why_unreadable
from .._tensor.equality import same_weight
from .._tensor.linear import traced_linear
from .._tensor.tensor import (
    FUNCTIONS,
    OPERATORS,
    Dequantize,
    Repackable,
    adopt,
    call_function,
    call_operator,
    is_traced,
    moved,
    optimized,
    stock_plain,
)
from .._tensor.views import ReadOnlyQBytesTensor, read_only_function, read_only_operator
from .overrides import Override

_Function = Callable[..., Any]
CREATE_PARAMETERS = {
    WeightQBitsTensor: "qtype axis group_size size stride data scale shift requires_grad",
    WeightQBytesTensor: "qtype axis size stride data scale activation_qtype requires_grad",
}
_TO_PLAIN = {
    TinyGemmWeightQBitsTensor: "weight_qbits_tensor",
    AWQWeightQBitsTensor: "weight_qbits_tensor",
    MarlinInt4WeightQBitsTensor: "weight_qbits_tensor",
    MarlinF8QBytesTensor: "weight_qbytes_tensor",
}
_LOAD_PARAMETERS = "self state_dict prefix local_metadata strict missing_keys unexpected_keys error_msgs"


def build_plain(cls: type, *args: Any, **kwargs: Any) -> Any:
    """What `create` gives when it chooses no kernel. Unlike `create`, the 8-bit class needs an activation qtype."""
    if cls is WeightQBytesTensor and len(args) < 7:
        kwargs = {"activation_qtype": None, **kwargs}
    return cls(*args, **kwargs)


def _create(cls: type, original: _Function) -> Any:
    @wraps(original)
    def create(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # An unfrozen module calls this in its forward.
            return original(*args, **kwargs)
        plain = build_plain(cls, *args, **kwargs)
        if why_unreadable(plain):
            return original(*args, **kwargs) if optimizations_enabled() else plain
        return moved(plain, plain.device).requires_grad_(plain.requires_grad)

    return staticmethod(create)


def _if_readable(fast: _Function) -> Callable[[_Function], _Function]:
    def make(original: _Function) -> _Function:
        @wraps(original)
        def method(self: Any) -> Any:
            return original(self) if why_unreadable(self) else fast(self)

        return method

    return make


def _adopt_all(args: Any, kwargs: Any) -> bool:
    """Whether every quantized weight among the arguments is qrepack's now."""
    weights = [value for value in tree_leaves((args, kwargs)) if isinstance(value, QUANTIZED_WEIGHTS)]
    for weight in weights:
        if not isinstance(weight, ReadOnlyQBytesTensor):
            adopt(weight)
    return all(isinstance(weight, Repackable) for weight in weights)


def _function(original: _Function) -> Any:
    @wraps(original)
    def method(cls: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return original(cls, func, types, args, kwargs)
        if func is functional.linear and len(args) > 1 and is_traced(args[0]) and not why_unreadable(args[1]):
            output = traced_linear(*args, **kwargs or {})
            return original(cls, func, types, args, kwargs) if output is NotImplemented else output
        # Pickles of qrepack's weights hold stock plain ones.
        is_portable = func is torch.Tensor.__reduce_ex__ and cls in QUANTIZED_WEIGHTS
        # Libraries look at a Parameter before they call its class.
        is_wanted = func in FUNCTIONS or (args and isinstance(args[0], torch.nn.Parameter))
        if is_wanted and not is_portable and _adopt_all(args, kwargs):
            return call_function(func, args, kwargs or {})
        return read_only_function(partial(original, cls), func, types, args, kwargs or {})

    return classmethod(method)


def _dispatch(original: _Function) -> Any:
    @wraps(original)
    def method(cls: type, op: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        is_handled = op.overloadpacket in OPERATORS or op._schema.is_mutable or op.is_view
        if (
            is_handled and op is not torch.ops.aten.t.default and _adopt_all(args, kwargs)
        ) or op.namespace == "qrepack":
            return call_operator(op, args, kwargs or {})
        return read_only_operator(partial(original, cls), op, types, args, kwargs or {})

    return classmethod(method)


def _equal(original: _Function) -> _Function:
    @wraps(original)
    def equal(self: Any, other: Any) -> Any:
        return same_weight(self, other) if isinstance(other, Repackable) else original(self, other)

    return equal


def _pose_as_module(original: _Function) -> _Function:
    def __getattribute__(self: Any, name: str) -> Any:
        wrapped = original(self, "__dict__").get("_wrapped") if name in ("__class__", "forward") else None
        return original(self, name) if wrapped is None else getattr(wrapped, name)

    return __getattribute__


def _pass_to_module(original: _Function) -> _Function:
    """For `__setattr__` and `__delattr__`."""

    def method(self: Any, name: str, *value: Any) -> None:
        is_own = name == "_wrapped" or name in vars(self) or "_wrapped" not in vars(self)
        if is_own:
            return original(self, name, *value)  # type: ignore[no-any-return]
        return setattr(self._wrapped, name, *value) if value else delattr(self._wrapped, name)

    return method


# Pipelines move and hook only modules, which quanto's wrappers are not.
_WRAPPERS = [getattr(optimum.quanto, name, None) for name in ("QuantizedDiffusersModel", "QuantizedTransformersModel")]

OVERRIDES = [
    *(
        override
        for cls in filter(None, _WRAPPERS)
        for override in (
            Override(cls, "__getattribute__", "self name", _pose_as_module),
            Override(cls, "__setattr__", "self name value", _pass_to_module),
            Override(cls, "__delattr__", "self name", _pass_to_module),
        )
    ),
    *(Override(cls, "create", parameters, partial(_create, cls)) for cls, parameters in CREATE_PARAMETERS.items()),
    *(Override(cls, "optimize", "self", _if_readable(optimized)) for cls in CREATE_PARAMETERS),
    *(Override(cls, "__torch_dispatch__", "op types args kwargs", _dispatch) for cls in CREATE_PARAMETERS),
    *(
        Override(cls, "__torch_function__", "func types args kwargs", _function)
        for cls in (*CREATE_PARAMETERS, *_TO_PLAIN)
    ),
    *(Override(cls, "dequantize", "self", _if_readable(Dequantize.apply)) for cls in (WeightQBitsTensor, *_TO_PLAIN)),
    *(Override(cls, name, "self", _if_readable(stock_plain)) for cls, name in _TO_PLAIN.items()),
    *(Override(cls, "__repr__", "self", _if_readable(Repackable.__repr__)) for cls in CREATE_PARAMETERS),
    Override(QTensor, "equal", "self other", _equal),
    Override(QModuleMixin, "freeze", "self", lambda original: freeze),
    Override(QModuleMixin, "_load_from_state_dict", _LOAD_PARAMETERS, lambda original: load_from_state_dict),
]
