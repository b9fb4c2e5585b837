"""Host memory for blocks, pinned where that is possible."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from .._errors import warn

ALIGNMENT = 256
_SLAB_BYTES = 2 << 30


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def slabs_for(sizes: Sequence[int]) -> Iterator[tuple[int, list[int]]]:
    """List each slab's size and blocks. They fill powers of two, to which torch rounds a pinned allocation up."""
    waiting = sorted(range(len(sizes)), key=lambda index: -sizes[index])
    while waiting:
        total = sum(sizes[index] for index in waiting)
        room = capacity = max(1 << (sizes[waiting[0]] - 1).bit_length(), min(1 << total.bit_length() - 1, _SLAB_BYTES))
        members = []
        for index in list(waiting):
            if sizes[index] <= room:
                room -= sizes[index]
                members.append(index)
                waiting.remove(index)
        yield capacity - room, members


class HostMemory:
    def __init__(self, pin: bool) -> None:
        self._pin = pin

    def carve(self, sizes: Sequence[int]) -> Iterator[tuple[int, Tensor]]:
        """Yield each block's index and bytes. A slab is allocated only when the blocks before it have been filled."""
        for size, members in slabs_for(sizes):
            yield from zip(members, self._allocate(size).split([sizes[index] for index in members]), strict=True)

    def _allocate(self, size: int) -> Tensor:
        if self._pin:
            try:
                return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
            except RuntimeError as error:
                self._pin = False
                warn(f"Host memory could not be pinned ({error!s:.100}), so uploads will not overlap the model's work.")
        return torch.empty(size, dtype=torch.uint8, device="cpu")


def place(block: Tensor, offset: int, like: Tensor) -> Tensor:
    """Make a tensor inside a block. Its storage covers it alone, so that whoever saves it does not save the slab."""
    memory = torch.from_numpy(block[offset : offset + like.nbytes].numpy()).view(like.dtype)
    return memory.as_strided(like.shape, torch.empty_like(like, device="meta").stride())
