"""Decides which block is in which device buffer, and orders the uploads with the work that reads them.

Note [Stream order of offloading]
- An upload runs on the side stream, once that has waited for every stream that used the buffer's previous block.
- A stream waits for the upload's event before its first use of the block.
- Nothing is copied back, since the host always has the block.
A wrong prediction only wastes an upload: a block that is needed and absent is uploaded at once.
"""

import threading
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from types import ModuleType

import torch
from torch import Tensor

from .._errors import QRepackError
from .._weight.weight import RemoteTensor, parts_of
from .blocks import Block, Piece, bytes_of
from .staging import Staging

# This is held from a loan until its operator is queued, so that no other thread hands out the same buffer.
lending_lock = threading.RLock()


class Borrower(RemoteTensor):
    """What the scheduler needs of an offloaded tensor."""

    backing: "Backing"
    loans: dict[int, Tensor]  # These are the scheduler's views of it, by the id of their buffer.

    def within(self, memory: Tensor) -> Tensor:
        raise NotImplementedError


@dataclass(eq=False)
class _Buffer:
    memory: Tensor
    block: Block | None = None
    arrived: torch.Event | None = None  # This event marks the end of the upload.
    users: list[torch.Stream] = field(default_factory=list)  # These streams have read the block since.


class Scheduler:
    """`streams` is a device's module, such as `torch.cuda`. Without it, every copy is synchronous."""

    def __init__(
        self,
        device: torch.device,
        buffers: Sequence[Tensor],
        streams: ModuleType | None = None,
        staging: Staging | None = None,
    ) -> None:
        self._device, self._streams, self._staging = device, streams, staging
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
        """Start a model's forward. Nothing is fetched across the end of a step, so a step uploads only what it uses."""
        with lending_lock:
            if self._buffers:
                self._refuse_capture()
            self._next.pop(self._latest, None)
            self._latest = (None, model)
            self._prefetch([])

    def lend(self, tensors: Sequence[Borrower]) -> list[Tensor]:
        """Return device copies, valid for the work that is queued on the current stream before the next call."""
        memory: dict[Block | None, Tensor | None] = {}
        needed: list[Block] = []
        for tensor in tensors:
            if (block := tensor.backing.block) is not None and block not in memory:
                memory[block] = block.resident
                if block.resident is None and len(needed) < len(self._buffers):
                    needed.append(block)
        if needed:
            self._refuse_capture()
        for block in needed:
            memory[block] = self._use(block, needed)
        if self._latest[1] not in memory and (first := next(iter(memory), None)):
            self._next[self._latest] = first
            self._latest = (self._latest[1], first)
            self._prefetch(needed)
        lent, extra = [], 0
        for tensor in tensors:
            if (buffer := memory.get(tensor.backing.block)) is None:  # The operator spans more blocks than fit.
                self._refuse_capture()
                lent.append(tensor.host.to(self._device, copy=True))
                extra += lent[-1].nbytes
            else:
                loan = tensor.loans.get(id(buffer))
                lent.append(_new_loan(tensor, buffer) if loan is None else loan)
        if extra:
            self.bytes_moved, self.peak_extra_bytes = self.bytes_moved + extra, max(self.peak_extra_bytes, extra)
        return lent

    def restore(self, block: Block) -> None:
        """Overwrite the block's device copy with the host's bytes."""
        for memory in (block.resident, *(buffer.memory for buffer in self._buffers if buffer.block is block)):
            if memory is not None:
                block.upload(memory)

    def forget_staged(self, block: Block) -> None:
        if self._staging is not None:
            self._staging.forget(block)

    def wait_for_uploads(self) -> None:
        if self._side is not None:
            self._side.synchronize()

    def close(self) -> None:
        with lending_lock:
            self.wait_for_uploads()
            for stream in (user for buffer in self._buffers for user in buffer.users):
                stream.synchronize()
            if self._staging is not None:
                self._staging.close()
            self._buffers, self._next, self._latest, self._staging = [], {}, (None, None), None

    def _refuse_capture(self) -> None:
        """A graph would replay its reads of a buffer, whichever block that holds by then."""
        if self._device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise QRepackError(
                "A CUDA graph cannot capture a model whose blocks are uploaded as it runs. Run it without the graph, "
                "or with a max_memory that holds the whole model."
            )

    def _use(self, block: Block, kept: list[Block]) -> Tensor:
        buffer = self._buffer_with(block, kept)
        self._buffers.remove(buffer)
        self._buffers.append(buffer)
        if self._streams is not None and (current := self._streams.current_stream(self._device)) not in buffer.users:
            current.wait_event(buffer.arrived)
            buffer.users.append(current)
        return buffer.memory

    def _prefetch(self, in_use: list[Block]) -> None:
        if self._side is not None:
            kept = [*in_use, *islice(self._expected(in_use), len(self._buffers) - len(in_use))]
            for block in kept:
                self._buffer_with(block, kept)
        if self._staging is not None:
            uploaded = [buffer.block for buffer in self._buffers if buffer.block is not None]
            self._staging.expect(block for block in self._expected(uploaded) if block.host is None)

    def _expected(self, known: Sequence[Block]) -> Iterator[Block]:
        """Predict the blocks that have to be uploaded, in order and once each, apart from the `known` ones."""
        seen, state = set(known), self._latest
        for _ in self._next:  # The predictions may run in a circle.
            if (block := self._next.get(state)) is None:
                return
            state = (state[1], block)
            if block.resident is None and block not in seen:
                seen.add(block)
                yield block

    def _buffer_with(self, block: Block, kept: list[Block]) -> _Buffer:
        """Find the buffer that has the block, or upload it into one that has none of the `kept` blocks."""
        for buffer in self._buffers:
            if buffer.block is block:
                return buffer
        buffer = next(buffer for buffer in self._buffers if buffer.block not in kept)
        buffer.block = None  # If the copy raises, it holds nothing.
        if self._streams is None or self._side is None:
            block.upload(buffer.memory)
        else:
            for stream in buffer.users:
                self._side.wait_stream(stream)
            with self._streams.stream(self._side):
                if block.host is None and self._staging is not None:
                    self._staging.upload(block, buffer.memory, self._side)
                else:
                    block.upload(buffer.memory, non_blocking=True)
            buffer.arrived, buffer.users = self._side.record_event(), []
        buffer.block = block
        self.bytes_moved += block.nbytes
        return buffer


def _new_loan(tensor: Borrower, buffer: Tensor) -> Tensor:
    """Take the view of a device buffer that matches the tensor's place in its block."""
    piece, index = tensor.backing.piece, tensor.backing.index
    with torch.inference_mode(False):
        memory = buffer[piece.start + piece.offsets[index] :][: parts_of(piece.outline)[index].nbytes]
    loan = tensor.loans[id(buffer)] = tensor.within(memory)
    return loan


@dataclass(eq=False)
class Backing:
    """Where an offloaded tensor and its views have their bytes: in a block, or once replaced there, in a copy."""

    scheduler: Scheduler
    block: Block | None
    piece: Piece
    index: int  # This says which of the piece's tensors it is.
    copy: Tensor | None = None

    def host_bytes(self) -> Tensor:
        return bytes_of(self.piece.host_part(self.index)) if self.copy is None else self.copy

    def prepare_write(self) -> None:
        """Make the host's bytes this tensor's own, so that a write to `host` lasts and changes nothing else."""
        if self.block is not None:
            self.piece.prepare_write()
            self.scheduler.forget_staged(self.block)
