"""One file of tensors: safetensors, GGUF, or what `torch.save` writes. Opening one reads its description."""

from bisect import bisect
from pathlib import Path

from .._errors import CheckpointError
from .file_access import MappedFile, Stamp, changed, stamp_of
from .file_contents import Contents, Extent, refuse_oversized
from .file_names import PICKLE_SUFFIXES, SAFETENSORS_SUFFIXES
from .gguf_files import GGUF_MAGIC, describe_gguf
from .json_files import read_bytes, refuse_lfs_pointer
from .pickled_files import describe_pickle
from .safetensors_files import CHECKSUMS, describe_safetensors

_CHECKSUM_DIGITS = 16


class WeightFile:
    """What is read from it is sound only if `check_unchanged` passes later."""

    def __init__(self, path: Path, stamp: Stamp, contents: Contents) -> None:
        self.path = path
        self._stamp = stamp
        self.headers = contents.headers
        self.extents = contents.extents
        self.objects = contents.objects
        self.aliases = contents.aliases
        self.module_metadata = contents.module_metadata
        self.notes = contents.notes
        self.siblings = contents.siblings
        self.checksums = contents.notes.get(CHECKSUMS)
        for key in (*self.headers, *self.objects, *self.aliases, *self.module_metadata):
            refuse_oversized(path, str(key), len(self.headers[key].shape) if key in self.headers else 0)
        # This has the recorded checksum of each tensor that has yet to be found sound. See Note [Checksums].
        self.unchecked = self._recorded_checksums()
        self._mappings: dict[bool, MappedFile] = {}
        self._reserved: list[tuple[int, int]] = []  # These are the sorted starts and ends of mapped tensors.

    def _recorded_checksums(self) -> dict[str, str]:
        recorded = self.checksums
        if recorded is None:
            return {}
        if len(recorded) != _CHECKSUM_DIGITS * len(self.extents):
            # Tensors were added or removed, so the others' checksums may be anywhere in the list.
            return dict.fromkeys(self.extents, recorded)
        starts = range(0, len(recorded), _CHECKSUM_DIGITS)
        return {key: recorded[at : at + _CHECKSUM_DIGITS] for key, at in zip(sorted(self.extents), starts, strict=True)}

    @property
    def lacks_recorded_tensors(self) -> bool:
        return self.checksums is not None and len(self.checksums) > _CHECKSUM_DIGITS * len(self.extents)

    def is_unchanged(self) -> bool:
        return stamp_of(self.path) == self._stamp

    def check_unchanged(self) -> None:
        if not self.is_unchanged():
            raise changed(self.path)

    def mapping(self, *, is_writable: bool) -> MappedFile:
        if is_writable not in self._mappings:
            self._mappings[is_writable] = MappedFile(self.path, is_writable)
        return self._mappings[is_writable]

    def release_mappings(self) -> None:
        """Let each mapping end with its last tensor, however long this object lives."""
        self._mappings.clear()
        self._reserved.clear()

    def reserve(self, extent: Extent) -> bool:
        """Tell whether a model may have these bytes mapped. Only one tensor gets each, or a write would change two."""
        start = extent.offset
        end = start + extent.nbytes
        index = bisect(self._reserved, (start, end))
        neighbours = self._reserved[max(index - 1, 0) : index + 1]
        if any(first < end and start < last for first, last in neighbours):
            return False
        self._reserved.insert(index, (start, end))
        return True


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
