"""The model that `qrepack bench` measures."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

HUB_MODEL = "google/flan-t5-base"
_PROMPT = "Translate to German: The house is wonderful."


@dataclass(frozen=True)
class Subject:
    name: str
    model: nn.Module
    build: Callable[[], nn.Module]
    run: Callable[[Any], Tensor]
    say: Callable[[Any], str] | None = None


def choose_subject() -> Subject:
    try:
        return hub_subject(HUB_MODEL)
    except ImportError:
        reason = "transformers is not installed (`pip install transformers`)"
    except OSError as error:
        reason = f"the Hugging Face hub is offline or out of reach ({str(error).strip().splitlines()[0]})"
    print(f"Using a generated model in place of {HUB_MODEL}: {reason}.")
    return generated_subject()


def hub_subject(name: str) -> Subject:
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    print(f"Fetching {name} ...", flush=True)
    model = AutoModelForSeq2SeqLM.from_pretrained(name).to(torch.bfloat16)
    tokenizer = AutoTokenizer.from_pretrained(name)
    prompt = tokenizer(_PROMPT, return_tensors="pt").input_ids
    config = model.config

    def say(model: Any) -> str:
        answer = tokenizer.decode(model.generate(prompt, max_new_tokens=20)[0], skip_special_tokens=True)
        return f"{_PROMPT!r} -> {answer!r}"

    return Subject(
        name,
        model,
        build=lambda: AutoModelForSeq2SeqLM.from_config(config).to(torch.bfloat16),
        run=lambda model: model(input_ids=prompt, decoder_input_ids=prompt).logits,
        say=say,
    )


def generated_subject(width: int = 1024, depth: int = 8) -> Subject:
    def build() -> nn.Module:
        blocks = [
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))
            for _ in range(depth)
        ]
        return nn.Sequential(*blocks).to(torch.bfloat16)

    inputs = torch.randn(4, width, dtype=torch.bfloat16)
    return Subject("a generated model", build(), build, run=lambda model: model(inputs))
