"""`patch` and `unpatch`."""

from contextlib import AbstractContextManager, ExitStack
from typing import Any

import optimum.quanto

from ._quanto.fast_paths import TENSOR_OVERRIDES
from ._quanto.overrides import Layer, Override, lock


def _requantize(model: Any, state_dict: Any, quantization_map: Any, device: Any = None) -> None:
    # This body runs with the globals of quanto's module.
    from qrepack import requantize

    requantize(model, state_dict, quantization_map, device, strict=False)


_PATCH = Layer(
    "patch()",
    height=1,
    overrides=[
        *TENSOR_OVERRIDES,
        # Replacing the code, not the name, also reaches everyone who has already imported the function.
        Override(
            optimum.quanto.requantize,
            "__code__",
            "model state_dict quantization_map device",
            lambda original: _requantize.__code__,
        ),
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
