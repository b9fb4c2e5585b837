"""Settings that hold inside a `with` block."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

_Value = TypeVar("_Value")


@contextmanager
def set_to(variable: ContextVar[_Value], value: _Value) -> Iterator[None]:
    """Set a context variable inside the block, and restore it afterwards. The variable must have a default."""
    previous = variable.get()
    try:
        # `reset` is not used, because it needs the token of a `set` before the `try`. An interrupt between the two
        # would leave the value in place for good.
        variable.set(value)
        yield
    finally:
        variable.set(previous)


@contextmanager
def without_collections() -> Iterator[None]:
    """Pause Python's collector of cycles, in the whole process.

    A load makes many objects and frees few, so it sets off full collections. Each walks all of torch's objects too, and
    takes a fifth of a second. If two threads overlap, the one that found the collector running starts it again.
    """
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()
