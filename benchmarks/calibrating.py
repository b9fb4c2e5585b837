"""The time of calibrating SmolLM2-135M, and the time and the memory of loading it with the recipe."""

import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
from torch import nn

import qrepack
from qrepack._bench.meters import peak_resident_bytes
from qrepack._bench.rows import Row, size_beside, time_beside
from qrepack._bench.timing import in_new_process
from qrepack._model.recipe import read_recipe
from qrepack._quality.samples import Samples
from qrepack._quality.samples import run as run_sample

from . import Options
from .scoring import CALIBRATION_TOKENS, SMALL_LLAMA, samples_for

_SIZES = {torch.float32: "96MB", torch.bfloat16: "90MB"}


def _cpu_seconds(step: Callable[[], object]) -> float:
    """On one thread, this is the time that a step takes while nothing else runs."""
    torch.set_num_threads(1)
    started = time.process_time()
    step()
    return time.process_time() - started


def _load(weights: str) -> tuple[float, int]:
    """Return the seconds of a load, and how far it grows the memory. The libraries' code has been read by then."""
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.from_pretrained(SMALL_LLAMA, num_hidden_layers=1, vocab_size=64)
    with tempfile.TemporaryDirectory() as folder:
        AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        qrepack.from_pretrained(AutoModelForCausalLM, folder, weights="qint4")

    def load() -> object:
        return qrepack.from_pretrained(AutoModelForCausalLM, SMALL_LLAMA, weights=weights)

    growth = peak_resident_bytes(load) if sys.platform == "linux" else 0
    return _cpu_seconds(load), growth


def _calibrate(model: nn.Module, samples: Samples, size: str, path: Path) -> None:
    qrepack.calibrate(model, samples, max_size=size).save(path)


def loading_rows(path: Path) -> Iterator[Row]:
    nbytes = read_recipe(path).bytes
    yield Row("its recipe", f"{path.stat().st_size / 1e6:.1f} MB", "", "")
    seconds, growth = in_new_process(_load, str(path))
    plain_seconds, _ = in_new_process(_load, "qint4")
    yield time_beside("loading it with the recipe, on one thread", seconds, "plain qint4", plain_seconds)
    if growth:
        yield size_beside("the peak memory of that load", growth, "the quantized model", nbytes)


@torch.no_grad()
def calibration_rows(path: Path) -> Iterator[Row]:
    """Leaves the recipe of the checkpoint's own dtype, bfloat16, at `path`."""
    from transformers import AutoModelForCausalLM

    samples, _ = samples_for(SMALL_LLAMA)
    model = AutoModelForCausalLM.from_pretrained(SMALL_LLAMA, torch_dtype=torch.float32)
    run_sample(model, samples[0])
    forward = _cpu_seconds(lambda: [run_sample(model, sample).is_logits for sample in samples])
    for dtype, size in _SIZES.items():
        model = AutoModelForCausalLM.from_pretrained(SMALL_LLAMA, torch_dtype=dtype)
        seconds = _cpu_seconds(partial(_calibrate, model, samples, size, path))
        what = f"calibrating SmolLM2-135M in {dtype} on {CALIBRATION_TOKENS:,} tokens, on one thread"
        yield time_beside(what, seconds, "float32 forward passes", forward)


def run(options: Options) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "recipe.safetensors")
        yield from calibration_rows(path)
        yield from loading_rows(path)
