"""The consumer that writes files: it spells entries in a format, and shares them out among shards."""

import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from tqdm import tqdm

from .._entries.lazy import Entries, Lazy, LazyTensor, LazyWeight
from .._files.file_names import index_name
from .._files.json_files import write_json
from .._formats.interface import Format
from .._formats.quanto_keys import tensor_key
from .safetensors_writing import save_file

Notes = Mapping[str, str]


def is_untied(entries: Entries, ties: Iterable[tuple[str, str]]) -> bool:
    """Tell whether a declared tie has come apart, as it does when a head is quantized."""
    stored = ((leader, follower) for leader, follower in ties if leader in entries and follower in entries)
    return any(entries[leader] is not entries[follower] for leader, follower in stored)


def stored_once(entries: Entries, is_filled_in: Callable[[str], bool]) -> tuple[Entries, dict[str, str]]:
    """Leave out the further names of a tied entry that every reader fills in. Also give the stored name for each."""
    owners: dict[Lazy, str] = {}
    for key in sorted(entries, key=is_filled_in):
        owners.setdefault(entries[key], key)
    aliases = {key: owners[entry] for key, entry in entries.items() if owners[entry] != key and is_filled_in(key)}
    return {key: entry for key, entry in entries.items() if key not in aliases}, aliases


class Contents:
    """The tensors of a checkpoint. With a `title`, writing them shows a progress bar."""

    def __init__(
        self, entries: Entries, format: type[Format], aliases: Mapping[str, str] = {}, title: str | None = None
    ) -> None:
        self._title = title
        self._units: dict[str, dict[str, LazyTensor]] = {}  # The parts of one weight stay together in a shard.
        for key, entry in entries.items():
            self._units.setdefault(tensor_key(key), {}).update(_spelled(format, key, entry))
        self._aliases: dict[str, dict[str, str]] = {}  # These are by the unit that has their tensors.
        for alias, key in aliases.items():
            names = zip(_spelled(format, alias, entries[key]), _spelled(format, key, entries[key]), strict=True)
            self._aliases.setdefault(tensor_key(key), {}).update(names)
        self.nbytes = sum(map(_size_of, self._units.values()))

    def write_file(self, path: Path, notes: Notes) -> None:
        self._write({path: list(self._units)}, notes, {})

    def write_shards(self, folder: Path, stem: str, shard_bytes: int, notes: Notes, first_notes: Notes) -> None:
        """Each file gets the `notes`, and the first one the `first_notes` too."""
        from huggingface_hub import split_state_dict_into_shards_factory

        split = split_state_dict_into_shards_factory(
            self._units,
            get_storage_size=_size_of,
            filename_pattern=f"{stem}{{suffix}}.safetensors",
            max_shard_size=shard_bytes,
        )
        self._write({folder / name: units for name, units in split.filename_to_tensors.items()}, notes, first_notes)
        if split.is_sharded:
            weight_map = {key: name for unit, name in split.tensor_to_filename.items() for key in self._units[unit]}
            write_json(folder / index_name(stem), {"metadata": split.metadata, "weight_map": weight_map})

    def _write(self, files: Mapping[Path, list[str]], notes: Notes, first_notes: Notes) -> None:
        is_hidden = True if self._title is None else None  # None leaves it to whether there is a terminal.
        with tqdm(
            total=self.nbytes, desc=self._title, unit="B", unit_scale=True, disable=is_hidden, file=sys.stderr
        ) as bar:
            for number, (path, units) in enumerate(files.items()):
                aliases = {alias: key for unit in units for alias, key in self._aliases.get(unit, {}).items()}
                own_notes = {**aliases, **notes, **(first_notes if number == 0 else {})}
                save_file([self._units[unit] for unit in units], path, own_notes, bar.update)


def _spelled(format: type[Format], key: str, entry: Lazy) -> dict[str, LazyTensor]:
    return format.spelled(key, entry) if isinstance(entry, LazyWeight) else {key: entry}


def _size_of(unit: Mapping[str, LazyTensor]) -> int:
    return sum(tensor.nbytes for tensor in unit.values())
