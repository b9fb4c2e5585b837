"""The scheduler apart from any model. On the stand-in, a missing wait is a race, or gives a reader the wrong block."""

import gc
import weakref

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

import qrepack
from qrepack._offload import residency
from qrepack._offload.blocks import Block, Piece
from qrepack._offload.host_memory import HostMemory
from qrepack._offload.offloaded_tensor import OffloadedTensor
from qrepack._offload.planning import Plan
from qrepack._offload.scheduler import Backing, Scheduler
from qrepack._offload.staging import Staging
from tests.support.models import checkpoint_of, loaded
from tests.support.offload_modes import Stack, run
from tests.support.taking_turns import chained, inputs_on, net, size_of

SIZE = 512


class Rig:
    def __init__(self, gpu, buffers=2, resident=(), loose=(), experts=()):
        self.gpu, self.readings = gpu, []
        self.blocks = [Block([Piece(torch.full((SIZE,), n + 1, dtype=torch.uint8), gpu)]) for n in range(6)]
        for number in experts:
            self.blocks[number].is_expert = True
        for block in (block for number, block in enumerate(self.blocks) if number not in loose):
            block.host = torch.empty(SIZE, dtype=torch.uint8, pin_memory=True)
            block.pieces[0].pin(block.host)
        self.scheduler = Scheduler(gpu, torch.cuda)
        self.scheduler.replace_staging(Staging(SIZE, HostMemory(pin=True)) if loose else None)
        self.plan(buffers, resident)
        self.scheduler.fill(self.blocks)

    def plan(self, buffers, resident):
        has_experts = any(block.is_expert for block in self.blocks)
        self.scheduler.adopt(self.blocks, Plan(set(resident), [SIZE] * buffers, [SIZE] * 2 if has_experts else []))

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
UNCHANGED = {"experts": set(), "later": (2, set())}


@pytest.mark.parametrize("uploads", ["late", "early"])
def test_every_operator_reads_its_own_block(gpu, uploads):
    """Late uploads expose a reader that does not wait. Early ones expose an upload that does not."""

    @given(
        steps=st.lists(st.lists(OPERATOR, max_size=8), max_size=4),
        buffers=st.integers(1, 3),
        resident=st.sets(st.integers(0, 5), max_size=2),
        loose=st.sets(st.integers(0, 5)),
        experts=st.sets(st.integers(0, 5)),
        later=st.tuples(st.integers(1, 3), st.sets(st.integers(0, 5))),
    )
    @example(steps=[IN_ORDER, IN_ORDER[::-1]], buffers=2, resident=set(), loose=set(), **UNCHANGED)
    @example(steps=[IN_ORDER, IN_ORDER[::-1]], buffers=2, resident=set(), loose=set(range(6)), **UNCHANGED)
    def check(steps, buffers, resident, loose, experts, later):
        rig = Rig(gpu, buffers, resident, loose, experts)
        default, other = torch.cuda.default_stream(), torch.cuda.Stream()
        for count, operators in enumerate(steps * 3):
            if count == 2 * len(steps):
                rig.plan(*later)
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
    slots = {rig.blocks.index(slot.block): slot for slot in rig.scheduler.staging._slots}
    assert (rig.held(), slots.keys()) == ({0, 2}, {2, 5})
    assert list(rig.scheduler.staging._announced) == [rig.blocks[1]]
    assert not slots[2].left.query()
    rig.assert_readings_are_right()


def test_a_step_uploads_each_block_once_per_pass(gpu):
    forward, rig = list(range(6)), Rig(gpu)
    assert [rig.step(forward) for _ in range(3)] == [6, 6, 6]
    assert [rig.step(forward + forward[::-1]) for _ in range(3)] == [10, 8, 8]
    rig.scheduler.close()


def test_a_block_that_stays_is_fetched_ahead_and_the_host_never_waits(gpu, stand_in):
    rig = Rig(gpu)
    rig.step(order := [4, 0, 2, 5, 1])
    rig.plan(0, range(6))
    rig.scheduler.begin_step("model")
    start = rig.scheduler._side.record_event()
    arrived = [rig.read(number) or set(map(rig.blocks.index, rig.scheduler._residents)) for number in order[:3]]
    assert arrived == [{4, 0}, {4, 0, 2}, {4, 0, 2, 5}]
    assert not start.query()
    rig.assert_readings_are_right()


def test_a_block_does_not_arrive_in_memory_that_is_still_being_read(gpu):
    rig = Rig(gpu, buffers=0, resident=[0])
    rig.plan(0, range(6))
    torch.cuda.synchronize()
    activation = torch.full((SIZE,), 9, dtype=torch.uint8, device=gpu)
    result = activation.clone()
    del activation
    rig.read(1)
    rig.scheduler._side.synchronize()
    assert result.tolist() == [9] * SIZE
    rig.assert_readings_are_right()


def test_a_resident_block_is_not_freed_while_another_stream_reads_it(gpu):
    rig = Rig(gpu, buffers=0, resident=range(6))
    with torch.cuda.stream(torch.cuda.Stream()):
        rig.step(range(6))
    rig.plan(1, [])
    newcomers = [torch.zeros(SIZE, dtype=torch.uint8, device=gpu) for _ in range(64)]
    assert not torch.cat(newcomers).any()
    rig.assert_readings_are_right()


@pytest.mark.parametrize("leaves_by", ["sleep", "another model"])
def test_a_parked_tensor_has_the_last_write_of_any_stream(gpu, leaves_by):
    models, inputs = [net(4), net(4)], inputs_on(gpu)
    models[0].register_buffer("count", torch.zeros(SIZE, dtype=torch.uint8))
    handle = qrepack.offload(models, gpu, max_memory=size_of(5))
    chained(models[:1], inputs)
    ones = torch.ones(SIZE, dtype=torch.uint8, pin_memory=True)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        models[0].count.copy_(ones, non_blocking=True)
    handle.sleep() if leaves_by == "sleep" else chained(models[1:], inputs)
    assert type(models[0].count) is not torch.Tensor
    assert models[0].count.tolist() == [1] * SIZE


def test_staging_is_not_replaced_before_its_uploads_end(gpu, stand_in):
    rig = Rig(gpu, loose=range(6))
    rig.read(0)
    end = rig.scheduler._side.record_event()
    rig.scheduler.replace_staging(None)
    assert end.query()


@pytest.mark.parametrize("ends_by", ["remove", "deletion"])
def test_pinned_memory_is_given_back_at_once(gpu, ends_by):
    qrepack.offload(torch.nn.Identity(), gpu).remove()  # This empties torch's cache.
    before = torch.cuda.host_memory_stats().get("allocated_bytes.current", 0)
    models = [net(8)]
    handle = qrepack.offload(models, gpu, max_memory=size_of(3), max_pinned="1GB")
    chained(models, inputs_on(gpu))
    assert torch.cuda.host_memory_stats()["allocated_bytes.current"] > before
    side, scratch = handle._residency.scheduler._side, torch.empty(2, SIZE, dtype=torch.uint8, device=gpu)

    def delay():  # torch records an event when it frees pinned memory, and a GPU takes time to reach that.
        with torch.cuda.stream(side):
            scratch[0].copy_(scratch[1])

    for host in (block.host for block in handle._residency.tenants[0].own_blocks if block.host is not None):
        weakref.finalize(host, delay)
    del host
    handle.remove() if ends_by == "remove" else models.clear()
    assert torch.cuda.host_memory_stats()["allocated_bytes.current"] == before


def test_an_expert_is_uploaded_while_the_one_before_it_works(gpu, stand_in):
    rig = Rig(gpu, experts=range(1, 6))
    assert [rig.step([0, *experts]) for experts in ([1, 2], [3, 4], [5, 1])] == [3, 2, 2]
    rig.read(2)
    work = torch.cuda.current_stream().record_event()
    rig.read(3)
    rig.scheduler._expert_buffers[-1].arrived.synchronize()
    assert not work.query()
    rig.assert_readings_are_right()


def test_an_expert_leaves_no_copy_in_buffers_that_no_longer_serve_it(gpu):
    rig, shared, apart = Rig(gpu, experts=[1]), Plan(set(), [SIZE], []), Plan(set(), [SIZE], [SIZE])
    block = rig.blocks[1]
    tensor = OffloadedTensor.over(block.pieces[0].outline, gpu, Backing(rig.scheduler, block, block.pieces[0], 0))
    for value, plan in enumerate((shared, apart, shared), start=2):
        rig.scheduler.adopt(rig.blocks, plan)
        assert tensor.clone().tolist() == [value] * SIZE
        tensor.add_(1)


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


def test_a_graph_of_a_resident_block_has_no_upload_of_the_next(gpu):
    rig, graph = Rig(gpu, buffers=1, resident=[2]), torch.cuda.CUDAGraph()
    rig.step([0, 1, 2, 3])
    rig.step([0, 1])
    moved = rig.scheduler.bytes_moved
    with torch.cuda.graph(graph):
        rig.read(2)
    assert rig.scheduler.bytes_moved == moved
    rig.read(3)
    rig.read(4)
    graph.replay()
    rig.read(4)
    rig.assert_readings_are_right()


def test_an_interrupted_resize_leaves_no_staged_copy_in_the_old_layout(gpu, monkeypatch):
    def build():
        return torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(4))).bfloat16()

    def pin_one_piece_of_each_block(tenants, *_):
        for block in tenants[0].own_blocks:
            block.pieces[0].pin(torch.empty(block.nbytes, dtype=torch.uint8))
        raise KeyboardInterrupt

    model, inputs = loaded(checkpoint_of(build()), build).requires_grad_(False), torch.randn(2, 256).bfloat16().to(gpu)
    with qrepack.offload(model, gpu, max_memory="80kB", max_pinned=0) as handle:
        calls = [model[3], model[2], model]
        expected = chained(calls, inputs)
        monkeypatch.setattr(residency, "pin_blocks", pin_one_piece_of_each_block)
        with pytest.raises(KeyboardInterrupt):
            handle.resize("80kB")
        assert torch.equal(chained(calls, inputs), expected)


def test_what_a_graph_has_captured_is_never_freed(gpu, monkeypatch):
    models = [net(4), net(4)]
    inputs = inputs_on(gpu)
    with qrepack.offload(models, gpu, max_memory=size_of(5)) as handle:
        chained(models[:1], inputs)
        with monkeypatch.context() as patch:
            patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
            for way_in in (models[0], models[0].decode):
                with pytest.raises(qrepack.QRepackError, match="CUDA graph cannot"):
                    way_in(inputs)
        handle.resize(size_of(8))
        chained(models, inputs)
        with monkeypatch.context() as patch:
            patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
            chained(models, inputs)
        for attempt in (handle.sleep, lambda: handle.resize(size_of(5))):
            with pytest.raises(qrepack.QRepackError, match="CUDA graph has captured"):
                attempt()


def test_a_captured_model_without_blocks_is_never_parked(gpu, monkeypatch):
    model = torch.nn.Linear(8, 8)  # It is being trained, so none of its tensors is in a block.
    with qrepack.offload(model, gpu) as handle:
        with monkeypatch.context() as patch:
            patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
            handle._residency.begin_step(0)
        with pytest.raises(qrepack.QRepackError, match="CUDA graph has captured"):
            handle.sleep()
