"""Reads the bytes of a file, and tells whether it has changed."""

import ctypes
import errno
import os
import sys
from io import FileIO
from pathlib import Path
from typing import NamedTuple

from torch import Tensor
from typing_extensions import Self

from .._core.native import lib, threads
from .._errors import CheckpointError

_WINDOWS_OUT_OF_MEMORY = (8, 14, 1450, 1455)
_OUT_OF_MEMORY_WORDS = ("allocate memory", "not enough memory", "paging file is too small", "bad_alloc")


class Stamp(NamedTuple):
    """What any write or replacement changes. A copy can restore `modified`, but not `touched`."""

    size: int
    modified: int
    touched: int


def stamp_of(path: Path) -> Stamp | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    # Windows gives no time of the last change. Elsewhere the inode cannot serve, since exFAT and FUSE make them up.
    return Stamp(status.st_size, status.st_mtime_ns, status.st_ino if sys.platform == "win32" else status.st_ctime_ns)


def changed(path: Path) -> CheckpointError:
    return CheckpointError(
        f"{path} changed while it was read: a save, a copy or a download is writing there. Try again once it is done."
    )


def is_out_of_memory(error: BaseException) -> bool:
    """torch reports it as a RuntimeError, which only its words set apart."""
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM or getattr(error, "winerror", None) in _WINDOWS_OUT_OF_MEMORY
    return isinstance(error, MemoryError) or any(words in str(error) for words in _OUT_OF_MEMORY_WORDS)


def unreadable(path: Path | str, error: BaseException) -> CheckpointError:
    """For what the operating system refuses, which says nothing about the file's content."""
    if is_out_of_memory(error):
        return CheckpointError(
            f"The system ran out of memory for {path}. The file is not at fault: free some memory, raise the "
            "process's limit, or enlarge the swap space or the page file."
        )
    return CheckpointError(
        f"Cannot read {path}: {getattr(error, 'strerror', error)}. Check the path and its permissions."
    )


def memory_of(tensor: Tensor, nbytes: int) -> memoryview:
    """The first bytes of a CPU tensor, which the caller keeps alive. `numpy()` would fix its storage's size."""
    return memoryview((ctypes.c_char * nbytes).from_address(tensor.data_ptr()))


class FileReader:
    """Reads at any position of any file, for one thread. It keeps the latest file open."""

    def __init__(self) -> None:
        self._file: FileIO | None = None
        self._path: Path | None = None

    def read_into(self, memory: memoryview, path: Path, offset: int) -> None:
        try:
            (file := self._opened(path)).seek(offset)
            while len(memory):
                if not (count := file.readinto(memory)):
                    raise changed(path)
                memory = memory[count:]
        except FileNotFoundError:
            raise changed(path) from None
        except OSError as error:
            raise unreadable(path, error) from error

    def read_if_cached(self, place: lib.Buffer, path: Path, offset: int) -> bool:
        """Read on all of torch's threads, unless that would wait for the disk or fail. Tell whether it is done."""
        try:
            return lib.read_cached(self._opened(path).fileno(), offset, place, threads())
        except OSError:
            return False

    def _opened(self, path: Path) -> FileIO:
        if self._file is None or path is not self._path:
            self.close()
            self._file, self._path = FileIO(path), path
        return self._file

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
            self._file = None
