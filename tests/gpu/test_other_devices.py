"""Loads and moves through a device for which qrepack has no kernels. The stand-in plays it, under another name."""

import pytest
import torch
from optimum import quanto
from torch import nn

import qrepack
from qrepack._weight import capabilities
from qrepack._weight.first_use import DeviceTraits
from tests.support.models import checkpoint_of, layout_of, loaded, mlp, output_of
from tests.support.weights import assert_is_sample, assert_same_bits, assert_same_state, sample

DEVICE = torch.device("cuda", 0)
MOVES = {"to": nn.Module.to, "to_device": qrepack.to_device}


@pytest.fixture(autouse=True)
def _without_kernels(stand_in, monkeypatch):
    def launches():
        return [stand_in.count(name) for name in ("repack", "scales_bfloat16", "dequantize_bfloat16")]

    monkeypatch.setitem(capabilities._described, DEVICE, DeviceTraits("xpu"))
    before = launches()
    yield
    assert launches() == before


def size_of(checkpoint):
    return sum(tensor.nbytes for tensor in checkpoint.state.values())


@pytest.fixture(params=["qint2", "qint4", "qint8", "qfloat8"])
def checkpoint(request):
    return checkpoint_of(mlp(), request.param)


@pytest.mark.parametrize("device", [DEVICE, "cuda", "cuda:0", 0])
def test_a_load_sends_each_byte_once(stand_in, checkpoint, device):
    with stand_in.traffic() as moved:
        model = loaded(checkpoint, device=device)
    assert moved == {("cpu", "cuda:0"): size_of(checkpoint)}
    assert {tensor.device for tensor in [*model.parameters(), *model.buffers()]} == {DEVICE}
    assert_same_state(model.state_dict(), checkpoint.state)


@pytest.mark.parametrize("move", MOVES.values(), ids=MOVES)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_round_trips_are_lossless(stand_in, checkpoint, move, mode):
    model = loaded(checkpoint)
    weight, layout, output = model[0].weight, layout_of(model[0].weight), output_of(model)
    for _ in range(2):
        with stand_in.traffic() as moved, mode():
            move(model, DEVICE, non_blocking=True)
            assert (weight.device, layout_of(weight)) == (DEVICE, "plain")
            move(model, "cpu")
        assert moved == {("cpu", "cuda:0"): size_of(checkpoint), ("cuda:0", "cpu"): size_of(checkpoint)}
    assert model[0].weight is weight
    assert layout_of(weight) == layout
    assert_same_state(model.state_dict(), checkpoint.state)
    assert_same_bits(output_of(model), output)


@pytest.mark.usefixtures("quantos_matmul")
def test_the_model_runs_there_as_quantos_plain_weights_do(quanto_kernels, checkpoint):
    with qrepack.disable_optimizations():
        theirs = loaded(checkpoint, device=DEVICE, requantize=quanto.requantize)
    assert_same_bits(output_of(loaded(checkpoint, device=DEVICE)), output_of(theirs))


def test_the_default_device_is_the_models(checkpoint):
    model = mlp().to(DEVICE)
    qrepack.requantize(model, *checkpoint)
    assert model[0].weight.device == DEVICE


def test_a_checkpoint_on_the_device_loads_onto_the_cpu(checkpoint):
    model = loaded(checkpoint._replace(state=loaded(checkpoint, device=DEVICE).state_dict()))
    assert_same_bits(output_of(model), output_of(loaded(checkpoint)))


@pytest.mark.parametrize("patched", [False, True])
def test_stock_weights(checkpoint, patched):
    model = loaded(checkpoint, requantize=quanto.requantize)
    state = model.state_dict()
    if patched:
        qrepack.patch()
    with torch.inference_mode():
        MOVES["to" if patched else "to_device"](model, DEVICE)
    assert model[0].weight.device == DEVICE
    assert_same_state(model.state_dict(), state)


def test_ties_hold_and_are_sent_once(stand_in):
    model = nn.Sequential(*(nn.Linear(256, 256) for _ in range(2))).bfloat16()
    checkpoint_of(model)
    model[1].weight, model[1].bias = model[0].weight, model[0].bias
    with stand_in.traffic() as moved:
        qrepack.to_device(model, DEVICE)
    assert model[1].weight is model[0].weight
    assert model[1].bias is model[0].bias
    weight_bytes = qrepack.PackedWeight.from_quanto(model[0].weight).nbytes
    assert moved.total() == weight_bytes + model[0].bias.nbytes + 4 * model[0].input_scale.nbytes


def test_any_layout_on_a_device_without_kernels():
    source = sample()
    weight = source.weight.to(DEVICE).repack("tinygemm_cpu")
    assert (weight.device, weight.layout) == (DEVICE, "tinygemm_cpu")
    assert_same_bits(weight.dequantize(), source.stock.dequantize())
    assert_is_sample(weight, source)


def test_a_copy_within_the_device(stand_in):
    source = sample()
    there = source.weight.to(DEVICE).to_quanto()
    with stand_in.traffic() as moved:
        copy = there.to(DEVICE, copy=True)
    assert list(moved) == [("cuda:0", "cuda:0")]
    assert_is_sample(qrepack.PackedWeight.from_quanto(copy), source)
