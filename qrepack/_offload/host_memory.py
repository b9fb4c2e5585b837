"""Host memory for blocks, pinned where that is possible."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import psutil
import torch
from torch import Tensor

from .._errors import warn

ALIGNMENT = 256
_SLAB_BYTES = 2 << 30
_PINNED_SHARE = 0.4 if sys.platform == "win32" else 0.5  # Windows lets a GPU have half of the RAM, for all purposes.
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def in_whole_vectors(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def _rounded(size: int) -> int:
    """torch rounds a pinned allocation up to a power of two."""
    return 1 << (size - 1).bit_length()


def pinned_size(sizes: Sequence[int]) -> int:
    """Return the memory that pinning blocks of these sizes takes."""
    return sum(_rounded(size) for size, _ in slabs_for(sizes))


def default_pinned_budget(private_bytes: int) -> int:
    """Return a share of the RAM that leaves the system usable. Pinning frees the `private_bytes` that it copies."""
    room = psutil.virtual_memory().available + private_bytes
    for path in _CONTAINER_LIMITS:  # The system's figures know nothing of them.
        with suppress(OSError, ValueError):
            room = min(room, int(Path(path).read_text()))
    return int(room * _PINNED_SHARE)


def slabs_for(sizes: Sequence[int]) -> Iterator[tuple[int, list[int]]]:
    """List each slab's size and blocks. They fill powers of two, to which torch rounds a pinned allocation up."""
    waiting = sorted(range(len(sizes)), key=lambda index: -sizes[index])
    while waiting:
        total = sum(sizes[index] for index in waiting)
        room = capacity = max(_rounded(sizes[waiting[0]]), min(1 << total.bit_length() - 1, _SLAB_BYTES))
        members, candidates, waiting = [], waiting, []
        for index in candidates:
            if sizes[index] <= room:
                room -= sizes[index]
                members.append(index)
            else:
                waiting.append(index)
        yield capacity - room, members


class HostMemory:
    def __init__(self, pin: bool) -> None:
        self._pin = pin
        self.pinned: list[range] = []  # These are the addresses of what it has pinned.
        self.pinned_bytes = 0
        self.carved_bytes = 0  # This counts against `max_pinned`, even if it could not be pinned.

    def carve(self, sizes: Sequence[int]) -> Iterator[tuple[int, Tensor]]:
        """Yield each block's index and bytes. A slab is allocated only when the blocks before it have been filled."""
        for size, members in slabs_for(sizes):
            self.carved_bytes += _rounded(size)
            yield from zip(members, self.allocate(size).split([sizes[index] for index in members]), strict=True)

    def allocate(self, size: int) -> Tensor:
        if self._pin:
            try:
                memory = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
            except RuntimeError as error:
                self._pin = False
                warn(f"Host memory could not be pinned ({error!s:.100}), so uploads will not overlap the model's work.")
            else:
                self.pinned.append(range(memory.data_ptr(), memory.data_ptr() + size))
                self.pinned_bytes += _rounded(size)
                return memory
        return torch.empty(size, dtype=torch.uint8, device="cpu")


def place(block: Tensor, offset: int, like: Tensor) -> Tensor:
    """Make a tensor inside a block. Its storage covers it alone, so that whoever saves it does not save the slab."""
    memory = torch.from_numpy(block[offset : offset + like.nbytes].numpy()).view(like.dtype)
    return memory.as_strided(like.shape, torch.empty_like(like, device="meta").stride())
