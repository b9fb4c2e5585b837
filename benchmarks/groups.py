"""A qint4 layer of 3072 x 3072 in each usual group size, with shifts and with zero-points, beside the floors."""

from collections.abc import Iterator
from functools import partial
from itertools import product

import torch
from torch.nn import functional

from qrepack._bench.rows import Row, time_beside
from qrepack._bench.timing import medians
from qrepack._tensor.tensor import tensor_for
from qrepack._weight.quantizing import quantized

from . import Options
from .matmul import in_turn

_WIDTH, _GROUP_SIZES = 3072, (32, 64, 96, 128)
_COPIES = 8  # All the layers take turns, and together exceed the cache.
_ROUNDS = {1: 61, 512: 5}  # By the number of rows.


@torch.no_grad()
def run(options: Options) -> Iterator[Row]:
    floats, layers = torch.randn(_WIDTH, _WIDTH), {}
    for size, has_zero_points in product(_GROUP_SIZES, (False, True)):
        weight = quantized(floats.bfloat16(), "qint4", size, has_zero_points)
        copies = [tensor_for(weight.converted(weight.packing, weight.device, copy=True)) for _ in range(_COPIES)]
        name = f"groups of {size}, {'zero-points' if has_zero_points else 'shifts'}"
        layers[name] = [partial(functional.linear, weight=copy) for copy in copies]
    codes = [torch.ones(_WIDTH * _WIDTH // 8).sum for _ in range(_COPIES)]
    for rows, rounds in _ROUNDS.items():
        input = torch.randn(rows, _WIDTH)
        steps = {name: in_turn(calls, input.bfloat16()) for name, calls in layers.items()}
        floor = "reading the codes" if rows == 1 else "dense float32"
        steps[floor] = in_turn(codes) if rows == 1 else in_turn([functional.linear], input, floats)
        times = medians(steps, rounds)
        for name in layers:
            yield time_beside(f"qint4, {name}, {rows} rows", times[name], floor, times[floor])
