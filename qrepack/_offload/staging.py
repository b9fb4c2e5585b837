"""Brings loose blocks from a file or from pageable memory into a few pinned buffers, ahead of their upload.

Note [Staging loose blocks]
Other threads fill a slot, so the disk is read while the model runs. The host waits for them before it queues the
slot's upload, and for that upload's event before they fill the slot again. They never touch the device.
"""

import ctypes
import threading
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from itertools import islice

import torch
from torch import Tensor

from .._runtime import native
from .blocks import Block, bytes_of
from .host_memory import HostMemory

_SLOTS = 2  # One is filled while the other is uploaded.
_BLOCKS_AHEAD = 2
_CHUNK_BYTES = (256, 16 << 20)
_MAX_THREADS = 4
_THREAD_NAME = "qrepack-stage"


@dataclass(eq=False)
class _Slot:
    chunks: list[Tensor]
    block: Block | None = None
    filling: list[Future[None]] = field(default_factory=list)
    left: torch.Event | None = None  # This event marks the end of the latest upload from it.


class Staging:
    """Its slots hold `nbytes` each. Without `memory` it has none, and only has the disk read ahead."""

    def __init__(self, nbytes: int, memory: HostMemory | None) -> None:
        self.nbytes, self.memory = nbytes, memory
        # torch rounds a pinned allocation up to a power of two, so a slot is made of such chunks.
        self._chunk_bytes = min(max(1 << (nbytes // 8).bit_length(), _CHUNK_BYTES[0]), _CHUNK_BYTES[1])
        count = -(-nbytes // self._chunk_bytes)
        self._slots = []  # The one whose upload was the longest ago is first.
        if memory is not None:
            with torch.inference_mode(False):
                chunks = [[memory.allocate(self._chunk_bytes) for _ in range(count)] for _ in range(_SLOTS)]
            self._slots = [_Slot(each) for each in chunks]
        self._pool = ThreadPoolExecutor(min(torch.get_num_threads(), _MAX_THREADS), _THREAD_NAME)
        self._announced: dict[Block, Future[None]] = {}

    def expect(self, blocks: Iterable[Block]) -> None:
        """Start on the loose blocks that will be uploaded next: the first goes into a slot, and more leave the disk."""
        upcoming = list(islice(blocks, _BLOCKS_AHEAD))
        if upcoming and self._slots:
            self._slot_with(upcoming.pop(0))
        announced = {block: self._announced.pop(block, None) for block in upcoming}
        for reading in self._announced.values():
            reading.cancel()
        self._announced = {block: job or self._pool.submit(block.read_ahead) for block, job in announced.items()}

    def upload(self, block: Block, buffer: Tensor, stream: torch.Stream) -> None:
        """Queue a block's upload and its repacks on `stream`, which is the current one."""
        slot = self._slot_with(block)
        try:
            for start, chunk, filling in zip(self._starts(block), slot.chunks, slot.filling, strict=False):
                filling.result()
                size = min(len(chunk), block.nbytes - start)
                buffer[start : start + size].copy_(chunk[:size], non_blocking=True)
        finally:
            slot.left = stream.record_event()
        self._slots.sort(key=lambda other: other is slot)
        block.repack_in(buffer)

    def forget(self, block: Block) -> None:
        """Drop what a slot has of a block that is about to change."""
        for slot in self._slots:
            if slot.block is block:
                slot.block = None

    def close(self) -> None:
        """The caller has waited for the uploads."""
        self._pool.shutdown(cancel_futures=True)
        self._slots, self._announced = [], {}

    def _starts(self, block: Block) -> range:
        return range(0, block.nbytes, self._chunk_bytes)

    def _slot_with(self, block: Block) -> _Slot:
        for slot in self._slots:
            if slot.block is block:
                return slot
        slot = self._slots[0]
        slot.block = None
        wait([filling for filling in slot.filling if not filling.cancel()])
        if slot.left is not None:
            slot.left.synchronize()
        parts, slot.filling = [(offset, bytes_of(part)) for offset, part in block.stored_parts()], []
        for start, chunk in zip(self._starts(block), slot.chunks, strict=False):
            slot.filling.append(self._pool.submit(_fill, chunk, start, parts))
        slot.block = block
        return slot


def is_staging_thread() -> bool:
    return threading.current_thread().name.startswith(_THREAD_NAME)


def _fill(chunk: Tensor, start: int, parts: list[tuple[int, Tensor]]) -> None:
    """Copy into a chunk the block's bytes from `start` on. `copy_` would start a team of threads for each caller."""
    copies = []
    for offset, part in parts:
        begin, end = max(start, offset), min(start + chunk.nbytes, offset + part.nbytes)
        if begin < end:
            copies.append((chunk.data_ptr() + begin - start, part.data_ptr() + begin - offset, end - begin))
    native.lib.read_ahead([(source, size) for _, source, size in copies])
    for target, source, size in copies:
        ctypes.memmove(target, source, size)
