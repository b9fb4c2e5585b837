"""`disable_optimizations`."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import partial, wraps
from typing import Any, TypeVar, cast

from optimum.quanto import WeightQBitsTensor
from typing_extensions import Never

from .._core.choice import only_plain, optimizations_enabled
from .._core.torch_private import context_decorator
from .._tensor.attributes import build_stock
from .._tensor.cell import read, why_unreadable
from .overrides import Layer, Override
from .quanto_tensors import CREATE_PARAMETERS, build_plain

_Decorated = TypeVar("_Decorated", bound=Callable[..., Any])


def _create(cls: type, original: Callable[..., Any]) -> Any:
    @wraps(original)
    def create(*args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs) if optimizations_enabled() else build_plain(cls, *args, **kwargs)

    return staticmethod(create)


def _optimize(original: Callable[..., Any]) -> Any:
    @wraps(original)
    def optimize(self: Any) -> Any:
        if optimizations_enabled() or type(self) is not WeightQBitsTensor or why_unreadable(self):
            return original(self)
        # quanto would unpack the codes, only to pack them again.
        copy = read(self).to(self.device, copy=True)
        return build_stock(copy).requires_grad_(self.requires_grad)

    return optimize


# In place only while some block is open. Other threads pass through them to quanto's own code.
_GUARDS = Layer(
    "disable_optimizations()",
    height=0,
    overrides=[
        *(Override(cls, "create", parameters, partial(_create, cls)) for cls, parameters in CREATE_PARAMETERS.items()),
        Override(WeightQBitsTensor, "optimize", "self", _optimize),
    ],
)

# Kept by thread or task, not on the instance, so that one instance can be entered from several at once.
_open_blocks: ContextVar[tuple[AbstractContextManager[None], ...]] = ContextVar("qrepack_open_blocks", default=())


@contextmanager
def _block() -> Iterator[None]:
    _GUARDS.hold()
    try:
        with only_plain():
            yield
    finally:
        _GUARDS.release()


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
            # Applies while the generator runs, and not between its steps.
            return cast(_Decorated, context_decorator(_block, function))
        return _block()(function)


def _around_coroutine(function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    async def wrapper(*args: Any, **kwargs: Any) -> Any:
        with _block():
            return await function(*args, **kwargs)

    return wrapper
