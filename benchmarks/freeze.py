"""quanto's own `quantize` and `freeze` of one large layer, with and without `patch()`, into reused memory."""

from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial

import torch
from optimum import quanto
from torch import nn

import qrepack
from qrepack._bench.rows import Row, faster_than, time_beside
from qrepack._bench.timing import keep_freed_memory, medians, seconds_of

from . import Options

_OUTPUTS, _INPUTS = 12288, 3072


def _seconds(values: torch.Tensor, qtype: str, is_patched: bool) -> float:
    model = nn.Sequential(nn.Linear(_INPUTS, _OUTPUTS, bias=False, device="meta"))
    model[0].weight = nn.Parameter(values.clone())

    def step() -> None:
        quanto.quantize(model, qtype)
        quanto.freeze(model)

    with qrepack.patch() if is_patched else nullcontext():
        return seconds_of(step)


def run(options: Options) -> Iterator[Row]:
    keep_freed_memory()
    values = torch.randn(_OUTPUTS, _INPUTS).mul_(0.02).bfloat16()
    for qtype in ("qint8", "qfloat8", "qint4"):
        steps = {name: partial(_seconds, values, qtype, name == "patched") for name in ("patched", "stock")}
        times = medians(steps | {"clone": partial(seconds_of, values.clone)}, options.repeats + 2)
        what = f"quantize and freeze under patch(), {qtype}, {_OUTPUTS} x {_INPUTS}"
        yield faster_than(what, times["patched"], "stock quanto", times["stock"])
        yield time_beside(what, times["patched"], "clone of the floats", times["clone"])
