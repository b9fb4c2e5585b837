"""Reversible replacement of quanto's attributes, shared by `patch()` and `disable_optimizations()`."""

import inspect
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import optimum.quanto

from .._errors import QRepackError

SUPPORTED_VERSION = "0.2.7"
_INHERITED = object()


@dataclass(frozen=True)
class Override:
    owner: Any
    name: str
    parameters: str | None  # What the original must take, as names between spaces. None if it is no function.
    make: Callable[[Any], Any]  # From the original attribute to its replacement.


class Layer:
    """Overrides that are in place while anyone holds them. Where two layers meet, the higher one wins."""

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
        differences = [] if version == SUPPORTED_VERSION else [f"it is version {version}"]
        for override in self.overrides:
            if (override.owner, override.name) not in _installed and _parameters(override) != override.parameters:
                differences.append(f"{override.owner.__name__}.{override.name} does not take ({override.parameters})")
        if differences:
            raise QRepackError(
                f"{self.purpose} changed nothing, because this optimum-quanto is not the one that qrepack knows: "
                f"{'; '.join(differences)}. Run `pip install optimum-quanto=={SUPPORTED_VERSION}`."
            )


lock = threading.RLock()
_holds: Counter[Layer] = Counter()
# For each replaced attribute: its override, and what the owner itself held before.
_installed: dict[tuple[Any, str], tuple[Override, Any]] = {}


def _parameters(override: Override) -> str | None:
    function = override.owner if override.name == "__code__" else getattr(override.owner, override.name, None)
    function = function.fget if isinstance(function, property) else function
    return " ".join(inspect.signature(function).parameters) if callable(function) else None


def _own_attribute(owner: Any, name: str) -> Any:
    return vars(owner).get(name, _INHERITED) if isinstance(owner, type) else getattr(owner, name)


def _synchronize() -> None:
    """Install what the held layers want. Each attribute changes in one step, so that no thread sees a gap."""
    layers = sorted(_holds, key=lambda layer: layer.height)
    wanted = {(override.owner, override.name): override for layer in layers for override in layer.overrides}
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
    return any(layer.purpose == "patch()" for layer in list(_holds))
