"""Groups the weights files of a folder into checkpoints, and judges each by its tensors and not by its names."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property

import torch
from torch import Tensor
from xxhash import xxh3_64_hexdigest

from .._errors import CheckpointError
from .._files.file_access import FileReader, memory_of
from .._files.file_contents import Header
from .._files.file_names import PICKLE_SUFFIXES, is_index, is_weights, map_names, stem_of
from .._files.folder import Folder
from .._files.json_files import read_index
from .._files.places import Place
from .._files.weight_files import WeightFile, open_weight_file
from .._formats.quanto_keys import is_codes, is_part, quantized_modules_in
from .._libraries.wrappers import bare_name
from .new_model import ADAPTER_STEM
from .record import Record, record_in

_COMPARED_ROWS = 64


class WeightSet:
    """The files of one checkpoint, whole or not. `names` starts with the file that a reader opens first."""

    def __init__(self, folder: Folder, names: list[str]) -> None:
        self.folder, self.names = folder, names
        self.entry = names[0]
        self.path = folder.path / self.entry
        self.stem = stem_of(self.entry)
        self.is_adapter = self.stem.partition(".")[0] == ADAPTER_STEM
        self.is_pickled = not set(self.entry.lower().split(".")[1:]).isdisjoint(PICKLE_SUFFIXES)

    @cached_property
    def _files(self) -> list[WeightFile]:
        files = []
        for name in self.names:
            with suppress(CheckpointError):
                if not is_index(name):
                    files.append(open_weight_file(self.folder.files[name]))
        return files

    @cached_property
    def _homes(self) -> dict[str, tuple[WeightFile, str]]:
        return {bare_name(key): (file, key) for file in self._files for key in file.headers}

    @cached_property
    def headers(self) -> dict[str, Header]:
        return {name: file.headers[key] for name, (file, key) in self._homes.items()}

    @property
    def is_readable(self) -> bool:
        return bool(self._files)

    @property
    def has_map(self) -> bool:
        return bool(map_names(self.folder.files, self.entry))

    @cached_property
    def record(self) -> Record | None:
        return next(filter(None, (record_in(file.notes) for file in self._files)), None)

    @property
    def is_own(self) -> bool:
        """Whether qrepack wrote it."""
        return self.record is not None or any(file.checksums is not None for file in self._files)

    @cached_property
    def is_frozen(self) -> bool:
        """Whether it has quanto's codes."""
        return any(map(is_part, self.headers))

    @cached_property
    def quanto_modules(self) -> set[str]:
        """The layers that quanto has quantized. Until they are frozen, their weights are the exact floats."""
        return set(quantized_modules_in(self.headers))

    @cached_property
    def codes(self) -> Counter[Header]:
        """What quanto's codes are like, whatever their layers are called."""
        return Counter(header for key, header in self.headers.items() if is_codes(key))

    def digests(self, wanted: Callable[[str], object] = bool) -> Counter[str]:
        """Hash the tensors whose keys are wanted, one at a time."""
        digests = Counter[str]()
        with FileReader() as reader:
            for name, (file, key) in self._homes.items():
                if wanted(name):
                    tensor = (
                        Place.of(file, key).read_with(reader) if key in file.extents else file.objects[key]
                    ).contiguous()
                    digests[xxh3_64_hexdigest(memory_of(tensor, tensor.nbytes))] += 1
        return digests

    def has_same_tensors(self, other: "WeightSet") -> bool:
        is_alike = self.is_readable and Counter(self.headers.values()) == Counter(other.headers.values())
        return is_alike and self.digests() == other.digests()

    def likeness(self, other: "WeightSet") -> float:
        """Correlate some rows of the largest matrix that both have, which in a language model is the embedding.

        Casting a model leaves that at 1, and training lowers it a little. Between unrelated models it is near 0.
        """
        keys = [
            key
            for key, (shape, dtype) in self.headers.items()
            if len(shape) > 1 and min(shape[:2]) > 1 and not dtype.is_complex
            if key in other.headers and other.headers[key].shape[1:] == shape[1:]
        ]
        if not keys or self.is_pickled or other.is_pickled:
            return 0.0
        key = max(keys, key=lambda key: (not is_part(key), "embed" in key, self.headers[key].nbytes))
        height = min(self.headers[key].shape[0], other.headers[key].shape[0])
        rows = range(0, height, max(1, height // _COMPARED_ROWS))
        if len(rows) < 2:
            return 0.0
        return float(torch.cosine_similarity(self._centered(key, rows), other._centered(key, rows), dim=0, eps=1e-30))

    def _centered(self, name: str, rows: range) -> Tensor:
        file, key = self._homes[name]
        place = Place.of(file, key)
        row = Header(place.header.shape[1:], place.header.dtype)
        with FileReader() as reader:
            values = torch.stack([place.part(number * row.nbytes, row).read_with(reader).double() for number in rows])
        return (values - values.mean(dim=0)).flatten()


def weight_sets_in(folder: Folder) -> list[WeightSet]:
    return [WeightSet(folder, names) for names in _groups_in(folder)]


def _groups_in(folder: Folder) -> Iterator[list[str]]:
    """Yield each index with the files that it lists, then each other file. Shards without an index stay together."""
    listed: set[str] = set()
    for index in sorted(filter(is_index, folder.files)):
        shards: set[str] = set()
        with suppress(CheckpointError):
            shards = folder.files.keys() & read_index(folder.files[index]).values()
        listed |= shards
        yield [index, *sorted(shards)]
    others: dict[tuple[str, str, bool], list[str]] = {}
    for name in sorted(filter(is_weights, folder.files.keys() - listed)):
        base, _, suffix = name.rpartition(".")
        is_shard = base != stem_of(name)
        others.setdefault((stem_of(name), suffix, is_shard), []).append(name)
    yield from others.values()
