"""Where a tensor's bytes lie in a file, and the ways to get them from there."""

import ctypes
from typing import NamedTuple

import torch
from torch import Tensor

from .._runtime import memory
from .._runtime.devices import CPU
from .._runtime.native import lib, threads
from .checksums import Check, refuse_damaged
from .file_access import FileReader, memory_of
from .file_contents import Extent, Header
from .weight_files import WeightFile

_PARALLEL_BYTES = 2 << 20  # From here on, a read of cached bytes gains from several threads.
_COMPARED_BYTES = 1 << 20


class Place(NamedTuple):
    """A stored tensor, or a run of its bytes in any shape."""

    file: WeightFile
    key: str  # This names the stored tensor, as the file spells it.
    header: Header
    extent: Extent

    @staticmethod
    def of(file: WeightFile, key: str) -> "Place":
        return Place(file, key, file.headers[key], file.extents[key])

    def part(self, skipped_bytes: int, header: Header) -> "Place":
        """Describe some of a contiguous tensor's bytes as another tensor."""
        return Place(self.file, self.key, header, Extent(self.extent.offset + skipped_bytes, header.nbytes))

    def check_for(self, values: Tensor | None) -> Check:
        """Say how to check the stored tensor, once this place has been read into `values`, or read otherwise."""
        is_whole = self.extent == self.file.extents[self.key]
        return Check(self.file, self.key, values if is_whole else None)

    def check(self, values: Tensor | None = None) -> None:
        """Raise if the stored tensor differs from its checksum. See Note [Checksums]."""
        if self.key in self.file.unchecked:
            refuse_damaged([self.check_for(values)])

    def read(self) -> Tensor:
        """Read and check the tensor. Inside `memory.taken_from`, it gets scratch memory."""
        shape, dtype = self.header
        tensor = memory.empty(shape, dtype, CPU) if self.extent.stride is None else self.allocate()
        self.read_into(tensor)
        return tensor

    def read_into(self, tensor: Tensor) -> None:
        nbytes = self.extent.nbytes
        with FileReader() as reader:
            is_large = nbytes >= _PARALLEL_BYTES
            if not (is_large and self.read_if_cached(tensor, reader)):
                reader.read_into(memory_of(tensor, nbytes), self.file.path, self.extent.offset)
        self.file.check_unchanged()
        self.check(tensor)

    def has_same_bytes(self, other: "Place") -> bool:
        """Compare two contiguous tensors of one size, with little memory."""
        if (self.file, self.extent) == (other.file, other.extent):
            return True
        with FileReader() as our_reader, FileReader() as their_reader:
            for start in range(0, self.extent.nbytes, _COMPARED_BYTES):
                if start == 0 or self.extent.nbytes - start < _COMPARED_BYTES:
                    ours = bytearray(min(self.extent.nbytes - start, _COMPARED_BYTES))
                    theirs = bytearray(len(ours))
                our_reader.read_into(memoryview(ours), self.file.path, self.extent.offset + start)
                their_reader.read_into(memoryview(theirs), other.file.path, other.extent.offset + start)
                if ours != theirs:
                    return False
        return True

    # The methods below are the steps of a read. Whoever uses them checks the tensor and the file afterwards.

    def allocate(self) -> Tensor:
        """Allocate the tensor. Its pages are backed by whoever reads into them."""
        shape, dtype = self.header
        if self.extent.stride is None:
            return torch.empty(shape, dtype=dtype, device=CPU)
        return self.shaped(torch.empty(self.extent.nbytes // dtype.itemsize, dtype=dtype, device=CPU))

    def shaped(self, flat: Tensor) -> Tensor:
        shape, stride = self.header.shape, self.extent.stride
        return flat.view(shape) if stride is None else flat.as_strided(shape, stride)

    def read_with(self, reader: FileReader) -> Tensor:
        """Read on the calling thread alone."""
        tensor = self.allocate()
        self.read_piece(tensor, 0, self.extent.nbytes, reader)
        return tensor

    def read_piece(self, tensor: Tensor, start: int, end: int, reader: FileReader) -> None:
        """Fill the bytes from `start` to `end` of a tensor."""
        if end - start >= memory.LARGE_BYTES:
            lib.prefault((tensor.data_ptr() + start, end - start), 1)
        reader.read_into(memory_of(tensor, end)[start:], self.file.path, self.extent.offset + start)

    def seems_cached(self, reader: FileReader) -> bool:
        """Judge by the last byte, which the system's own reading ahead reaches last."""
        byte = ctypes.c_byte()
        last = self.extent.offset + self.extent.nbytes - 1
        return reader.read_if_cached((ctypes.addressof(byte), 1), self.file.path, last)

    def read_if_cached(self, tensor: Tensor, reader: FileReader) -> bool:
        """Read on all threads, unless that would wait for the disk. Tell whether it is done."""
        target = tensor.data_ptr(), self.extent.nbytes
        lib.prefault(target, threads())
        return reader.read_if_cached(target, self.file.path, self.extent.offset)

    @property
    def can_be_mapped(self) -> bool:
        """Not every writer aligns its tensors."""
        return self.extent.nbytes > 0 and self.extent.offset % self.header.dtype.itemsize == 0

    def mapped(self, *, is_writable: bool) -> Tensor:
        mapping = self.file.mapping(is_writable=is_writable)
        return self.shaped(mapping.tensor(self.extent.offset, self.extent.nbytes, self.header.dtype))
