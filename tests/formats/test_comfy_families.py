"""An export for ComfyUI has int8 only where ComfyUI reads the scale."""

import os

import pytest
import torch
from safetensors.torch import load_file

import qrepack
from tests.support.checkpoints import write_weights
from tests.support.foreign_files import comfy_state

PREFIX = "model.diffusion_model."
# For each family: a key that marks it, a Linear, and matrices that are no Linear's in ComfyUI.
FAMILIES = {
    "FLUX": ("double_blocks.0.img_attn.norm.key_norm.scale", "single_blocks.0.linear1", []),
    "HunyuanVideo": ("txt_in.individual_token_refiner.a", "single_blocks.0.linear1", ["cond_type_embedding"]),
    "Wan": ("head.modulation", "blocks.0.ffn.0", ["motion_encoder.enc.fc.0", "trainable_cond_mask"]),
    "Qwen-Image": (
        "transformer_blocks.0.img_mlp.net.2.bias",
        "transformer_blocks.0.img_mod.1",
        ["time_text_embed.addition_t_embedding"],
    ),
    "Z-Image": ("noise_refiner.0.attention.k_norm.weight", "layers.0.attention.qkv", []),
    "HiDream": (
        "caption_projection.0.linear.bias",
        "double_stream_blocks.0.block.ff_i.experts.0.w1",
        ["double_stream_blocks.0.block.ff_i.gate"],
    ),
    "T5-XXL": (
        "encoder.block.23.layer.1.layer_norm.weight",
        "encoder.block.11.layer.0.SelfAttention.q",
        ["shared", "encoder.block.0.layer.0.SelfAttention.relative_attention_bias"],
    ),
    "Qwen3": ("model.layers.0.self_attn.k_proj.bias", "model.layers.0.mlp.up_proj", ["lm_head", "model.embed_tokens"]),
}


@pytest.fixture(autouse=True)
def _inside(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def state_of(*layers, mark="mark"):
    return {f"{layer}.weight": torch.randn(16, 16) for layer in layers} | {mark: torch.ones(16)}


def exported(state, **options):
    write_weights("source.safetensors", state)
    report = qrepack.convert("source.safetensors", "out.safetensors", to="comfy", weights="qint8", **options)
    written = load_file("out.safetensors")
    return {key.removesuffix(".weight") for key, value in written.items() if value.dtype == torch.int8}, report


@pytest.mark.parametrize("include", [None, "*"])
@pytest.mark.parametrize("prefix", ["", PREFIX])
@pytest.mark.parametrize("name", FAMILIES)
def test_only_linears_are_quantized(name, prefix, include):
    mark, linear, others = FAMILIES[name]
    state = {prefix + key: value for key, value in state_of(linear, *others, mark=mark).items()}
    assert exported(state, include=include)[0] == {prefix + linear}


def test_a_scaled_matrix_that_comfy_has_no_linear_for_becomes_floats():
    mark, linear, others = FAMILIES["Wan"]
    state, values = comfy_state(state_of(linear, *others, mark=mark), [linear, *others], "e4m3")
    assert exported(state)[0] == {linear}
    key = f"{others[0]}.weight"
    torch.testing.assert_close(load_file("out.safetensors")[key], values[key])


def test_only_the_denoiser_of_a_whole_pipeline_is_quantized():
    mark, linear, _ = FAMILIES["FLUX"]
    clip = "text_encoders.clip_l.transformer.text_model.encoder.layers.0.mlp.fc1"
    t5 = "text_encoders.t5xxl.transformer.encoder.block.0.layer.0.SelfAttention.q"
    state = state_of(PREFIX + linear, clip, t5, "vae.decoder.mid.attn_1.q", mark=PREFIX + mark)
    assert exported(state, include="*")[0] == {PREFIX + linear}
    written = load_file("out.safetensors")
    assert all(torch.equal(written[key], value) for key, value in state.items() if not key.startswith(PREFIX))


def test_floats_of_another_family_need_include():
    state = state_of("blocks.0.attn.q", "blocks.0.gate")
    with pytest.raises(qrepack.CheckpointError, match=r"no family.*`include`"):
        exported(state)
    assert exported(state, include="*.attn.*")[0] == {"blocks.0.attn.q"}
    layers, report = exported(comfy_state(state, ["blocks.0.attn.q"], "e4m3")[0])
    assert layers == {"blocks.0.attn.q"}
    assert "no family" in str(report.notes)


@pytest.mark.parametrize(
    ("layers", "name"),
    [
        (["control_model.input_blocks.1.1.proj_in"], "a ControlNet"),
        (["controlnet_blocks.0", "transformer_blocks.0.img_mlp.net.2"], "a ControlNet"),
        (["control_layers.0.attention.to_q"], "a ControlNet"),
        (["control_img_in", "control_transformer_blocks.0.attn.to_q"], "a ControlNet"),
        (["text_model.encoder.layers.0.mlp.fc1"], "CLIP"),
        (["vision_model.encoder.layers.0.mlp.fc1"], "CLIP"),
        (["decoder.mid.attn_1.q"], "a VAE"),
        (["encoder.block.11.layer.0.SelfAttention.q"], "a T5 below"),
    ],
)
def test_what_comfy_loads_without_scales_is_refused(layers, name):
    with pytest.raises(qrepack.CheckpointError, match=f"ComfyUI would not read.*it is {name}"):
        exported(state_of(*layers), include="*")
    assert os.listdir() == ["source.safetensors"]


def test_t5_xl_is_told_from_xxl_by_its_rows():
    layer = "encoder.block.23.layer.1.DenseReluDense.wi_1"
    assert exported({f"{layer}.weight": torch.randn(10240, 4)})[0] == {layer}
    with pytest.raises(qrepack.CheckpointError, match="a T5 below"):
        exported({f"{layer}.weight": torch.randn(5120, 4)})
