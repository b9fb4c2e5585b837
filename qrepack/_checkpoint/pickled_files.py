"""What `torch.save` writes: finds where such a file keeps its tensors, without running code or reading them."""

import io
import pickle
import struct
import sys
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .._core.torch_private import tree_leaves
from .._errors import CheckpointError
from .file_access import is_out_of_memory, unreadable
from .file_contents import Contents, Extent, Header

_LOCAL_HEADER = struct.Struct("<26xHH")  # A zip record starts with it. It ends in the lengths of two more fields.


def describe_pickle(path: Path) -> Contents:
    """A file that holds anything but plain tensors in plain records is read whole."""
    if records := _plain_records(path):
        try:
            content = unpickle(path, str(path), "meta")
        except CheckpointError:
            pass  # Not every kind of tensor can be built on meta. The whole read says whether the file is at fault.
        else:
            contents = _contents_of(content, records)
            if not any(isinstance(leaf, Tensor) for leaf in tree_leaves(contents.objects)):
                return contents
    return _contents_of(unpickle(path, str(path)), {})


def _contents_of(content: dict[str, Any], records: dict[int, int]) -> Contents:
    state = _state_inside(content)
    contents = Contents(
        module_metadata=getattr(state, "_metadata", {}),
        embedded_map=None if state is content else content.get("quantization_map"),
    )
    for key, value in state.items():
        if isinstance(value, Tensor):
            contents.headers[key] = Header(tuple(value.shape), value.dtype)
        if extent := _extent_of(value, records):
            contents.extents[key] = extent
        else:
            contents.objects[key] = value
    return contents


def _extent_of(value: Any, records: dict[int, int]) -> Extent | None:
    if type(value) not in (Tensor, nn.Parameter) or value.layout != torch.strided or value.is_conj() or value.is_neg():
        return None
    # torch works the offset out, and is wrong about a file that was zipped again. So a record has to confirm it.
    start = getattr(value.untyped_storage(), "_checkpoint_offset", -1)
    last = sum((size - 1) * step for size, step in zip(value.shape, value.stride(), strict=True))
    skipped, nbytes = value.storage_offset() * value.itemsize, (last + 1) * value.itemsize if value.numel() else 0
    if records.get(start) != value.untyped_storage().nbytes() or skipped + nbytes > records[start]:
        return None
    return Extent(start + skipped, nbytes, None if value.is_contiguous() else value.stride())


def _plain_records(path: Path) -> dict[int, int]:
    """The size of each uncompressed record, by its offset. Empty if the file is no zip file in this byte order."""
    records = {}
    try:
        with path.open("rb") as file, zipfile.ZipFile(file) as archive:
            for record in archive.infolist():
                if record.filename.endswith("/byteorder") and archive.read(record) != sys.byteorder.encode():
                    return {}
                if record.compress_type == zipfile.ZIP_STORED:
                    file.seek(record.header_offset)
                    lengths = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
                    records[file.tell() + sum(lengths)] = record.file_size
    except Exception:  # A damaged archive raises almost anything, and the whole read reports it.
        return {}
    return records


def _state_inside(content: dict[str, Any]) -> dict[str, Any]:
    """Training scripts save it beside other things."""
    nested = (content.get(key) for key in ("state_dict", "model_state_dict", "model"))
    return next((state for state in nested if isinstance(state, dict)), content)


def unpickle(file: Path | io.BytesIO, name: str, device: str = "cpu") -> dict[str, Any]:
    try:
        content = torch.load(file, map_location=device, weights_only=True, mmap=False)
    except pickle.UnpicklingError as error:
        raise CheckpointError(
            f"{name} is damaged, or in a form whose loading could run code. If you trust it, read it with "
            "torch.load(weights_only=False) and pass its state dict to qrepack.requantize."
        ) from error
    except Exception as error:  # A damaged pickle raises almost anything.
        if is_out_of_memory(error):
            raise unreadable(name, error) from error
        reason = str(error).partition("\n")[0]
        raise CheckpointError(f"{name} is truncated or damaged ({reason:.150}). Download or copy it again.") from error
    if not isinstance(content, dict) or not all(isinstance(key, str) for key in _state_inside(content)):
        raise CheckpointError(f"{name}: expected a state dict, found a {type(content).__name__}. Save `state_dict()`.")
    return content
