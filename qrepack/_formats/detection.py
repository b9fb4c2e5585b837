"""Finds out which format a checkpoint is in."""

from collections.abc import Iterable, Sequence

from .._errors import CheckpointError
from .._files.file_names import is_index, map_names
from .._files.folder import Folder
from .._files.json_files import read_index
from .._files.sources import Source
from .._libraries.configs import CONFIG
from .checkpoint import Checkpoint
from .comfy import ComfyFormat
from .compressed_tensors import CompressedTensorsFormat
from .floats import FloatFormat, UnscaledFloat8Format
from .gguf import GgufFormat
from .interface import Format, foreign_mark_in, not_read
from .quanto import QuantoFormat, has_quanto_keys

# The first format that claims a checkpoint reads it.
FORMATS: list[type[Format]] = [
    QuantoFormat,
    GgufFormat,
    CompressedTensorsFormat,
    ComfyFormat,
    UnscaledFloat8Format,
    FloatFormat,
]


def format_of(checkpoint: Checkpoint) -> Format:
    """Return the reader of a checkpoint, or raise if it is in a format that qrepack does not read."""
    for format in FORMATS:
        if format.claims(checkpoint):
            return format(checkpoint)
    name, key = foreign_mark_in(checkpoint) or ("", "")
    if name == CompressedTensorsFormat.name:
        raise CheckpointError(
            f"{checkpoint.location.path} is a {name} checkpoint (it has {key}), whose scheme is in the "
            f"quantization_config of its {CONFIG}. Put that file beside it."
        )
    raise not_read(checkpoint, name, f"it has {key}")


def is_quantized(checkpoint: Checkpoint) -> bool:
    return not isinstance(format_of(checkpoint), FloatFormat)


def needs_qrepack(checkpoint: Checkpoint) -> bool:
    """Tell whether the model's library would misread a checkpoint. A `quantization_config` hands others to it."""
    if QuantoFormat.claims(checkpoint):
        return True
    has_config = ComfyFormat.claims(checkpoint) and checkpoint.has_config
    return has_config and not checkpoint.whole_config().get("quantization_config")


def first_checkpoint(
    source: Source, entries: Iterable[str], *, mmap: bool = False, checksums: bool = True
) -> Checkpoint | None:
    """Open the first of these weights files or indexes that the source has."""
    entry = next(filter(source.names().__contains__, entries), None)
    return None if entry is None else Checkpoint(source.locate(entry=entry), mmap=mmap, checksums=checksums)


def first_needs_qrepack(source: Source, entries: Sequence[str]) -> bool:
    """Tell that of the first of these weights files or indexes. Shards are fetched only if the keys show scales."""
    names = source.names()
    entry = next(filter(names.__contains__, entries), None)
    if entry is not None and is_index(entry):
        keys = read_index(Folder(source.fetch([entry])).files[entry])
        if has_quanto_keys(keys, bool(map_names(names, entry))):
            return True
        if foreign_mark_in(keys) is None:
            return False
    checkpoint = first_checkpoint(source, entries)
    return checkpoint is not None and needs_qrepack(checkpoint)
