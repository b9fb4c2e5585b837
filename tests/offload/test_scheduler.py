"""The scheduler on stand-in streams, apart from any device. A missing wait gives a reader the wrong block."""

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from qrepack import QRepackError
from qrepack._core.devices import CPU
from qrepack._offload.scheduler import Block, Scheduler
from qrepack._offload.tensor import Backing, OffloadedTensor
from tests.support.lazy_streams import LazyStream, LazyStreams

SIZE = 16


class Rig:
    def __init__(self, streams, buffers=2, resident=()):
        self.streams, self.readings = streams, []
        self.scheduler = Scheduler(CPU, [torch.zeros(SIZE, dtype=torch.uint8) for _ in range(buffers)], streams)
        self.blocks = [Block(torch.full((SIZE,), number + 1, dtype=torch.uint8)) for number in range(6)]
        for number in resident:
            self.blocks[number].resident = self.blocks[number].host.clone()

    def read(self, *numbers):
        tensors = [
            OffloadedTensor.over(self.blocks[n].host, CPU, Backing(self.scheduler, self.blocks[n])) for n in numbers
        ]
        self.readings += zip(numbers, map(self.streams.copy_later, self.scheduler.lend(tensors)), strict=True)

    def step(self, order):
        before = self.scheduler.bytes_moved
        self.scheduler.begin_step("model")
        for number in order:
            self.read(number)
        return (self.scheduler.bytes_moved - before) // SIZE

    def held(self):
        return {self.blocks.index(buffer.block) for buffer in self.scheduler._buffers if buffer.block}


OPERATOR = st.tuples(st.lists(st.integers(0, 5), min_size=1, max_size=3), st.booleans())
IN_ORDER = [([number], False) for number in range(6)]


@pytest.mark.parametrize("uploads", ["late", "early"])
@given(
    steps=st.lists(st.lists(OPERATOR, max_size=8), max_size=4),
    buffers=st.integers(1, 3),
    resident=st.sets(st.integers(0, 5), max_size=2),
)
@example(steps=[IN_ORDER, IN_ORDER[::-1]], buffers=2, resident=set())
def test_every_operator_reads_its_own_block(uploads, steps, buffers, resident):
    """Late uploads expose a reader that does not wait. Early ones expose an upload that does not."""
    with LazyStreams() as streams:
        rig, other = Rig(streams, buffers, resident), LazyStream()
        for operators in steps * 2:
            rig.scheduler.begin_step("model")
            for numbers, is_on_other in operators:
                with streams.stream(other if is_on_other else streams.default):
                    rig.read(*numbers)
                if uploads == "early":
                    rig.scheduler._side.synchronize()
        other.synchronize()
        streams.default.synchronize()
    assert all(reading.tolist() == [number + 1] * SIZE for number, reading in rig.readings)


def test_the_next_block_is_on_its_way_and_the_host_never_waits():
    with LazyStreams() as streams:
        rig = Rig(streams, resident=[2])
        rig.step(order := [4, 0, 2, 5, 1])
        rig.scheduler.begin_step("model")
        held = [rig.held()] + [rig.read(number) or rig.held() for number in order[:3]]
        assert held == [{4, 0}, {4, 0}, {0, 5}, {5, 1}]
        assert streams.default.finished == rig.scheduler._side.finished == 0


def test_a_step_uploads_each_block_once_per_pass():
    forward = list(range(6))
    with LazyStreams() as streams:
        rig = Rig(streams)
        assert [rig.step(forward) for _ in range(3)] == [6, 6, 6]
        assert [rig.step(forward + forward[::-1]) for _ in range(3)] == [10, 8, 8]


def test_an_upload_that_raises_is_repeated(monkeypatch):
    with LazyStreams() as streams:
        rig = Rig(streams, buffers=1)
        rig.read(0)
        with monkeypatch.context() as patch:
            patch.setattr(LazyStream, "wait_stream", lambda *_: 1 / 0)
            with pytest.raises(ZeroDivisionError):
                rig.read(1)
        rig.read(1)
        rig.scheduler.close()
    assert [int(reading[0]) for _, reading in rig.readings] == [1, 2]


@pytest.mark.parametrize("host", [lambda memory: memory.clone(), lambda memory: memory[SIZE // 2 :]])
def test_a_tensor_outside_its_block_is_refused(host):
    memory, scheduler = (
        torch.zeros(2 * SIZE, dtype=torch.uint8),
        Scheduler(CPU, [torch.zeros(2 * SIZE, dtype=torch.uint8)]),
    )
    with pytest.raises(QRepackError, match="outside its block"):
        OffloadedTensor.over(host(memory), CPU, Backing(scheduler, Block(memory[:SIZE]))).sum()
