"""The order of a load's uploads, and of AWQ's matmul, on streams that run as late as they may."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from qrepack._core.devices import CPU
from qrepack._core.transfer import StagedUpload
from qrepack._tensor.matmuls import on_default_stream
from tests.support.lazy_streams import LazyStreams
from tests.support.weights import assert_same_bits


def uploader(streams, slots=3, slot_bytes=1024):
    return StagedUpload(CPU, [torch.zeros(slot_bytes, dtype=torch.uint8) for _ in range(slots)], streams)


@given(sends=st.lists(st.tuples(st.integers(0, 3000), st.booleans()), min_size=1, max_size=12))
def test_every_upload_arrives_before_the_current_stream_reads_it(sends):
    sources = [torch.randn(size, dtype=torch.bfloat16) for size, _ in sends]
    with LazyStreams() as streams:
        upload, arrivals, readings = uploader(streams), [], []
        for source, (_, to_repack) in zip(sources, sends, strict=True):
            callers = source.clone()
            arrivals += upload.send([callers], CPU, to_repack=to_repack)
            callers.zero_()
            readings.append(streams.copy_later(arrivals[-1]))
        streams.default.synchronize()
    for reading, source in zip(readings, sources, strict=True):
        assert_same_bits(reading, source)
    assert streams.recorded == {copy.data_ptr() for copy, (_, side) in zip(arrivals, sends, strict=True) if side}


def test_the_host_runs_ahead_until_the_ring_is_full():
    sources = [torch.randn(256) for _ in range(3)]
    with LazyStreams() as streams:
        upload = uploader(streams)
        copies = [upload.send([source], CPU, to_repack=True)[0] for source in sources]
        assert (upload._side.finished, len(upload._side.queue)) == (0, 3)
        upload.finish()
    assert all(map(torch.equal, copies, sources))


def test_scalars_and_strided_tensors():
    sources = [torch.tensor(True), torch.tensor(2.5), torch.randn(4, 6).t(), torch.ones(3, 0)]
    with LazyStreams() as streams:
        upload = uploader(streams)
        copies = [upload.send([source], CPU)[0] for source in sources]
        upload.finish()
    assert all(map(torch.equal, copies, sources))


def test_work_on_the_default_stream_keeps_its_place_in_the_current_one():
    source = torch.arange(4)
    with LazyStreams() as streams, streams.stream(streams.Stream()):
        input = streams.copy_later(source)

        def compute():
            assert streams.current is streams.default
            return streams.copy_later(input)

        output = on_default_stream(compute, streams)
        reading = streams.copy_later(output)
        streams.current.synchronize()
    assert torch.equal(reading, source)
    assert streams.recorded == {output.data_ptr()}
