"""A checkpoint's files as one lazy state dict. See Note [Reading a checkpoint]."""

import sys
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from copy import copy
from typing import Any

from torch import Tensor
from tqdm import tqdm
from typing_extensions import Self

from .._errors import CheckpointError, abridged
from .checksums import Check, refuse_damaged
from .file_contents import Header
from .file_names import is_index
from .json_files import read_index
from .places import Place
from .reading import Batch, ReadAhead, Use
from .sources import Location
from .weight_files import WeightFile, open_weight_file


class StoredTensors(Mapping[str, Any]):
    """With `mmap`, the tensors that a model may keep are mapped instead of read."""

    def __init__(self, location: Location, *, mmap: bool = False, checksums: bool = True) -> None:
        self.location = location
        self._mmap = mmap
        with location.blaming_changes():
            self.index = read_index(location.path) if is_index(location.entry) else None
            self.files = _open_files(location, self.index)
            self._gather_keys()
        if not checksums:
            for file in self.files.values():
                file.unchecked.clear()
        self.ties: dict[str, str] = {}  # For each tensor that is tied to another, this has the key of that one.
        self.left_out: frozenset[str] = frozenset()  # These keys of the files belong to other models.
        self.mapped: list[Check] = []  # These tensors were given out without being read, and so without a check.
        self._read_ahead: ReadAhead | None = None
        self._bar: tqdm | None = None

    def _gather_keys(self) -> None:
        self._homes: dict[str, tuple[WeightFile, str]] = {}
        self._objects: dict[str, Any] = {}
        self.module_metadata: dict[str, Any] = {}
        for name, file in self.files.items():
            self._homes |= {key: (file, key) for key in file.headers if not self.index or self.index.get(key) == name}
            self._objects |= {key: value for key, value in file.objects.items() if key not in file.headers}
            self.module_metadata |= {path: e for path, e in file.module_metadata.items() if isinstance(e, dict)}
        if absent := [key for key in self.index or () if key not in self]:
            raise CheckpointError(
                f"{self.location.path} lists keys that their shards lack: {abridged(absent)}. The files are from "
                f"different saves: download them all again."
            )
        self.headers: dict[str, Header] = {key: file.headers[key] for key, (file, _) in self._homes.items()}
        self.aliases: set[str] = set()  # Only the files' notes have these keys, and any note may look like one.
        for file in self.files.values():
            self.add_aliases(file, file.aliases)

    def add_aliases(self, file: WeightFile, aliases: Mapping[str, str]) -> None:
        """Make tensors of a file available under further keys."""
        new = {alias: (file, key) for alias, key in aliases.items() if alias not in self}
        self._homes |= new
        self.aliases.update(new)

    def only(self, keys: Collection[str]) -> Self:
        """Return the same files, as if they held no other keys."""
        kept = set(keys)
        part = copy(self)
        part._homes = {key: home for key, home in self._homes.items() if key in kept}
        part._objects = {key: value for key, value in self._objects.items() if key in kept}
        part.headers = {key: header for key, header in self.headers.items() if key in kept}
        part.aliases = self.aliases & kept
        part.ties = {key: leader for key, leader in self.ties.items() if key in kept}
        part.left_out = self.left_out.union(key for key in self if key not in kept)
        return part

    def __iter__(self) -> Iterator[str]:
        return iter(self._homes | self._objects)

    def __len__(self) -> int:
        return len(self._homes | self._objects)

    def __contains__(self, key: object) -> bool:
        return key in self._homes or key in self._objects

    def __getitem__(self, key: str) -> Any:
        if key not in self._homes:
            return self._objects[key]
        place = self.place_of(key)
        if place is not None:
            return place.read()
        file, stored_key = self._homes[key]
        return file.objects[stored_key]

    @property
    def nbytes(self) -> int:
        return sum(header.nbytes for header in self.headers.values())

    def header_of(self, key: str) -> Header | None:
        file, stored_key = self._homes.get(key, (None, key))
        return None if file is None else file.headers[stored_key]

    def place_of(self, key: str) -> Place | None:
        """Say where a tensor lies. An unusual tensor of a pickle has no place, and was read when that was opened."""
        file, stored_key = self._homes[key]
        return Place.of(file, stored_key) if stored_key in file.extents else None

    def checks(self) -> list[Check]:
        """List the checks of all the tensors."""
        return [Check(*self._homes[key]) for key in self.headers]

    def check_all(self) -> None:
        """Check the tensors now, for a reader that would not."""
        refuse_damaged(self.checks())

    @property
    def allows_batches(self) -> bool:
        return not self._mmap

    def take(self, place: Place, use: Use) -> Tensor:
        """Get a tensor for a model, in the way that suits its use."""
        if self._read_ahead is not None and self._read_ahead.use_of(place) == use:
            tensor = self._read_ahead.take(place)
            self._advance(place.extent.nbytes)
            return tensor
        is_left = use == "leave"
        is_wanted_mapped = is_left or (use == "keep" and self._mmap)
        if not (is_wanted_mapped and place.can_be_mapped):
            return place.read()
        if not is_left and not place.file.reserve(place.extent):
            return place.read()
        if place.key in place.file.unchecked:
            self.mapped.append(place.check_for(None))
        return place.mapped(is_writable=not is_left)

    @contextmanager
    def reading(self, uses: Mapping[Place, Use]) -> Iterator[Batch]:
        """Announce what the `with` block will `take` or batch, in order."""
        read = {
            place: use
            for place, use in uses.items()
            if use in ("batch", "convert") or (use == "keep" and not self._mmap)
        }
        total = sum(place.extent.nbytes for place in read)
        # Even a disabled bar makes a lock between processes.
        is_shown = total and sys.stderr is not None and sys.stderr.isatty()
        bar = tqdm(total=total, desc="Loading", unit="B", unit_scale=True, leave=False) if is_shown else nullcontext()
        ahead = ReadAhead({place: use for place, use in read.items() if use != "batch"})
        batch = Batch(self._advance)
        try:
            with ahead as self._read_ahead, bar as self._bar:
                yield batch
                batch.flush()
        finally:
            batch.discard()
            self._read_ahead = None
            self._bar = None
            for file in self.files.values():
                file.release_mappings()
        self.location.check_unchanged()

    def _advance(self, nbytes: int) -> None:
        if self._bar is not None:
            self._bar.update(nbytes)


def _open_files(location: Location, index: dict[str, str] | None) -> dict[str, WeightFile]:
    names = [location.entry] if index is None else sorted(set(index.values()))
    location.watch(names)
    if absent := [name for name in names if name not in location.folder.files]:
        raise CheckpointError(f"{location.path} lists shards that are missing: {abridged(absent)}. Download them too.")
    return {name: open_weight_file(location.folder.files[name]) for name in names}
