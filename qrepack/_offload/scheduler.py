"""Carries out a plan: decides which block is in which device buffer, and orders uploads with the work that reads them.

Note [Stream order of offloading]
- An upload runs on the side stream, once that has waited for every stream that used the buffer's previous contents.
- A stream waits for the upload's event before its first use of the block.
- A resident block has a buffer of its own, which is allocated when the block is first needed.
- The host waits for the uploads and the readers before it frees a buffer. `record_stream` would be safe too, but the
  next model would then allocate its blocks while the last one's still count as taken.
- Nothing is copied back, since the host always has the block.
A wrong prediction only wastes an upload: a block that is needed and absent is uploaded at once. Experts are never
predicted, because the routing changes with every token.
"""

import threading
from collections.abc import Collection, Hashable, Iterator, MutableMapping, Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import Protocol

import torch
from torch import Tensor

from .._errors import QRepackError
from .._weight.weight import RemoteTensor, parts_of
from .blocks import Block, Piece, bytes_of
from .planning import Plan
from .staging import Staging

# This is held from a loan until its operator is queued, so that no other thread hands out the same buffer.
lending_lock = threading.RLock()


@dataclass(eq=False)
class _Buffer:
    memory: Tensor
    block: Block | None = None
    arrived: torch.Event | None = None  # This event marks the end of the upload, unless the host has waited for that.
    users: list[torch.Stream] = field(default_factory=list)  # These streams have read the block since.


class Borrower(RemoteTensor):
    """What the scheduler needs of an offloaded tensor."""

    backing: "Backing"
    # These are the scheduler's views of it. Their buffers are held weakly, so that a view keeps no memory alive.
    loans: MutableMapping[_Buffer, Tensor]

    def within(self, memory: Tensor) -> Tensor:
        raise NotImplementedError


class Lender(Protocol):
    """What an offloaded tensor needs of whoever has the device."""

    def lend(self, tensors: Sequence[Borrower]) -> list[Tensor]: ...

    def restore(self, block: Block) -> None: ...

    def forget_staged(self, block: Block) -> None: ...

    def advise(self, error: BaseException) -> None: ...


class Scheduler:
    """`streams` is a device's module, such as `torch.cuda`. Without it, every copy is synchronous."""

    def __init__(self, device: torch.device, streams: ModuleType | None = None) -> None:
        self._device, self._streams = device, streams
        self._side = None if streams is None else streams.Stream(device)
        self.staging: Staging | None = None
        self._residents: dict[Block, _Buffer] = {}
        self._awaited: set[Block] = set()  # These will be resident, and have not been needed yet.
        self._streamed: set[Block] = set()
        # In both lists, the least recently used buffer is first.
        self._buffers: list[_Buffer] = []
        self._expert_buffers: list[_Buffer] = []
        # The two latest blocks predict the next. One would not tell the backward pass from the forward pass.
        self._latest: tuple[Hashable, Hashable] = (None, None)
        self._next: dict[tuple[Hashable, Hashable], Block] = {}
        self.bytes_moved = self.bytes_allocated = self.peak_extra_bytes = 0
        self.was_captured = False  # A CUDA graph has the addresses of resident blocks and other tensors.

    def is_resident(self, block: Block) -> bool:
        return block in self._residents

    @property
    def streams_loose_blocks(self) -> bool:
        return any(block.host is None for block in self._streamed)

    def adopt(self, blocks: Sequence[Block], plan: Plan) -> None:
        """Free what the plan has no place for, and allocate its buffers. Its resident blocks arrive when needed."""
        staying = {blocks[index] for index in plan.resident}
        wanted = [(self._buffers, plan.buffers), (self._expert_buffers, plan.expert_buffers)]
        changing = [(ring, sizes) for ring, sizes in wanted if [len(buffer.memory) for buffer in ring] != sizes]
        if self._residents.keys() - staying or any(ring for ring, _ in changing):
            self._wait_for_device()
        self._awaited, self._streamed = set(), set()  # If anything below raises, no block is sent to a wrong buffer.
        self._residents = {block: buffer for block, buffer in self._residents.items() if block in staying}
        for ring, _ in changing:
            ring.clear()
        self.bytes_allocated = sum(len(buffer.memory) for buffer in self._all_buffers())
        streamed = set(blocks) - staying
        for buffer in self._buffers + self._expert_buffers:
            # An expert may now belong in the other buffers. In either case, a write would no longer reach this copy.
            if buffer.block not in streamed or (changing and buffer.block.is_expert):
                buffer.block = None
        for ring, sizes in changing:
            for size in sizes:
                ring.append(self._allocate(size))
        self._awaited, self._streamed = staying - self._residents.keys(), streamed

    def fill(self, blocks: Sequence[Block]) -> None:
        """Upload those of the blocks that will be resident, and wait for that. Any stream may then read them."""
        for block in filter(self._awaited.__contains__, blocks):
            block.read_ahead()
            block.upload(memory := torch.empty(block.nbytes, dtype=torch.uint8, device=self._device))
            self._residents[block] = _Buffer(memory, block)
            self._awaited.remove(block)
            self.bytes_moved += block.nbytes
            self.bytes_allocated += block.nbytes
        if self._streams is not None:  # The repacks were only queued.
            self._streams.current_stream(self._device).synchronize()

    def begin_step(self, model: Hashable) -> None:
        """Start a model's forward, or with None something unforeseen.

        Nothing is fetched across the end of a step, so a step uploads only what it uses.
        """
        with lending_lock:
            if self._streamed:
                self.refuse_capture()
            self.was_captured |= self.is_capturing()  # A model may have no block, and only tensors that get parked.
            self._next.pop(self._latest, None)
            self._latest = (None, model)
            if model is not None:
                self._prefetch([])

    def lend(self, tensors: Sequence[Borrower]) -> list[Tensor]:
        """Return device copies, valid for the work that is queued on the current stream before the next call."""
        found: dict[Block | None, _Buffer | None] = {}
        needed: list[Block] = []
        for tensor in tensors:
            if (block := tensor.backing.block) is not None and block not in found:
                found[block] = self._resident(block)
                if block in self._streamed and self._has_place(block, needed):
                    needed.append(block)
        for block in needed:
            found[block] = self._use(block, needed)
        if self._latest[1] not in found and (first := next(iter(found), None)) and not first.is_expert:
            self._next[self._latest] = first
            self._latest = (self._latest[1], first)
            self._prefetch(needed)
        lent, extra = [], 0
        for tensor in tensors:
            if (buffer := found.get(tensor.backing.block)) is None:  # The operator spans more blocks than fit.
                self.refuse_capture()
                lent.append(tensor.host.to(self._device, copy=True))
                extra += lent[-1].nbytes
            else:
                loan = tensor.loans.get(buffer)
                lent.append(_new_loan(tensor, buffer) if loan is None else loan)
        if extra:
            self.bytes_moved, self.peak_extra_bytes = self.bytes_moved + extra, max(self.peak_extra_bytes, extra)
        return lent

    def restore(self, block: Block) -> None:
        """Overwrite the block's device copy with the host's bytes."""
        for buffer in self._all_buffers():
            if buffer.block is block:
                block.upload(buffer.memory)

    def forget_staged(self, block: Block) -> None:
        if self.staging is not None:
            self.staging.forget(block)

    def replace_staging(self, staging: Staging | None) -> None:
        if self.staging is not None:
            self.wait_for_uploads()
            self.staging.close()
        self.staging = staging

    def forget_order(self) -> None:
        self._next, self._latest = {}, (None, None)

    def wait_for_uploads(self) -> None:
        if self._side is not None:
            self._side.synchronize()

    def close(self) -> None:
        with lending_lock:
            self._wait_for_device()
            self._awaited, self._streamed, self._residents = set(), set(), {}
            self._buffers, self._expert_buffers, self.bytes_allocated = [], [], 0
            self.replace_staging(None)
            self.forget_order()

    def is_capturing(self) -> bool:
        return self._device.type == "cuda" and torch.cuda.is_current_stream_capturing()

    def refuse_capture(self) -> None:
        """A graph would replay its reads of a buffer, whichever block that holds by then."""
        if self.is_capturing():
            raise QRepackError(
                "A CUDA graph cannot capture a model whose blocks are uploaded as it runs. Run it without the graph, "
                "or with a max_memory that holds everything that is offloaded, and once before the capture."
            )

    def _all_buffers(self) -> list[_Buffer]:
        return [*self._residents.values(), *self._buffers, *self._expert_buffers]

    def _wait_for_device(self) -> None:
        self.wait_for_uploads()
        for stream in {user for buffer in self._all_buffers() for user in buffer.users}:
            stream.synchronize()

    def _allocate(self, size: int) -> _Buffer:
        with torch.inference_mode(False):
            memory = torch.empty(size, dtype=torch.uint8, device=self._device)
        if self._streams is not None and self._side is not None:
            # The current stream may still use the memory's last contents.
            self._side.wait_stream(self._streams.current_stream(self._device))
            memory.record_stream(self._side)  # A deleted model's buffers are freed without a wait.
        self.bytes_allocated += size
        return _Buffer(memory)

    def _resident(self, block: Block) -> _Buffer | None:
        """Return the block's own buffer, ready for the current stream, if the plan gives it one."""
        if block in self._awaited:
            self._bring_to_stay(block)
        if (buffer := self._residents.get(block)) is not None:
            if self.is_capturing():  # A capture cannot wait for an earlier event, and torch has waited before it.
                self.was_captured = True
            else:
                self._admit_current_stream(buffer)
        return buffer

    def _bring_to_stay(self, block: Block) -> None:
        self.refuse_capture()
        buffer = self._allocate(block.nbytes)
        try:
            self._upload(block, buffer)
        except BaseException:
            self.bytes_allocated -= block.nbytes
            raise
        self._residents[block] = buffer
        self._awaited.remove(block)

    def _ring_for(self, block: Block) -> list[_Buffer]:
        return self._expert_buffers if block.is_expert and self._expert_buffers else self._buffers

    def _has_place(self, block: Block, needed: Collection[Block]) -> bool:
        ring = self._ring_for(block)
        return not needed or sum(self._ring_for(other) is ring for other in needed) < len(ring)

    def _use(self, block: Block, kept: list[Block]) -> _Buffer:
        self.refuse_capture()
        ring, buffer = self._ring_for(block), self._buffer_with(block, kept)
        ring.remove(buffer)
        ring.append(buffer)
        self._admit_current_stream(buffer)
        if ring is self._expert_buffers and ring[0].block not in kept:
            # The next expert is unknown, but its upload need not wait for this one's work, which is not yet queued.
            self._wait_for_users(ring[0])
        return buffer

    def _admit_current_stream(self, buffer: _Buffer) -> None:
        if self._streams is not None and (current := self._streams.current_stream(self._device)) not in buffer.users:
            if buffer.arrived is not None:
                current.wait_event(buffer.arrived)
            buffer.users.append(current)

    def _wait_for_users(self, buffer: _Buffer) -> None:
        if self._side is not None:
            for stream in buffer.users:
                self._side.wait_stream(stream)
            buffer.users = []

    def _prefetch(self, in_use: list[Block]) -> None:
        if self.is_capturing():  # The upload would not run now, but at each replay, whatever its buffer holds by then.
            return
        if self._side is not None:
            upcoming = self._upcoming(in_use)
            kept = in_use + upcoming
            for block in upcoming:
                if block in self._awaited:
                    self._bring_to_stay(block)
                else:
                    self._buffer_with(block, kept)
        if self.staging is not None and (self._streamed or self._awaited):
            uploaded = [buffer.block for buffer in self._buffers if buffer.block is not None]
            self.staging.expect(block for block in self._expected(uploaded) if self._is_staged(block))

    def _upcoming(self, in_use: list[Block]) -> list[Block]:
        """Choose the blocks to upload ahead: one for each free buffer, and one that stays."""
        free_buffers = len(self._buffers) - sum(self._ring_for(block) is self._buffers for block in in_use)
        may_stay = any(not block.is_expert for block in self._awaited)
        upcoming: list[Block] = []
        expected = self._expected(in_use)
        while (free_buffers or may_stay) and (block := next(expected, None)):
            if block in self._streamed and free_buffers:
                free_buffers -= 1
            elif block in self._awaited and may_stay:
                may_stay = False
            else:
                break
            upcoming.append(block)
        return upcoming

    def _expected(self, known: Sequence[Block]) -> Iterator[Block]:
        """Predict the blocks that have to be uploaded, in order and once each, apart from the `known` ones."""
        seen, state = set(known), self._latest
        for _ in self._next:  # The predictions may run in a circle.
            if (block := self._next.get(state)) is None:
                return
            state = (state[1], block)
            if block not in seen and (block in self._streamed or block in self._awaited):
                seen.add(block)
                yield block

    def _buffer_with(self, block: Block, kept: list[Block]) -> _Buffer:
        """Find the buffer that has the block, or upload it into one that has none of the `kept` blocks."""
        ring = self._ring_for(block)
        for buffer in ring:
            if buffer.block is block:
                return buffer
        buffer = next(buffer for buffer in ring if buffer.block not in kept)
        self._upload(block, buffer)
        return buffer

    def _is_staged(self, block: Block) -> bool:
        return block.host is None and self.staging is not None and block.nbytes <= self.staging.nbytes

    def _upload(self, block: Block, buffer: _Buffer) -> None:
        buffer.block = None  # If the copy raises, it holds nothing.
        if self._streams is None or self._side is None:
            block.upload(buffer.memory)
        else:
            self._wait_for_users(buffer)
            with self._streams.stream(self._side):
                if self.staging is not None and self._is_staged(block):
                    self.staging.upload(block, buffer.memory, self._side)
                else:
                    block.upload(buffer.memory, non_blocking=True)
            buffer.arrived = self._side.record_event()
        buffer.block = block
        self.bytes_moved += block.nbytes


def _new_loan(tensor: Borrower, buffer: _Buffer) -> Tensor:
    """Take the view of a device buffer that matches the tensor's place in its block."""
    piece, index = tensor.backing.piece, tensor.backing.index
    with torch.inference_mode(False):
        memory = buffer.memory[piece.start + piece.offsets[index] :][: parts_of(piece.outline)[index].nbytes]
    loan = tensor.loans[buffer] = tensor.within(memory)
    return loan


@dataclass(eq=False)
class Backing:
    """Where an offloaded tensor and its views have their bytes: in a block, or once replaced there, in a copy."""

    lender: Lender
    block: Block | None
    piece: Piece
    index: int  # This says which of the piece's tensors it is.
    copy: Tensor | None = None
    lease: object = None  # See Note [Who keeps a model alive].

    def host_bytes(self) -> Tensor:
        return bytes_of(self.piece.host_part(self.index)) if self.copy is None else self.copy

    def prepare_write(self) -> None:
        """Make the host's bytes this tensor's own, so that a write to `host` lasts and changes nothing else."""
        if self.block is not None:
            self.piece.prepare_write()
            self.lender.forget_staged(self.block)
