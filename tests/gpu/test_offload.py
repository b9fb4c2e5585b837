import gc
from collections import Counter
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support import host_device
from tests.support.offload_modes import OffloadModes


class Traffic(TorchDispatchMode):
    """Counts the copies between a real GPU and the host."""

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


class TestOnAGpu(OffloadModes):
    @pytest.fixture
    def device(self, gpu, request, monkeypatch):
        if gpu.type != "cuda" and "streamed" in request.node.name:  # diffusers insists on streams. These do nothing.
            stream = SimpleNamespace(synchronize=lambda: None)
            for name, value in {"Stream": stream, "current_stream": stream, "stream": nullcontext()}.items():
                monkeypatch.setattr(torch.sim, name, lambda *_, value=value, **__: value, raising=False)
            monkeypatch.setattr(torch.Tensor, "record_stream", lambda *_: None)
        return gpu

    @pytest.fixture
    def traffic(self, gpu):
        @contextmanager
        def counted():
            counts = Counter()
            host_device.traffic.clear()
            with Traffic(counts):  # On the simulated device too, so that CI runs it.
                yield counts
            counts.update(up=host_device.traffic["cpu", "sim:0"], down=host_device.traffic["sim:0", "cpu"])

        return counted

    @pytest.fixture
    def memory_in_use(self, gpu, monkeypatch):
        monkeypatch.setattr(host_device, "tracks_memory", True)

        def measure():
            gc.collect()
            return torch.cuda.memory_allocated(gpu) if gpu.type == "cuda" else host_device.memory_in_use()

        return measure
