"""Writes a safetensors file tensor by tensor, where the library's writer needs them all in memory at once.

The length of the checksums is known beforehand, so the header is written last, into the room that was left for it.
"""

import json
import math
import os
import sys
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from io import FileIO
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from xxhash import xxh3_64_hexdigest

from .._entries.lazy import LazyTensor
from .._errors import CheckpointError
from .._files.checksums import checksum_of
from .._files.file_access import memory_of
from .._files.file_contents import Header
from .._files.safetensors_files import CHECKSUMS, DTYPES, LENGTH_BYTES, NOTES
from .._runtime.devices import CPU
from .._runtime.memory import taken_from
from .._runtime.native import sparing_a_core
from .._runtime.scratch import Scratch

_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_ALIGNMENT = 64  # As in torch's own memory, so that every kernel runs a mapped tensor as it runs a loaded one.
_PIECE_BYTES = 16 << 20
_WAITING_BYTES = 64 << 20


def save_file(
    groups: Sequence[Mapping[str, LazyTensor]],
    path: Path,
    notes: Mapping[str, str],
    on_progress: Callable[[int], object],
) -> None:
    """Write the groups' tensors into a file. A second thread writes each group while the next one is read."""
    headers = {key: tensor.header for group in groups for key, tensor in group.items()}
    checksums = dict.fromkeys(sorted(headers), xxh3_64_hexdigest(b""))
    start, offsets = _lay_out(headers, {**notes, CHECKSUMS: "".join(checksums.values())})
    waiting: deque[tuple[Future[None], int]] = deque()
    with FileIO(path, "w") as file, ThreadPoolExecutor(1, "qrepack-write") as writer, sparing_a_core():
        scratch = Scratch()
        for group in groups:
            with taken_from(scratch):  # Each tensor is dropped once it is written.
                made = {key: _plain(key, tensor.read(), headers[key]) for key, tensor in group.items()}
            tensors = {len(start) + offsets[key]: tensor for key, tensor in made.items() if tensor.numel()}
            nbytes = sum(tensor.nbytes for tensor in tensors.values())
            waiting.append((writer.submit(_write_tensors, file, tensors), nbytes))
            checksums |= {key: checksum_of(tensor) for key, tensor in made.items() if tensor.numel()}
            del made, tensors
            on_progress(nbytes)
            while len(waiting) > 1 and (waiting[0][0].done() or sum(size for _, size in waiting) > _WAITING_BYTES):
                waiting.popleft()[0].result()
        for writing, _ in waiting:
            writing.result()
        start, _ = _lay_out(headers, {**notes, CHECKSUMS: "".join(checksums.values())})
        _write(file, 0, memoryview(start))


def _plain(key: str, tensor: Tensor, header: Header) -> Tensor:
    """Return a tensor whose memory holds exactly what the header promises."""
    tensor = tensor.detach()
    if type(tensor) is not Tensor or tensor.layout != torch.strided or (tensor.shape, tensor.dtype) != header:
        raise CheckpointError(f"{key} is a sparse or special tensor, which cannot be saved. Make it a dense one first.")
    return tensor.to(CPU).resolve_conj().resolve_neg().contiguous()


def _lay_out(headers: Mapping[str, Header], notes: Mapping[str, str]) -> tuple[bytes, dict[str, int]]:
    """Return the file's start, and each tensor's offset after it. No gaps are allowed, so odd sizes go last."""
    description: dict[str, Any] = {NOTES: dict(notes)}
    offsets, end = {}, 0
    for key in sorted(headers, key=lambda key: -math.gcd(headers[key].nbytes, _ALIGNMENT)):
        shape, dtype = header = headers[key]
        if dtype not in _DTYPE_NAMES:
            raise CheckpointError(f"{key} is {dtype}, which cannot be saved. Cast it to a common dtype first.")
        offsets[key], end = end, end + header.nbytes
        description[key] = {"dtype": _DTYPE_NAMES[dtype], "shape": shape, "data_offsets": [offsets[key], end]}
    text = json.dumps(description, separators=(",", ":")).encode()
    text += b" " * (-(LENGTH_BYTES + len(text)) % _ALIGNMENT)
    return len(text).to_bytes(LENGTH_BYTES, "little") + text, offsets


def _write_tensors(file: FileIO, tensors: dict[int, Tensor]) -> None:
    """Write each tensor at its offset."""
    for offset, tensor in tensors.items():
        memory = memory_of(tensor, tensor.nbytes)
        for start in range(0, len(memory), _PIECE_BYTES):
            _write(file, offset + start, piece := memory[start : start + _PIECE_BYTES])
            if sys.platform == "linux" and len(piece) > _PIECE_BYTES // 16:
                # This starts the disk on the pages, so the flush finds little to do. Being dirty, they stay cached.
                with suppress(OSError):
                    os.posix_fadvise(file.fileno(), offset + start, len(piece), os.POSIX_FADV_DONTNEED)


def _write(file: FileIO, offset: int, memory: memoryview) -> None:
    file.seek(offset)
    while len(memory):
        memory = memory[file.write(memory) :]
