"""What commit 6918692 saved: a calibrated model with a quantized embedding, a pipeline, a killed save, and pickles."""

import os
import shutil
from pathlib import Path

import diffusers
import pytest
import torch
import transformers
from safetensors.torch import load_file

import qrepack
from tests.support.weights import assert_same_bits, assert_same_state

FOLDER, IDS = Path(__file__).parent / "format_2", torch.arange(8)[None]
EXPECTED = load_file(FOLDER / "expected.safetensors")


def expected_under(prefix):
    return {key.removeprefix(prefix): value for key, value in EXPECTED.items() if key.startswith(prefix)}


def assert_is_pipeline(pipeline, name):
    for component in ("unet", "vqvae"):
        expected, state = expected_under(f"{name}/{component}/"), getattr(pipeline, component).state_dict()
        assert expected
        assert_same_state({key: state[key] for key in expected}, expected)


@pytest.mark.parametrize("is_patched", [False, True])
@torch.no_grad()
def test_a_model_opens_whole(is_patched):
    if is_patched:
        qrepack.patch()
        model = transformers.AutoModelForCausalLM.from_pretrained(FOLDER / "model")
    else:
        model = qrepack.from_pretrained(transformers.AutoModelForCausalLM, FOLDER / "model")
    assert_same_state(model.state_dict(), expected_under("model/"))
    torch.testing.assert_close(model(IDS).logits, EXPECTED["logits"], atol=1e-4, rtol=0)


def test_the_earlier_marker_does_not_follow_a_config_to_float_weights(tmp_path):
    config = transformers.AutoConfig.from_pretrained(FOLDER / "model")
    unet = diffusers.UNet2DModel.from_config(diffusers.UNet2DModel.load_config(FOLDER / "pipeline/unet"))
    qrepack.patch()
    for name, model in (("llm", transformers.AutoModelForCausalLM.from_config(config)), ("unet", unet)):
        assert "quanto's own" in str(model.config)
        model.save_pretrained(tmp_path / name)
        assert "quantization_config" not in (tmp_path / name / "config.json").read_text()


def test_a_pipeline_opens_whole():
    assert_is_pipeline(qrepack.from_pretrained(diffusers.DiffusionPipeline, FOLDER / "pipeline"), "pipeline")


@pytest.fixture
def interrupted(tmp_path):
    """The save was killed with the new vqvae in place, and the old unet. Git does not keep the times of files."""
    folder = shutil.copytree(FOLDER / "pipeline_interrupted", tmp_path / "pipeline")
    for path in folder.rglob("*"):
        os.utime(path, (1e9, 1e9))
    return folder


def test_an_interrupted_pipeline_opens_whole(interrupted):
    assert_is_pipeline(qrepack.from_pretrained(diffusers.DiffusionPipeline, interrupted), "pipeline_interrupted")
    assert not list(interrupted.rglob(".qrepack*"))


def test_an_interrupted_pipeline_does_not_replace_a_later_one(interrupted):
    shutil.copytree(FOLDER / "pipeline", interrupted, dirs_exist_ok=True, copy_function=shutil.copy)
    assert_is_pipeline(qrepack.from_pretrained(diffusers.DiffusionPipeline, interrupted), "pipeline")


@torch.no_grad()
def test_pickles_open_whole():
    saved = torch.load(FOLDER / "pickles.pt", weights_only=False)
    for embedding, rows in zip(saved["embeddings"], saved["rows"], strict=True):
        assert_same_bits(embedding(IDS), rows)
    assert_same_state(saved["module"].state_dict(), saved["state"])
    assert_same_bits(saved["packed"].dequantize(), saved["module"][0].weight.dequantize())
