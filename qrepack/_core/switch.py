"""The switch that makes every device want the plain layout, in one thread or task."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass


@dataclass
class _Scope:
    # A task started inside a block inherits its scope, and may outlive the block.
    is_open: bool = True


_plain_scopes: ContextVar[tuple[_Scope, ...]] = ContextVar("qrepack_plain_scopes", default=())


def optimizations_enabled() -> bool:
    scopes = _plain_scopes.get()
    return not scopes or not any(scope.is_open for scope in scopes)


@contextmanager
def only_plain() -> Iterator[None]:
    scope = _Scope()
    _plain_scopes.set((*(outer for outer in _plain_scopes.get() if outer.is_open), scope))
    try:
        yield
    finally:
        scope.is_open = False
