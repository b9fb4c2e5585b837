"""Reads the JSON that comes with a checkpoint, in any encoding that an editor or PowerShell writes."""

import json
from pathlib import Path
from typing import Any

from .._errors import CheckpointError
from .._libraries.configs import Json
from .file_access import unreadable
from .file_contents import refuse_oversized
from .file_names import is_file_name

# A model of 5,000 layers has an index of 3 MB. Maps and indexes nest 2 deep, and configs up to about 6.
MAX_BYTES = 64 << 20
MAX_DEPTH = 32
MAX_VALUES = 1 << 20  # Tiny values take thirty times their text once they are parsed.
_LFS_POINTER = b"version https://git-lfs"


def refuse_lfs_pointer(start: bytes, name: object) -> None:
    if start.startswith(_LFS_POINTER):
        raise CheckpointError(f"{name} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder.")


def refuse_crowded(content: bytes, name: str, limit: int) -> None:
    """Counts the values of JSON text without parsing it: each follows a comma or opens a container."""
    if len(content) > limit and sum(map(content.count, b",{[")) > limit:
        raise CheckpointError(f"{name} is over the limit of {limit:,} values for JSON. Is it the right file?")


def read_bytes(path: Path, limit: int) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(limit)
    except OSError as error:
        raise unreadable(path, error) from error


def read_json(path: Path) -> Json:
    return parse_json(read_bytes(path, MAX_BYTES + 1), str(path))


def read_json_value(path: Path) -> object:
    return _parse_value(read_bytes(path, MAX_BYTES + 1), str(path))


def parse_json(content: bytes, name: str) -> Json:
    """`content` must hold an object."""
    if not isinstance(value := _parse_value(content, name), dict):
        raise CheckpointError(f"{name}: expected a JSON object, found {value!r:.60}. Is it the right file?")
    return value


def _parse_value(content: bytes, name: str) -> object:
    refuse_lfs_pointer(content, name)
    if len(content) > MAX_BYTES:
        raise CheckpointError(f"{name} is over the limit of {MAX_BYTES >> 20} MB for JSON. Is it the right file?")
    refuse_crowded(content, name, MAX_VALUES)
    too_deep = CheckpointError(f"{name} nests deeper than the limit of {MAX_DEPTH} levels. Is it the right file?")
    try:
        value = json.loads(content, object_pairs_hook=_without_conflicts)  # It detects the encoding and a BOM.
    except RecursionError:
        raise too_deep from None
    except UnicodeDecodeError as error:
        raise CheckpointError(f"{name} is not Unicode text ({error}). Save it as UTF-8.") from None
    except ValueError as error:
        raise CheckpointError(f"{name} is not valid JSON: {error}. Correct it, or download it again.") from None
    level: list[Any] = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_DEPTH):
        children = (child for parent in level for child in (parent.values() if isinstance(parent, dict) else parent))
        level = [child for child in children if isinstance(child, dict | list)]
    if level:
        raise too_deep
    return value


def _without_conflicts(pairs: list[tuple[str, Any]]) -> Json:
    result = dict(pairs)
    if len(result) < len(pairs):
        for key, value in pairs:
            if result[key] is not value and result[key] != value:
                raise ValueError(f"the key {key!r} has two different values")
    return result


def as_plain_utf8(content: bytes) -> bytes:
    """Return JSON text as the libraries read it: in UTF-8, without a BOM. What is no Unicode text stays as it is."""
    encoding = json.detect_encoding(content)
    try:
        return content if encoding == "utf-8" else content.decode(encoding).encode()
    except UnicodeError:
        return content


def write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def read_index(path: Path) -> dict[str, str]:
    """The name of each key's shard. Shards may be links, as in the hub's cache, but their names must be local."""
    weight_map = read_json(path).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise CheckpointError(f"{path}: expected a 'weight_map' from keys to shards, found none. Download it again.")
    for key, name in weight_map.items():
        refuse_oversized(path, key)
        if not is_file_name(name):
            raise CheckpointError(
                f"{path} puts {key!r} in {name!r:.200}, which is not a file name inside its folder. Put the shards "
                "beside the index, and list them by name alone."
            )
    return weight_map
