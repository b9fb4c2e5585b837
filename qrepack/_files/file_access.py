"""Reads the bytes of a file, and tells whether it has changed."""

import ctypes
import errno
import mmap
import os
import sys
from io import FileIO
from pathlib import Path
from typing import NamedTuple
from weakref import WeakSet

import numpy
import torch
from torch import Tensor
from typing_extensions import Self

from .._errors import CheckpointError
from .._runtime.native import lib, threads

_MAP_NORESERVE = 0x4000  # Python names it from 3.13.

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


def open_for_native(path: Path) -> tuple[FileIO, int]:
    """Open a file, and also return the number by which the native module reads it."""
    try:
        file = FileIO(path)
    except FileNotFoundError:
        raise changed(path) from None
    except OSError as error:
        raise unreadable(path, error) from error
    if sys.platform == "win32":
        import msvcrt

        return file, msvcrt.get_osfhandle(file.fileno())
    return file, file.fileno()


def system_error(number: int) -> OSError:
    if sys.platform == "win32":
        return ctypes.WinError(number)
    return OSError(number, os.strerror(number))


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

    def read_if_cached(self, place: "lib.Buffer", path: Path, offset: int) -> bool:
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


class MappedFile:
    """One mapping of a whole file, which lasts as long as any tensor from it.

    A write goes to a private copy of its page, and never to the file. Windows sets memory aside for all those copies
    at once, so what nobody can write to is mapped without `is_writable`.
    """

    def __init__(self, path: Path, is_writable: bool) -> None:
        try:
            with FileIO(path) as file:
                if is_writable and sys.platform == "linux":
                    # Without the flag, Linux sets memory aside too, and refuses a file that is larger than RAM.
                    mapping = mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE | _MAP_NORESERVE)
                else:
                    mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY if is_writable else mmap.ACCESS_READ)
        except (FileNotFoundError, ValueError):  # An empty file cannot be mapped.
            raise changed(path) from None
        except OSError as error:
            raise unreadable(path, error) from error
        self._path, self._bytes = path, numpy.frombuffer(mapping, numpy.uint8)
        self.addresses = range(start := self._bytes.ctypes.data, start + len(mapping))
        _alive.add(self)

    def tensor(self, offset: int, nbytes: int, dtype: torch.dtype) -> Tensor:
        """A flat tensor, whose storage covers these bytes alone."""
        if offset + nbytes > len(self.addresses):
            raise changed(self._path)
        # torch warns about a read-only buffer, so it gets the address instead.
        memory = (ctypes.c_char * nbytes).from_address(self.addresses[offset])
        vars(memory)["file"] = self
        return torch.frombuffer(memory, dtype=dtype)


_alive = WeakSet[MappedFile]()


def is_mapped(tensor: Tensor) -> bool:
    """Whether a CPU tensor lies in a file that qrepack mapped."""
    return any(tensor.data_ptr() in file.addresses for file in _alive)
