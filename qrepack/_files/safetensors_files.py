"""The safetensors format: the length of a JSON header, the header, and the tensors' bytes without gaps.

The library's reader cannot serve here: it maps the whole file, does not tell where a tensor lies, and is replaced by
importing mmgp.
"""

import base64
import io
import json
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from .._errors import CheckpointError
from .file_contents import Contents, Extent, Header, refuse_oversized
from .json_files import MAX_VALUES, parse_json, read_bytes, refuse_crowded
from .pickled_files import unpickle

# Entries of a safetensors header. Saved checkpoints depend on these names: see docs/checkpoints.md.
_MODULE_METADATA, _OBJECTS = "qrepack.module_metadata", "qrepack.objects"
NOTES, CHECKSUMS = "__metadata__", "qrepack.xxh3_64"
LENGTH_BYTES = 8
_MAX_HEADER_BYTES = 100_000_000  # The format's own limit.
DTYPES = {
    **{
        f"{kind}{bits}": getattr(torch, f"{name}{bits}")
        for kind, name in (("I", "int"), ("U", "uint"))
        for bits in (8, 16, 32, 64)
    },
    **{"F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32, "F64": torch.float64},
    **{"F8_E4M3": torch.float8_e4m3fn, "F8_E4M3FNUZ": torch.float8_e4m3fnuz, "F8_E5M2": torch.float8_e5m2},
    **{"F8_E5M2FNUZ": torch.float8_e5m2fnuz, "BOOL": torch.bool, "C64": torch.complex64},
}


def describe_safetensors(path: Path, size: int) -> Contents:
    entries, start = _read_header(path, size)
    notes, contents = entries.pop(NOTES, None) or {}, Contents()
    if not isinstance(notes, dict):
        raise _damaged(path, f"its {NOTES} is no JSON object")
    for key, entry in sorted(entries.items()):
        contents.headers[key], contents.extents[key] = _parse_entry(path, key, entry, start)
    for extent in sorted(contents.extents.values()):
        if extent.offset != start:
            raise _damaged(path, f"its tensors overlap or leave a gap at byte {start:,}")
        start += extent.nbytes
    if start != size:
        raise _damaged(path, f"its header describes {start:,} bytes, and it has {size:,}")
    _read_notes(path, {name: note for name, note in notes.items() if isinstance(note, str)}, contents)
    return contents


def _damaged(path: Path, reason: str) -> CheckpointError:
    return CheckpointError(
        f"{path} is truncated, damaged or not safetensors ({reason}). Unless it is still being written, download or "
        "copy it again."
    )


def _read_header(path: Path, size: int) -> tuple[dict[str, Any], int]:
    """The header's entries, and the offset of the first tensor."""
    end = LENGTH_BYTES + int.from_bytes(read_bytes(path, LENGTH_BYTES), "little")
    if end > min(size, _MAX_HEADER_BYTES):
        raise _damaged(path, f"its header would end at byte {end:,} of {size:,}")
    content = read_bytes(path, end)[LENGTH_BYTES:]
    refuse_crowded(content, f"The header of {path}", 4 * MAX_VALUES)  # A tensor takes eight.
    try:
        entries = json.loads(content.decode())
    except (ValueError, RecursionError) as error:
        raise _damaged(path, f"its header is not JSON: {error}") from None
    if not isinstance(entries, dict):
        raise _damaged(path, "its header is no JSON object")
    return entries, end


def _parse_entry(path: Path, key: str, entry: Any, start: int) -> tuple[Header, Extent]:
    try:
        dtype, shape, (begin, end) = DTYPES.get(entry["dtype"]), tuple(entry["shape"]), entry["data_offsets"]
    except (KeyError, TypeError, ValueError):
        raise _damaged(path, f"{key} lacks a dtype, a shape or its offsets") from None
    if dtype is None:
        raise CheckpointError(
            f"{path}: {key} is {entry['dtype']}, which quanto never saves, and qrepack does not read. MXFP8, MXFP4 and "
            "NVFP4 checkpoints have such types. Load it with the library that wrote it."
        )
    refuse_oversized(path, key, len(shape))
    header = Header(shape, dtype)
    if not all(type(n) is int and 0 <= n < 2**63 for n in (*shape, begin, end)) or header.nbytes != end - begin:
        raise _damaged(path, f"the shape of {key} does not fit its offsets")
    return header, Extent(start + begin, end - begin)


def decoded_note(path: Path, notes: Mapping[str, str], name: str) -> bytes:
    try:
        return base64.b64decode(notes[name])
    except ValueError as error:
        raise CheckpointError(f"{name} in {path} is not base64 ({error}). Download the file again.") from None


def _read_notes(path: Path, notes: Mapping[str, str], contents: Contents) -> None:
    # safetensors' own `save_model` records a tied key as a note whose value is the stored key.
    contents.aliases = {key: kept for key, kept in notes.items() if kept in contents.headers and key != "format"}
    contents.notes = notes
    if _MODULE_METADATA in notes:
        text = notes[_MODULE_METADATA].encode(errors="replace")
        contents.module_metadata = parse_json(text, f"{_MODULE_METADATA} in {path}")
    if _OBJECTS in notes:
        contents.objects = unpickle(io.BytesIO(decoded_note(path, notes, _OBJECTS)), f"{_OBJECTS} in {path}")


def notes_for(module_metadata: Mapping[str, object], objects: Mapping[str, object]) -> dict[str, str]:
    """The header entries that carry what safetensors has no place for. Raises if they would not load."""
    try:
        notes = {_MODULE_METADATA: json.dumps(module_metadata, separators=(",", ":"))}
    except (TypeError, ValueError) as error:
        raise CheckpointError(f"The state dict's _metadata is not JSON ({error}). Keep it to plain values.") from error
    for key, value in objects.items():
        try:
            torch.load(io.BytesIO(_pickled(value)), map_location="cpu", weights_only=True)
        except (pickle.PickleError, AttributeError, TypeError) as error:
            raise CheckpointError(
                f"{key} cannot be saved, since loading it would have to run code. Make it of tensors, numbers, "
                "strings, lists and dicts."
            ) from error
    return notes | ({_OBJECTS: base64.b64encode(_pickled(dict(objects))).decode()} if objects else {})


def _pickled(value: object) -> bytes:
    torch.save(value, buffer := io.BytesIO())
    return buffer.getvalue()
