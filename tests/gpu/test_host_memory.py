"""`max_pinned` on a GPU."""

import gc

import pytest
import torch

import qrepack
from tests.support.loose_blocks import LooseBlocks, mapped
from tests.support.offload_modes import DEPTH, run, size_of


class TestOnAGpu(LooseBlocks):
    @pytest.fixture
    def device(self, gpu):
        return gpu

    def test_pinned_memory_is_what_the_handle_says_and_is_given_back(self, tmp_path, checkpoint, gpu):
        def pinned():
            return torch.cuda.host_memory_stats().get("allocated_bytes.current", 0)

        model = mapped(checkpoint, tmp_path)
        size = size_of(model)
        gc.collect()
        qrepack.offload(torch.nn.Identity(), gpu).remove()  # This empties torch's cache.
        before = pinned()
        with qrepack.offload(model, gpu, max_memory=size // 2, max_pinned=size // 2) as handle:
            run(model, gpu)
            aliases = [parameter.detach() for parameter in model.parameters()]
            assert size // DEPTH < pinned() - before == handle.bytes_held["pinned"] <= size // 2 + 3 * size // DEPTH
        assert pinned() == before
        for alias, parameter in zip(aliases, model.parameters(), strict=True):
            assert torch.equal(alias.dequantize().cpu(), parameter.dequantize())
