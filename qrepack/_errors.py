import sys
import warnings
from collections.abc import Iterable
from pathlib import Path
from types import FrameType

_LISTED = 5


class QRepackError(Exception):
    """The base of qrepack's errors."""


class LayoutError(QRepackError, ValueError):
    """A layout cannot hold a weight, or cannot be used where it was asked for."""


class CheckpointError(QRepackError, ValueError):
    """A checkpoint or its quantization map does not fit the model."""


class QRepackWarning(UserWarning):
    """The category of qrepack's warnings."""


def warn(message: str) -> None:
    """Warn at the line that called into qrepack."""
    package = Path(__file__).parent
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and (
        package in (file := Path(frame.f_code.co_filename)).parents or file.stem == "contextlib"
    ):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, QRepackWarning, stacklevel=level)


def abridged(items: Iterable[str]) -> str:
    listed = list(items)
    rest = len(listed) - _LISTED
    return ", ".join(map(str, listed[:_LISTED])) + (f" and {rest} more" if rest > 0 else "")
