import pytest
import torch
from torch import nn

import qrepack
from tests.support.models import checkpoint_of, loaded
from tests.support.offload_modes import MODES
from tests.support.weights import assert_same_bits

IDS = torch.tensor([[3, 511, 0, 3, 200]])


def tables(dtype=torch.bfloat16):
    return nn.ModuleList(nn.Embedding(512, 256) for _ in range(8)).to(dtype)


def checkpoint_and_rows(qtype, dtype=torch.bfloat16):
    layers = nn.ModuleList(nn.Linear(256, 512, bias=False) for _ in range(8)).to(dtype)
    return checkpoint_of(layers, qtype), [layer.weight.dequantize()[IDS] for layer in layers]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("qtype", ["qint8", "qfloat8", "qint4"])
@pytest.mark.parametrize("is_offloaded", [False, True])
def test_lookups(gpu, qtype, dtype, is_offloaded):
    checkpoint, expected = checkpoint_and_rows(qtype, dtype)
    model = loaded(checkpoint, lambda: tables(dtype))
    MODES["qrepack"](model, gpu, None) if is_offloaded else qrepack.to_device(model, gpu)
    for table, rows in zip(model, expected, strict=True):
        output = table(IDS.to(gpu))
        assert output.device == gpu
        assert_same_bits(output, rows)


@pytest.mark.parametrize("mode", ["cpu_offload", "disk_offload", "leaf groups"])
def test_other_libraries_offload_an_embedding(gpu, mode, tmp_path):
    checkpoint, expected = checkpoint_and_rows("qint8")
    MODES[mode](model := loaded(checkpoint, tables), gpu, tmp_path)
    assert_same_bits(model[0](IDS.to(gpu)), expected[0])
