"""Tensors whose memory is a file's."""

import ctypes
import mmap
import sys
from io import FileIO
from pathlib import Path
from weakref import WeakSet

import numpy
import torch
from torch import Tensor

from .file_access import changed, unreadable

_MAP_NORESERVE = 0x4000  # Python names it from 3.13.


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
