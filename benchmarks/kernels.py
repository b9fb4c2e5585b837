"""Repacking and dequantizing one weight, scales and allocation included, over enough weights to leave the cache."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

import qrepack
from qrepack import PackedWeight

from . import flux
from .measuring import Row, medians, seconds_of, time_beside

_SHAPES = [(3072, 3072), (12288, 3072), (3072, 12288)]
_ROTATION_BYTES = 400e6
_ROUNDS = 9


def _plain_weights(shape: tuple[int, int]) -> list[PackedWeight]:
    model = flux.one_layer(*shape)
    with qrepack.disable_optimizations():
        qrepack.requantize(model, flux.random_checkpoint(model), flux.quantization_map(model))
    weight = PackedWeight.from_quanto(model[0].weight)
    return [weight.to("cpu", "plain", copy=True) for _ in range(round(_ROTATION_BYTES / weight.nbytes))]


def _rotating(step: Callable[[PackedWeight], Any], weights: Sequence[PackedWeight]) -> Callable[[], float]:
    """Each result replaces an old one, so the outputs leave the cache too, but mostly reuse mapped pages."""
    results: list[Any] = [None] * len(weights)

    def run() -> float:
        total = 0.0
        for index, weight in enumerate(weights):
            results[index] = None
            total += seconds_of(lambda index=index, weight=weight: results.__setitem__(index, step(weight)))
        return total / len(weights)

    return run


def _clone(weight: PackedWeight) -> Any:
    return weight.data.clone(), weight.scale.clone(), weight.shift.clone()


def _run_shape(shape: tuple[int, int]) -> list[Row]:
    plain = _plain_weights(shape)
    packed = [weight.repack("tinygemm_cpu") for weight in plain]
    quarter = len(plain) // 4  # Dequantized weights are four times as large.
    repacks = {
        "plain -> tinygemm_cpu": _rotating(lambda weight: weight.repack("tinygemm_cpu"), plain),
        "tinygemm_cpu -> plain": _rotating(lambda weight: weight.repack("plain"), packed),
    }
    dequantizations = {
        "dequantize plain": _rotating(PackedWeight.dequantize, plain[:quarter]),
        "dequantize tinygemm_cpu": _rotating(PackedWeight.dequantize, packed[:quarter]),
    }
    fill = _rotating(lambda weight: torch.ones(shape, dtype=weight.dtype), plain[:quarter])
    rows = []
    for steps, floor, floor_step in [(repacks, "clone", _rotating(_clone, plain)), (dequantizations, "fill", fill)]:
        times = medians({floor: floor_step, **steps}, _ROUNDS)
        rows += [time_beside(f"{name}, {shape[0]} x {shape[1]}", times[name], floor, times[floor]) for name in steps]
    return rows


def run() -> list[Row]:
    return [row for shape in _SHAPES for row in _run_shape(shape)]
