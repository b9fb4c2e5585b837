"""`load_state_dict` and `freeze`, on loaded models and on stock ones under `patch()`."""

import copy

import pytest
import torch
from optimum import quanto
from optimum.quanto.tensor.packed import PackedTensor
from torch import nn

import qrepack
from tests.support.checkpoints import assert_holds
from tests.support.models import checkpoint_of, layout_of, loaded, mlp, on_meta, output_of
from tests.support.weight_behaviour import assert_quantizes
from tests.support.weights import assert_same_bits, assert_same_state


@pytest.fixture(params=["qint4", "qint8"])
def qtype(request):
    return request.param


@pytest.fixture(params=["built", "stock under patch"])
def model(request, qtype, monkeypatch):
    model = loaded(checkpoint_of(mlp(), qtype), requantize=None if request.param == "built" else quanto.requantize)
    if request.param != "built":
        qrepack.patch()
    monkeypatch.delattr(PackedTensor, "unpack")
    return model.requires_grad_(False)


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.usefixtures("quantos_layouts")
def test_a_whole_checkpoint(model, qtype, assign):
    checkpoint, weight, keys = checkpoint_of(mlp(), qtype), model[0].weight, list(model.state_dict())
    model.load_state_dict(checkpoint.state, assign=assign)
    assert_holds(model, checkpoint)
    assert (list(checkpoint.state), model[0].weight is weight) == (keys, not assign)
    assert not any(parameter.requires_grad for parameter in model.parameters())
    assert_same_bits(output_of(model), output_of(loaded(checkpoint)))
    checkpoint.state["0.weight._scale"].zero_()
    assert model.state_dict()["0.weight._scale"].all()


def test_strict_sees_absent_and_unknown_keys(model):
    state = model.state_dict() | {"0.weight._zero": torch.ones(1), "0.other": torch.ones(1)}
    del state["0.bias"], state["2.weight._scale"]
    result = model.load_state_dict(state, strict=False)
    assert result == (["0.bias", "2.weight._scale"], ["0.weight._zero", "0.other"])
    with pytest.raises(RuntimeError, match=r"(?s)Missing key.*0\.bias.*Unexpected key.*0\.other"):
        model.load_state_dict(state)


def test_a_partial_dict_leaves_the_rest(model):
    before = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    model.load_state_dict(update := {"0.bias": before["0.bias"] + 1}, strict=False)
    assert_same_state(model.state_dict(), before | update)


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.usefixtures("quantos_layouts")
def test_a_float_tensor_is_quantized_in(model, assign):
    layout, values = layout_of(model[0].weight), mlp().state_dict()
    assert model.load_state_dict(values, strict=False, assign=assign).unexpected_keys == []
    assert layout_of(model[0].weight) == layout
    assert_quantizes(model[0].weight, values["0.weight"])


def test_the_checkpoints_dtype_wins(model, qtype):
    checkpoint = checkpoint_of(mlp(torch.float32), qtype)
    model.load_state_dict(checkpoint.state)
    assert_same_state(model[0].state_dict(prefix="0."), {k: v for k, v in checkpoint.state.items() if k[0] == "0"})
    assert model[0](torch.ones(256)).dtype == torch.float32


@pytest.mark.parametrize("key", ["0.weight", "0.weight._scale"])
def test_a_wrong_shape(model, key):
    with pytest.raises(RuntimeError, match=rf"{key}: expected.*found.*\[3\]"):
        model.load_state_dict(model.state_dict() | {key: torch.ones(3)}, strict=False)
    assert model[0].weight.shape == (384, 256)


def test_hooks_see_the_weights_keys(model, qtype):
    def rename(state, prefix, *_):
        state[prefix + "weight._scale"] = state.pop(prefix + "old_scale")

    checkpoint = checkpoint_of(mlp(), qtype)
    model[0]._register_load_state_dict_pre_hook(rename)
    model.load_state_dict(
        {key.replace("0.weight._scale", "0.old_scale"): value for key, value in checkpoint.state.items()}
    )
    assert_holds(model, checkpoint)


def test_an_unfrozen_skeleton_takes_a_frozen_checkpoint(qtype):
    checkpoint, model = checkpoint_of(mlp(), qtype), on_meta(mlp)
    quanto.quantize(model, weights=qtype)
    with qrepack.patch():
        model.load_state_dict(checkpoint.state, assign=True)
    assert_holds(model, checkpoint)


def test_freeze_keeps_requires_grad(model, qtype):
    unfrozen = loaded(checkpoint_of(mlp(), qtype, freeze=False)).requires_grad_(False)
    unfrozen[2].requires_grad_()
    quanto.freeze(nn.ModuleList([model, unfrozen]))
    assert unfrozen[0].frozen
    assert [layer.weight.requires_grad for layer in (model[0], unfrozen[0], unfrozen[2])] == [False, False, True]


@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_float_state_dict_needs_no_scales_for_activations(is_frozen):
    source, model = mlp(), mlp()
    checkpoint_of(model, "qint8", freeze=is_frozen)
    qrepack.patch()
    model.load_state_dict(source.state_dict())
    assert (model[0].weight - source[0].weight).abs().max() <= (0.001 if is_frozen else 0)


def test_a_shallow_copy_loads_into_itself():
    original, other = (loaded(checkpoint_of(mlp()))[0] for _ in range(2))
    before, twin = original.state_dict(), copy.copy(original)
    twin._parameters = copy.deepcopy(original._parameters)
    twin.load_state_dict(other.state_dict())
    assert_same_state(twin.state_dict(), other.state_dict())
    assert_same_state(original.state_dict(), before)
