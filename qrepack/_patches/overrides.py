"""Installs changes to other libraries, and takes them out again. A library is changed only once it is imported."""

import inspect
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial, wraps
from importlib import metadata
from types import ModuleType
from typing import Any, NamedTuple

import optimum.quanto
import wrapt

from .._errors import QRepackError

_SUPPORTED_VERSIONS = ("0.2.6", "0.2.7")
_INHERITED = object()


@dataclass(frozen=True)
class Override:
    owner: Any
    name: str
    # These are the names of the original's parameters, with spaces between them. It is None if the original is no
    # function.
    parameters: str | None
    make: Callable[[Any], Any]  # It takes the original attribute, and returns the replacement.


class OverrideSet:
    """Overrides that are installed from the first `hold` until the matching last `release`.

    If two held sets override the same attribute, the one with the greater `height` wins.
    """

    def __init__(self, purpose: str, height: int, overrides: Sequence[Override]) -> None:
        self.purpose, self.height, self.overrides = purpose, height, overrides

    @property
    def is_held(self) -> bool:
        return self in _holds

    def hold(self) -> None:
        with lock:
            if not self.is_held:
                self._check_internals()
            _holds[self] += 1
            _synchronize()

    def release(self) -> None:
        with lock:
            _holds[self] -= 1
            if _holds[self] <= 0:
                del _holds[self]
            _synchronize()

    def _check_internals(self) -> None:
        version = getattr(optimum.quanto, "__version__", "unknown")
        differences = [] if version in _SUPPORTED_VERSIONS else [f"it is version {version}"]
        for override in self.overrides:
            if (override.owner, override.name) not in _installed and _parameters(override) != override.parameters:
                differences.append(f"{override.owner.__name__}.{override.name} does not take ({override.parameters})")
        if differences:
            raise QRepackError(
                f"{self.purpose} changed nothing, because this optimum-quanto is not the one that qrepack knows: "
                f"{'; '.join(differences)}. Run `pip install optimum-quanto=={_SUPPORTED_VERSIONS[-1]}`."
            )


lock = threading.RLock()
_holds: Counter[OverrideSet] = Counter()
# This maps each replaced attribute to its override, and to the value that its owner had before.
_installed: dict[tuple[Any, str], tuple[Override, Any]] = {}


def _parameters(override: Override) -> str | None:
    function = override.owner if override.name == "__code__" else getattr(override.owner, override.name, None)
    function = function.fget if isinstance(function, property) else function
    return " ".join(inspect.signature(function).parameters) if callable(function) else None


def _own_attribute(owner: object, name: str) -> object:
    return vars(owner).get(name, _INHERITED) if isinstance(owner, type) else getattr(owner, name)


def _synchronize() -> None:
    """Install the overrides of the held sets, and remove all others.

    Each attribute changes in one assignment, so that no thread sees the original between two overrides.
    """
    sets = sorted(_holds, key=lambda held: held.height)
    wanted = {(override.owner, override.name): override for held in sets for override in held.overrides}
    for owner, name in _installed.keys() - wanted.keys():
        _, original = _installed.pop((owner, name))
        if original is _INHERITED:
            delattr(owner, name)
        else:
            setattr(owner, name, original)
    for (owner, name), override in wanted.items():
        current, original = _installed.get((owner, name)) or (None, _own_attribute(owner, name))
        if current is not override:
            behavior = getattr(super(owner, owner), name, None) if original is _INHERITED else original
            setattr(owner, name, override.make(getattr(behavior, "__func__", behavior)))
            _installed[owner, name] = (override, original)


def is_patched() -> bool:
    return any(held.purpose == "patch()" for held in list(_holds))


class Change(NamedTuple):
    """A wrapper around one function or method of another library."""

    target: str  # As "module:Class.method".
    needs: str  # The parameters of the original that the wrapper relies on, with spaces between them.
    wrapper: Callable[..., Any]  # It gets the original first, and then the call's arguments.
    in_subclasses: bool = False  # Whether each subclass's own method of that name is wrapped too.


class ChangeSet(OverrideSet):
    def __init__(self, purpose: str, height: int, changes: Sequence[Change]) -> None:
        super().__init__(purpose, height, overrides=[])
        self._changes, self._is_watching = changes, False

    def watch(self) -> None:
        """Have each change added when its module is imported. The caller must not hold `lock`, which that takes."""
        if not self._is_watching:
            self._is_watching = True
            for module in dict.fromkeys(change.target.partition(":")[0] for change in self._changes):
                wrapt.register_post_import_hook(self._add, module)

    def _check_internals(self) -> None:
        """Check nothing here. A method whose parameters have changed raises when it is called, which may be never."""

    def _add(self, module: ModuleType) -> None:
        found = {change: override for change in self._changes if (override := _override(change, module))}
        self._include(list(found.values()))
        inherited = [override for change, override in found.items() if change.in_subclasses]
        for base in {override.owner for override in inherited}:
            self._watch_subclasses(base, [override for override in inherited if override.owner is base])

    def _include(self, overrides: Sequence[Override]) -> None:
        with lock:
            self.overrides = [*self.overrides, *overrides]
            if self.is_held:
                self.hold()
                self.release()

    def _watch_subclasses(self, base: Any, overrides: Sequence[Override]) -> None:
        """Repeat the overrides of a class in each subclass that has the method, also in those that come later."""

        def add(cls: type) -> None:
            self._include([replace(override, owner=cls) for override in overrides if override.name in vars(cls)])

        def init_subclass(cls: Any, /, **options: object) -> None:
            super(base, cls).__init_subclass__(**options)
            add(cls)

        hook: Any = classmethod(init_subclass)
        self._include([Override(base, "__init_subclass__", None, lambda _: hook)])
        for cls in _subclasses(base):
            add(cls)


def _subclasses(cls: type) -> set[type]:
    children: list[type] = cls.__subclasses__()
    return set(children).union(*map(_subclasses, children))


def _override(change: Change, module: ModuleType) -> Override | None:
    """Return a change's override, or None if its target is in another module or absent from this release."""
    module_name, _, path = change.target.partition(":")
    class_name, _, name = path.rpartition(".")
    owner = getattr(module, class_name, None) if class_name else module
    if module_name != module.__name__ or not callable(getattr(owner, name, None)):
        return None
    return Override(owner, name, None, partial(_wrapped, change, inspect.ismethod(getattr(owner, name))))


def _wrapped(change: Change, is_class_method: bool, original: Callable[..., object]) -> object:
    parameters = inspect.signature(original).parameters
    # A wrapper from a third library may take only `*args`.
    is_known = set(change.needs.split()) <= parameters.keys() or "args" in parameters

    @wraps(original)
    def function(*args: object, **kwargs: object) -> object:
        if not is_known:
            library = change.target.partition(".")[0]
            raise QRepackError(
                f"qrepack does not know {library} {metadata.version(library)}: {change.target.replace(':', '.')} no "
                f"longer takes ({change.needs}). Upgrade qrepack, or install an earlier {library}."
            )
        return change.wrapper(original, *args, **kwargs)

    return classmethod(function) if is_class_method else function
