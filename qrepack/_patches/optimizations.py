"""`disable_optimizations`, which keeps weights in the plain layout."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any, TypeVar, cast

from typing_extensions import Never

from .._matmul.plain_scopes import only_plain
from .._runtime.torch_private import context_decorator
from .table import WHILE_PLAIN

_Decorated = TypeVar("_Decorated", bound=Callable[..., Any])


# The open blocks are kept for each thread or task, and not on the instance, so that several can enter one instance at
# once.
_open_blocks: ContextVar[tuple[AbstractContextManager[None], ...]] = ContextVar("qrepack_open_blocks", default=())


@contextmanager
def _block() -> Iterator[None]:
    WHILE_PLAIN.hold()
    try:
        with only_plain():
            yield
    finally:
        WHILE_PLAIN.release()


class disable_optimizations:
    """Keep every weight that quanto or qrepack builds in the plain layout.

    A context manager and a decorator. It nests, applies to the current thread or task alone, and needs no `patch()`.
    """

    def __init__(self, *misplaced: Never) -> None:
        if misplaced:
            raise TypeError("disable_optimizations takes no arguments. As a decorator, write @disable_optimizations().")

    def __enter__(self) -> None:
        block = _block()
        block.__enter__()
        _open_blocks.set((*_open_blocks.get(), block))

    def __exit__(self, *exception: object) -> None:
        *outer, block = _open_blocks.get()
        _open_blocks.set(tuple(outer))
        block.__exit__(None, None, None)

    def __call__(self, function: _Decorated) -> _Decorated:
        if inspect.isasyncgenfunction(function):
            raise TypeError("disable_optimizations cannot decorate an async generator: use `with` inside it.")
        if inspect.iscoroutinefunction(function):
            return cast(_Decorated, _around_coroutine(function))
        if inspect.isgeneratorfunction(function):
            # The block is open while the generator runs, and not between its steps.
            return cast(_Decorated, context_decorator(_block, function))
        return _block()(function)


def _around_coroutine(function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    async def wrapper(*args: Any, **kwargs: Any) -> Any:
        with _block():
            return await function(*args, **kwargs)

    return wrapper
