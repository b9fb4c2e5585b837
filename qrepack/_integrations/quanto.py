"""optimum-quanto: `patch()`, and what it puts in place of quanto's methods.

A stock weight becomes one of qrepack's, in place, when a call reaches it that quanto gets wrong or does slowly. Weights
that qrepack cannot read keep quanto's code, except that writes to them raise.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import partial, wraps
from types import FunctionType
from typing import Any

import optimum.quanto
import torch
from optimum.quanto import ActivationQBytesTensor, QTensor, WeightQBitsTensor, WeightQBytesTensor
from optimum.quanto.nn import QModuleMixin
from optimum.quanto.quantize import _quantize_submodule, set_module_by_name
from optimum.quanto.tensor.weights.awq import AWQWeightQBitsTensor
from optimum.quanto.tensor.weights.marlin import MarlinF8QBytesTensor, MarlinInt4WeightQBitsTensor
from optimum.quanto.tensor.weights.tinygemm import TinyGemmWeightQBitsTensor
from torch.nn import functional

from .._core.choice import optimizations_enabled
from .._core.torch_private import decomposed, inference, is_traced, tree_leaves
from .._libraries import adapt_libraries
from .._model.module_code import overrides_load_state_dict
from .._model.module_methods import freeze, load_from_state_dict
from .._model.requantize import requantize
from .._model.selection import Patterns, matching_modules
from .._tensor.attributes import QUANTIZED_WEIGHTS
from .._tensor.cell import cell_of, why_unreadable
from .._tensor.linear import traced_linear
from .._tensor.tensor import FUNCTIONS, Dequantize, Repackable, adopt, moved, same_weight
from .._tensor.views import run_on_values
from .fsdp import refuse_sharded
from .overrides import Layer, Override, lock
from .patched_methods import library_layer
from .peft import warn_of_quantized_adapters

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
_QUANTIZE_PARAMETERS = "model weights activations optimizer include exclude"
_REQUANTIZE_PARAMETERS = "model state_dict quantization_map device"
_LOAD_PARAMETERS = "self state_dict prefix local_metadata strict missing_keys unexpected_keys error_msgs"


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


def _from_module(original: _Function) -> Any:
    @wraps(original)
    def from_module(cls: type, module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        refuse_sharded(module, "Quantize")
        return original(cls, module, *args, **kwargs)

    return classmethod(from_module)


def _qweight(original: property) -> property:
    """Give a layer that quantizes only its activations its float weight, where quanto's forward gets None."""
    return property(lambda self: self.weight if self.weight_qtype is None else original.__get__(self))


def _save_to_state_dict(original: _Function) -> _Function:
    @wraps(original)
    def method(self: Any, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        original(self, destination, prefix, keep_vars)
        if self.weight is None:  # quanto saves None for a LayerNorm without weights, which safetensors refuses.
            del destination[prefix + "weight"]

    return method


def _pose_as_module(original: _Function) -> _Function:
    def __getattribute__(self: Any, name: str) -> Any:
        wrapped = original(self, "__dict__").get("_wrapped") if name in ("__class__", "forward") else None
        return original(self, name) if wrapped is None else getattr(wrapped, name)

    return __getattribute__


def _pass_to_module(original: _Function) -> _Function:
    """Make a wrapper's `__setattr__` or `__delattr__` reach the module inside."""

    def method(self: Any, name: str, *value: Any) -> None:
        is_own = name == "_wrapped" or name in vars(self) or "_wrapped" not in vars(self)
        if is_own:
            return original(self, name, *value)  # type: ignore[no-any-return]
        return setattr(self._wrapped, name, *value) if value else delattr(self._wrapped, name)

    return method


_stock_requantize = FunctionType(optimum.quanto.requantize.__code__, optimum.quanto.requantize.__globals__)
_stock_freeze = FunctionType(optimum.quanto.freeze.__code__, optimum.quanto.freeze.__globals__)


def patched_requantize(model: Any, state_dict: Any, quantization_map: Any, device: Any) -> None:
    if overrides_load_state_dict(model):  # quanto's way calls it, and still gets the fast weights.
        _stock_requantize(model, state_dict, quantization_map, device)
    else:
        requantize(model, state_dict, quantization_map, device, strict=False)


def patched_quantize(model: Any, include: Patterns, exclude: Patterns, **quantization: object) -> None:
    """Quantize as quanto does, but leave adapters float, and replace a layer under every name that it has."""
    for module, (name, *other_names) in matching_modules(model, include, exclude).items():
        _quantize_submodule(model, name, module, **quantization)
        if other_names and (replacement := model.get_submodule(name)) is not module:
            for other_name in other_names:
                set_module_by_name(model, other_name, replacement)


def patched_freeze(model: Any) -> None:
    refuse_sharded(model, "Freeze")
    warn_of_quantized_adapters(model)
    _stock_freeze(model)


# These bodies run with the globals of quanto's module.
def _requantize_trampoline(model: Any, state_dict: Any, quantization_map: Any, device: Any = None) -> None:
    from qrepack._integrations.quanto import patched_requantize

    patched_requantize(model, state_dict, quantization_map, device)


def _quantize_trampoline(
    model: Any,
    weights: Any = None,
    activations: Any = None,
    optimizer: Any = None,
    include: Any = None,
    exclude: Any = None,
) -> None:
    from qrepack._integrations.quanto import patched_quantize

    patched_quantize(model, include, exclude, weights=weights, activations=activations, optimizer=optimizer)


def _freeze_trampoline(model: Any) -> None:
    from qrepack._integrations.quanto import patched_freeze

    patched_freeze(model)


# Pipelines move and hook only modules, which quanto's wrappers are not.
_WRAPPERS = [getattr(optimum.quanto, name, None) for name in ("QuantizedDiffusersModel", "QuantizedTransformersModel")]

_OVERRIDES = [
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
    *(Override(cls, "optimize", "self", _if_readable(_optimize)) for cls in CREATE_PARAMETERS),
    *(Override(cls, "__torch_dispatch__", "op types args kwargs", _dispatch) for cls in CREATE_PARAMETERS),
    *(
        Override(cls, "__torch_function__", "func types args kwargs", _function)
        for cls in (*CREATE_PARAMETERS, *_TO_PLAIN)
    ),
    *(Override(cls, "dequantize", "self", _if_readable(Dequantize.apply)) for cls in (WeightQBitsTensor, *_TO_PLAIN)),
    *(Override(cls, name, "self", _if_readable(Repackable.weight_qbits_tensor)) for cls, name in _TO_PLAIN.items()),
    *(Override(cls, "__repr__", "self", _if_readable(Repackable.__repr__)) for cls in CREATE_PARAMETERS),
    Override(QTensor, "equal", "self other", _equal),
    Override(QModuleMixin, "from_module", "module weights activations optimizer", _from_module),
    Override(QModuleMixin, "freeze", "self", lambda original: freeze),
    Override(QModuleMixin, "_load_from_state_dict", _LOAD_PARAMETERS, lambda original: load_from_state_dict),
    Override(QModuleMixin, "_save_to_state_dict", "self destination prefix keep_vars", _save_to_state_dict),
    Override(QModuleMixin, "qweight", "self", _qweight),
    Override(ActivationQBytesTensor, "__torch_dispatch__", "op types args kwargs", _dispatch_activation),
    # Replacing the code, not the name, also reaches everyone who has already imported the function.
    Override(optimum.quanto.requantize, "__code__", _REQUANTIZE_PARAMETERS, lambda _: _requantize_trampoline.__code__),
    Override(optimum.quanto.quantize, "__code__", _QUANTIZE_PARAMETERS, lambda _: _quantize_trampoline.__code__),
    Override(optimum.quanto.freeze, "__code__", "model", lambda _: _freeze_trampoline.__code__),
]
_PATCH = Layer("patch()", height=1, overrides=_OVERRIDES)


def patch() -> AbstractContextManager[object]:
    """Give unchanged quanto code the fast paths, in every thread. A second call does nothing.

    The `from_pretrained` and `save_pretrained` of transformers and diffusers then load and save quantized models too.
    `with patch():` ends by restoring the state that it found.
    """
    adapt_libraries()
    undo, libraries = ExitStack(), library_layer()
    with lock:
        if not _PATCH.is_held:
            _PATCH.hold()
            try:
                libraries.hold()
            except BaseException:
                _PATCH.release()
                raise
            undo.callback(unpatch)
    return undo


def unpatch() -> None:
    """Restore quanto, transformers and diffusers. Weights that were built meanwhile keep their fast paths."""
    with lock:
        if _PATCH.is_held:
            library_layer().release()
            _PATCH.release()
