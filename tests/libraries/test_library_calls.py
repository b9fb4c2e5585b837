"""Calls of torch and diffusers that would succeed on a quantized model, and leave it wrong."""

import copy

import diffusers
import pytest
import torch
from optimum import quanto
from torch import nn

import qrepack
from tests.support import architectures
from tests.support.libraries import IS_VERSION_5, flux_output, logits_of, relative_error, seeded_llama, tiny_flux
from tests.support.models import mlp
from tests.support.single_files import wan
from tests.support.weights import assert_same_bits, assert_same_state

UNFOLDED = ["gpt2", "llama4_text", *(["mixtral", "gpt_oss"] if IS_VERSION_5 else [])]


def backward(model):
    tokens = torch.arange(3, 15)[None]
    loss = model(tokens, labels=tokens).loss
    loss.backward()
    return loss.item()


@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, torch.optim.SGD])
def test_an_optimizer_stops_before_it_changes_anything(optimizer):
    model = qrepack.quantize(seeded_llama(), "qint8")
    before = copy.deepcopy(model.state_dict())
    backward(model)
    with pytest.raises(qrepack.QRepackError, match="Train adapters"):
        optimizer(model.parameters(), lr=1e-4).step()
    assert_same_state(model.state_dict(), before)


def step_through_data(weight):
    weight.data -= 1e-4 * weight.grad


def step_by_assignment(weight):
    weight.data = weight.data - 1e-4 * weight.grad


@pytest.mark.parametrize("step", [step_through_data, step_by_assignment, lambda w: w.add_(w.grad, alpha=-1e-4)])
def test_a_step_by_hand_that_rounding_erases_stops(step):
    backward(model := qrepack.quantize(seeded_llama(), "qint4"))
    with torch.no_grad(), pytest.raises(qrepack.QRepackError, match="Train adapters"):
        step(model.lm_head.weight)


@pytest.mark.parametrize("remedy", ["freeze", "widen"])
def test_the_remedies_learn(remedy):
    model = qrepack.quantize(seeded_llama(), "qint8")
    if remedy == "widen":
        qrepack.widen(model, "float")
    for parameter in model.parameters():
        parameter.requires_grad_(not isinstance(parameter, quanto.QTensor))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    first = backward(model)
    optimizer.step()
    assert backward(model) < first - 0.01


def differently_drawn(name):
    model = architectures.build(name)
    for parameter in model.parameters():
        parameter.data = parameter.data.flip(-1).contiguous()
    return model


@pytest.mark.parametrize("name", UNFOLDED)
@pytest.mark.parametrize("assign", [False, True])
def test_a_float_state_dict_reaches_unfolded_layers(name, assign):
    model, new = qrepack.quantize(architectures.build(name), "qint8"), differently_drawn(name)
    model.load_state_dict(new.state_dict(), assign=assign)
    assert_same_state(model.state_dict(), qrepack.quantize(new, "qint8").state_dict())


@pytest.mark.parametrize("name", ["llama", *UNFOLDED])
@pytest.mark.parametrize("qtype", ["qint4", "qfloat8"])
def test_a_quantized_state_dict_reaches_a_float_model(name, qtype):
    source, model = qrepack.quantize(differently_drawn(name), qtype), architectures.build(name)
    for each in (source, model):  # A quantized head has other values than the embedding that it was tied to.
        each.lm_head.weight = copy.deepcopy(each.lm_head.weight)
    model.load_state_dict(source.state_dict())
    qrepack.widen(source, "float")
    assert_same_state(model.state_dict(), source.state_dict())
    assert torch.equal(logits_of(model), logits_of(source))


@pytest.mark.parametrize("qtype", ["qint2", "qint4", "qint8"])
def test_a_float_convolution_takes_a_quantized_one(qtype):
    source, model = (nn.Sequential(nn.Conv2d(32, 8, 3), nn.Conv2d(8, 8, 1)) for _ in range(2))
    model.load_state_dict(qrepack.quantize(source, qtype).state_dict())
    for found, expected in zip(model, source, strict=True):
        assert torch.equal(found.weight, expected.weight.dequantize())


def test_weights_that_cannot_be_loaded_raise_without_strict():
    state = qrepack.quantize(mlp(), "qint4").state_dict()
    with pytest.raises(RuntimeError, match=r"0\.weight: expected a weight of .*qint8.* another qtype"):
        qrepack.quantize(mlp(), "qint8").load_state_dict(state, strict=False)
    with pytest.raises(RuntimeError, match=r"0\.weight is quantized.*shape \[8, 256\]"):
        nn.Sequential(nn.Linear(256, 8, bias=False)).load_state_dict(state, strict=False)
    del state["0.weight._shift"]
    with pytest.raises(RuntimeError, match=r"lacks 0\.weight\._shift"):
        mlp().load_state_dict(state, strict=False)


def test_a_controlnet_starts_from_the_quantized_weights():
    model = qrepack.quantize(tiny_flux(), "qint8")
    net = diffusers.FluxControlNetModel.from_transformer(model, 1, 1, num_attention_heads=2)
    name = "transformer_blocks.0.attn.to_q.weight"
    assert torch.equal(net.get_parameter(name), model.get_parameter(name).dequantize().float())


def small_unet():
    blocks = {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["CrossAttnUpBlock2D"]}
    return diffusers.UNet2DConditionModel(**blocks, block_out_channels=[32], cross_attention_dim=16, layers_per_block=1)


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1))


FUSING = {
    "flux": (tiny_flux, flux_output),
    "wan": (lambda: wan()[0], lambda model: model(noise(1, 4, 1, 4, 4), torch.tensor([5]), noise(1, 4, 128)).sample),
    "unet": (small_unet, lambda model: model(noise(1, 4, 4, 4), 5, noise(1, 3, 16)).sample),
}


def fused_layers(model):
    return [layer for name, layer in model.named_modules() if name.endswith(("to_qkv", "_kv", "to_added_qkv"))]


@pytest.mark.parametrize("kind", FUSING)
@pytest.mark.parametrize("qtype", ["qint4", "qfloat8"])
@torch.no_grad()
def test_fused_projections_stay_quantized_and_save(kind, qtype, tmp_path):
    build, run = FUSING[kind]
    model = qrepack.quantize(build().eval(), qtype)
    expected, state = run(model), model.state_dict()
    model.fuse_qkv_projections()
    assert {layer.weight.qtype for layer in fused_layers(model)} == {quanto.qtypes[qtype]}
    assert relative_error(run(model), expected) < (2e-2 if kind == "flux" else 1e-4)
    model.save_pretrained(tmp_path)
    assert_same_state(qrepack.from_pretrained(type(model), tmp_path).state_dict(), state)
    model.unfuse_qkv_projections()
    assert_same_bits(run(model), expected)


def test_projections_that_are_quantized_differently_fuse_as_floats(tmp_path):
    model = qrepack.quantize(wan()[0], "qint8", exclude="*.to_k")
    model.fuse_qkv_projections()
    attention = model.blocks[0].attn1
    rows = [layer.weight.dequantize() for layer in (attention.to_q, attention.to_k, attention.to_v)]
    assert torch.equal(attention.to_qkv.weight, torch.cat(rows))
    qrepack.save(model, tmp_path)
    assert not fused_layers(qrepack.from_pretrained(type(model), tmp_path))


@pytest.mark.parametrize("kind", ["wan", "unet"])
def test_a_fused_layer_that_has_changed_is_not_dropped_by_a_save(kind, tmp_path):
    model = qrepack.quantize(FUSING[kind][0](), "qint8")
    model.fuse_qkv_projections()
    fused_layers(model)[0].weight.data.neg_()
    with pytest.raises(qrepack.CheckpointError, match="unfuse_qkv_projections"):
        qrepack.save(model, tmp_path)
    model.unfuse_qkv_projections()
    qrepack.save(model, tmp_path)
