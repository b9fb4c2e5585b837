"""What the scenarios on calibration share: text to calibrate on, other prose to score on, and the score itself.

The first is Python's language reference. The second, prose.txt, was written for this by a language model.
"""

from collections.abc import Sequence
from pathlib import Path
from pydoc_data.topics import topics
from tempfile import TemporaryDirectory
from typing import Any

import torch

from qrepack._quality.divergence import Divergence
from qrepack._quality.samples import Sample, run
from qrepack._quality.texts import samples_of_text

SMALL_LLAMA = "HuggingFaceTB/SmolLM2-135M"
CALIBRATION_TOKENS = 4096
CONTEXT = 512
_SCORED_TOKENS = 2048
_PROSE = Path(__file__).with_name("prose.txt")


def reference_text() -> str:
    return " ".join(" ".join(topics.values()).split())


def samples_for(name: str) -> tuple[Sequence[Sample], Sequence[Sample]]:
    """Return a model's samples to calibrate on, and those to score on."""
    from transformers import AutoConfig, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name)
    config = AutoConfig.from_pretrained(name)
    with TemporaryDirectory() as folder:
        path = Path(folder, "reference.txt")
        path.write_text(reference_text(), encoding="utf-8")
        calibration = samples_of_text(path, tokenizer, config, tokens=CALIBRATION_TOKENS, context=CONTEXT)
    return calibration, samples_of_text(_PROSE, tokenizer, config, tokens=_SCORED_TOKENS, context=CONTEXT)


class Judge:
    """Keeps the float32 model's outputs, so that it runs only once."""

    @torch.no_grad()
    def __init__(self, reference: Any, samples: Sequence[Sample]) -> None:
        self._samples = samples
        self._outputs = [run(reference, sample) for sample in samples]

    @torch.no_grad()
    def __call__(self, model: Any) -> Divergence:
        divergence = Divergence()
        for expected, sample in zip(self._outputs, self._samples, strict=True):
            divergence.add(expected, run(model, sample))
        return divergence


def figure(divergence: Divergence) -> str:
    return f"{divergence.mean:#.3g} ± {divergence.uncertainty:.1g}"
