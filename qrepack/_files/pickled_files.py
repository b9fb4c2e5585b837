"""What `torch.save` writes: finds where such a file keeps its tensors, without running code or reading them."""

import io
import pickle
import struct
import sys
import zipfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

from .._errors import CheckpointError
from .._runtime.torch_private import tree_leaves
from .file_access import is_out_of_memory, unreadable
from .file_contents import Contents, Extent, Header

_OffsetOf = Callable[[UntypedStorage], int]
_LOCAL_HEADER = struct.Struct("<26xHH")  # A zip record starts with it. It ends in the lengths of two more fields.


def describe_pickle(path: Path) -> Contents:
    """Find the tensors of a file. One that holds anything but plain tensors in plain records is read whole."""
    records = _plain_records(path)
    for outline in (_mapped_outline, _meta_outline) if records else ():
        # If it cannot be outlined, the whole read says whether the file is at fault.
        with suppress(CheckpointError):
            content, offset_of = outline(path, records)
            contents = _contents_of(content, partial(_extent_of, offset_of=offset_of, records=records))
            if any(isinstance(leaf, Tensor) for leaf in tree_leaves(contents.objects)):
                break
            return contents
    return _contents_of(unpickle(path, str(path)), lambda _: None)


def _mapped_outline(path: Path, records: dict[int, int]) -> tuple[dict[str, Any], _OffsetOf]:
    """Have torch map the file. No page is touched, and the storages lie in the order of their records."""
    addresses = set()

    def note(storage: UntypedStorage, _: str) -> UntypedStorage:
        if storage.nbytes():
            addresses.add(storage.data_ptr())
        return storage

    content = unpickle(path, str(path), note, mmap=True)
    offsets = dict(zip(sorted(addresses), sorted(records), strict=True)) if len(addresses) == len(records) else {}
    return content, lambda storage: offsets.get(storage.data_ptr(), -1)


def _meta_outline(path: Path, records: dict[int, int]) -> tuple[dict[str, Any], _OffsetOf]:
    """Outline a file that is too large for torch to map. Only a recent torch records the offsets on `meta`."""
    return unpickle(path, str(path), "meta"), lambda storage: getattr(storage, "_checkpoint_offset", -1)


def _contents_of(content: dict[str, Any], extent_of: Callable[[Any], Extent | None]) -> Contents:
    state = _state_inside(content)
    contents = Contents(
        module_metadata=getattr(state, "_metadata", {}),
        siblings={} if state is content else {"quantization_map": content.get("quantization_map")},
    )
    for key, value in state.items():
        if isinstance(value, Tensor):
            contents.headers[key] = Header(tuple(value.shape), value.dtype)
        if extent := extent_of(value):
            contents.extents[key] = extent
        else:
            contents.objects[key] = value
    return contents


def _extent_of(value: Any, offset_of: _OffsetOf, records: dict[int, int]) -> Extent | None:
    if type(value) not in (Tensor, nn.Parameter) or value.layout != torch.strided or value.is_conj() or value.is_neg():
        return None
    if not value.numel():
        return Extent(0, 0)
    start = offset_of(value.untyped_storage())  # It is worked out, so a record has to confirm it.
    last = sum((size - 1) * step for size, step in zip(value.shape, value.stride(), strict=True))
    skipped, nbytes = value.storage_offset() * value.itemsize, (last + 1) * value.itemsize
    if records.get(start) != value.untyped_storage().nbytes() or skipped + nbytes > records[start]:
        return None
    return Extent(start + skipped, nbytes, None if value.is_contiguous() else value.stride())


def _plain_records(path: Path) -> dict[int, int]:
    """Return the size of each storage by its offset, or nothing unless all lie in a zip file as they do in memory."""
    records = {}
    try:
        with path.open("rb") as file, zipfile.ZipFile(file) as archive:
            for record in archive.infolist():
                if record.filename.endswith("/byteorder") and archive.read(record) != sys.byteorder.encode():
                    return {}
                if record.filename.partition("/")[2].startswith("data/") and record.file_size:
                    if record.compress_type != zipfile.ZIP_STORED:
                        return {}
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


def unpickle(file: Path | io.BytesIO, name: str, place: Any = "cpu", mmap: bool = False) -> dict[str, Any]:
    try:
        content = torch.load(file, map_location=place, weights_only=True, mmap=mmap)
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
