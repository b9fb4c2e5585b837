"""A LoRA's forward and backward pass over one frozen layer, beside the same over a dense one."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn

import qrepack
from qrepack._bench.rows import Row, time_beside
from qrepack._bench.timing import medians, seconds_of

from . import Options, flux

_BATCHES = {512: 9, 1: 41}  # With the number of runs.
_HOPELESS, _RANK = 10, 16


def _step(layer: nn.Module, inputs: Tensor) -> float:
    """As in PEFT, the adapter is float32 whatever the layer is."""
    down, up = (torch.randn(shape, requires_grad=True) for shape in ((flux.WIDTH, _RANK), (_RANK, flux.WIDTH)))
    gradient = torch.ones_like(inputs)

    def step() -> object:
        output = layer(inputs) + (inputs.float() @ down @ up).to(inputs.dtype)
        return torch.autograd.grad(output, (inputs, down, up), gradient)

    return seconds_of(step)


def run(options: Options) -> Iterator[Row]:
    layers = {
        str(dtype).removeprefix("torch."): nn.Linear(flux.WIDTH, flux.WIDTH, dtype=dtype)
        for dtype in (torch.bfloat16, torch.float32)
    }
    dense = list(layers)
    for qtype in ("qint4", "qint8"):
        layer = layers[qtype] = flux.one_layer()
        qrepack.requantize(layer, flux.random_checkpoint(layer, qtype), flux.quantization_map(layer, qtype))
    for batch, repeats in _BATCHES.items():
        steps = {}
        for name, layer in layers.items():
            inputs = torch.randn(batch, flux.WIDTH, dtype=next(layer.parameters()).dtype, requires_grad=True)
            steps[name] = partial(_step, layer.requires_grad_(False), inputs)
        first = medians(steps, 1)
        for name in dense:  # Without bf16 instructions, that layer takes seconds.
            if first[name] > _HOPELESS * min(map(first.get, dense)):
                del steps[name]
        times = medians(steps, repeats)
        best = min(times.keys() & dense, key=times.get)
        for qtype in ("qint4", "qint8"):
            what = f"a LoRA step, {qtype}, {flux.WIDTH} x {flux.WIDTH}, {batch} rows"
            yield time_beside(what, times[qtype], f"dense {best}", times[best])
