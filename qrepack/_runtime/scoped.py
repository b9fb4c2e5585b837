"""Settings that hold inside a `with` block, in one thread or task."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

_Value = TypeVar("_Value")


@contextmanager
def set_to(variable: ContextVar[_Value], value: _Value) -> Iterator[None]:
    """Give a value to a variable that has a default."""
    previous = variable.get()
    try:
        # With a token, an interrupt between `set` and `try` would leave the value in place for good.
        variable.set(value)
        yield
    finally:
        variable.set(previous)
