"""`patch` and `unpatch`."""

from contextlib import AbstractContextManager, ExitStack
from types import FunctionType
from typing import Any

import optimum.quanto

from .._model.adapters import warn_of_quantized_adapters
from .._model.module_code import overrides_load_state_dict
from .._model.requantize import requantize
from .overrides import Layer, Override, lock
from .quanto import OVERRIDES

_stock_requantize = FunctionType(optimum.quanto.requantize.__code__, optimum.quanto.requantize.__globals__)
_stock_freeze = FunctionType(optimum.quanto.freeze.__code__, optimum.quanto.freeze.__globals__)


def patched_requantize(model: Any, state_dict: Any, quantization_map: Any, device: Any) -> None:
    if overrides_load_state_dict(model):  # quanto's way calls it, and still gets the fast weights.
        _stock_requantize(model, state_dict, quantization_map, device)
    else:
        requantize(model, state_dict, quantization_map, device, strict=False)


def patched_freeze(model: Any) -> None:
    warn_of_quantized_adapters(model)
    _stock_freeze(model)


# These bodies run with the globals of quanto's module.
def _requantize_trampoline(model: Any, state_dict: Any, quantization_map: Any, device: Any = None) -> None:
    from qrepack._integrations.patch import patched_requantize

    patched_requantize(model, state_dict, quantization_map, device)


def _freeze_trampoline(model: Any) -> None:
    from qrepack._integrations.patch import patched_freeze

    patched_freeze(model)


_PATCH = Layer(
    "patch()",
    height=1,
    overrides=[
        *OVERRIDES,
        # Replacing the code, not the name, also reaches everyone who has already imported the function.
        Override(
            optimum.quanto.requantize,
            "__code__",
            "model state_dict quantization_map device",
            lambda original: _requantize_trampoline.__code__,
        ),
        Override(optimum.quanto.freeze, "__code__", "model", lambda original: _freeze_trampoline.__code__),
    ],
)


def patch() -> AbstractContextManager[object]:
    """Give unchanged quanto code the fast paths, in every thread. A second call does nothing.

    `with patch():` ends by restoring the state that it found.
    """
    undo = ExitStack()
    with lock:
        if not _PATCH.is_held:
            _PATCH.hold()
            undo.callback(unpatch)
    return undo


def unpatch() -> None:
    """Restore quanto. Weights that were built meanwhile keep their fast paths."""
    with lock:
        if _PATCH.is_held:
            _PATCH.release()
