"""Decides which block is in which device buffer, and orders the uploads with the work that reads them.

Note [Stream order of offloading]
- An upload runs on the side stream, once that has waited for every stream that used the buffer's previous block.
- A stream waits for the upload's event before its first use of the block.
- Nothing is copied back, since the host always has the block.
A wrong prediction only wastes an upload: a block that is needed and absent is uploaded at once.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .._core.streamed import Streamed, lending_lock


@dataclass(eq=False)
class Block:
    host: Tensor  # Bytes.
    resident: Tensor | None = None


@dataclass(eq=False)
class _Buffer:
    memory: Tensor
    block: Block | None = None
    arrived: Any = None  # An event.
    users: list[Any] = field(default_factory=list)  # Streams.


class Scheduler:
    """`streams` is a device's module, such as `torch.cuda`. Without it, every copy is synchronous."""

    def __init__(self, device: torch.device, buffers: Sequence[Tensor], streams: Any = None) -> None:
        self._device, self._streams = device, streams
        self._buffers = [_Buffer(memory) for memory in buffers]  # The least recently used first.
        self._side = None
        # The two latest blocks predict the next. One would not tell the backward pass from the forward pass.
        self._latest: tuple[Hashable, Hashable] = (None, None)
        self._next: dict[tuple[Hashable, Hashable], Block] = {}
        self.bytes_moved = self.peak_extra_bytes = 0
        if streams is not None and buffers:
            self._side = streams.Stream(device)
            self._side.wait_stream(streams.current_stream(device))  # It may still use the memory's last contents.
            for memory in buffers:
                memory.record_stream(self._side)

    def begin_step(self, model: Hashable) -> None:
        """Nothing is fetched across the end of a step, so a step uploads no more than it uses."""
        with lending_lock:
            self._next.pop(self._latest, None)
            self._latest = (None, model)
            self._prefetch([])

    def lend(self, tensors: Sequence[Streamed]) -> list[Tensor]:
        blocks = list(dict.fromkeys(tensor.home.block for tensor in tensors if tensor.home.block))
        needed = [block for block in blocks if block.resident is None][: len(self._buffers)]
        memory = {block: block.resident for block in blocks} | {block: self._use(block, needed) for block in needed}
        if blocks and self._latest[1] not in blocks:
            self._next[self._latest] = blocks[0]
            self._latest = (self._latest[1], blocks[0])
            self._prefetch(needed)
        # An operator that spans more blocks than there are buffers gets copies of its own.
        extra = sum(tensor.nbytes for tensor in tensors if memory.get(tensor.home.block) is None)
        self.bytes_moved, self.peak_extra_bytes = self.bytes_moved + extra, max(self.peak_extra_bytes, extra)
        return [self._place_of(tensor, memory.get(tensor.home.block)) for tensor in tensors]

    def close(self) -> None:
        with lending_lock:
            if self._side is not None:
                self._side.synchronize()
            for stream in (user for buffer in self._buffers for user in buffer.users):
                stream.synchronize()
            self._buffers, self._next, self._latest = [], {}, (None, None)

    def _place_of(self, tensor: Streamed, memory: Tensor | None) -> Tensor:
        if memory is None:
            return tensor.host.to(self._device, copy=True)
        if (lent := tensor.loans.get(id(memory))) is None:
            host = tensor.host
            offset = (host.data_ptr() - tensor.home.block.host.data_ptr()) // host.itemsize if host.numel() else 0
            with torch.inference_mode(False):
                lent = tensor.loans[id(memory)] = memory.view(host.dtype).as_strided(host.shape, host.stride(), offset)
        return lent

    def _use(self, block: Block, kept: list[Block]) -> Tensor:
        buffer = self._holding(block, kept)
        self._buffers.remove(buffer)
        self._buffers.append(buffer)
        if self._side is not None and (current := self._streams.current_stream(self._device)) not in buffer.users:
            current.wait_event(buffer.arrived)
            buffer.users.append(current)
        return buffer.memory

    def _prefetch(self, in_use: list[Block]) -> None:
        if self._side is None:
            return
        kept, state = list(in_use), self._latest
        for _ in self._next:  # The predictions may run in a circle.
            if len(kept) == len(self._buffers) or (block := self._next.get(state)) is None:
                break
            state = (state[1], block)
            if block.resident is None and block not in kept:
                kept.append(block)
        for block in kept:
            self._holding(block, kept)

    def _holding(self, block: Block, kept: list[Block]) -> _Buffer:
        if buffer := next((buffer for buffer in self._buffers if buffer.block is block), None):
            return buffer
        buffer = next(buffer for buffer in self._buffers if buffer.block not in kept)
        buffer.block, target = None, buffer.memory[: len(block.host)]  # If the copy raises, it holds nothing.
        if self._side is None:
            target.copy_(block.host)
        else:
            for stream in buffer.users:
                self._side.wait_stream(stream)
            with self._streams.stream(self._side):
                target.copy_(block.host, non_blocking=True)
            buffer.arrived, buffer.users = self._side.record_event(), []
        buffer.block = block
        self.bytes_moved += len(block.host)
        return buffer
