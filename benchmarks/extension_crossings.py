"""`crossings` for the matmuls of quanto's CUDA extension, which takes minutes to compile."""

from collections.abc import Iterator

import torch

from qrepack._bench.rows import Row
from qrepack._runtime.toolchain import why_no_toolchain

from . import Options
from .crossings import compare_all

DEVICES = ("cuda",)
_CASES = [
    ("qint4", torch.float16, "awq"),
    ("qint4", torch.float16, "marlin"),
    ("qfloat8_e4m3fn", torch.bfloat16, "marlin8"),
]


def run(options: Options) -> Iterator[Row]:
    if why_no_toolchain() is None:
        yield from compare_all(_CASES, options)
