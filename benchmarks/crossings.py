"""The GPU matmuls that need no compiler, from 1 to 4,608 rows beside the dense one, and where each stops winning.

The figures are the time that the GPU takes. Launches are queued ahead, so the Python around them does not count.
"""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch.nn import functional

from qrepack._bench.rows import Row, time_beside
from qrepack._matmul.table import matmuls_for
from qrepack._weight.capabilities import describe
from qrepack._weight.quantizing import quantized

from . import Options

DEVICES = ("cuda",)
_ROWS = (1, 4, 8, 12, 16, 24, 32, 64, 128, 256, 1024, 4608)
_CASES = [
    ("qint8", torch.bfloat16, "plain"),
    ("qfloat8_e4m3fn", torch.bfloat16, "plain"),
    ("qint4", torch.float16, "plain"),
    ("qint4", torch.bfloat16, "tinygemm_cuda"),
]
_COPIES, _QUEUEING_CYCLES = 12, 6_000_000  # The copies exceed the cache of a GPU.


def _seconds_each(calls: list[Callable[[], object]], repeats: int) -> float | None:
    if calls[0]() is None:  # The matmul declines this many rows.
        return None
    times = []
    for _ in range(repeats):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(_QUEUEING_CYCLES)
        start.record()
        for call in calls:
            call()
        end.record()
        end.synchronize()
        times.append(max(start.elapsed_time(end), 1e-6) / 1e3 / len(calls))
    return sorted(times)[len(times) // 2]


def _compare(
    qtype: str, dtype: torch.dtype, layout: str, width: int, counts: list[int], options: Options
) -> Iterator[Row]:
    floats = [torch.randn(width, width, device=options.device).to(dtype) for _ in range(_COPIES if width > 1024 else 1)]
    weights = [quantized(values, qtype, 128 if qtype == "qint4" else None).repack(layout) for values in floats]
    *kernels, (_, fallback) = matmuls_for(layout, weights[0].traits(), describe(options.device), True)
    wins = {matmul.name: 0 for _, matmul in kernels}
    for rows in counts:
        input = torch.randn(rows, width, device=options.device).to(dtype)
        dense = _seconds_each([partial(functional.linear, input, values) for values in floats], options.repeats)
        times = {
            matmul.name: _seconds_each(
                [partial(matmul.call, input, weight, None) for weight in weights], options.repeats
            )
            for matmul in (*(matmul for _, matmul in kernels), fallback)
        }
        for name, seconds in times.items():
            if seconds is not None:
                yield time_beside(f"{qtype}, {layout}, {rows} rows, {name}", seconds, "dense", dense)
                wins[name] = rows if seconds < times[fallback.name] else wins.get(name, 0)
    for most_rows, matmul in kernels:
        what = f"{qtype}, {layout}: {matmul.name} beats dequantizing up to"
        yield Row(
            what, f"{wins[matmul.name]} rows", f"the table: {most_rows} rows", f"{wins[matmul.name] / most_rows:.2f}x"
        )


@torch.no_grad()
def compare_all(cases: list[tuple[str, torch.dtype, str]], options: Options) -> Iterator[Row]:
    is_small = options.scale <= 0.05  # A rehearsal's stand-in runs the kernels on the CPU.
    for qtype, dtype, layout in cases:
        yield from _compare(qtype, dtype, layout, *((256, [1, 80]) if is_small else (3072, _ROWS)), options)


def run(options: Options) -> Iterator[Row]:
    yield from compare_all(_CASES, options)
