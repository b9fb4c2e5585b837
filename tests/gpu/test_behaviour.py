import pytest
import torch
from torch import nn

from qrepack import PackedWeight
from tests import stand_in
from tests.support.models import layout_of
from tests.support.weight_behaviour import SHAPE, WeightBehaviour, frozen_by_quanto, values_of
from tests.support.weights import assert_same_bits

CASES = {
    "tinygemm_cuda": ("qint4", torch.bfloat16),
    "awq": ("qint4", torch.float16),
    "marlin": ("qint4", torch.float16),
    "marlin8": ("qfloat8", torch.float16),
    "plain": ("qint8", torch.bfloat16),
}


class TestOnAGpu(WeightBehaviour):
    @pytest.fixture(params=CASES)
    def weight(self, request, gpu):
        qtype, dtype = CASES[request.param]
        stock = frozen_by_quanto(torch.randn(SHAPE, dtype=dtype), qtype)
        return nn.Parameter(PackedWeight.from_quanto(stock).to(gpu, request.param).to_quanto(), requires_grad=False)

    def test_data_moves_the_weight(self, weight):
        before, device = values_of(weight), weight.device
        for target in ("cpu", device):
            weight.data = weight.data.to(target)
            assert weight.device == PackedWeight.from_quanto(weight).device == torch.device(target)
            assert_same_bits(values_of(weight), before)

    def test_pinned_memory(self, weight):
        host = weight.cpu()
        pinned = host.pin_memory()
        assert (host.is_pinned(), pinned.is_pinned(), layout_of(pinned)) == (False, True, layout_of(host))
        assert_same_bits(values_of(pinned.to(weight.device, non_blocking=True)), values_of(weight))

    def test_compiled(self, weight):
        torch.compiler.reset()
        inputs = torch.ones(3, SHAPE[1], dtype=weight.dtype).to(weight.device)
        # Inductor's kernels are Triton's, which need real hardware.
        compiled = torch.compile(nn.functional.linear, backend="aot_eager" if stand_in.IS_ACTIVE else "inductor")
        assert_same_bits(compiled(inputs, weight), nn.functional.linear(inputs, weight))
