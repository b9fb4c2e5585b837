"""`to_device` on the CPU. tests/second_device has the moves between devices."""

import weakref

import pytest
import torch
from optimum import quanto

from qrepack import QRepackError, disable_optimizations, to_device
from tests.support.models import checkpoint_of, layout_of, loaded, mlp, output_of
from tests.support.weights import assert_same_bits, assert_same_state, sample


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
@pytest.mark.usefixtures("quantos_matmul")
def test_plain_stock_weights_take_the_devices_layout(mode):
    model = mlp()
    checkpoint = checkpoint_of(model)
    model[2].requires_grad_(False)
    parameters = list(model.parameters())
    with mode():
        assert to_device(model, "cpu") is model
    assert [layout_of(model[i].weight) for i in (0, 2, 3)] == ["tinygemm_cpu", "tinygemm_cpu", "plain"]
    assert all(old is new for old, new in zip(parameters, model.parameters(), strict=True))
    assert (model[0].weight.requires_grad, model[2].weight.requires_grad) == (True, False)
    assert_same_state(model.state_dict(), checkpoint.state)
    assert_same_bits(output_of(model), output_of(loaded(checkpoint, requantize=quanto.requantize)))


@pytest.mark.usefixtures("quantos_layouts")
def test_single_weights():
    source = sample()
    parameter = torch.nn.Parameter(source.stock, requires_grad=False)
    moved = to_device(parameter, torch.device("cpu"))
    assert (layout_of(moved), layout_of(parameter)) == ("tinygemm_cpu", "plain")
    assert isinstance(moved, torch.nn.Parameter)
    assert not moved.requires_grad
    assert to_device(source.weight, "cpu").layout == "tinygemm_cpu"
    assert to_device(torch.ones(2), "meta").is_meta


def test_a_stock_tinygemm_weight_is_taken_over_without_a_copy():
    stock = sample().stock.optimize()
    assert to_device(stock, "cpu")._data._data.data_ptr() == stock._data._data.data_ptr()
    with disable_optimizations():
        assert torch.equal(to_device(stock, "cpu"), stock.weight_qbits_tensor())


def test_a_weight_on_the_last_axis_is_left_to_quanto():
    values = torch.randn(128, 128)
    stock = quanto.quantize_weight(values, quanto.qint4, -1, *quanto.MaxOptimizer()(values, quanto.qint4, -1))
    assert_same_bits(to_device(stock, "cpu").dequantize(), stock.dequantize())


def test_a_held_weight_is_explained_and_the_move_can_be_repeated():
    checkpoint = checkpoint_of(mlp())
    model = loaded(checkpoint)
    outputs = [model(torch.ones(1, 256, dtype=torch.bfloat16)), weakref.ref(model[0].weight)]
    with disable_optimizations():
        with pytest.raises(QRepackError, match="autograd graph"):
            to_device(model, "cpu")
        outputs.pop()
        assert layout_of(to_device(model, "cpu")[0].weight) == "plain"
    assert_same_state(model.state_dict(), checkpoint.state)


@pytest.mark.parametrize("device", ["gpu", "cuda:99", 99])
def test_a_bad_device_is_named(device):
    with pytest.raises(QRepackError, match=f"Cannot use the device {device!r}"):
        to_device(mlp(), device)


def test_a_bad_subject_is_named():
    with pytest.raises(TypeError, match="not a dict"):
        to_device({}, "cpu")
