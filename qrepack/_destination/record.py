"""The header entry by which a later save knows what came with a checkpoint.

Note [The record]
A tokenizer in a folder may be a copy that the last save made, or the user's work. Names and times cannot tell them
apart, so the weights' header lists a hash of each file that the source had to offer. A file that still has that hash is
a copy. The record lives and dies with the weights, and names no path.
"""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from xxhash import xxh3_64

from .._files.json_files import as_plain_utf8
from .._files.safetensors_files import LENGTH_BYTES, NOTES

_NOTE = "qrepack.saved"
_PIECE_BYTES = 1 << 20
_ALIGNMENT = 64


class Record(NamedTuple):
    is_conversion: bool
    companions: Mapping[str, str]  # The digest of each file, by its path inside the folder.

    def as_notes(self) -> dict[str, str]:
        fields = {"conversion": self.is_conversion, "companions": dict(sorted(self.companions.items()))}
        return {_NOTE: json.dumps(fields, separators=(",", ":"))}


def record_in(notes: Mapping[str, str]) -> Record | None:
    """Read a header's record. One that is damaged proves nothing, and so counts as none."""
    try:
        fields = json.loads(notes[_NOTE])
        return Record(bool(fields["conversion"]), dict(fields["companions"].items()))
    except (KeyError, TypeError, ValueError, AttributeError, RecursionError):
        return None


def add_notes(file: Path, notes: Mapping[str, str]) -> None:
    """Put entries into the header of a safetensors file that a library wrote. It has no room, so the file is copied."""
    copy = file.with_name(f"{file.name}.noted")
    with file.open("rb") as old, copy.open("wb") as new:
        header = json.loads(old.read(int.from_bytes(old.read(LENGTH_BYTES), "little")))
        header[NOTES] = {**(header.get(NOTES) or {}), **notes}
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-(LENGTH_BYTES + len(text)) % _ALIGNMENT)
        new.write(len(text).to_bytes(LENGTH_BYTES, "little") + text)
        shutil.copyfileobj(old, new, _PIECE_BYTES)
    copy.replace(file)


def digest_of(file: Path) -> str:
    """Hash a file as a save would copy it."""
    if file.suffix == ".json":
        return xxh3_64(as_plain_utf8(file.read_bytes())).hexdigest()
    digest = xxh3_64()
    with file.open("rb") as stream:
        while piece := stream.read(_PIECE_BYTES):
            digest.update(piece)
    return digest.hexdigest()
