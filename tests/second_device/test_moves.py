"""Loads and moves through the simulated device. These are not GPU runs."""

import pytest
import torch
from optimum import quanto
from torch import nn

import qrepack
from tests.support import host_device
from tests.support.models import checkpoint_of, layout_of, loaded, mlp, output_of
from tests.support.weights import assert_is_sample, assert_same_bits, assert_same_state, sample

DEVICE = host_device.install()
MOVES = {"to": nn.Module.to, "to_device": qrepack.to_device}


def size_of(checkpoint):
    return sum(tensor.nbytes for tensor in checkpoint.state.values())


@pytest.fixture(params=["qint2", "qint4", "qint8", "qfloat8"])
def checkpoint(request):
    return checkpoint_of(mlp(), request.param)


@pytest.mark.parametrize("device", [DEVICE, "sim", "sim:0", 0])
def test_a_load_sends_each_byte_once(checkpoint, device):
    host_device.traffic.clear()
    model = loaded(checkpoint, device=device)
    assert host_device.traffic == {("cpu", "sim:0"): size_of(checkpoint)}
    assert {tensor.device for tensor in [*model.parameters(), *model.buffers()]} == {DEVICE}
    assert_same_state(model.state_dict(), checkpoint.state)


@pytest.mark.parametrize("move", MOVES.values(), ids=MOVES)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_round_trips_are_lossless(checkpoint, move, mode):
    model = loaded(checkpoint)
    weight, layout, output = model[0].weight, layout_of(model[0].weight), output_of(model)
    for _ in range(2):
        host_device.traffic.clear()
        with mode():
            move(model, DEVICE, non_blocking=True)
            assert (weight.device, layout_of(weight)) == (DEVICE, "plain")
            move(model, "cpu")
        assert host_device.traffic == {("cpu", "sim:0"): size_of(checkpoint), ("sim:0", "cpu"): size_of(checkpoint)}
    assert model[0].weight is weight
    assert layout_of(weight) == layout
    assert_same_state(model.state_dict(), checkpoint.state)
    assert_same_bits(output_of(model), output)


def test_the_model_runs_there_as_quantos_plain_weights_do(checkpoint):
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


def test_ties_hold_and_are_sent_once():
    model = nn.Sequential(*(nn.Linear(256, 256) for _ in range(2))).bfloat16()
    checkpoint_of(model)
    model[1].weight, model[1].bias = model[0].weight, model[0].bias
    host_device.traffic.clear()
    qrepack.to_device(model, DEVICE)
    assert model[1].weight is model[0].weight
    assert model[1].bias is model[0].bias
    weight_bytes = qrepack.PackedWeight.from_quanto(model[0].weight).nbytes
    assert host_device.traffic.total() == weight_bytes + model[0].bias.nbytes + 4 * model[0].input_scale.nbytes


def test_any_layout_on_a_device_without_kernels():
    source = sample()
    weight = source.weight.to(DEVICE).repack("tinygemm_cpu")
    assert (weight.device, weight.layout) == (DEVICE, "tinygemm_cpu")
    assert_same_bits(weight.dequantize(), source.stock.dequantize())
    assert_is_sample(weight, source)


def test_a_copy_within_the_device():
    source = sample()
    there = source.weight.to(DEVICE).to_quanto()
    host_device.traffic.clear()
    copy = there.to(DEVICE, copy=True)
    assert list(host_device.traffic) == [("sim:0", "sim:0")]
    assert_is_sample(qrepack.PackedWeight.from_quanto(copy), source)
