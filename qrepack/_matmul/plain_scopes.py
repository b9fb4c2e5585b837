"""The blocks of `disable_optimizations`, inside which every weight stays in the plain layout."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass


@dataclass
class _Scope:
    # An asyncio task that starts inside a block inherits its scope and may outlive the block, so the scope records that
    # the block has ended.
    is_open: bool = True


_plain_scopes: ContextVar[tuple[_Scope, ...]] = ContextVar("qrepack_plain_scopes", default=())


def optimizations_enabled() -> bool:
    scopes = _plain_scopes.get()
    return not scopes or not any(scope.is_open for scope in scopes)


@contextmanager
def only_plain() -> Iterator[None]:
    """Make the plain layout every device's choice, in this thread or task."""
    scope = _Scope()
    try:
        _plain_scopes.set((*(outer for outer in _plain_scopes.get() if outer.is_open), scope))
        yield
    finally:
        scope.is_open = False
