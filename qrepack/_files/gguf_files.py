"""The GGUF container: a header with named values, a list of tensors, and the tensors' bytes.

The gguf package gives the sizes of the block types. Its reader cannot serve here: it maps the whole file, and follows a
damaged count without end.
"""

import math
import struct
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch

from .._errors import CheckpointError
from .file_access import unreadable
from .file_contents import MAX_RANK, Contents, Extent, Header, refuse_oversized

GGUF_MAGIC = b"GGUF"
BLOCKS = "gguf.blocks"  # Among a file's siblings, this has the `Blocks` of each quantized tensor.
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "F64": torch.float64}
_DTYPES |= {"I8": torch.int8, "I16": torch.int16, "I32": torch.int32, "I64": torch.int64}
# ComfyUI-GGUF reshapes a tensor whose rows are no whole blocks, and records the true shape under this name.
_TRUE_SHAPE = "comfy.gguf.orig_shape."
_CONFIG = "config"  # ComfyUI-GGUF reads this field as ComfyUI reads the entry of that name in a safetensors header.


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


class _Parser:
    def __init__(self, file: BinaryIO, path: Path, size: int) -> None:
        self._file, self._path, self._size = file, path, size

    def damaged(self, reason: str) -> CheckpointError:
        return CheckpointError(f"{self._path} is truncated, damaged or not GGUF ({reason}). Download or copy it again.")

    def take(self, count: int) -> bytes:
        if count > self._size - self._file.tell() or len(content := self._file.read(count)) < count:
            raise self.damaged("its header runs past its end")
        return content

    def number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(code)))[0]

    def text(self) -> str:
        return self.take(self.number("Q")).decode(errors="replace")

    def value(self, kind: int) -> object:
        if kind != _ARRAY:
            if kind != _STRING and kind not in _NUMBERS:
                raise self.damaged(f"it has a value of the unknown type {kind}")
            return self.text() if kind == _STRING else self.number(_NUMBERS[kind])
        if (inner := self.number("I")) == _ARRAY:
            raise self.damaged("it has an array of arrays")
        if (count := self.number("Q")) > MAX_RANK and inner in _NUMBERS:  # Only shapes are needed.
            return self.take(count * struct.calcsize(_NUMBERS[inner])) and None
        return [self.value(inner) for _ in range(count)]


def describe_gguf(path: Path, size: int) -> Contents:
    try:
        with path.open("rb") as file:
            parser = _Parser(file, path, size)
            if parser.take(4) != GGUF_MAGIC or parser.number("I") not in (2, 3):
                raise parser.damaged("it does not start as a little-endian file of version 2 or 3")
            tensor_count, field_count = parser.number("Q"), parser.number("Q")
            fields = {parser.text(): parser.value(parser.number("I")) for _ in range(field_count)}
            listed = []
            for _ in range(tensor_count):
                refuse_oversized(path, key := parser.text(), rank := parser.number("I"))
                shape = tuple(reversed([parser.number("Q") for _ in range(rank)]))
                listed.append((key, shape, parser.number("I"), parser.number("Q")))
            end = file.tell()
    except OSError as error:
        raise unreadable(path, error) from error
    if type(alignment := fields.get("general.alignment", 32)) is not int or alignment <= 0:
        raise parser.damaged(f"its alignment is {alignment!r:.40}")
    start, blocks = -(-end // alignment) * alignment, dict[str, Blocks]()
    notes = {_CONFIG: config} if isinstance(config := fields.get(_CONFIG), str) else {}
    contents = Contents(notes=notes, siblings={BLOCKS: blocks})
    sizes = {kind.value: (kind.name, *size) for kind, size in gguf_package(path).GGML_QUANT_SIZES.items()}
    for key, stored_shape, number, offset in listed:
        if number not in sizes:
            raise CheckpointError(f"{path}: {key} has the GGUF type {number}, which is unknown. Upgrade gguf.")
        (kind, length, nbytes), count = sizes[number], math.prod(stored_shape)
        found = fields.get(_TRUE_SHAPE + key, list(stored_shape))
        is_shape = isinstance(found, list) and all(type(n) is int and n > 0 for n in found)
        if not isinstance(found, list) or not is_shape or math.prod(found) != count or count % length:
            raise parser.damaged(f"the shape of {key} does not fit its type or its recorded shape")
        if key in contents.headers:
            raise parser.damaged(f"it lists {key} twice")
        if kind in _DTYPES:
            contents.headers[key] = Header(tuple(found), _DTYPES[kind])
        else:
            contents.headers[key], blocks[key] = Header((count // length, nbytes), torch.uint8), Blocks(kind, (*found,))
        contents.extents[key] = Extent(start + offset, contents.headers[key].nbytes)
    for extent in sorted(contents.extents.values()):
        # Only padding lies between two tensors, so a wrong type or shape shows here.
        if not 0 <= extent.offset - end < alignment or (extent.offset - start) % alignment:
            raise parser.damaged(f"its tensors overlap or leave a gap at byte {end:,}")
        end = extent.offset + extent.nbytes
    if not 0 <= size - end <= alignment:
        raise parser.damaged(f"its header describes {end:,} bytes, and it has {size:,}")
    return contents
