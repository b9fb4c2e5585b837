"""What `patch()` puts in place of quanto's functions, and of the methods of its modules and its wrappers."""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from functools import partial, wraps
from types import FunctionType
from typing import Any

import optimum.quanto
from optimum.quanto.nn import QModuleMixin
from optimum.quanto.quantize import _quantize_submodule, set_module_by_name
from torch import nn

from .._libraries.configs import Json
from .._libraries.fsdp import refuse_sharded
from .._libraries.transformers import is_model
from .._load import pretrained
from .._load.requantize import requantize
from .._model.choice import Patterns
from .._model.qmodules import with_own_code
from .._model.selection import matching_modules
from .._passes.module_code import overrides_load_state_dict
from .._runtime.devices import DeviceLike
from .._runtime.scoped import set_to
from .peft import warn_of_quantized_adapters

_Function = Callable[..., Any]
_is_in_wrappers_load = ContextVar("qrepack_is_in_wrappers_load", default=False)


def keeping_subclasses(original: _Function) -> object:
    @wraps(original)
    def from_module(cls: type, /, module: nn.Module, *args: object, **kwargs: object) -> object:
        refuse_sharded(module, "Quantize")
        return with_own_code(module, original(cls, module, *args, **kwargs))

    return classmethod(from_module)


def float_weight_if_unquantized(original: property) -> property:
    """Give a layer that quantizes only its activations its float weight, where quanto's forward gets None."""
    return property(lambda self: self.weight if self.weight_qtype is None else original.__get__(self))


def without_absent_weight(original: _Function) -> _Function:
    @wraps(original)
    def method(self: QModuleMixin, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        original(self, destination, prefix, keep_vars or self.weight is None)  # Version 0.2.6 would detach None.
        if self.weight is None:  # quanto saves None for a LayerNorm without weights, which safetensors refuses.
            del destination[prefix + "weight"]

    return method


def pose_as_module(original: _Function) -> _Function:
    def __getattribute__(self: QModuleMixin, name: str) -> object:
        wrapped = original(self, "__dict__").get("_wrapped") if name in ("__class__", "forward") else None
        return original(self, name) if wrapped is None else getattr(wrapped, name)

    return __getattribute__


def pass_to_module(original: _Function) -> _Function:
    """Make a wrapper's `__setattr__` or `__delattr__` reach the module inside."""

    def method(self: QModuleMixin, name: str, *value: object) -> None:
        is_own = name == "_wrapped" or name in vars(self) or "_wrapped" not in vars(self)
        if is_own:
            return original(self, name, *value)  # type: ignore[no-any-return]
        return setattr(self._wrapped, name, *value) if value else delattr(self._wrapped, name)

    return method


def with_own_map(original: _Function) -> object:
    @wraps(original)
    def from_pretrained(cls: type, *args: Any, **kwargs: Any) -> object:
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


def patched_requantize(
    model: nn.Module, state_dict: Mapping[str, object], quantization_map: Json, device: DeviceLike | None
) -> None:
    # Only quanto's own function calls that override. The patched modules still give it the fast weights.
    if overrides_load_state_dict(model):
        _stock_requantize(model, state_dict, quantization_map, device)
        return
    is_whole = not requantize(model, state_dict, quantization_map, device, strict=False).missing_keys
    # quanto's wrapper calls `tie_weights` next, if the config asks for ties. If no key was missing, that call could
    # only overwrite weights that were loaded.
    if (
        is_whole
        and _is_in_wrappers_load.get()
        and is_model(model)
        and getattr(model.config, "tie_word_embeddings", True)
    ):
        skip_next_tying(model)


def patched_quantize(model: nn.Module, include: Patterns, exclude: Patterns, **quantization: object) -> None:
    """Quantize as quanto does, but leave adapters float, and replace a layer under every name that it has."""
    for module, (name, *other_names) in matching_modules(model, include, exclude).items():
        _quantize_submodule(model, name, module, **quantization)
        if other_names and (replacement := model.get_submodule(name)) is not module:
            for other_name in other_names:
                set_module_by_name(model, other_name, replacement)


def patched_freeze(model: nn.Module) -> None:
    refuse_sharded(model, "Freeze")
    warn_of_quantized_adapters(model)
    _stock_freeze(model)


# The code of these three functions is put into quanto's, where it runs with the globals of quanto's module. So each
# imports what it needs.
def requantize_trampoline(
    model: nn.Module, state_dict: Json, quantization_map: Json, device: str | None = None
) -> None:
    import qrepack._patches.quanto as patches

    patches.patched_requantize(model, state_dict, quantization_map, device)


def quantize_trampoline(
    model: nn.Module,
    weights: object = None,
    activations: object = None,
    optimizer: object = None,
    include: Patterns = None,
    exclude: Patterns = None,
) -> None:
    import qrepack._patches.quanto as patches

    patches.patched_quantize(model, include, exclude, weights=weights, activations=activations, optimizer=optimizer)


def freeze_trampoline(model: nn.Module) -> None:
    import qrepack._patches.quanto as patches

    patches.patched_freeze(model)


def skip_next_tying(model: nn.Module) -> None:
    """Make the model's next `tie_weights` call do nothing.

    The load has already tied the tensors that are tied in the checkpoint, and a config may declare more ties than that.
    flan-T5, for example, declares its head tied to the embedding, although the two differ.
    """
    vars(model)["tie_weights"] = partial(vars(model).pop, "tie_weights")
