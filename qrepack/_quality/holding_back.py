"""Divides samples into those that statistics come from, and those on which the methods are tried."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._errors import warn
from .samples import Sample

_EVERY = 4
_MOST = 8  # The reference's outputs for these stay in memory, and each method runs them again.
_LEAST_TOKENS = 8


def divided(samples: list[Sample]) -> tuple[list[Sample], list[Sample]]:
    """Return the samples to learn from, and those to hold back."""
    if len(samples) == 1:
        return _divided_sample(samples[0])
    count = min(_MOST, max(1, len(samples) // _EVERY))
    held = {(2 * number + 1) * len(samples) // (2 * count) for number in range(count)}
    return [sample for n, sample in enumerate(samples) if n not in held], [samples[n] for n in sorted(held)]


def _divided_sample(sample: Sample) -> tuple[list[Sample], list[Sample]]:
    if not isinstance(sample, Tensor | Mapping):
        return [partial(_with_other_noise, sample)], [sample]
    inputs = [sample] if isinstance(sample, Tensor) else sample.values()
    tensors = [value for value in inputs if isinstance(value, Tensor) and value.ndim]
    is_flat = not any(isinstance(value, Mapping | list | tuple) for value in inputs)
    if is_flat and tensors:
        shape = max((tensor.shape for tensor in tensors), key=len)
        if len(shape) > 1 and shape[0] > 1 and all(len(tensor) == shape[0] for tensor in tensors):
            return _cut(sample, 0, shape[0])
        if shape[-1] >= _LEAST_TOKENS and all(t.shape == shape and not t.is_floating_point() for t in tensors):
            return _cut(sample, -1, shape[-1])
    warn("One sample leaves nothing to hold back, so the methods are tried on what they learned from. Pass several.")
    return [sample], [sample]


def _with_other_noise(function: Any, model: Any) -> Any:
    """A function that draws its inputs, as a pipeline does, gives other ones from another seed."""
    torch.default_generator.manual_seed(1)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(1)
    return function(model)


def _cut(sample: Tensor | Mapping[str, Any], dimension: int, length: int) -> tuple[list[Sample], list[Sample]]:
    held = max(1, length // _EVERY)

    def part(value: Any, start: int, count: int) -> Any:
        if isinstance(value, Mapping):
            return {name: part(inner, start, count) for name, inner in value.items()}
        return value.narrow(dimension, start, count) if isinstance(value, Tensor) and value.ndim else value

    return [part(sample, 0, length - held)], [part(sample, length - held, held)]
