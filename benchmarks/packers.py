"""plain -> tinygemm_cpu, codes alone, beside torch's own packer and beside the formula under torch.compile."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from qrepack._bench.rows import Row, faster_than, time_beside
from qrepack._bench.timing import keep_freed_memory, medians, seconds_of
from qrepack._runtime.devices import CPU
from qrepack._weight import ops
from qrepack._weight.capabilities import describe
from qrepack._weight.packings import PLAIN

from . import Options

_N, _K = 12288, 3072
_WEIGHTS, _ROUNDS = 8, 5


def _unpacked(data: Tensor) -> Tensor:
    return torch.cat([data & 15, data >> 4])


def _torchs_packer(data: Tensor) -> Tensor:
    return torch._convert_weight_to_int4pack_for_cpu(_unpacked(data).to(torch.int32), 1)


def _formula(data: Tensor, rows: int, pairs_halves: bool) -> Tensor:
    blocks = _unpacked(data).view(-1, rows, _K)
    low, high = blocks.chunk(2, dim=1) if pairs_halves else (blocks[:, ::2], blocks[:, 1::2])
    return (low | high << 4).transpose(1, 2).contiguous().view(_N, _K // 2)


def run(options: Options) -> Iterator[Row]:
    keep_freed_memory()
    format = describe(CPU).tinygemm
    packers = {
        "qrepack": lambda data: ops.repack(data, PLAIN["qint4"].key, format.key, _N, _K),
        "torch's packer": _torchs_packer,
        "torch.compile": partial(torch.compile(_formula), rows=format.block_rows, pairs_halves=format.pairs_halves),
    }
    weights = [torch.randint(256, (_N // 2, _K), dtype=torch.uint8) for _ in range(_WEIGHTS)]
    for name, packer in packers.items():
        if not torch.equal(packer(weights[0]), _torchs_packer(weights[0])):
            raise RuntimeError(f"{name} packs other bytes than torch")
    steps = {
        name: lambda step=step: seconds_of(lambda: list(map(step, weights))) / _WEIGHTS
        for name, step in (packers | {"clone": torch.clone}).items()
    }
    times, what = medians(steps, _ROUNDS), f"qint4 plain -> tinygemm_cpu, codes, {_N} x {_K}"
    yield time_beside(what, times["qrepack"], "clone", times["clone"])
    yield from (faster_than(what, times["qrepack"], name, times[name]) for name in list(packers)[1:])
