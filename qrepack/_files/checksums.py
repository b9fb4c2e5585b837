"""Compares a file's tensors with the checksums that its save recorded.

Note [Checksums]
One entry of the header has the XXH3 hash of each tensor's bytes, as 16 hex digits, in the order of the sorted keys.
Whatever reads a tensor checks it, once. A tensor that is read whole is hashed in the memory that it was read to. A
`Batch` does that while it reads, since bytes in the cache are hashed three times as fast. A tensor that is read in
pieces, or never lies in memory as it is stored, is read again to be hashed. A mapped tensor is not read by the load, so
the model keeps a note of it, and it is checked before the model is saved.
"""

from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
from torch import Tensor
from xxhash import xxh3_64, xxh3_64_hexdigest

from .._errors import CheckpointError, abridged
from .file_access import FileReader, memory_of
from .weight_files import WeightFile

_CHUNK_BYTES = 512 << 10  # A chunk is still in the cache when it is hashed.
_THREAD_BYTES = 128 << 10  # A smaller tensor is hashed sooner than it is handed to another thread.


class Check(NamedTuple):
    """One stored tensor, and the memory that it has been read to, if it was read whole."""

    file: WeightFile
    key: str
    values: Tensor | None = None
    digest: xxh3_64 | None = None  # If there is one, it is fed the values while they are read.

    def with_digest(self) -> "Check":
        """Add a digest, if the values are large enough to repay it."""
        if self.values is None or self.values.nbytes < _CHUNK_BYTES:
            return self
        return self._replace(digest=xxh3_64())


def checksum_of(tensor: Tensor) -> str:
    """Hash a contiguous tensor on the CPU."""
    return xxh3_64_hexdigest(memory_of(tensor, tensor.nbytes))


def stored_checksum(file: WeightFile, key: str) -> str:
    """Hash a tensor as it lies in its file, with little memory."""
    extent = file.extents[key]
    digest = xxh3_64()
    chunk = memoryview(bytearray(min(extent.nbytes, _CHUNK_BYTES)))
    with FileReader() as reader:
        for start in range(0, extent.nbytes, _CHUNK_BYTES):
            piece = chunk[: extent.nbytes - start]
            reader.read_into(piece, file.path, extent.offset + start)
            digest.update(piece)
    return digest.hexdigest()


def damaged_among(checks: Iterable[Check]) -> list[Check]:
    """Return the tensors that differ from their checksums. Those that were found sound are never hashed again."""
    small: list[Check] = []
    large: list[Check] = []
    for check in checks:
        if check.key in check.file.unchecked:
            is_large = check.digest is None and check.file.extents[check.key].nbytes >= _THREAD_BYTES
            (large if is_large else small).append(check)
    if len(large) < 2:
        return [check for check in small + large if not _is_sound(check)]
    large.sort(key=lambda check: -check.file.extents[check.key].nbytes)  # The threads then end together.
    with ThreadPoolExecutor(torch.get_num_threads(), "qrepack-checksum") as pool:
        verdicts = [*pool.map(_is_sound, large), *map(_is_sound, small)]
    return [check for check, is_sound in zip(large + small, verdicts, strict=True) if not is_sound]


def _is_sound(check: Check) -> bool:
    file, key, values, digest = check
    if digest is not None:
        found = digest.hexdigest()
    else:
        found = stored_checksum(file, key) if values is None else checksum_of(values)
    if found not in file.unchecked.get(key, found):
        return False
    file.unchecked.pop(key, None)
    return True


def describe_damage(file: WeightFile, keys: Sequence[str]) -> str:
    return (
        f"{file.path} has changed since it was saved: the checksums differ for {abridged(keys)}. Download or save the "
        "checkpoint again. If it was edited on purpose, pass checksums=False (--no-checksums on the command line)."
    )


def refuse_damaged(checks: Iterable[Check]) -> None:
    damaged = damaged_among(checks)
    if damaged:
        file = damaged[0].file
        file.check_unchanged()
        raise CheckpointError(describe_damage(file, [check.key for check in damaged if check.file is file]))
