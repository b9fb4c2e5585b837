"""Host memory that is lent to temporary tensors, and reused.

A part of that memory is lent again only when the last tensor that uses it has been freed, so no tensor that is still
alive is ever overwritten.
"""

import math
from collections.abc import Sequence
from weakref import ref

import torch
from torch import Tensor

_PAGE_BYTES = 4096


def in_whole_pages(nbytes: int) -> int:
    return -(-nbytes // _PAGE_BYTES) * _PAGE_BYTES


class Pool:
    """One allocation, parts of which are lent to tensors."""

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes
        self._memory = memoryview(torch.empty(nbytes, dtype=torch.uint8, device="cpu").numpy().data)
        # Each loan has its start, its end and a weak reference to its memory. They are sorted by their start.
        self._loans: list[tuple[int, int, ref[memoryview]]] = []

    def lend(self, nbytes: int, dtype: torch.dtype) -> Tensor | None:
        """Return a flat tensor in the first gap that is large enough, or None if there is no such gap."""
        self._loans = [loan for loan in self._loans if loan[2]() is not None]
        start = position = 0
        for begin, end, _ in self._loans:
            if begin - start >= nbytes:
                break
            start, position = in_whole_pages(end), position + 1
        if start + nbytes > self.nbytes:
            return None
        place = self._memory[start : start + nbytes]
        self._loans.insert(position, (start, start + nbytes, ref(place)))
        return torch.frombuffer(place, dtype=dtype)


class Scratch:
    """Lends temporary tensors from a pool, which is replaced by a larger one when it is full.

    The ordinary allocator would waste memory here. glibc can seldom reuse the hole that one aligned temporary leaves
    for the next, so the holes of a load would add up to hundreds of megabytes.
    """

    def __init__(self) -> None:
        self._pool: Pool | None = None

    def empty(self, size: Sequence[int], dtype: torch.dtype) -> Tensor:
        nbytes = math.prod(size) * dtype.itemsize
        while self._pool is None or (flat := self._pool.lend(nbytes, dtype)) is None:
            # The old pool lives on until its loans end. The new one has room to spare for the rest of this layer,
            # since pages cost nothing before they are lent.
            self._pool = Pool((self._pool.nbytes if self._pool else 0) + 2 * in_whole_pages(nbytes))
        return flat.view(size).data  # `.data` hides that the result is a view of `flat`.
