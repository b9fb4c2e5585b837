"""Single files as they are published: with several models in one, or with shapes that their format has changed."""

import re

import diffusers
import pytest
import torch
from safetensors.torch import load_file

import qrepack
from tests.support import single_files
from tests.support.checkpoints import write_weights
from tests.support.foreign_files import assert_values, comfy_state, values_in, write_gguf

DENOISER = "model.diffusion_model."
ENCODER = {"text_encoders.t5xxl.transformer.q.weight": torch.ones(8, 8).to(torch.float8_e4m3fn)}
LAYER = "blocks.0.ffn.0"


@pytest.fixture
def wan(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, state = single_files.wan()
    model.save_config("config")
    return model, state


def as_denoiser(state):
    return {DENOISER + key: value for key, value in state.items()}


def load_wan(file, **options):
    return qrepack.from_pretrained(diffusers.WanTransformer3DModel, file, config="config", **options)


def small_vae():
    """Return a VAE, and its part of a file that holds a whole pipeline."""
    model = diffusers.AutoencoderKL(block_out_channels=(32,))
    model.save_config("vae")
    names = {f"mid_block.resnets.{n}": f"mid.block_{n + 1}" for n in (0, 1)}
    names |= {"mid_block.attentions.0": "mid.attn_1", "group_norm": "norm", "to_out.0": "proj_out"}
    names |= {r"\.to_(\w)": r".\1", "conv_norm_out": "norm_out", "(down|up)_blocks.0.resnets": r"\1.0.block"}
    state = {}
    for key, value in model.state_dict().items():
        original = key
        for pattern, replacement in names.items():
            original = re.sub(pattern, replacement, original)
        state[f"vae.{original}"] = value[..., None, None] if value.ndim == 2 else value
    return model, state


def test_a_larger_vae_does_not_choose_the_denoisers_dtype(wan):
    state = {key: value.bfloat16() for key, value in wan[1].items()}
    vae = {"vae.decoder.conv_in.weight": torch.ones(2048, 2048, dtype=torch.float16)}
    file = write_weights("all.safetensors", as_denoiser(state) | vae)
    assert load_wan(file, weights="qint8").blocks[0].attn1.to_q.weight.dtype == torch.bfloat16


def test_a_conversion_quantizes_the_denoiser_and_copies_the_other_models(wan):
    file = write_weights("all.safetensors", as_denoiser(wan[1]) | ENCODER)
    qrepack.convert(file, "int8.safetensors", to="comfy", weights="qint8")
    written = load_file("int8.safetensors")
    assert written[f"{DENOISER}{LAYER}.weight"].dtype == torch.int8
    for key, value in ENCODER.items():
        assert torch.equal(written[key].view(torch.uint8), value.view(torch.uint8))


def test_the_patched_loader_takes_a_float_vae_from_beside_a_quantized_denoiser(wan):
    model, part = small_vae()
    file = write_weights("all.safetensors", as_denoiser(comfy_state(wan[1], [LAYER])[0]) | part)
    with qrepack.patch():
        assert_values(diffusers.AutoencoderKL.from_single_file(file, config="vae"), values_in(model))


@pytest.mark.parametrize("key", ["head.modulation", "patch_embedding.weight"])
def test_gguf_that_has_lost_a_dimension(wan, key):
    """ggml drops leading dimensions of 1, and has only four."""
    model, state = wan
    write_gguf("wan.gguf", state | {key: state[key].flatten(0, 1)}, [LAYER])
    assert_values(load_wan("wan.gguf", weights="qint8"), values_in(model), tolerance=0.02)
