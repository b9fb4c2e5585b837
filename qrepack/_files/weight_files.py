"""One file of tensors: safetensors, GGUF, or what `torch.save` writes. Opening one reads its description."""

import ctypes
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from .._errors import CheckpointError
from .._runtime.devices import CPU
from .._runtime.memory import LARGE_BYTES, empty
from .._runtime.native import lib, threads
from .file_access import FileReader, MappedFile, Stamp, changed, memory_of, stamp_of
from .file_contents import Contents, refuse_oversized
from .file_names import PICKLE_SUFFIXES, SAFETENSORS_SUFFIXES
from .gguf_files import GGUF_MAGIC, describe_gguf
from .json_files import read_bytes, refuse_lfs_pointer
from .pickled_files import describe_pickle
from .safetensors_files import CHECKSUMS, describe_safetensors


class WeightFile:
    """Its methods take keys that have an extent. What they read is sound only if `check_unchanged` passes later."""

    def __init__(self, path: Path, stamp: Stamp, contents: Contents) -> None:
        self.path, self._stamp = path, stamp
        self.headers, self.extents, self.objects = contents.headers, contents.extents, contents.objects
        self.aliases, self.module_metadata = contents.aliases, contents.module_metadata
        self.notes, self.siblings, self.checksums = contents.notes, contents.siblings, contents.notes.get(CHECKSUMS)
        for key in (*self.headers, *self.objects, *self.aliases, *self.module_metadata):
            refuse_oversized(path, str(key), len(self.headers[key].shape) if key in self.headers else 0)
        self._mappings: dict[bool, MappedFile] = {}
        self._given: set[str] = set()

    def check_unchanged(self) -> None:
        if stamp_of(self.path) != self._stamp:
            raise changed(self.path)

    def holding(self, contents: Contents) -> "WeightFile":
        """Return the same file, with its bytes described as other tensors."""
        return WeightFile(self.path, self._stamp, contents)

    def allocate(self, key: str) -> Tensor:
        """Allocate a tensor with the size of its extent. Its pages are backed by whoever reads into them."""
        header, extent = self.headers[key], self.extents[key]
        if extent.stride is None:
            return torch.empty(header.shape, dtype=header.dtype, device=CPU)
        return self.shaped(key, torch.empty(extent.nbytes // header.dtype.itemsize, dtype=header.dtype, device=CPU))

    def shaped(self, key: str, flat: Tensor) -> Tensor:
        shape, stride = self.headers[key].shape, self.extents[key].stride
        return flat.view(shape) if stride is None else flat.as_strided(shape, stride)

    def read(self, key: str, reader: FileReader) -> Tensor:
        self.read_piece(key, tensor := self.allocate(key), 0, self.extents[key].nbytes, reader)
        return tensor

    def read_slice(self, key: str, index: int) -> Tensor:
        """Read `tensor[index]` of a contiguous tensor."""
        tensor = empty(self.headers[key].shape[1:], self.headers[key].dtype, CPU)
        with FileReader() as reader:
            offset = self.extents[key].offset + index * tensor.nbytes
            reader.read_into(memory_of(tensor, tensor.nbytes), self.path, offset)
        self.check_unchanged()
        return tensor

    def read_piece(self, key: str, tensor: Tensor, start: int, end: int, reader: FileReader) -> None:
        """Fill the bytes from `start` to `end` of a tensor."""
        if end - start >= LARGE_BYTES:
            lib.prefault((tensor.data_ptr() + start, end - start), 1)
        reader.read_into(memory_of(tensor, end)[start:], self.path, self.extents[key].offset + start)

    def seems_cached(self, key: str, reader: FileReader) -> bool:
        """Judge by the last byte, which the system's own reading ahead reaches last."""
        extent, byte = self.extents[key], ctypes.c_byte()
        last = extent.offset + extent.nbytes - 1
        return reader.read_if_cached((ctypes.addressof(byte), 1), self.path, last)

    def read_if_cached(self, key: str, tensor: Tensor, reader: FileReader) -> bool:
        lib.prefault(place := (tensor.data_ptr(), self.extents[key].nbytes), threads())
        return reader.read_if_cached(place, self.path, self.extents[key].offset)

    def can_map(self, key: str) -> bool:
        """Not every writer aligns its tensors."""
        extent = self.extents[key]
        return extent.nbytes > 0 and extent.offset % self.headers[key].dtype.itemsize == 0

    def mapped(self, key: str, is_writable: bool) -> Tensor:
        if is_writable not in self._mappings:
            self._mappings[is_writable] = MappedFile(self.path, is_writable)
        extent = self.extents[key]
        return self.shaped(key, self._mappings[is_writable].tensor(*extent[:2], self.headers[key].dtype))

    def reserve_mapping(self, key: str) -> bool:
        """Whether a model may have the mapped tensor. Only one tensor gets each byte, or a write would change two."""
        if key in self._given or key in self._overlapping or not self.can_map(key):
            return False
        self._given.add(key)
        return True

    @cached_property
    def _overlapping(self) -> set[str]:
        """Keys that start inside an earlier one's bytes, as ties and views in a pickle do."""
        keys, end = set(), 0
        for key, extent in sorted(self.extents.items(), key=lambda item: item[1].offset):
            if extent.offset < end:
                keys.add(key)
            end = max(end, extent.offset + extent.nbytes)
        return keys

    def open(self) -> Callable[[str], Tensor]:
        """Gives any of its tensors as safetensors' `load_file` does: mapped, and not yet read."""
        with FileReader() as reader:
            found = {k: self.mapped(k, True) if self.can_map(k) else self.read(k, reader) for k in self.extents}
        return (self.objects | found).__getitem__


def read_joined(homes: list[tuple[WeightFile, str]]) -> Tensor | None:
    """Read contiguous matrices into one, each below the last. Return None if they differ in width or dtype."""
    headers = [file.headers[key] for file, key in homes]
    if len({(header.shape[1:], header.dtype) for header in headers}) > 1 or len(headers[0].shape) != 2:
        return None
    heights = [header.shape[0] for header in headers]
    joined = empty((sum(heights), headers[0].shape[1]), headers[0].dtype, CPU)
    with FileReader() as reader:
        for (file, key), rows in zip(homes, joined.split(heights), strict=True):
            reader.read_into(memory_of(rows, rows.nbytes), file.path, file.extents[key].offset)
            file.check_unchanged()
    return joined


def open_weight_file(path: Path) -> WeightFile:
    stamp, start = stamp_of(path), read_bytes(path, 64)
    if stamp is None:
        raise changed(path)
    refuse_lfs_pointer(start, path)
    suffix = path.suffix[1:].lower()
    if start.startswith(GGUF_MAGIC) or suffix == "gguf":
        return WeightFile(path, stamp, describe_gguf(path, stamp.size))
    if start[8:9] == b"{" or suffix in SAFETENSORS_SUFFIXES:
        return WeightFile(path, stamp, describe_safetensors(path, stamp.size))
    if start.startswith((b"PK", b"\x80")) or suffix in PICKLE_SUFFIXES:
        return WeightFile(path, stamp, describe_pickle(path))
    raise CheckpointError(f"{path} is no safetensors, .pt or .bin file, nor an index. Pass one, or its folder.")
