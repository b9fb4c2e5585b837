"""optimum-quanto: `patch()`, and what it puts in place of quanto's functions and of its modules' methods."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from contextvars import ContextVar
from functools import wraps
from types import FunctionType
from typing import Any

import optimum.quanto
import torch
from optimum.quanto.nn import QModuleMixin
from optimum.quanto.quantize import _quantize_submodule, set_module_by_name

from .._checkpoint import pretrained
from .._core.scoped import set_to
from .._libraries import adapt_libraries
from .._model.module_code import overrides_load_state_dict
from .._model.module_methods import freeze, load_from_state_dict
from .._model.qmodules import with_own_code
from .._model.requantize import requantize
from .._model.selection import Patterns, matching_modules
from .fsdp import refuse_sharded
from .overrides import Layer, Override, lock
from .peft import warn_of_quantized_adapters
from .quanto_tensors import TENSOR_OVERRIDES
from .table import PATCH_LAYER
from .transformers import is_model, skip_next_tying

_Function = Callable[..., Any]
_QUANTIZE_PARAMETERS = "model weights activations optimizer include exclude"
_REQUANTIZE_PARAMETERS = "model state_dict quantization_map device"
_LOAD_PARAMETERS = "self state_dict prefix local_metadata strict missing_keys unexpected_keys error_msgs"
_is_in_wrappers_load = ContextVar("qrepack_is_in_wrappers_load", default=False)


def _from_module(original: _Function) -> Any:
    @wraps(original)
    def from_module(cls: type, module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        refuse_sharded(module, "Quantize")
        return with_own_code(module, original(cls, module, *args, **kwargs))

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


def _from_pretrained(original: _Function) -> Any:
    @wraps(original)
    def from_pretrained(cls: type, *args: Any, **kwargs: Any) -> Any:
        try:
            with set_to(_is_in_wrappers_load, True):
                return original(cls, *args, **kwargs)
        except ValueError as error:
            if "No quantization map" not in str(error):
                raise
        # qrepack gives its map another name where quanto alone would misread the checkpoint.
        source = args[0] if args else kwargs.pop("pretrained_model_name_or_path")
        return cls(pretrained.from_pretrained(cls, source, **kwargs))

    return classmethod(from_pretrained)


_stock_requantize = FunctionType(optimum.quanto.requantize.__code__, optimum.quanto.requantize.__globals__)
_stock_freeze = FunctionType(optimum.quanto.freeze.__code__, optimum.quanto.freeze.__globals__)


def patched_requantize(model: Any, state_dict: Any, quantization_map: Any, device: Any) -> None:
    if overrides_load_state_dict(model):  # quanto's way calls it, and still gets the fast weights.
        _stock_requantize(model, state_dict, quantization_map, device)
        return
    is_whole = not requantize(model, state_dict, quantization_map, device, strict=False).missing_keys
    # The wrapper ties the weights next, if the config says so. In a whole model that can only overwrite some.
    if (
        is_whole
        and _is_in_wrappers_load.get()
        and is_model(model)
        and getattr(model.config, "tie_word_embeddings", True)
    ):
        skip_next_tying(model)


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
_TRANSFORMERS_WRAPPER = getattr(optimum.quanto, "QuantizedTransformersModel", None)
_WRAPPERS = [getattr(optimum.quanto, "QuantizedDiffusersModel", None), _TRANSFORMERS_WRAPPER]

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
    *(
        Override(cls, "from_pretrained", "pretrained_model_name_or_path kwargs", _from_pretrained)
        for cls in filter(None, _WRAPPERS)
    ),
    *TENSOR_OVERRIDES,
    Override(QModuleMixin, "from_module", "module weights activations optimizer", _from_module),
    Override(QModuleMixin, "freeze", "self", lambda original: freeze),
    Override(QModuleMixin, "_load_from_state_dict", _LOAD_PARAMETERS, lambda original: load_from_state_dict),
    Override(QModuleMixin, "_save_to_state_dict", "self destination prefix keep_vars", _save_to_state_dict),
    Override(QModuleMixin, "qweight", "self", _qweight),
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
    undo = ExitStack()
    PATCH_LAYER.watch()
    with lock:
        if not _PATCH.is_held:
            _PATCH.hold()
            PATCH_LAYER.hold()
            undo.callback(unpatch)
    return undo


def unpatch() -> None:
    """Restore quanto, transformers and diffusers. Weights that were built meanwhile keep their fast paths."""
    with lock:
        if _PATCH.is_held:
            PATCH_LAYER.release()
            _PATCH.release()
