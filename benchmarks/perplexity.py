"""The perplexity of the real GPT-2 in each qtype, beside that in float32, on the prose of Python's own reference."""

import math
from collections.abc import Iterator
from itertools import product
from pydoc_data.topics import topics

import torch
from torch import nn

import qrepack
from qrepack._bench.rows import Row

from . import Options

HUB_MODEL, _WINDOWS, _LENGTH = "openai-community/gpt2", 16, 512


@torch.no_grad()
def _perplexity(model: nn.Module, windows: torch.Tensor) -> float:
    return math.exp(sum(float(model(window[None], labels=window[None]).loss) for window in windows) / len(windows))


def run(options: Options) -> Iterator[Row]:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    text = " ".join(" ".join(topics.values()).split())
    tokens = AutoTokenizer.from_pretrained(HUB_MODEL)(text, return_tensors="pt", verbose=False).input_ids[0]
    windows = tokens[: _WINDOWS * _LENGTH].view(_WINDOWS, _LENGTH)
    floats = _perplexity(AutoModelForCausalLM.from_pretrained(HUB_MODEL), windows)
    for qtype, include in product(("qint8", "qfloat8", "qint4"), (None, ["*", "lm_head"])):
        model = qrepack.from_pretrained(AutoModelForCausalLM, HUB_MODEL, weights=qtype, include=include)
        found = _perplexity(model, windows)
        what = f"GPT-2's perplexity in {qtype}{', with its head' if include else ''}"
        yield Row(what, f"{found:.2f}", f"float32: {floats:.2f}", f"{found / floats:.3f}x")
