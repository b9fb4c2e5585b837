import gc
from collections import Counter
from contextlib import contextmanager

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.offload_modes import OffloadModes
from tests.support.taking_turns import TakingTurns


class Traffic(TorchDispatchMode):
    """Counts the copies between a GPU and the host."""

    def __init__(self, counts):
        super().__init__()
        self.counts = counts

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if set(types) - {torch.Tensor, torch.nn.Parameter}:
            return NotImplemented
        result = op(*args, **kwargs or {})
        if op in (torch.ops.aten.copy_.default, torch.ops.aten._to_copy.default):
            source = args[1] if op is torch.ops.aten.copy_.default else args[0]
            if source.is_cuda != result.is_cuda and not result.is_meta:
                self.counts["up" if result.is_cuda else "down"] += result.nbytes
        return result


class OnAGpu:
    @pytest.fixture
    def device(self, gpu):
        return gpu

    @pytest.fixture
    def traffic(self, gpu):
        @contextmanager
        def counted():
            with Traffic(counts := Counter()):
                yield counts

        return counted

    @pytest.fixture
    def memory_in_use(self, gpu):
        def measure():
            gc.collect()
            return torch.cuda.memory_allocated(gpu)

        return measure


class TestOnAGpu(OnAGpu, OffloadModes):
    pass


class TestTurnsOnAGpu(OnAGpu, TakingTurns):
    pass
