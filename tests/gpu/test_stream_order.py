"""The order of uploads, repacks and matmuls across streams. On the stand-in, a missing wait shows every time."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import qrepack
from qrepack._runtime.transfer import StagedUpload
from qrepack._weight import capabilities
from tests.support.models import checkpoint_of, loaded, mlp
from tests.support.weights import assert_packs_sample, assert_same_bits, assert_same_state, sample


def uploader(gpu, slots=3, slot_bytes=1024):
    return StagedUpload(gpu, [torch.zeros(slot_bytes, dtype=torch.uint8, pin_memory=True) for _ in range(slots)])


def read_on_another_stream(compute):
    """Whatever the current stream still has to do is not waited for."""
    with torch.cuda.stream(torch.cuda.Stream()):
        return compute()


@pytest.mark.parametrize("first", ["uploads", "readers"])
def test_every_upload_arrives_before_the_current_stream_reads_it(gpu, first):
    @given(sends=st.lists(st.tuples(st.integers(0, 3000), st.booleans()), min_size=1, max_size=12))
    def check(sends):
        sources = [torch.randn(size, dtype=torch.bfloat16) for size, _ in sends]
        upload, readings = uploader(gpu), []
        for source, (_, to_repack) in zip(sources, sends, strict=True):
            callers = source.clone()
            # What arrived is freed at once, so that the next upload would get its memory if that were allowed.
            readings.append(upload.send([callers], gpu, to_repack=to_repack)[0].clone())
            callers.zero_()
        upload.finish() if first == "uploads" else torch.cuda.current_stream().synchronize()
        for reading, source in zip(readings, sources, strict=True):
            assert_same_bits(reading, source)

    check()


def test_the_host_runs_ahead_until_the_ring_is_full(gpu, stand_in):
    sources, upload = [torch.randn(256) for _ in range(3)], uploader(gpu)
    copies = [upload.send([sources[0]], gpu, to_repack=True)[0]]
    first = upload._side.record_event()
    copies += [upload.send([source], gpu, to_repack=True)[0] for source in sources[1:]]
    assert not first.query()
    upload.finish()
    assert all(map(torch.equal, (copy.cpu() for copy in copies), sources))


def test_an_upload_that_raises_is_over_before_its_slots_go(gpu, stand_in):
    upload = uploader(gpu)
    with stand_in.only_free(gpu.index, 32 << 20), pytest.raises(torch.OutOfMemoryError):
        upload.send([torch.randn(64), torch.empty(64 << 20, dtype=torch.uint8)], gpu, to_repack=True)
    upload.finish()
    assert upload._side.query()


def test_scalars_and_strided_tensors(gpu):
    sources, upload = [torch.tensor(True), torch.tensor(2.5), torch.randn(4, 6).t(), torch.ones(3, 0)], uploader(gpu)
    copies = [upload.send([source], gpu)[0] for source in sources]
    upload.finish()
    assert all(map(torch.equal, (copy.cpu() for copy in copies), sources))


@pytest.mark.parametrize("pins", [True, False])
@pytest.mark.parametrize("source", ["cpu", "cuda"])
def test_any_stream_may_read_a_loaded_model(gpu, stand_in, pins, source):
    checkpoint = checkpoint_of(mlp()[:1])
    there = checkpoint._replace(state={key: tensor.to(source) for key, tensor in checkpoint.state.items()})
    capabilities.describe(gpu)
    with stand_in.only_free(stand_in.PINNED, 2**30 if pins else 0):
        model = loaded(there, lambda: mlp()[:1], gpu)
    read_on_another_stream(lambda: assert_same_state(model.state_dict(), checkpoint.state))


def test_any_stream_may_read_a_moved_model(gpu):
    checkpoint = checkpoint_of(mlp())
    model = qrepack.to_device(loaded(checkpoint), gpu)
    read_on_another_stream(lambda: assert_same_state(model.state_dict(), checkpoint.state))


def test_any_stream_may_read_a_moved_weight(gpu):
    source = sample()
    moved = source.weight.to(gpu, "awq")
    read_on_another_stream(lambda: assert_packs_sample(moved, source))


def test_awq_keeps_its_place_in_the_current_stream(gpu, quanto_kernels):
    """quanto runs it on the default stream, whatever the current one is."""
    weight = sample((256, 512), dtype=torch.float16).weight.to(gpu, "awq").to_quanto()
    values = torch.randn(40, 512, dtype=torch.float16, device=gpu)
    inputs, expected = torch.zeros_like(values), torch.nn.functional.linear(values, weight).cpu()
    with torch.cuda.stream(side := torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        reading = torch.nn.functional.linear(inputs.copy_(values), weight).clone()
    # The output has been freed. Its memory must not go to these before the side stream has read it.
    others = [torch.zeros_like(reading) for _ in range(64)]
    side.synchronize()
    assert_same_bits(reading, expected)
    assert not any(other.any() for other in others)


def test_record_stream_keeps_a_weights_memory_for_its_reader(gpu):
    source = sample()
    weight, side = source.weight.to(gpu).to_quanto(), torch.cuda.Stream()
    with torch.cuda.stream(side):
        reading = weight.clone()
    weight.record_stream(side)
    shape, dtype = (data := qrepack.PackedWeight.from_quanto(weight).data).shape, data.dtype
    del weight, data
    newcomers = [torch.zeros(shape, dtype=dtype, device=gpu) for _ in range(64)]
    side.synchronize()
    assert_packs_sample(qrepack.PackedWeight.from_quanto(reading), source)
    assert not torch.stack(newcomers).any()
