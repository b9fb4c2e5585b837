"""Adds up how far a model's outputs are from a reference's, a few rows at a time."""

import math
from typing import Any

import torch
from torch import Tensor

from .._errors import QRepackError
from .outputs import NO_TARGET, Output
from .samples import Samples, listed, run

_CHUNK = 1 << 21  # This many values are widened to float32 at once.
_BATCHES = 16


class Divergence:
    """The distance between two models over the outputs that were added. It keeps one number for each row."""

    def __init__(self) -> None:
        self.is_logits = False
        self._by_row: list[Tensor] = []
        self._agreements = 0
        self._targets = 0
        self._reference_surprise = 0.0
        self._surprise = 0.0
        self._values = 0
        self._squared_error = 0.0
        self._squared_reference = 0.0
        self._lowest = math.inf
        self._highest = -math.inf

    def add(self, reference: Output, output: Output) -> None:
        if reference.rows.shape != output.rows.shape:
            raise QRepackError(
                f"The reference gives {len(reference.rows)} rows of {reference.rows.shape[1]} values, and the model "
                f"{len(output.rows)} of {output.rows.shape[1]}. Compare two forms of one model, by an output whose "
                "shape is fixed, such as logits."
            )
        if self._by_row and reference.is_logits != self.is_logits:
            raise QRepackError("Some samples give logits, and others do not. Pass samples of one kind.")
        self.is_logits = reference.is_logits
        for chunk in row_chunks(reference.rows):
            expected = reference.rows[chunk].detach().float()
            actual = output.rows[chunk].detach().to(expected)
            if self.is_logits:
                self._add_logits(expected, actual, None if reference.targets is None else reference.targets[chunk])
            else:
                self._add_values(expected, actual)

    def _add_logits(self, expected: Tensor, actual: Tensor, targets: Tensor | None) -> None:
        self._agreements += int((expected.argmax(-1) == actual.argmax(-1)).sum())
        expected = expected.log_softmax(-1)
        actual = actual.log_softmax(-1)
        _require_numbers(~expected.isnan())
        # A token that the reference rules out has a logit of minus infinity, and adds nothing.
        differences = (expected - actual).masked_fill_(expected.isneginf(), 0)
        self._by_row.append(differences.mul_(expected.exp()).sum(-1).clamp_(min=0).cpu().double())
        if targets is not None:
            (scored,) = (targets != NO_TARGET).nonzero(as_tuple=True)
            self._targets += len(scored)
            self._reference_surprise -= float(expected[scored, targets[scored]].sum())
            self._surprise -= float(actual[scored, targets[scored]].sum())

    def _add_values(self, expected: Tensor, actual: Tensor) -> None:
        _require_numbers(expected.isfinite())
        by_row = (actual - expected).square_().mean(-1).cpu().double()
        self._by_row.append(by_row)
        self._values += expected.numel()
        self._squared_error += float(by_row.sum()) * expected.shape[1]
        self._squared_reference += float(expected.square().sum())
        self._lowest = min(self._lowest, float(expected.min()))
        self._highest = max(self._highest, float(expected.max()))

    @property
    def positions(self) -> int:
        return sum(map(len, self._by_row))

    @property
    def by_row(self) -> Tensor:
        """Each position's divergence. It is infinite where the model gave no number."""
        if not self.positions:
            raise QRepackError("The samples hold only padding. Pass some whose attention_mask has ones.")
        return torch.cat(self._by_row).nan_to_num(nan=math.inf, posinf=math.inf)

    @property
    def mean(self) -> float:
        """The KL divergence of logits in nats, or else the mean squared error."""
        return float(self.by_row.mean())

    @property
    def uncertainty(self) -> float | None:
        """The standard error of `mean`. Neighbouring rows are alike, so it comes from the means of long runs."""
        if self.positions < 2 or math.isinf(self.mean):
            return None
        batches = self.by_row.tensor_split(min(_BATCHES, self.positions))
        means = torch.stack([batch.mean() for batch in batches])
        return float(means.std()) / math.sqrt(len(means))

    @property
    def agreement(self) -> float | None:
        return self._agreements / self.positions if self.is_logits else None

    @property
    def reference_perplexity(self) -> float | None:
        return self._perplexity_of(self._reference_surprise)

    @property
    def perplexity(self) -> float | None:
        return self._perplexity_of(self._surprise)

    def _perplexity_of(self, surprise: float) -> float | None:
        if not self._targets:
            return None
        mean = torch.tensor(surprise / self._targets, dtype=torch.float64)
        return float(mean.exp().nan_to_num(nan=math.inf, posinf=math.inf))

    @property
    def relative_error(self) -> float | None:
        if self.is_logits:
            return None
        if self._squared_error == 0:
            return 0.0
        if self._squared_reference == 0 or math.isinf(self.mean):
            return math.inf
        return math.sqrt(self._squared_error / self._squared_reference)

    @property
    def psnr(self) -> float | None:
        """In decibels. The peak is the range of the reference's values."""
        if self.is_logits:
            return None
        if self._squared_error == 0:
            return math.inf
        peak = self._highest - self._lowest
        if peak == 0 or math.isinf(self.mean):
            return -math.inf
        return 10 * math.log10(peak**2 * self._values / self._squared_error)


def measure(reference: Any, model: Any, samples: Samples) -> Divergence:
    """Run both models on each sample in turn, so that only one sample's outputs exist at a time."""
    divergence = Divergence()
    with torch.no_grad():
        for sample in listed(samples):
            divergence.add(run(reference, sample), run(model, sample))
    return divergence


def row_chunks(rows: Tensor) -> list[slice]:
    step = max(1, _CHUNK // rows.shape[1])
    return [slice(start, start + step) for start in range(0, len(rows), step)]


def _require_numbers(is_number: Tensor) -> None:
    if not is_number.all():
        raise QRepackError(
            "The reference model gives NaN or infinity on a sample, so nothing can be measured against it. Check the "
            "samples, and run a float16 model in bfloat16 or float32."
        )
