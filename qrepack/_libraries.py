"""The one door from the lower layers to `_integrations`, which has a file for each library that qrepack adapts to.

`_libraries.peft` is `_integrations/peft.py`, imported on first use. No such file imports its library unasked.
"""

import inspect
from collections.abc import Callable
from functools import cache
from importlib import import_module, metadata
from types import ModuleType
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import wrapt
from packaging.version import Version

from ._errors import QRepackError

__all__ = [
    "accelerate",
    "diffusers",
    "diffusers_pipelines",
    "fsdp",
    "mmgp",
    "peft",
    "transformers",
    "transformers_configs",
]

if TYPE_CHECKING:
    from ._integrations import (
        accelerate,
        diffusers,
        diffusers_pipelines,
        fsdp,
        mmgp,
        peft,
        transformers,
        transformers_configs,
    )
else:

    def __getattr__(name: str) -> ModuleType:
        if name not in __all__:
            raise AttributeError(name)
        globals()[name] = import_module(f"qrepack._integrations.{name}")
        return globals()[name]


_Object = TypeVar("_Object")
# These modules look a quantized weight up whole, in a state dict that has only its parts, write its raw memory, or
# count on a write to it being lost.
_ADAPTERS = {
    "accelerate.hooks": "accelerate:adapt_hooks",
    "diffusers.hooks.group_offloading": "diffusers:adapt_group_offloading",
    "diffusers.loaders.lora_pipeline": "diffusers:adapt_lora_loader",
    "torch.distributed.fsdp._fully_shard._fsdp_param": "fsdp:adapt_parameters",
    "transformers.modeling_utils": "transformers:adapt_initialization",
}


class Pipeline(Protocol):
    """A diffusers pipeline."""

    @property
    def components(self) -> dict[str, Any]: ...


def adapt_libraries() -> None:
    """Adapt those modules to quantized weights: at once if they are imported, and otherwise when they are."""
    for module in _ADAPTERS:
        _adapt_on_import(module)


@cache
def _adapt_on_import(module: str) -> None:
    wrapt.register_post_import_hook(f"qrepack._integrations.{_ADAPTERS[module]}", module)


def wrap_method(module: ModuleType, path: str, parameters: str, wrapper: Callable[..., Any]) -> None:
    """Put a wrapt wrapper around another library's method, provided that it still takes the expected parameters."""
    class_name, name = path.split(".")
    method = getattr(getattr(module, class_name, None), name, None)
    if method is None or " ".join(inspect.signature(method).parameters) != parameters:
        raise unknown_library(module, path, parameters)
    wrapt.wrap_function_wrapper(module, path, wrapper)


def unknown_library(module: ModuleType, path: str, parameters: str) -> QRepackError:
    library = module.__name__.partition(".")[0]
    return QRepackError(
        f"qrepack does not know {library} {metadata.version(library)}: {module.__name__}.{path} is gone, or "
        f"no longer takes ({parameters}). Upgrade qrepack, or install an earlier {library}."
    )


def shallow_copy(value: _Object) -> _Object:
    """Copy an object's attributes and run none of its code, which for some wrapped models builds a new one."""
    copy = object.__new__(type(value))
    vars(copy).update(vars(value))
    return copy


def is_instance_of(value: object, library: str, class_name: str) -> bool:
    """Do `isinstance` without importing the library."""
    cls: type = type(value)
    return derives_from(cls, library, class_name)


@cache
def derives_from(cls: type, library: str, class_name: str) -> bool:
    return any(base.__name__ == class_name and base.__module__.startswith(library) for base in cls.__mro__)


@cache
def library_version(library: str) -> tuple[int, ...]:
    return Version(metadata.version(library)).release
