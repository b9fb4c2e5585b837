"""Recognizes another library's objects and versions, without importing the library."""

import sys
from functools import cache
from importlib import metadata
from itertools import chain
from typing import TypeVar

from packaging.version import Version
from torch import Tensor, nn

from .._errors import QRepackError

_Object = TypeVar("_Object")
_OLDEST = {"transformers": "4.54", "diffusers": "0.36"}  # pyproject.toml has the same bounds.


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


def refuse_old_library(cls: type) -> None:
    """Raise if a class, or a base of it, comes from a version of a library that qrepack does not support."""
    for library in _OLDEST.keys() & {base.__module__.partition(".")[0] for base in cls.__mro__}:
        if Version(found := sys.modules[library].__version__).release < Version(oldest := _OLDEST[library]).release:
            raise QRepackError(
                f"qrepack needs {library} {oldest} or newer, and this is {found}. Run "
                f"`pip install --upgrade '{library}>={oldest}'`."
            )


@cache
def library_version(library: str) -> tuple[int, ...]:
    return Version(metadata.version(library)).release


def tensors_in(model: nn.Module) -> dict[str, Tensor]:
    """Return a model's parameters and buffers under all their keys."""
    return dict(chain(model.named_parameters(remove_duplicate=False), model.named_buffers(remove_duplicate=False)))
