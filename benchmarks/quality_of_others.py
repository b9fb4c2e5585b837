"""What calibration gains at the size of plain qint4, in other language models and in a denoiser."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import qrepack
from qrepack._bench.rows import Row
from qrepack._quality.samples import Sample

from . import Options
from .scoring import Judge, figure, samples_for

_CAUSAL_MODELS = ("openai-community/gpt2", "HuggingFaceTB/SmolLM2-360M")
_T5 = "google/flan-t5-small"
_DENOISER = "google/ddpm-cifar10-32"
_STEPS = 10


def _rows(what: str, cls: Any, name: str, calibration: Sequence[Sample], scored: Sequence[Sample]) -> Iterator[Row]:
    """The models keep the dtype of their checkpoints."""
    judge = Judge(cls.from_pretrained(name, torch_dtype=torch.float32), scored)
    model = qrepack.from_pretrained(cls, name, weights="qint4")
    plain = judge(model)
    model = cls.from_pretrained(name, torch_dtype=model.dtype)
    settings: dict[str, list[str] | None] = {"": None}
    # An embedding in float32 is so large that quantizing it pays for 8 bits nearly everywhere, which hides the rest.
    tables = [key for key, layer in model.named_modules() if isinstance(layer, nn.Embedding)]
    if tables and model.dtype == torch.float32:
        settings[" with float embeddings"] = tables
    for setting, exclude in settings.items():
        recipe = qrepack.calibrate(model, calibration, exclude=exclude)
        found = judge(qrepack.from_pretrained(cls, name, weights=recipe))
        title = f"{what} of {name.rpartition('/')[2]}{setting}, {recipe.bytes / 1e6:.1f} MB, by {recipe.method}"
        beside = f"plain, {recipe.plain_bytes / 1e6:.1f} MB: {figure(plain)}"
        yield Row(title, figure(found), beside, f"{found.mean / plain.mean:.3f}x")


def _images(denoiser: Any, *, count: int, seed: int) -> Tensor:
    """Draw images with values from -1 to 1."""
    from diffusers import DDIMScheduler

    scheduler: Any = DDIMScheduler()
    scheduler.set_timesteps(_STEPS)
    images = torch.randn(count, 3, 32, 32, generator=torch.Generator().manual_seed(seed))
    for step in scheduler.timesteps:
        images = scheduler.step(denoiser(images, step).sample, step, images).prev_sample
    return images


def language_model_rows() -> Iterator[Row]:
    from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

    yield from _rows("KL", AutoModelForSeq2SeqLM, _T5, *samples_for(_T5))
    for name in _CAUSAL_MODELS:
        yield from _rows("KL", AutoModelForCausalLM, name, *samples_for(name))


def denoiser_rows() -> Iterator[Row]:
    from diffusers import UNet2DModel

    calibration = [partial(_images, count=3, seed=seed) for seed in range(2)]
    scored = [partial(_images, count=12, seed=2)]
    yield from _rows("the images' mean squared error", UNet2DModel, _DENOISER, calibration, scored)


def run(options: Options) -> Iterator[Row]:
    yield from language_model_rows()
    yield from denoiser_rows()
