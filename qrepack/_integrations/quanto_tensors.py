"""What `patch()` puts in place of the methods of quanto's tensors.

A stock weight becomes one of qrepack's, in place, when a call reaches it that quanto gets wrong or does slowly. Weights
that qrepack cannot read keep quanto's code, except that writes to them raise.
"""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch
from optimum.quanto import ActivationQBytesTensor, QTensor, WeightQBitsTensor, WeightQBytesTensor
from optimum.quanto.tensor.weights.awq import AWQWeightQBitsTensor
from optimum.quanto.tensor.weights.marlin import MarlinF8QBytesTensor, MarlinInt4WeightQBitsTensor
from optimum.quanto.tensor.weights.tinygemm import TinyGemmWeightQBitsTensor
from torch.nn import functional

from .._core.choice import optimizations_enabled
from .._core.torch_private import decomposed, inference, is_traced, tree_leaves
from .._tensor.attributes import QUANTIZED_WEIGHTS
from .._tensor.cell import cell_of, why_unreadable
from .._tensor.linear import traced_linear
from .._tensor.tensor import FUNCTIONS, Dequantize, Repackable, adopt, moved, same_weight
from .._tensor.views import run_on_values
from .overrides import Override
from .transformers import HAS_VALUES

aten = torch.ops.aten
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
    """Build what `create` gives when it chooses no kernel. Unlike `create`, the 8-bit class needs every argument."""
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


def _optimize(tensor: torch.Tensor) -> torch.Tensor:
    """Copy the weight too, because loading goes through this, and a model must not alias its checkpoint."""
    return moved(tensor, tensor.device, copy=True).requires_grad_(tensor.requires_grad)


def _adopt_all(args: Any, kwargs: Any) -> bool:
    """Adopt the quantized weights among the arguments, and tell whether all of them are qrepack's now."""
    weights = [value for value in tree_leaves((args, kwargs)) if isinstance(value, QUANTIZED_WEIGHTS)]
    for weight in weights:
        adopt(weight)
    return all(map(cell_of, weights))


def _function(original: _Function) -> Any:
    @wraps(original)
    def method(cls: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return original(cls, func, types, args, kwargs)
        is_linear = func is functional.linear
        has_dense_input = is_linear and len(args) > 1 and not isinstance(args[0], QTensor)
        if has_dense_input and is_traced(args[0]) and not why_unreadable(args[1]):
            return traced_linear(*args, **kwargs or {})
        # Pickles of qrepack's weights hold stock plain ones.
        is_portable = func is torch.Tensor.__reduce_ex__ and cls in QUANTIZED_WEIGHTS
        # Libraries look at a Parameter before they call its class.
        is_parameter = args and isinstance(args[0], torch.nn.Parameter)
        is_wanted = is_linear or is_parameter or func in FUNCTIONS or "out" in (kwargs or ())
        if is_wanted and not is_portable and _adopt_all(args, kwargs):
            return Repackable.__torch_function__(func, types, args, kwargs)
        return original(cls, func, types, args, kwargs)

    return classmethod(method)


def _dispatch(original: _Function) -> Any:
    @wraps(original)
    def method(cls: type, op: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        if _adopt_all(args, kwargs) or op is torch.ops.qrepack.matmul.default:
            return Repackable.__torch_dispatch__(op, types, args, kwargs)
        is_transpose = op is aten.t.default and args[0].qtype.bits == 8
        if not (is_transpose or op in (aten.detach.default, aten._to_copy.default)):
            return run_on_values(op, args, kwargs or {})
        # torch refuses an inference tensor as a view of a normal one.
        with inference(args[0].is_inference() if op.is_view else torch.is_inference_mode_enabled()):
            return original(cls, op, types, args, kwargs or {})

    return classmethod(method)


def _dispatch_activation(original: _Function) -> Any:
    @wraps(original)
    def method(cls: type, op: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        if op.overloadpacket is aten.to:  # In inference mode it arrives whole, with arguments that quanto cannot take.
            return decomposed(op, args, kwargs or {})
        return original(cls, op, types, args, kwargs)

    return classmethod(method)


def _equal(original: _Function) -> _Function:
    @wraps(original)
    def equal(self: Any, other: Any) -> Any:
        return same_weight(self, other) if cell_of(other) else original(self, other)

    return equal


TENSOR_OVERRIDES = [
    *(Override(cls, "create", parameters, partial(_create, cls)) for cls, parameters in CREATE_PARAMETERS.items()),
    *(Override(cls, "optimize", "self", _if_readable(_optimize)) for cls in CREATE_PARAMETERS),
    *(Override(cls, "__torch_dispatch__", "op types args kwargs", _dispatch) for cls in CREATE_PARAMETERS),
    *(
        Override(cls, "__torch_function__", "func types args kwargs", _function)
        for cls in (*CREATE_PARAMETERS, *_TO_PLAIN)
    ),
    *(Override(cls, "dequantize", "self", _if_readable(Dequantize.apply)) for cls in (WeightQBitsTensor, *_TO_PLAIN)),
    *(Override(cls, name, "self", _if_readable(Repackable.weight_qbits_tensor)) for cls, name in _TO_PLAIN.items()),
    *(Override(cls, "__repr__", "self", _if_readable(Repackable.__repr__)) for cls in CREATE_PARAMETERS),
    *(Override(cls, HAS_VALUES, None, lambda _: True) for cls in CREATE_PARAMETERS),
    Override(QTensor, "equal", "self other", _equal),
    Override(ActivationQBytesTensor, "__torch_dispatch__", "op types args kwargs", _dispatch_activation),
]
