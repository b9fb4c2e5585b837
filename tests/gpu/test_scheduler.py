"""The scheduler apart from any model. On the stand-in, a missing wait is a race, or gives a reader the wrong block."""

import gc

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

import qrepack
from qrepack._offload.blocks import Block, Piece
from qrepack._offload.host_memory import HostMemory
from qrepack._offload.offloaded_tensor import OffloadedTensor
from qrepack._offload.scheduler import Backing, Scheduler
from qrepack._offload.staging import Staging
from tests.support.models import checkpoint_of, loaded
from tests.support.offload_modes import Stack, run

SIZE = 512


class Rig:
    def __init__(self, gpu, buffers=2, resident=(), loose=()):
        self.gpu, self.readings = gpu, []
        memories = [torch.zeros(SIZE, dtype=torch.uint8, device=gpu) for _ in range(buffers)]
        self.blocks = [Block([Piece(torch.full((SIZE,), n + 1, dtype=torch.uint8), gpu)]) for n in range(6)]
        for block in (block for number, block in enumerate(self.blocks) if number not in loose):
            block.host = torch.empty(SIZE, dtype=torch.uint8, pin_memory=True)
            block.pieces[0].pin(block.host)
        staging = Staging(SIZE, HostMemory(pin=True)) if loose else None
        self.scheduler = Scheduler(gpu, memories, torch.cuda, staging)
        for number in resident:
            self.blocks[number].resident = self.blocks[number].pieces[0].host_part(0).to(gpu)

    def read(self, *numbers):
        backings = [Backing(self.scheduler, self.blocks[n], self.blocks[n].pieces[0], 0) for n in numbers]
        tensors = [OffloadedTensor.over(backing.piece.outline, self.gpu, backing) for backing in backings]
        self.readings += zip(numbers, map(torch.clone, self.scheduler.lend(tensors)), strict=True)

    def step(self, order):
        before = self.scheduler.bytes_moved
        self.scheduler.begin_step("model")
        for number in order:
            self.read(number)
        return (self.scheduler.bytes_moved - before) // SIZE

    def held(self):
        return {self.blocks.index(buffer.block) for buffer in self.scheduler._buffers if buffer.block}

    def assert_readings_are_right(self):
        torch.cuda.synchronize()
        assert all(reading.tolist() == [number + 1] * SIZE for number, reading in self.readings)


OPERATOR = st.tuples(st.lists(st.integers(0, 5), min_size=1, max_size=3), st.booleans())
IN_ORDER = [([number], False) for number in range(6)]


@pytest.mark.parametrize("uploads", ["late", "early"])
def test_every_operator_reads_its_own_block(gpu, uploads):
    """Late uploads expose a reader that does not wait. Early ones expose an upload that does not."""

    @given(
        steps=st.lists(st.lists(OPERATOR, max_size=8), max_size=4),
        buffers=st.integers(1, 3),
        resident=st.sets(st.integers(0, 5), max_size=2),
        loose=st.sets(st.integers(0, 5)),
    )
    @example(steps=[IN_ORDER, IN_ORDER[::-1]], buffers=2, resident=set(), loose=set())
    @example(steps=[IN_ORDER, IN_ORDER[::-1]], buffers=2, resident=set(), loose=set(range(6)))
    def check(steps, buffers, resident, loose):
        rig, default, other = Rig(gpu, buffers, resident, loose), torch.cuda.default_stream(), torch.cuda.Stream()
        for operators in steps * 2:
            rig.scheduler.begin_step("model")
            for numbers, is_on_other in operators:
                with torch.cuda.stream(other if is_on_other else default):
                    rig.read(*numbers)
                if uploads == "early":
                    rig.scheduler._side.synchronize()
        other.synchronize()
        default.synchronize()
        rig.assert_readings_are_right()

    check()


def test_the_next_block_is_on_its_way_and_the_host_never_waits(gpu, stand_in):
    rig = Rig(gpu, resident=[2])
    rig.read(4)  # Both streams are busy from here on.
    starts = [stream.record_event() for stream in (torch.cuda.current_stream(), rig.scheduler._side)]
    rig.step(order := [4, 0, 2, 5, 1])
    rig.scheduler.begin_step("model")
    held = [rig.held()] + [rig.read(number) or rig.held() for number in order[:3]]
    assert held == [{4, 0}, {4, 0}, {0, 5}, {5, 1}]
    assert not any(start.query() for start in starts)


def test_loose_blocks_are_staged_ahead_while_the_latest_upload_is_still_queued(gpu, stand_in):
    rig = Rig(gpu, loose=range(6))
    rig.step(order := [4, 0, 2, 5, 1])
    rig.step(order[:2])
    slots = {rig.blocks.index(slot.block): slot for slot in rig.scheduler._staging._slots}
    assert (rig.held(), slots.keys()) == ({0, 2}, {2, 5})
    assert list(rig.scheduler._staging._announced) == [rig.blocks[1]]
    assert not slots[2].left.query()
    rig.assert_readings_are_right()


def test_a_step_uploads_each_block_once_per_pass(gpu):
    forward, rig = list(range(6)), Rig(gpu)
    assert [rig.step(forward) for _ in range(3)] == [6, 6, 6]
    assert [rig.step(forward + forward[::-1]) for _ in range(3)] == [10, 8, 8]
    rig.scheduler.close()


def test_an_upload_that_raises_is_repeated(gpu, monkeypatch):
    rig = Rig(gpu, buffers=1)
    rig.read(0)
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda.Stream, "wait_stream", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            rig.read(1)
    rig.read(1)
    rig.scheduler.close()
    assert [int(reading[0]) for _, reading in rig.readings] == [1, 2]


def test_closing_waits_for_the_uploads_and_for_every_reader(gpu, stand_in):
    rig, other = Rig(gpu), torch.cuda.Stream()
    with torch.cuda.stream(other):
        rig.step([0, 1, 2])
        rig.step([0])  # The next block is fetched, and never read.
    ends = [stream.record_event() for stream in (rig.scheduler._side, other)]
    rig.scheduler.close()
    assert [end.query() for end in ends] == [True, True]


def test_the_buffers_of_a_dropped_scheduler_are_not_reused_before_its_uploads_end(gpu):
    torch.cuda.empty_cache()
    rig = Rig(gpu)
    rig.step([0, 1, 2])
    rig.step([0])
    addresses = {buffer.memory.data_ptr() for buffer in rig.scheduler._buffers}
    del rig.scheduler
    gc.collect()
    blocks = [block for segment in torch.cuda.memory_snapshot() for block in segment["blocks"]]
    assert [block["state"] for block in blocks if block["address"] in addresses] == ["active_pending_free"] * 2
    newcomers = [torch.zeros(SIZE, dtype=torch.uint8, device=gpu) for _ in range(64)]
    rig.assert_readings_are_right()
    assert not torch.cat(newcomers).any()


def test_any_stream_may_read_the_resident_blocks(gpu):
    checkpoint = checkpoint_of(Stack())
    expected, model = run(loaded(checkpoint, Stack, gpu), gpu), loaded(checkpoint, Stack).requires_grad_(False)
    for module in model.modules():  # Moving a buffer would wait for the stream too.
        module._buffers.update({name: buffer.to(gpu) for name, buffer in module._buffers.items()})
    with qrepack.offload(model, gpu, max_memory="1GB"), torch.cuda.stream(torch.cuda.Stream()):
        assert torch.equal(run(model, gpu), expected)


def test_the_repack_of_the_last_resident_block_has_ended(gpu):
    def build():
        return torch.nn.Sequential(*(torch.nn.Linear(256, 256, bias=False) for _ in range(2))).bfloat16()

    model = loaded(checkpoint_of(build()), build).requires_grad_(False)
    for module in model:  # Moving a buffer would wait for the stream too.
        module._buffers.update({name: buffer.to(gpu) for name, buffer in module._buffers.items()})
    with qrepack.offload(model, gpu, max_memory="1GB", max_pinned=0):
        assert torch.cuda.current_stream().query()


def test_a_graph_cannot_capture_a_block_that_is_not_resident(gpu, monkeypatch):
    rig = Rig(gpu, resident=[2])
    rig.read(0)
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        rig.read(2)
        for attempt in (lambda: rig.read(0), lambda: rig.read(1), lambda: rig.step([])):
            with pytest.raises(qrepack.QRepackError, match="CUDA graph"):
                attempt()
    rig.assert_readings_are_right()
