"""The GGUF container: a header with named values, a list of tensors, and the tensors' bytes.

The gguf package gives the sizes of the block types. Its reader cannot serve here: it maps the whole file, and follows a
damaged count without end.
"""

import math
import os
import struct
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch

from .._errors import CheckpointError
from .file_access import unreadable
from .file_contents import MAX_KEY_LENGTH, MAX_RANK, Contents, Extent, Header
from .json_files import MAX_BYTES

GGUF_MAGIC = b"GGUF"
BLOCKS = "gguf.blocks"  # Among a file's siblings, this has the `Blocks` of each quantized tensor.
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "F64": torch.float64}
_DTYPES |= {"I8": torch.int8, "I16": torch.int16, "I32": torch.int32, "I64": torch.int64}
# ComfyUI-GGUF reshapes a tensor whose rows are no whole blocks, and records the true shape under this name.
_TRUE_SHAPE = "comfy.gguf.orig_shape."
_ALIGNMENT = "general.alignment"
_CONFIG = "config"  # ComfyUI-GGUF reads this field as ComfyUI reads the entry of that name in a safetensors header.
# A file of gigabytes has room for a damaged count, so its size alone is no limit. The longest lists in real files are
# a tokenizer's, with a few hundred thousand strings.
_MAX_COUNT = 1 << 20
_MAX_NESTING = 8
# These are the fewest bytes that one item of each list in the header takes.
_FIELD_BYTES, _TENSOR_BYTES, _STRING_BYTES = 14, 25, 8


class Blocks(NamedTuple):
    """What the bytes of a quantized tensor stand for. Its header has one block in each row."""

    kind: str
    shape: tuple[int, ...]


def gguf_package(path: Path) -> Any:
    try:
        import gguf
    except ImportError as error:
        raise CheckpointError(f"{path} is a GGUF file, which needs a package. Run `pip install gguf`.") from error
    return gguf


class _Listing(NamedTuple):
    """One line of the file's list of tensors."""

    key: str
    shape: tuple[int, ...]
    type_number: int
    offset: int


class _Parser:
    """Reads the header. Each count and length is checked before anything is read or allocated for it."""

    def __init__(self, file: BinaryIO, path: Path, size: int) -> None:
        self._file = file
        self._path = path
        self._size = size

    def _check_room(self, nbytes: int) -> None:
        if nbytes > self._size - self._file.tell():
            raise _damaged(self._path, "its header runs past its end")

    def _take(self, nbytes: int) -> bytes:
        self._check_room(nbytes)
        content = self._file.read(nbytes)
        if len(content) < nbytes:
            raise _damaged(self._path, "it became shorter while it was read")
        return content

    def _skip(self, nbytes: int) -> None:
        self._check_room(nbytes)
        self._file.seek(nbytes, os.SEEK_CUR)

    def _number(self, code: str) -> Any:
        content = self._take(struct.calcsize(code))
        return struct.unpack(f"<{code}", content)[0]

    def _count(self, items: str, *, limit: int, item_bytes: int, code: str = "Q") -> int:
        count: int = self._number(code)
        if count > limit:
            raise _damaged(self._path, f"it counts {count:,} {items}, and the limit is {limit:,}")
        self._check_room(count * item_bytes)
        return count

    def _name(self) -> str:
        length = self._count("bytes in a name", limit=MAX_KEY_LENGTH, item_bytes=1)
        if length == 0:  # A count that is too high leads into the padding.
            raise _damaged(self._path, "it has an entry without a name")
        return self._take(length).decode(errors="replace")

    def _value(self, kind: int, *, is_needed: bool, depth: int = 0) -> object:
        """Read a value, or only pass over it. Of arrays, just those as short as a shape are ever needed."""
        if kind in _NUMBERS:
            return self._number(_NUMBERS[kind])
        if kind == _STRING:
            length = self._count("bytes in a string", limit=MAX_BYTES, item_bytes=1)
            if is_needed:
                return self._take(length).decode(errors="replace")
            self._skip(length)
            return None
        if kind != _ARRAY:
            raise _damaged(self._path, f"it has a value of the unknown type {kind}")
        if depth == _MAX_NESTING:
            raise _damaged(self._path, f"its arrays are nested more than {_MAX_NESTING} deep")
        inner = self._number("I")
        item_bytes = struct.calcsize(_NUMBERS[inner]) if inner in _NUMBERS else _STRING_BYTES
        limit = MAX_BYTES if inner in _NUMBERS else _MAX_COUNT
        count = self._count("items in an array", limit=limit, item_bytes=item_bytes)
        if inner in _NUMBERS and count > MAX_RANK:
            self._skip(count * item_bytes)
            return None
        return [self._value(inner, is_needed=False, depth=depth + 1) for _ in range(count)]

    def _check_version(self) -> None:
        if self._take(len(GGUF_MAGIC)) != GGUF_MAGIC:
            raise _damaged(self._path, "it does not start as GGUF does")
        content = self._take(4)
        version = int.from_bytes(content, "little")
        if version in (2, 3):
            return
        is_big_endian = int.from_bytes(content, "big") in (2, 3)
        kind = "big-endian GGUF file" if is_big_endian else f"GGUF file of version {version}"
        raise CheckpointError(
            f"{self._path} is a {kind}, and qrepack reads the little-endian versions 2 and 3. Use another file of the "
            "model."
        )

    def _listing(self) -> _Listing:
        key = self._name()
        rank = self._count(f"dimensions of {key}", limit=MAX_RANK, item_bytes=8, code="I")
        lengths = [self._number("Q") for _ in range(rank)]
        type_number = self._number("I")
        offset = self._number("Q")
        return _Listing(key, tuple(reversed(lengths)), type_number, offset)

    def header(self) -> tuple[dict[str, object], list[_Listing]]:
        self._check_version()
        tensor_count = self._count("tensors", limit=_MAX_COUNT, item_bytes=_TENSOR_BYTES)
        field_count = self._count("fields", limit=_MAX_COUNT, item_bytes=_FIELD_BYTES)
        fields = {}
        for _ in range(field_count):
            name = self._name()
            kind = self._number("I")
            fields[name] = self._value(kind, is_needed=name == _CONFIG)
        return fields, [self._listing() for _ in range(tensor_count)]


def _damaged(path: Path, reason: str) -> CheckpointError:
    return CheckpointError(f"{path} is truncated, damaged or not GGUF ({reason}). Download or copy it again.")


def describe_gguf(path: Path, size: int) -> Contents:
    try:
        with path.open("rb") as file:
            fields, listings = _Parser(file, path, size).header()
            header_end = file.tell()
    except OSError as error:
        raise unreadable(path, error) from error
    alignment = fields.get(_ALIGNMENT, 32)
    if type(alignment) is not int or alignment <= 0:
        raise _damaged(path, f"its alignment is {alignment!r:.40}")
    start = -(-header_end // alignment) * alignment
    config = fields.get(_CONFIG)
    blocks: dict[str, Blocks] = {}
    contents = Contents(notes={_CONFIG: config} if isinstance(config, str) else {}, siblings={BLOCKS: blocks})
    types = {kind.value: (kind.name, *sizes) for kind, sizes in gguf_package(path).GGML_QUANT_SIZES.items()}
    for key, stored_shape, type_number, offset in listings:
        if type_number not in types:
            raise CheckpointError(f"{path}: {key} has the GGUF type {type_number}, which is unknown. Upgrade gguf.")
        if key in contents.headers:
            raise _damaged(path, f"it lists {key} twice")
        kind, block_length, block_bytes = types[type_number]
        count = math.prod(stored_shape)
        shape = _as_shape(fields.get(_TRUE_SHAPE + key, list(stored_shape)))
        if shape is None or math.prod(shape) != count or count % block_length:
            raise _damaged(path, f"the shape of {key} does not fit its type or its recorded shape")
        if kind in _DTYPES or count == 0:  # Some models mark their variant with an empty tensor.
            contents.headers[key] = Header(shape, _DTYPES.get(kind, torch.float32))
        else:
            contents.headers[key] = Header((count // block_length, block_bytes), torch.uint8)
            blocks[key] = Blocks(kind, shape)
        contents.extents[key] = Extent(start + offset, contents.headers[key].nbytes)
    _check_extents(path, contents, header_end=header_end, size=size, alignment=alignment)
    return contents


def _as_shape(value: object) -> tuple[int, ...] | None:
    if not isinstance(value, list) or not all(type(length) is int and length >= 0 for length in value):
        return None
    # The file's size does not bound the other lengths of an empty tensor, and torch multiplies them in 64 bits.
    if math.prod(filter(None, value)) >= 1 << 60:
        return None
    return tuple(value)


def _check_extents(path: Path, contents: Contents, *, header_end: int, size: int, alignment: int) -> None:
    """Only padding lies between two tensors, so a wrong type or shape shows here."""
    end = header_end
    for extent in sorted(contents.extents.values()):
        if not 0 <= extent.offset - end < alignment or extent.offset % alignment:
            raise _damaged(path, f"its tensors overlap or leave a gap at byte {end:,}")
        if extent.nbytes:  # Nothing need be padded for an empty tensor at the end.
            end = extent.offset + extent.nbytes
    if not 0 <= size - end <= alignment:
        raise _damaged(path, f"its header describes {end:,} bytes, and it has {size:,}")
