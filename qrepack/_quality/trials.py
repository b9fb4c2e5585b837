"""Measures a model as if it were quantized, without changing it or making a copy.

Each layer's weight is rounded when the layer is called, and dropped after it. Only the fitted scales and offsets are
kept between calls, which take a sixteenth of the bytes of qint8 in groups of 64.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from .._model.recipe import LayerRecipe
from .._runtime.torch_private import without_autocast
from .._weight.grids import Grid, fit_grid, values_on
from .._weight.guide import corrected_bias, mean_output_error, slabs_of
from .divergence import Divergence
from .layers import Matrix
from .outputs import Output
from .samples import Sample, run
from .taps import Call, tapped

Candidate = Mapping[Matrix, LayerRecipe]


class Trials:
    def __init__(self, model: nn.Module, samples: Sequence[Sample], advance: Callable[[], object]) -> None:
        self._model = model
        self._samples = samples
        self._advance = advance
        self._references: list[Output] = []
        for sample in samples:
            reference = run(model, sample)
            self._references.append(reference._replace(rows=reference.rows.cpu(), targets=None))
            advance()

    def divergence_of(self, candidate: Candidate) -> float:
        rounder = _Rounder(candidate)
        divergence = Divergence()
        for sample, reference in zip(self._samples, self._references, strict=True):
            with tapped(candidate, rounder.visit):
                output = run(self._model, sample)
            self._advance()
            if output.rows.shape != reference.rows.shape:  # Generated text may end sooner.
                return math.inf
            divergence.add(reference._replace(rows=reference.rows.to(output.rows.device)), output)
        return divergence.mean


class _Rounder:
    def __init__(self, candidate: Candidate) -> None:
        self._candidate = candidate
        self._grids: dict[Matrix, list[Grid]] = {}
        self._losses: dict[Matrix, Tensor] = {}

    def visit(self, call: Call) -> Tensor:
        matrix = call.matrix
        _, quantization, guide = self._candidate[matrix]
        if quantization is None:
            return call.operation(call.input, call.weight, call.bias)
        with without_autocast():
            values = matrix.values().to(call.weight.device).contiguous()
            rounded = self._rounded(matrix, values)
            bias = call.bias
            if bias is not None and guide is not None and guide.input_means is not None:
                if matrix not in self._losses:
                    self._losses[matrix] = mean_output_error(values, rounded, guide.input_means)
                bias = corrected_bias(bias, self._losses[matrix])
        return call.operation(call.input, rounded.to(call.weight.dtype), bias)

    def _rounded(self, matrix: Matrix, values: Tensor) -> Tensor:
        _, quantization, guide = self._candidate[matrix]
        assert quantization is not None
        scheme = matrix.scheme(quantization)
        if guide is None or guide.importance is None or not guide.fits(scheme, matrix.shape):
            return matrix.quantized(values, quantization).dequantize()
        if matrix not in self._grids:
            fit = partial(fit_grid, scheme=scheme, importance=guide.importance, is_symmetric=matrix.is_symmetric)
            self._grids[matrix] = list(map(fit, slabs_of(values)))
        rounded = torch.empty_like(values)
        for grid, rows, target in zip(self._grids[matrix], slabs_of(values), slabs_of(rounded), strict=True):
            target.copy_(values_on(grid, rows, scheme))
        return rounded
