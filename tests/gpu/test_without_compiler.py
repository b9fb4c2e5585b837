"""A machine with no nvcc and no ninja. `make gpu-check` also runs this in a process that has neither from its start."""

import pytest
import torch
from optimum.quanto.library.extensions.extension import Extension
from torch import nn
from torch.utils import cpp_extension

import qrepack
from qrepack import PackedWeight
from qrepack._cli.main import main
from qrepack._runtime import devices
from qrepack._weight import capabilities
from tests.support.models import checkpoint_of, layout_of, loaded, output_of
from tests.support.weights import assert_same_bits, assert_same_state

from .test_models import assert_close

QTYPES = ["qint2", "qint4", "qint8", "qfloat8_e4m3fn", "qfloat8_e4m3fnuz", "qfloat8_e5m2"]


@pytest.fixture(autouse=True)
def _no_compiler(gpu, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(cpp_extension, "CUDA_HOME", None)
    monkeypatch.setattr(Extension, "lib", property(lambda self: pytest.fail(f"{self.name} was asked for")))
    monkeypatch.setattr(capabilities, "_described", {devices.CPU: capabilities.describe(devices.CPU)})


def dense_copy(model):
    layers = [nn.Linear(*layer.weight.shape[::-1]) for layer in model]
    for dense, layer in zip(layers, model, strict=True):
        dense.weight.data = PackedWeight.from_quanto(layer.weight).dequantize().float()
        dense.bias.data = layer.bias.float()
    return nn.Sequential(*layers)


def forward_and_backward(model, inputs):
    inputs = inputs.detach().requires_grad_()
    output = model(inputs)
    output.backward(torch.linspace(-1, 1, output.numel()).view(output.shape).to(output))
    return output.detach(), inputs.grad


@pytest.mark.parametrize("qtype", QTYPES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_qtype_loads_trains_and_offloads(gpu, qtype, dtype):
    def build():
        return nn.Sequential(*(nn.Linear(256, 256, dtype=dtype) for _ in range(4)))

    checkpoint, inputs = checkpoint_of(build(), qtype), torch.randn(3, 256).to(dtype)
    model, resident = (loaded(checkpoint, build, place).requires_grad_(False) for place in ("cpu", gpu))
    assert layout_of(resident[0].weight) == (
        "tinygemm_cuda" if (qtype, dtype) == ("qint4", torch.bfloat16) else "plain"
    )
    expected, found = (
        forward_and_backward(dense_copy(model), inputs.float()),
        forward_and_backward(resident, inputs.to(gpu)),
    )
    for pair in zip(found, expected, strict=True):
        assert_close(*pair)

    budget = 5 * PackedWeight.from_quanto(resident[0].weight).nbytes // 2
    with qrepack.offload(model, gpu, max_memory=budget) as handle:
        for pair in zip(forward_and_backward(model, inputs.to(gpu)), found, strict=True):
            assert_same_bits(*pair)
    assert handle.bytes_moved > budget
    assert_same_bits(output_of(model.to(gpu)), output_of(resident))
    assert_same_state(model.state_dict(), checkpoint.state)


def test_the_doctor_names_each_matmul_and_the_missing_tool(capsys):
    assert main(["doctor"]) == 0
    lines = capsys.readouterr().out.partition("cuda:0")[2].splitlines()
    assert any("qint4/bfloat16" in line and "torch's int4 matmul" in line for line in lines)
    assert any("qint4/float16" in line and "dequantize" in line and "no nvcc" in line for line in lines)
