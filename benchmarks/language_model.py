"""SmolLM2-135M in each qtype beside bf16: a prompt of 500 tokens, and then decoding token by token."""

from collections.abc import Iterator, Mapping
from functools import partial

import torch
from torch import nn

import qrepack
from qrepack._bench.rows import Row, faster_than, time_beside
from qrepack._bench.timing import medians, seconds_of

from . import Options

HUB_MODEL, _DECODED = "HuggingFaceTB/SmolLM2-135M", 32


def _seconds_per_token(model: nn.Module) -> float:
    options = {"max_new_tokens": _DECODED, "min_new_tokens": _DECODED, "do_sample": False, "pad_token_id": 0}
    return seconds_of(partial(model.generate, torch.tensor([[5]]), **options)) / _DECODED


@torch.no_grad()
def prompt_and_decoding(models: Mapping[str, nn.Module], name: str, length: int, repeats: int) -> Iterator[Row]:
    """Compare each model with the one that is called "bf16"."""
    prompt = torch.randint(1000, (1, length), generator=torch.Generator().manual_seed(0))
    prompts = medians({key: partial(seconds_of, partial(model, prompt)) for key, model in models.items()}, repeats)
    tokens = medians({key: partial(_seconds_per_token, model) for key, model in models.items()}, 2 * repeats + 1)
    for key in (key for key in models if key != "bf16"):
        yield time_beside(f"{name}, {key}, a prompt of {length} tokens", prompts[key], "bf16", prompts["bf16"])
        yield faster_than(f"{name}, {key}, decoding one token", tokens[key], "bf16", tokens["bf16"])


def run(options: Options) -> Iterator[Row]:
    from transformers import AutoModelForCausalLM

    models = {"bf16": AutoModelForCausalLM.from_pretrained(HUB_MODEL, torch_dtype=torch.bfloat16)}
    for qtype in ("qint8", "qfloat8", "qint4"):
        models[qtype] = qrepack.from_pretrained(AutoModelForCausalLM, HUB_MODEL, weights=qtype, dtype=torch.bfloat16)
    yield from prompt_and_decoding(models, "SmolLM2-135M", 500, options.repeats)
