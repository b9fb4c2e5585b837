"""`patch` and `unpatch`."""

from contextlib import AbstractContextManager, ExitStack

from .overrides import lock
from .table import LIBRARIES_UNDER_PATCH, QUANTO_UNDER_PATCH


def patch() -> AbstractContextManager[object]:
    """Give unchanged quanto code the fast paths, in every thread. A second call does nothing.

    The `from_pretrained` of transformers and diffusers then loads quantized checkpoints, and their `save_pretrained`
    also saves the models that quanto alone has quantized.
    `with patch():` ends by restoring the state that it found.
    """
    undo = ExitStack()
    LIBRARIES_UNDER_PATCH.watch()
    with lock:
        if not QUANTO_UNDER_PATCH.is_held:
            QUANTO_UNDER_PATCH.hold()
            LIBRARIES_UNDER_PATCH.hold()
            undo.callback(unpatch)
    return undo


def unpatch() -> None:
    """Undo `patch()`. Weights that were built meanwhile keep their fast paths."""
    with lock:
        if QUANTO_UNDER_PATCH.is_held:
            LIBRARIES_UNDER_PATCH.release()
            QUANTO_UNDER_PATCH.release()
