"""What the default choice of layers and the size of the groups do to two real models in qint4, without calibration."""

from collections.abc import Iterator
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import nn

import qrepack
from qrepack._bench.rows import Row

from . import Options

LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M"
DENOISER = "google/ddpm-cifar10-32"
_WINDOWS = 4
_LENGTH = 256
_SETTINGS: dict[str, dict[str, Any]] = {
    "include='*'": {"include": "*"},
    "the defaults": {},
    "group_size=32": {"group_size": 32},
}


def _language_model() -> Iterator[Row]:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    text = " ".join(" ".join(topics.values()).split())
    tokens = AutoTokenizer.from_pretrained(LANGUAGE_MODEL)(text[:20_000], return_tensors="pt").input_ids[0]
    windows = list(tokens[: _WINDOWS * _LENGTH].view(_WINDOWS, 1, _LENGTH))
    reference = AutoModelForCausalLM.from_pretrained(LANGUAGE_MODEL, torch_dtype=torch.float32)
    for name, setting in _SETTINGS.items():
        model = qrepack.from_pretrained(AutoModelForCausalLM, LANGUAGE_MODEL, weights="qint4", **setting)
        found = qrepack.compare(reference, model, windows, rank_layers=False)
        yield Row(f"SmolLM2-135M, {name}", f"KL {found.divergence:.3f}, {found.bytes / 1e6:.0f} MB", "float32", "")


@torch.no_grad()
def _images(model: nn.Module) -> torch.Tensor:
    from diffusers import DDIMPipeline, DDIMScheduler

    pipeline = DDIMPipeline(model, DDIMScheduler.from_pretrained(DENOISER))
    pipeline.set_progress_bar_config(disable=True)
    generator = torch.Generator().manual_seed(0)
    return torch.from_numpy(pipeline(4, generator, num_inference_steps=10, output_type="np").images)


def _denoiser() -> Iterator[Row]:
    from diffusers import UNet2DModel

    expected = _images(UNet2DModel.from_pretrained(DENOISER))
    for name, setting in _SETTINGS.items():
        model = qrepack.from_pretrained(UNet2DModel, DENOISER, weights="qint4", **setting)
        error = (_images(model) - expected).square().mean()
        yield Row(f"ddpm-cifar10-32, {name}", f"mean squared error {error:.4f}", "float32", "")


def run(options: Options) -> Iterator[Row]:
    yield from _language_model()
    yield from _denoiser()
