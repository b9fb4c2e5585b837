"""The weights that qrepack builds, without `patch()`."""

import io

import pytest
import torch
from optimum import quanto
from optimum.quanto.tensor.packed import PackedTensor
from optimum.quanto.tensor.weights.tinygemm import TinyGemmPackedTensor
from safetensors.torch import load, save

from tests.support.models import checkpoint_of, layout_of, loaded, mlp, output_of
from tests.support.weights import assert_same_bits, assert_same_state, sample


@pytest.fixture(params=["qint2", "qint4", "qint8", "qfloat8"])
def checkpoint(request):
    return checkpoint_of(mlp(), request.param)


def test_nothing_goes_through_quantos_unpacking(checkpoint, monkeypatch):
    for packing in (PackedTensor, TinyGemmPackedTensor):
        monkeypatch.setattr(packing, "unpack", lambda self: pytest.fail("quanto unpacked a weight"))
    model = loaded(checkpoint)
    model(torch.ones(2, 256, dtype=torch.bfloat16, requires_grad=True)).sum().backward()
    assert_same_state(model.state_dict(), checkpoint.state)
    assert model[0].weight.to("cpu", copy=True).dequantize().shape == (384, 256)
    assert model.to("meta")[0].weight.is_meta


def test_the_state_survives_aliases_copies_and_safetensors(checkpoint):
    model = loaded(checkpoint)
    model[0].weight = torch.nn.Parameter(model[0].weight.detach().data.to("cpu", copy=True))
    assert_same_state(load(save(model.to("cpu").state_dict())), checkpoint.state)


def test_dequantize_gives_the_plain_weights_bits_and_passes_gradients():
    source = sample()
    weight = source.weight.to("cpu").to_quanto().requires_grad_()
    assert_same_bits(weight.dequantize(), source.stock.dequantize())
    weight.dequantize().sum().backward()
    assert torch.equal(weight.grad, torch.ones(64, 256))


def test_a_plain_weight_equals_the_stock_one_that_quanto_repacked(checkpoint):
    ours, theirs = loaded(checkpoint), loaded(checkpoint, requantize=quanto.requantize)
    other = loaded(checkpoint_of(mlp(), checkpoint.map["0"]["weights"]))
    assert torch.equal(ours[0].weight, theirs[0].weight)
    assert not torch.equal(other[0].weight, theirs[0].weight)


@pytest.mark.usefixtures("quantos_layouts")
def test_equality_with_stock_weights(checkpoint):
    ours, theirs = loaded(checkpoint), loaded(checkpoint, requantize=quanto.requantize)
    other = loaded(checkpoint_of(mlp(), checkpoint.map["0"]["weights"]))
    assert torch.equal(ours[0].weight, theirs[0].weight)
    assert torch.equal(theirs[0].weight, ours[0].weight)
    assert not torch.equal(ours[0].weight, other[0].weight)
    assert not torch.equal(ours[0].weight, theirs[2].weight)


def test_pickles_hold_the_plain_layout_and_restore_the_same_model(checkpoint):
    model, file = loaded(checkpoint), io.BytesIO()
    model[2].requires_grad_(False)
    torch.save(model, file)
    assert b"TinyGemm" not in file.getvalue()
    assert b"qrepack.pickles\nunpickle" in file.getvalue(), "saved pickles depend on this name"
    restored = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert layout_of(restored[0].weight) == layout_of(model[0].weight)
    assert isinstance(restored[0].weight, torch.nn.Parameter)
    assert (restored[0].weight.requires_grad, restored[2].weight.requires_grad) == (True, False)
    assert_same_bits(output_of(restored), output_of(model))
    assert_same_state(restored.state_dict(), checkpoint.state)


def test_inference_mode(checkpoint):
    expected = output_of(loaded(checkpoint))
    with torch.inference_mode():
        model = loaded(checkpoint).to("cpu")
        assert_same_bits(output_of(model), expected)
        assert_same_state(model.state_dict(), checkpoint.state)
    model(torch.ones(1, 256, dtype=torch.bfloat16)).sum().backward()
    assert model[0].bias.grad is not None


def test_flattening_keeps_the_class_and_the_exact_shift(checkpoint):
    weight = loaded(checkpoint)[0].weight
    names, meta = weight.__tensor_flatten__()
    again = type(weight).__tensor_unflatten__({name: getattr(weight, name) for name in names}, meta, None, None)
    assert type(again) is type(weight)
    assert_same_bits(again.dequantize(), weight.dequantize())


def test_compile_works_where_it_does_for_quanto():
    model = loaded(checkpoint_of(mlp(torch.float32), "qint8"))
    inputs = torch.randn(3, 256)
    assert_same_bits(output_of(torch.compile(model, backend="eager"), inputs), output_of(model, inputs))


def test_only_unpacked_codes_take_a_memory_format():
    def build():
        return torch.nn.Sequential(torch.nn.Conv2d(32, 4, 3))

    for qtype in ("qint4", "qint8"):
        model = loaded(checkpoint_of(build(), qtype), build)
        values = model[0].weight.dequantize().detach()
        moved = model[0].weight.to(memory_format=torch.channels_last).dequantize()
        assert moved.is_contiguous(memory_format=torch.channels_last) == (qtype == "qint8")
        assert_same_bits(moved, values)


@pytest.mark.usefixtures("quantos_layouts")
def test_repr_names_the_layout():
    assert "tinygemm_cpu" in repr(sample().weight.to("cpu").to_quanto())
