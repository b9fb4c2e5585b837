"""What `patch()` puts in place of the methods of quanto's tensors. Weights that qrepack cannot read keep quanto's."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch
from optimum.quanto import QTensor, WeightQBitsTensor, WeightQBytesTensor
from optimum.quanto.tensor.weights.awq import AWQWeightQBitsTensor
from optimum.quanto.tensor.weights.marlin import MarlinF8QBytesTensor, MarlinInt4WeightQBitsTensor
from optimum.quanto.tensor.weights.tinygemm import TinyGemmWeightQBitsTensor

from .._core.switch import optimizations_enabled
from .equality import same_weight
from .fields import why_unreadable
from .overrides import Override
from .tensors import Dequantize, Repackable, dispatch, moved, optimized, stock_plain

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


def _dispatch(original: _Function) -> Any:
    @wraps(original)
    def method(cls: type, op: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        return dispatch(partial(original, cls), op, types, args, kwargs)

    return classmethod(method)


def _equal(original: _Function) -> _Function:
    @wraps(original)
    def equal(self: Any, other: Any) -> Any:
        return same_weight(self, other) if isinstance(other, Repackable) else original(self, other)

    return equal


TENSOR_OVERRIDES = [
    *(Override(cls, "create", parameters, partial(_create, cls)) for cls, parameters in CREATE_PARAMETERS.items()),
    *(Override(cls, "optimize", "self", _if_readable(optimized)) for cls in CREATE_PARAMETERS),
    *(Override(cls, "__torch_dispatch__", "op types args kwargs", _dispatch) for cls in CREATE_PARAMETERS),
    *(Override(cls, "dequantize", "self", _if_readable(Dequantize.apply)) for cls in (WeightQBitsTensor, *_TO_PLAIN)),
    *(Override(cls, name, "self", _if_readable(stock_plain)) for cls, name in _TO_PLAIN.items()),
    Override(QTensor, "equal", "self other", _equal),
]
