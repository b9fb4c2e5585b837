"""A prompt's lookup in a quantized embedding. quanto's tensors, as in mmgp, dequantize the whole table for it."""

from collections.abc import Iterator
from functools import partial

import torch
from optimum import quanto
from torch import nn
from torch.nn import functional

import qrepack
from qrepack._bench.rows import Row, faster_than, time_beside
from qrepack._bench.timing import medians, seconds_of

from . import Options

_ROWS, _WIDTH, _TOKENS = 32768, 1024, 512


@torch.no_grad()
def _lookup(qtype: str, repeats: int) -> list[Row]:
    layers = nn.ModuleList([nn.Linear(_WIDTH, _ROWS, bias=False, dtype=torch.bfloat16)])
    dense = layers[0].weight.detach()
    quanto.quantize(layers, weights=qtype)
    with qrepack.disable_optimizations():
        quanto.freeze(layers)
    tables = {"dense": dense, "quanto": layers[0].weight, "qrepack": qrepack.to_device(layers[0].weight, "cpu")}
    lookup = partial(functional.embedding, torch.randint(_ROWS, (_TOKENS,)))
    times = medians({name: partial(seconds_of, partial(lookup, table)) for name, table in tables.items()}, repeats)
    what = f"{qtype} lookup of {_TOKENS} rows in {_ROWS} x {_WIDTH}"
    return [
        faster_than(what, times["qrepack"], "quanto", times["quanto"]),
        time_beside(what, times["qrepack"], "dense", times["dense"]),
    ]


def run(options: Options) -> Iterator[Row]:
    for qtype in ("qint8", "qfloat8"):
        yield from _lookup(qtype, options.repeats)
