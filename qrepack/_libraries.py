"""The one door from the lower layers to `_integrations`, which has a file for each library that qrepack adapts to.

`_libraries.peft` is `_integrations/peft.py`, imported on first use. No such file imports its library unasked.
"""

from functools import cache
from importlib import import_module, metadata
from types import ModuleType
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from packaging.version import Version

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


class Pipeline(Protocol):
    """A diffusers pipeline."""

    @property
    def components(self) -> dict[str, Any]: ...


@cache
def adapt_libraries() -> None:
    """Adapt other libraries to quantized weights: at once if they are imported, and otherwise when they are."""
    layer = import_module("qrepack._integrations.table").ALWAYS_LAYER
    layer.watch()
    layer.hold()


def shallow_copy(value: _Object) -> _Object:
    """Copy an object's attributes and run none of its code, which for some wrapped models builds a new one."""
    copy = object.__new__(type(value))
    vars(copy).update(vars(value))
    return copy


def is_instance_of(value: object, library: str, class_name: str) -> bool:
    """Do `isinstance` without importing the library."""
    cls: type = type(value)
    return derives_from(cls, library, class_name)


def has_quanto_config(model: object) -> bool:
    """Tell whether transformers or diffusers quantized a model with its `QuantoConfig`."""
    return type(getattr(getattr(model, "hf_quantizer", None), "quantization_config", None)).__name__ == "QuantoConfig"


@cache
def derives_from(cls: type, library: str, class_name: str) -> bool:
    return any(base.__name__ == class_name and base.__module__.startswith(library) for base in cls.__mro__)


@cache
def library_version(library: str) -> tuple[int, ...]:
    return Version(metadata.version(library)).release
