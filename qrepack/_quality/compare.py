"""`compare`."""

from dataclasses import dataclass
from typing import Any

import torch
from tqdm.auto import tqdm

from .._libraries.wrappers import models_inside
from .._runtime.torch_private import inference
from .._sizes import format_size
from .divergence import Divergence
from .layer_costs import LayerCost, LayerCosts
from .samples import Samples, listed, run
from .sizes import nbytes_of

_ACCEPTED = "compare takes two modules or two pipelines"
_LISTED_LAYERS = 5


@dataclass(frozen=True, repr=False)
class Comparison:
    """What quantizing cost a model. A figure that its kind of output does not have is None."""

    reference_bytes: int
    bytes: int
    """The size of the model's parameters."""
    positions: int
    """The number of tokens, or of other rows of output, that were compared."""
    divergence: float
    """For logits, the mean KL divergence from the reference in nats. For other outputs, the mean squared error."""
    uncertainty: float | None
    """The standard error of `divergence`."""
    agreement: float | None
    """The share of positions at which both models have the same top token."""
    reference_perplexity: float | None
    perplexity: float | None
    relative_error: float | None
    """The norm of the outputs' difference, relative to that of the reference's."""
    psnr: float | None
    """In decibels, with the range of the reference's values as the peak."""
    layers: list[LayerCost]
    """The quantized layers, the costliest first, each with its `name`, `qtype`, `bytes` and `share` of the cost."""
    layers_ranked_by: str | None
    """Either "divergence", or "own error" where the reference gave no gradients."""

    @property
    def measure(self) -> str:
        """The name of what `divergence` holds."""
        return "mean squared error" if self.agreement is None else "KL divergence"

    def __repr__(self) -> str:
        width = max(map(len, self._figures()))
        lines = [f"{name:<{width}}  {text}" for name, text in self._figures().items()]
        return "\n".join([*lines, *self._costliest()])

    def _figures(self) -> dict[str, str]:
        uncertainty = "" if self.uncertainty is None else f" +/- {self.uncertainty:.2g}"
        figures = {
            "size": f"{format_size(self.reference_bytes)} -> {format_size(self.bytes)}",
            self.measure: f"{self.divergence:.4g}{uncertainty}, over {self.positions:,} positions",
        }
        if self.agreement is not None:
            figures["same top token"] = f"{self.agreement:.1%}"
        if self.perplexity is not None and self.reference_perplexity is not None:
            change = self.perplexity / self.reference_perplexity - 1
            figures["perplexity"] = f"{self.reference_perplexity:.2f} -> {self.perplexity:.2f} ({change:+.1%})"
        if self.relative_error is not None:
            figures["relative error"] = f"{self.relative_error:.2%}"
            figures["PSNR"] = f"{self.psnr:.1f} dB"
        return figures

    def _costliest(self) -> list[str]:
        layers = [layer for layer in self.layers[:_LISTED_LAYERS] if layer.share > 0]
        if not layers:
            return []
        of_what = "the divergence" if self.layers_ranked_by == "divergence" else "the layers' own errors"
        lines = [f"{layer.share:7.1%}  {layer.name} ({layer.qtype}, {format_size(layer.bytes)})" for layer in layers]
        return [f"The costliest layers, by their share of {of_what}:", *lines]


def compare(reference: Any, model: Any, samples: Samples, *, rank_layers: bool = True) -> Comparison:
    """Run a quantized model and its reference on the same samples, and report how far their outputs differ.

    Both run in eval mode, from the same seed, and are left as they were. Only one sample's outputs exist at a time.

    Args:
        reference: The float model or pipeline, or a less quantized one. It may have another device and dtype.
        model: The quantized one.
        samples: A list of inputs, each a tensor or a dict of keyword arguments. Or a function that takes a model, runs
            it in any way, and returns a tensor to judge it by.
        rank_layers: Whether to find the layers that cost most. That takes a backward pass through the reference, and
            the memory of one sample's activations.
    """
    reference_bytes = nbytes_of(models_inside(reference, _ACCEPTED).values())
    nbytes = nbytes_of(models_inside(model, _ACCEPTED).values())
    divergence = Divergence()
    costs = LayerCosts(reference, model) if rank_layers else None
    with inference(False), torch.no_grad():
        for sample in tqdm(listed(samples), "Comparing", unit="sample", disable=None, leave=False, delay=1):
            output = run(model, sample)
            expected = run(reference, sample) if costs is None else costs.run_reference(sample, output)
            divergence.add(expected, output)
            del expected, output  # They would otherwise live beside those of the next sample.
    layers = [] if costs is None else costs.ranked()
    ranked_by = "divergence" if costs is not None and costs.has_gradients else "own error"
    return Comparison(
        reference_bytes=reference_bytes,
        bytes=nbytes,
        positions=divergence.positions,
        divergence=divergence.mean,
        uncertainty=divergence.uncertainty,
        agreement=divergence.agreement,
        reference_perplexity=divergence.reference_perplexity,
        perplexity=divergence.perplexity,
        relative_error=divergence.relative_error,
        psnr=divergence.psnr,
        layers=layers,
        layers_ranked_by=ranked_by if layers else None,
    )
