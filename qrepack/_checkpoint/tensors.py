"""A checkpoint's files as one lazy state dict.

Note [Mapped memory]
The pages of a mapped file count as the process's memory until it is unmapped, which would double a load's peak. So the
files are mapped anew for each window of the checkpoint, and a mapping goes with the last tensor that was read from it.
Each new mapping parses the header again, so there is a fixed number of windows, whatever the size.
"""

import mmap
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from .._core import native
from .._errors import CheckpointError
from .._model.complaints import some
from .._model.source import FileBacked
from .file_names import is_index
from .index import read_index
from .location import Location
from .weight_files import Header, Reader, WeightFile, open_weight_file

_WINDOWS = 16
_WINDOW_BYTES = (4 << 20, 1 << 30)


class StoredTensors(FileBacked):
    def __init__(self, location: Location) -> None:
        self.location = location
        self.index = read_index(location.path) if is_index(location.entry) else None
        self.files = _open_files(location, self.index)
        self._homes: dict[str, tuple[WeightFile, str]] = {}
        self._objects: dict[str, Any] = {}
        self._metadata: dict[str, Any] = {}  # The name under which a state dict has it.
        for name, file in self.files.items():
            self._homes |= {key: (file, key) for key in file.headers if not self.index or self.index.get(key) == name}
            self._objects |= file.objects
            self._metadata |= {path: entry for path, entry in file.module_metadata.items() if isinstance(entry, dict)}
        if absent := [key for key in self.index or () if key not in self]:
            raise CheckpointError(
                f"{location.path} lists keys that their shards lack: {some(absent)}. The files are from different "
                "saves: download them all again."
            )
        self.headers: dict[str, Header] = {key: file.headers[key] for key, (file, _) in self._homes.items()}
        self.nbytes = sum(header.nbytes for header in self.headers.values())
        for file in self.files.values():
            self._homes |= {alias: (file, key) for alias, key in file.aliases.items() if alias not in self}
        self._window_bytes = min(max(self.nbytes // _WINDOWS, _WINDOW_BYTES[0]), _WINDOW_BYTES[1])
        self._readers: dict[WeightFile, Reader] = {}
        self._bytes_in_window = 0
        self._stream: _Stream | None = None

    def __iter__(self) -> Iterator[str]:
        return iter(self._homes | self._objects)

    def __len__(self) -> int:
        return len(self._homes | self._objects)

    def __contains__(self, key: object) -> bool:
        return key in self._homes or key in self._objects

    def __getitem__(self, key: str) -> Any:
        if key not in self._homes:
            return self._objects[key]
        if self._stream is not None and key in self._stream:
            return self._stream.take(key)
        if self._bytes_in_window >= self._window_bytes:
            self._readers, self._bytes_in_window = {}, 0
        self._bytes_in_window += self.size_of(key)
        return self.read(key, self._readers)

    def header_of(self, key: str) -> Header | None:
        file, stored_key = self._homes.get(key, (None, key))
        return None if file is None else file.headers[stored_key]

    def size_of(self, key: str) -> int:
        header = self.header_of(key)
        return 0 if header is None else header.nbytes

    def read(self, key: str, readers: dict[WeightFile, Reader]) -> Tensor:
        file, stored_key = self._homes[key]
        if file not in readers:
            readers[file] = file.open()
        return readers[file](stored_key)

    @contextmanager
    def reading(self, keys: Sequence[str]) -> Iterator[None]:
        self._readers = {}
        windows: list[list[str]] = [[]]
        filled = total = 0
        for key in filter(self._homes.__contains__, keys):
            size = self.size_of(key)
            if filled and filled + size > self._window_bytes and size > mmap.PAGESIZE:
                windows.append([])
                filled = 0
            windows[-1].append(key)
            filled, total = filled + size, total + size
        # Even a disabled bar makes a lock between processes.
        is_shown = sys.stderr is not None and sys.stderr.isatty()
        progress = (
            tqdm(total=total, desc="Loading", unit="B", unit_scale=True, leave=False) if is_shown else nullcontext()
        )
        with ThreadPoolExecutor(1, "qrepack-read") as worker, progress as bar:
            self._stream = _Stream(self, windows, worker, bar)
            try:
                yield
            finally:
                self._stream = None


class _Stream:
    """A second thread has the next window read from the disk, while the load repacks this one."""

    def __init__(self, tensors: StoredTensors, windows: list[list[str]], worker: ThreadPoolExecutor, bar: Any) -> None:
        self.tensors, self._windows, self._worker, self._bar = tensors, windows, worker, bar
        self._window_of = {key: number for number, keys in enumerate(windows) for key in keys}
        self._started: list[dict[str, Tensor]] = []

    def __contains__(self, key: str) -> bool:
        return key in self._window_of

    def take(self, key: str) -> Tensor:
        number = self._window_of.pop(key)
        for keys in self._windows[len(self._started) : number + 2]:
            self._started.append(self._open(keys))
        tensor = self._started[number].pop(key)
        if self._bar is not None:
            self._bar.update(tensor.nbytes)
        return tensor

    def _open(self, keys: list[str]) -> dict[str, Tensor]:
        readers: dict[WeightFile, Reader] = {}
        tensors = {key: self.tensors.read(key, readers) for key in keys}
        self._worker.submit(_read_ahead, list(filter(_is_worth_reading_ahead, tensors.values())))
        return tensors


def _is_worth_reading_ahead(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.layout == torch.strided and tensor.nbytes > mmap.PAGESIZE and tensor.is_contiguous()


def _read_ahead(tensors: list[Tensor]) -> None:
    """One call without the GIL, so that this thread does not slow the load's Python."""
    native.lib.read_ahead([native.buffer(tensor) for tensor in tensors])


def _open_files(location: Location, index: dict[str, str] | None) -> dict[str, WeightFile]:
    names = [location.entry] if index is None else sorted(set(index.values()))
    if absent := [name for name in names if name not in location.folder.files]:
        raise CheckpointError(f"{location.path} lists shards that are missing: {some(absent)}. Download them too.")
    return {name: open_weight_file(location.folder.files[name]) for name in names}
