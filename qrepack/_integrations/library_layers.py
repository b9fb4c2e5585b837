"""Installs changes to optional libraries without importing them: each module is changed once it has been imported."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial, wraps
from importlib import metadata
from types import ModuleType
from typing import Any, NamedTuple

import wrapt

from .._errors import QRepackError
from .overrides import Layer, Override, lock


class Change(NamedTuple):
    """A wrapper around one function or method of another library."""

    target: str  # As "module:Class.method".
    needs: str  # The parameters of the original that the wrapper relies on, with spaces between them.
    wrapper: Callable[..., Any]  # It gets the original first, and then the call's arguments.
    why: str


class LibraryLayer(Layer):
    def __init__(self, purpose: str, height: int, changes: Sequence[Change]) -> None:
        super().__init__(purpose, height, overrides=[])
        self._changes, self._is_watching = changes, False

    def watch(self) -> None:
        """Start looking out for the modules. Their hooks take the lock, so the caller must not hold it."""
        if not self._is_watching:
            self._is_watching = True
            for module in dict.fromkeys(change.target.partition(":")[0] for change in self._changes):
                wrapt.register_post_import_hook(self._add, module)

    def _check_internals(self) -> None:
        """A method that has drifted raises only when it is called, since most programs never call it."""

    def _add(self, module: ModuleType) -> None:
        with lock:
            self.overrides = [*self.overrides, *filter(None, (_override(change, module) for change in self._changes))]
            if self.is_held:
                self.hold()
                self.release()


def _override(change: Change, module: ModuleType) -> Override | None:
    """Return None for another module's change, and for a function that this version of the library lacks."""
    module_name, _, path = change.target.partition(":")
    class_name, _, name = path.rpartition(".")
    owner = getattr(module, class_name, None) if class_name else module
    if module_name != module.__name__ or not callable(getattr(owner, name, None)):
        return None
    return Override(owner, name, None, partial(_wrapped, change, inspect.ismethod(getattr(owner, name))))


def _wrapped(change: Change, is_class_method: bool, original: Callable[..., Any]) -> Any:
    parameters = inspect.signature(original).parameters
    # A wrapper from a third library may take only `*args`.
    is_known = set(change.needs.split()) <= parameters.keys() or "args" in parameters

    @wraps(original)
    def function(*args: Any, **kwargs: Any) -> Any:
        if not is_known:
            library = change.target.partition(".")[0]
            raise QRepackError(
                f"qrepack does not know {library} {metadata.version(library)}: {change.target.replace(':', '.')} no "
                f"longer takes ({change.needs}). Upgrade qrepack, or install an earlier {library}."
            )
        return change.wrapper(original, *args, **kwargs)

    return classmethod(function) if is_class_method else function
