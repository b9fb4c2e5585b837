"""What `patch()` puts in place of the methods of quanto's tensors.

A stock weight becomes one of qrepack's, in place, when a call reaches it that quanto gets wrong or does slowly. Weights
that qrepack cannot read keep quanto's code, except that writes to them raise.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from optimum.quanto import QTensor, WeightQBitsTensor, WeightQBytesTensor
from torch.nn import functional

from .._matmul.layout_choice import placed
from .._matmul.plain_scopes import optimizations_enabled
from .._runtime.torch_private import Arguments, Keywords, Operator, decomposed, inference, is_traced, tree_leaves
from .._tensor.attributes import QUANTIZED_WEIGHTS, build_stock
from .._tensor.cell import cell_of, weight_of, why_unreadable
from .._tensor.linear import traced_linear
from .._tensor.tensor import FUNCTIONS, Repackable, adopt, moved, same_weight
from .._tensor.views import run_on_values

aten = torch.ops.aten
_Function = Callable[..., Any]


def _build_plain(cls: type, *args: object, **kwargs: object) -> QTensor:
    """Build the plain tensor that quanto's `create` gives when it chooses no other layout.

    `create` has a default for `activation_qtype`, and the 8-bit class's constructor has none.
    """
    if cls is WeightQBytesTensor and len(args) < 7:
        kwargs = {"activation_qtype": None, **kwargs}
    return cls(*args, **kwargs)


def create_repacked(cls: type, original: _Function) -> object:
    @wraps(original)
    def create(*args: object, **kwargs: object) -> object:
        if torch.compiler.is_dynamo_compiling():  # An unfrozen module calls this in its forward.
            return original(*args, **kwargs)
        plain = _build_plain(cls, *args, **kwargs)
        if why_unreadable(plain):
            return original(*args, **kwargs) if optimizations_enabled() else plain
        return moved(plain, plain.device).requires_grad_(plain.requires_grad)

    return staticmethod(create)


def if_readable(fast: _Function) -> Callable[[_Function], _Function]:
    def make(original: _Function) -> _Function:
        @wraps(original)
        def method(self: QTensor) -> object:
            return original(self) if why_unreadable(self) else fast(self)

        return method

    return make


def optimized_copy(tensor: torch.Tensor) -> torch.Tensor:
    """Do `optimize`, and always copy. quanto's loading calls it, and a model must not share its checkpoint's memory."""
    return moved(tensor, tensor.device, copy=True).requires_grad_(tensor.requires_grad)


def _adopt_all(args: Arguments, kwargs: Keywords | None) -> bool:
    """Adopt the quantized weights among the arguments, and tell whether all of them are qrepack's now."""
    weights = [value for value in tree_leaves((args, kwargs)) if isinstance(value, QUANTIZED_WEIGHTS)]
    for weight in weights:
        adopt(weight)
    return all(map(cell_of, weights))


def adopting_function(original: _Function) -> object:
    @wraps(original)
    def method(
        cls: type, func: Callable[..., object], types: object, args: Arguments = (), kwargs: Keywords | None = None
    ) -> object:
        if torch.compiler.is_dynamo_compiling():
            return original(cls, func, types, args, kwargs)
        is_linear = func is functional.linear
        has_dense_input = is_linear and len(args) > 1 and not isinstance(args[0], QTensor)
        if has_dense_input and is_traced(args[0]) and not why_unreadable(args[1]):
            return traced_linear(*args, **kwargs or {})
        # A stock plain weight is not adopted when it is pickled. qrepack's weights are pickled as such tensors, so that
        # would never end.
        is_portable = func is torch.Tensor.__reduce_ex__ and cls in QUANTIZED_WEIGHTS
        # Any call on a Parameter adopts it. Libraries rebuild a Parameter by calling its class, which only qrepack's
        # classes allow, and they read its attributes first.
        is_parameter = args and isinstance(args[0], torch.nn.Parameter)
        is_wanted = is_linear or is_parameter or func in FUNCTIONS or "out" in (kwargs or ())
        if is_wanted and not is_portable and _adopt_all(args, kwargs):
            return Repackable.__torch_function__(func, types, args, kwargs)
        return original(cls, func, types, args, kwargs)

    return classmethod(method)


def adopting_dispatch(original: _Function) -> object:
    @wraps(original)
    def method(cls: type, op: Operator, types: object, args: Arguments, kwargs: Keywords | None = None) -> object:
        if _adopt_all(args, kwargs) or op is torch.ops.qrepack.matmul.default:
            return Repackable.__torch_dispatch__(op, types, args, kwargs)
        is_transpose = op is aten.t.default and isinstance(args[0], WeightQBytesTensor)
        if not (is_transpose or op in (aten.detach.default, aten._to_copy.default)):
            return run_on_values(op, args, kwargs or {})
        # torch refuses an inference tensor as a view of a normal one.
        with inference(args[0].is_inference() if op.is_view else torch.is_inference_mode_enabled()):
            return original(cls, op, types, args, kwargs or {})

    return classmethod(method)


def dispatch_activation(original: _Function) -> object:
    @wraps(original)
    def method(cls: type, op: Operator, types: object, args: Arguments, kwargs: Keywords | None = None) -> object:
        # In inference mode, torch does not decompose `to`, and quanto cannot take its arguments.
        if op.overloadpacket is aten.to:
            return decomposed(op, args, kwargs or {})
        return original(cls, op, types, args, kwargs)

    return classmethod(method)


def equal_across_layouts(original: _Function) -> _Function:
    @wraps(original)
    def equal(self: QTensor, other: Any) -> object:
        return same_weight(self, other) if cell_of(other) else original(self, other)

    return equal


def create_plain_if_asked(cls: type, original: Callable[..., object]) -> object:
    @wraps(original)
    def create(*args: object, **kwargs: object) -> object:
        return original(*args, **kwargs) if optimizations_enabled() else _build_plain(cls, *args, **kwargs)

    return staticmethod(create)


def optimize_unless_plain(original: Callable[..., object]) -> object:
    @wraps(original)
    def optimize(self: QTensor) -> object:
        if optimizations_enabled() or type(self) is not WeightQBitsTensor or why_unreadable(self):
            return original(self)
        # quanto would unpack the codes, only to pack them again.
        copy = placed(weight_of(self), self.device, copy=True)
        return build_stock(copy).requires_grad_(self.requires_grad)

    return optimize
