"""What qrepack costs a process: the time of its import, and memory that stays behind."""

import gc
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial

import torch

import qrepack
from qrepack._bench.meters import status_bytes
from qrepack._bench.rows import Row, size_beside, time_beside

from . import Options, flux

_CYCLES, _WARM_UP = 1000, 100
_TIMER = """
import time
marks = [time.perf_counter()]
import optimum.quanto
marks.append(time.perf_counter())
{statement}
print((time.perf_counter() - marks[1]) / (marks[1] - marks[0]), marks[1] - marks[0])
"""


def _import_row(statement: str, repeats: int) -> Row:
    def run() -> tuple[float, float]:
        output = subprocess.run(
            [sys.executable, "-c", _TIMER.format(statement=statement)], capture_output=True, check=True
        )
        share, seconds = map(float, output.stdout.split())
        return share, seconds

    share, seconds = sorted(run() for _ in range(repeats))[repeats // 2]
    return time_beside(f"import quanto, and then `{statement}`", seconds * (1 + share), "quanto alone", seconds)


def _cycles(folder: str) -> Row:
    build = partial(flux.one_layer, 1024, 1024)
    qrepack.requantize(model := build(), flux.random_checkpoint(model), flux.quantization_map(model))
    qrepack.save(model, folder)
    resident = []
    for count in (_WARM_UP, _CYCLES):
        for _ in range(count):
            qrepack.load(model := build(), folder)
            with qrepack.disable_optimizations():
                qrepack.to_device(model, "cpu")
            with qrepack.offload(qrepack.to_device(model, "cpu").eval(), "cpu"), torch.no_grad():
                model(torch.ones(1024, dtype=torch.bfloat16))
        gc.collect()
        resident.append(status_bytes("RssAnon"))
    return size_beside(
        f"RSS after {_CYCLES:,} more cycles of load, move and offload", resident[1], f"after {_WARM_UP}", resident[0]
    )


def run(options: Options) -> Iterator[Row]:
    yield from (_import_row(statement, options.repeats) for statement in ("import qrepack", "from qrepack import *"))
    if sys.platform == "linux":
        with tempfile.TemporaryDirectory() as folder:
            yield _cycles(folder)
