"""A checkpoint's files as one lazy state dict. See Note [Reading a checkpoint]."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any
from weakref import WeakValueDictionary

from torch import Tensor
from tqdm import tqdm

from .._errors import CheckpointError, abridged
from .file_access import FileReader
from .file_contents import Header
from .file_names import is_index
from .json_files import read_index
from .reading import Batch, ReadAhead, Request, Use
from .sources import Location
from .weight_files import WeightFile, open_weight_file


class StoredTensors(Mapping[str, Any]):
    """With `mmap`, the tensors that a model may keep are mapped instead of read."""

    def __init__(self, location: Location, mmap: bool = False) -> None:
        self.location, self._mmap = location, mmap
        with location.blaming_changes():
            self.index = read_index(location.path) if is_index(location.entry) else None
            self.files = _open_files(location, self.index)
            self._gather_keys()
        self._start_reading()

    def _start_reading(self) -> None:
        self._claimable = WeakValueDictionary[int, Tensor]()
        self._uses: Mapping[str, Use] = {}
        self._read_ahead: ReadAhead | None = None
        self._bar: tqdm | None = None

    def _gather_keys(self) -> None:
        self._homes: dict[str, tuple[WeightFile, str]] = {}
        self._objects: dict[str, Any] = {}
        self._metadata: dict[str, Any] = {}  # The name under which a state dict has it.
        for name, file in self.files.items():
            self._homes |= {key: (file, key) for key in file.headers if not self.index or self.index.get(key) == name}
            self._objects |= {key: value for key, value in file.objects.items() if key not in file.headers}
            self._metadata |= {path: entry for path, entry in file.module_metadata.items() if isinstance(entry, dict)}
        if absent := [key for key in self.index or () if key not in self]:
            raise CheckpointError(
                f"{self.location.path} lists keys that their shards lack: {abridged(absent)}. The files are from "
                f"different saves: download them all again."
            )
        self.headers: dict[str, Header] = {key: file.headers[key] for key, (file, _) in self._homes.items()}
        self.nbytes = sum(header.nbytes for header in self.headers.values())
        self.aliases: set[str] = set()  # Only the files' notes have these keys, and any note may look like one.
        for file in self.files.values():
            self.add_aliases(file, file.aliases)

    def add_aliases(self, file: WeightFile, aliases: Mapping[str, str]) -> None:
        """Make tensors of a file available under further keys."""
        new = {alias: (file, key) for alias, key in aliases.items() if alias not in self}
        self._homes |= new
        self.aliases.update(new)

    def __iter__(self) -> Iterator[str]:
        return iter(self._homes | self._objects)

    def __len__(self) -> int:
        return len(self._homes | self._objects)

    def __contains__(self, key: object) -> bool:
        return key in self._homes or key in self._objects

    def __getitem__(self, key: str) -> Any:
        return self.read(key) if key in self._homes else self._objects[key]

    def home_of(self, key: str) -> tuple[WeightFile, str]:
        """Return a tensor's file and its key there."""
        return self._homes[key]

    def header_of(self, key: str) -> Header | None:
        file, stored_key = self._homes.get(key, (None, key))
        return None if file is None else file.headers[stored_key]

    def home_for_batch(self, key: str) -> tuple[WeightFile, str] | None:
        """Return a tensor's file and its key there, if a `Batch` can read it: in one piece, and not to be mapped."""
        if self._mmap or (home := self._homes.get(key)) is None:
            return None
        return home if (extent := home[0].extents.get(home[1])) is not None and extent.stride is None else None

    def read(self, key: str) -> Any:
        file, stored_key = self._homes[key]
        if stored_key not in file.extents:
            return file.objects[stored_key]
        use = self._uses.get(key, "keep")
        if self._read_ahead is not None and key in self._read_ahead:
            tensor = self._read_ahead.take(key)
            if self._bar is not None:
                self._bar.update(file.extents[stored_key].nbytes)
        elif use == "leave" and file.can_map(stored_key):
            tensor = file.mapped(stored_key, is_writable=False)
        elif self._mmap and file.reserve_mapping(stored_key):
            tensor = file.mapped(stored_key, is_writable=True)
        else:
            with FileReader() as reader:
                tensor = file.read(stored_key, reader)
            file.check_unchanged()
        if use == "keep" and file.extents[stored_key].stride is None:
            self._claimable[id(tensor)] = tensor
        return tensor

    def claim(self, tensor: Tensor) -> bool:
        return self._claimable.pop(id(tensor), None) is tensor

    @contextmanager
    def reading(self, uses: Mapping[str, Use]) -> Iterator[Batch]:
        requests, total = {}, 0
        for key, use in uses.items():
            is_read = use in ("batch", "convert") or (use == "keep" and not self._mmap)
            if is_read and (home := self._homes.get(key)):
                total += home[0].headers[home[1]].nbytes
                if use != "batch" and home[1] in home[0].extents:
                    requests[key] = Request(*home, use)
        # Even a disabled bar makes a lock between processes.
        is_shown = total and sys.stderr is not None and sys.stderr.isatty()
        bar = tqdm(total=total, desc="Loading", unit="B", unit_scale=True, leave=False) if is_shown else nullcontext()
        batch = Batch(lambda nbytes: self._bar is not None and self._bar.update(nbytes))
        try:
            with ReadAhead(requests) as self._read_ahead, bar as self._bar:
                self._uses = uses
                yield batch
                batch.flush()
        finally:
            batch.discard()
            self._uses, self._read_ahead, self._bar = {}, None, None
        self.location.check_unchanged()


def _open_files(location: Location, index: dict[str, str] | None) -> dict[str, WeightFile]:
    names = [location.entry] if index is None else sorted(set(index.values()))
    location.watch(names)
    if absent := [name for name in names if name not in location.folder.files]:
        raise CheckpointError(f"{location.path} lists shards that are missing: {abridged(absent)}. Download them too.")
    return {name: open_weight_file(location.folder.files[name]) for name in names}
