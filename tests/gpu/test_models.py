"""Loads, moves and matmuls on a GPU."""

from functools import partial

import pytest
import torch
from optimum import quanto
from optimum.quanto.tensor.weights.awq import AWQWeightQBitsTensor
from optimum.quanto.tensor.weights.marlin import MarlinF8QBytesTensor
from optimum.quanto.tensor.weights.tinygemm import TinyGemmWeightQBitsTensor
from safetensors.torch import load, save
from torch import nn
from torch.nn import functional

import qrepack
from qrepack import PackedWeight
from tests.support.models import checkpoint_of, layout_of, loaded, output_of
from tests.support.weights import assert_same_bits, assert_same_state, byte_sample, sample

CASES = {
    "tinygemm_cuda": ("qint4", torch.bfloat16, TinyGemmWeightQBitsTensor),
    "awq": ("qint4", torch.float16, AWQWeightQBitsTensor),
    "marlin8": ("qfloat8", torch.float16, MarlinF8QBytesTensor),
    "plain": ("qint2", torch.float16, quanto.WeightQBitsTensor),
}


def network(dtype, bias=True):
    return nn.Sequential(nn.Linear(256, 512, bias), nn.Linear(512, 256, bias)).to(dtype)


def case(layout, bias=True):
    qtype, dtype, _ = CASES[layout]
    build = partial(network, dtype, bias)
    return checkpoint_of(build(), qtype), build


def assert_close(found, expected):
    """Within the rounding of a 16-bit matmul. A misplaced code, scale or bias is far outside it."""
    assert found.shape == expected.shape
    assert (found.cpu().float() - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize("layout", CASES)
def test_a_load_gives_the_devices_class_and_loses_nothing(gpu, layout):
    checkpoint, build = case(layout)
    model = loaded(checkpoint, build, gpu)
    assert isinstance(model[0].weight, CASES[layout][2])
    assert (layout_of(model[0].weight), model[0].weight.device) == (layout, gpu)
    assert layout in repr(model[0].weight)
    state = model.state_dict()
    assert all(tensor.is_contiguous() for tensor in state.values())
    assert_same_state(load(save({key: tensor.cpu() for key, tensor in state.items()})), checkpoint.state)


@pytest.mark.parametrize("layout", CASES)
@pytest.mark.parametrize("move", [nn.Module.to, qrepack.to_device], ids=["to", "to_device"])
def test_round_trips(gpu, layout, move):
    checkpoint, build = case(layout)
    model = loaded(checkpoint, build)
    on_cpu, on_gpu = output_of(model), output_of(loaded(checkpoint, build, gpu))
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            move(model, gpu, non_blocking=True)
            model[0].weight = nn.Parameter(model[0].weight.to(gpu, copy=True))
            assert layout_of(model[0].weight) == layout
            assert_same_bits(output_of(model), on_gpu)
            assert_same_bits(output_of(move(model, "cpu")), on_cpu)
    assert_same_state(model.state_dict(), checkpoint.state)


def weight_in(layout, gpu):
    if layout == "marlin8":
        return PackedWeight.from_quanto(byte_sample("qfloat8_e4m3fn", (256, 512), torch.float16)).to(gpu, layout)
    return sample((256, 512), dtype=torch.bfloat16 if "tinygemm" in layout else torch.float16).weight.to(gpu, layout)


@pytest.mark.parametrize("layout", ["tinygemm_cuda", "awq", "marlin", "marlin8"])
@pytest.mark.parametrize("batch", [(), (1,), (7,), (2, 8), (32,), (3, 50)], ids=str)
@pytest.mark.parametrize("strided", [False, True])
def test_the_matmuls_read_the_layouts(gpu, layout, batch, strided):
    weight = weight_in(layout, gpu)
    wide, bias = torch.randn(*batch, 1024).to(weight.dtype), (10 * torch.randn(256)).to(weight.dtype)
    inputs = wide.to(gpu)[..., :512] if strided else wide[..., :512].contiguous().to(gpu)
    expected = functional.linear(wide[..., :512].float(), weight.dequantize().cpu().float(), bias.float())
    assert_close(functional.linear(inputs, weight.to_quanto(), bias=bias.to(gpu)), expected)


@pytest.mark.parametrize("layout", ["tinygemm_cuda", "awq", "marlin", "marlin8"])
def test_flattening_down_to_the_bytes(gpu, layout):
    tensor = weight_in(layout, gpu).to_quanto()
    names, meta = tensor.__tensor_flatten__()
    inner = {name: getattr(tensor, name) for name in names}
    assert {type(value) for value in inner.values()} == {torch.Tensor}
    assert_same_bits(type(tensor).__tensor_unflatten__(inner, meta, None, None).dequantize(), tensor.dequantize())


@pytest.mark.parametrize("layout", CASES)
@pytest.mark.usefixtures("quantos_matmul")
def test_outputs_equal_quantos(gpu, quanto_kernels, layout):
    checkpoint, build = case(layout, bias=layout != "marlin8")  # quanto's Marlin drops the bias.
    with qrepack.disable_optimizations():  # Otherwise quanto loses bits of the shifts on its way through the CPU.
        theirs = loaded(checkpoint, build, requantize=quanto.requantize)
    theirs.to(gpu)
    assert layout_of(theirs[0].weight) == layout
    ours = loaded(checkpoint, build, gpu)
    assert torch.equal(ours[0].weight, theirs[0].weight)
    inputs = torch.randn(40, 256).to(gpu, CASES[layout][1])  # quanto's own AWQ call is unsound for fewer rows.
    assert_same_bits(output_of(ours, inputs), output_of(theirs, inputs))
    assert torch.equal(qrepack.to_device(theirs, "cpu")[0].weight.to(gpu)._data._data, ours[0].weight._data._data)


@pytest.mark.parametrize("layout", CASES)
def test_freezing_under_the_patch(gpu, layout):
    model = case(layout)[1]().to(gpu)
    qrepack.patch()
    quanto.quantize(model, weights=CASES[layout][0])
    quanto.freeze(model)
    assert layout_of(model[0].weight) == layout
    inputs = torch.randn(3, 256).to(model[0].bias.dtype)
    expected = functional.linear(
        inputs.float(), model[0].weight.dequantize().cpu().float(), model[0].bias.cpu().float()
    )
    assert_close(output_of(model[0], inputs.to(gpu)), expected)


def test_a_load_larger_than_the_staging_ring_stays_within_two_layers(gpu):
    def build():
        return nn.Sequential(*(nn.Linear(4096, 4096, dtype=torch.bfloat16) for _ in range(12)))

    checkpoint = checkpoint_of(build())
    qrepack.to_device(sample().stock, gpu)  # The first-use check is no part of the peak.
    torch.cuda.reset_peak_memory_stats()
    model = loaded(checkpoint, build, gpu)
    layer = PackedWeight.from_quanto(model[0].weight).nbytes
    assert torch.cuda.max_memory_allocated() <= torch.cuda.memory_allocated() + 2 * layer
    assert_same_state(model.state_dict(), checkpoint.state)
