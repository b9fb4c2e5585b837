"""The Python around the forward of a layer whose matmul is too small to count."""

from collections.abc import Iterator
from functools import partial

import torch
from optimum import quanto
from torch import nn

import qrepack
from qrepack._bench.rows import Row, time_beside
from qrepack._bench.timing import medians, seconds_of

from . import Options

_DEPTH, _ROUNDS = 64, 101


def _stock(qtype: str, outputs: int, inputs: int, depth: int) -> nn.ModuleList:
    layers = nn.ModuleList(nn.Linear(inputs, outputs, dtype=torch.bfloat16) for _ in range(depth))
    quanto.quantize(layers, weights=qtype)
    quanto.freeze(layers)
    return layers.requires_grad_(False)


def _seconds_per_layer(layers: nn.ModuleList) -> float:
    inputs = torch.ones(1, layers[0].in_features, dtype=torch.bfloat16)
    with torch.no_grad():
        return seconds_of(lambda: [layer(inputs) for layer in layers]) / len(layers)


def _python_time(qtype: str) -> list[Row]:
    models = {name: _stock(qtype, 16, 256, _DEPTH) for name in ("quanto", "resident", "offloaded", "uploaded")}
    qrepack.to_device(models["resident"], "cpu")
    with qrepack.offload(models["offloaded"], "cpu"), qrepack.offload(models["uploaded"], "cpu", max_memory="16kB"):
        times = medians({name: partial(_seconds_per_layer, model) for name, model in models.items()}, _ROUNDS)
    cases = {"resident": "resident", "offloaded": "offloaded", "uploaded": "offloaded and uploaded for each call"}
    return [
        time_beside(f"{qtype} forward, 16 x 256, {what}", times[name], "quanto", times["quanto"])
        for name, what in cases.items()
    ]


def run(options: Options) -> Iterator[Row]:
    for qtype in ("qint4", "qint8"):
        yield from _python_time(qtype)
