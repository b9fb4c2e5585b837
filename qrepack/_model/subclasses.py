"""Makes the quantized class of a layer whose own class adds code to torch's."""

import copyreg
from abc import ABCMeta
from functools import cache
from typing import Any


class _Derived(ABCMeta):
    """The type of the classes that are made on demand. They have no importable name, so pickle makes them again."""


@cache
def quantized_class(cls: type, counterpart: type) -> Any:
    """Return a class that is both `cls` and `counterpart`, the quantized form of a base of it.

    `cls` comes first in it, and so keeps its own code, such as the scaling of Gemma's embedding. quanto drops that.
    """
    return (
        counterpart
        if issubclass(counterpart, cls)
        else _Derived(f"Q{cls.__name__}", (cls, counterpart), {"__module__": __name__})
    )


def adds_forward(cls: type) -> bool:
    """Tell whether a quantized class has a `forward` that quanto's own class for the layer would lose."""
    return isinstance(cls, _Derived) and any(
        getattr(cls, name, None) is not getattr(cls.__bases__[1], name, None) for name in ("forward", "_conv_forward")
    )


def _reduce_class(cls: Any) -> tuple[Any, ...]:
    return quantized_class, cls.__bases__


copyreg.pickle(_Derived, _reduce_class)
