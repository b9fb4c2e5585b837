"""One decoded token of SmolLM2-135M under torch.compile, beside an eager one. Compiling takes minutes."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

import qrepack
from qrepack._bench.rows import Row, time_beside
from qrepack._bench.timing import medians, seconds_of

from . import Options
from .language_model import HUB_MODEL

_DECODED = 16


def _seconds_per_token(forward: Callable[..., object], cache: Any) -> float:
    token = torch.tensor([[5]])
    cache.reset()
    return seconds_of(lambda: [forward(token, past_key_values=cache) for _ in range(_DECODED)]) / _DECODED


def _static_cache(model: nn.Module) -> Any:
    """Make a cache whose shapes never change, and let one eager token allocate it."""
    from transformers import StaticCache

    cache = StaticCache(config=model.config, max_cache_len=2 * _DECODED)
    model(torch.tensor([[5]]), past_key_values=cache)
    return cache


@torch.no_grad()
def run(options: Options) -> Iterator[Row]:
    from transformers import AutoModelForCausalLM

    for qtype in ("qint8", "qint4"):
        settings = {"weights": qtype, "dtype": torch.bfloat16, "include": ["*", "lm_head"]}
        model = qrepack.from_pretrained(AutoModelForCausalLM, HUB_MODEL, **settings)
        forwards = {"eager": model, "compiled": torch.compile(model, fullgraph=True)}
        steps = {name: partial(_seconds_per_token, forward, _static_cache(model)) for name, forward in forwards.items()}
        medians(steps, 1)
        times = medians(steps, 2 * options.repeats + 1)
        yield time_beside(f"SmolLM2-135M, {qtype}, a compiled token", times["compiled"], "eager", times["eager"])
        torch.compiler.reset()
