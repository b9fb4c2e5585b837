"""`use_matmul`, the switch between the fastest matmul and quanto's."""

import os
from contextlib import AbstractContextManager, ExitStack
from typing import Literal

from .._errors import QRepackError

Preference = Literal["fastest", "quanto"]
_VARIABLE = "QREPACK_MATMUL"


def _checked(name: object, origin: str) -> str:
    if name not in ("fastest", "quanto"):
        raise QRepackError(f"{origin} is {name!r}. Use 'fastest', or 'quanto' for quanto's outputs bit for bit.")
    return str(name)


# The preference is one for the whole process, because torch runs a backward pass on threads of its own.
_preference = _checked(os.environ.get(_VARIABLE) or "fastest", _VARIABLE)


def is_fastest() -> bool:
    return _preference == "fastest"


def use_matmul(preference: Preference) -> AbstractContextManager[object]:
    """Choose how quantized layers multiply, in every thread. `with use_matmul(...):` ends by restoring what it found.

    Args:
        preference: "fastest", the default, picks a kernel by the device, the weight and the number of input rows.
            "quanto" uses quanto's kernel for every input, and gives its outputs bit for bit.
    """
    global _preference
    undo = ExitStack()
    undo.callback(globals().update, _preference=_preference)
    _preference = _checked(preference, "use_matmul's argument")
    return undo
