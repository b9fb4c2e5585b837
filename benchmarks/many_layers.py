"""Models of many small layers, where Python takes more time than the bytes, and how that time grows with them."""

import gc
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import nn

import qrepack
from qrepack._bench.rows import Row, time_beside
from qrepack._bench.timing import keep_freed_memory, medians, seconds_of

from . import Options

_WIDTH, _MANY, _FEW = 256, 2000, 200


def _layers(count: int, device: str = "meta") -> nn.Module:
    layers = (nn.Linear(_WIDTH, _WIDTH, device=device, dtype=torch.bfloat16) for _ in range(count))
    return nn.Sequential(*layers).requires_grad_(False)


def _timed(step: Callable[..., object], prepare: Callable[[], object] = tuple) -> float:
    subject = prepare()
    gc.collect()
    return seconds_of(partial(step, subject))


def _steps(count: int, qtype: str, folder: Path) -> dict[str, Callable[[], float]]:
    qrepack.save(model := qrepack.quantize(_layers(count, "cpu"), qtype), folder)

    def loaded() -> nn.Module:
        qrepack.load(copy := _layers(count), folder)
        return copy

    return {
        "floor": partial(_timed, lambda _: [t.clone() for t in load_file(folder / "model.safetensors").values()]),
        "load": partial(_timed, partial(qrepack.load, source=folder), partial(_layers, count)),
        "offload's set-up": partial(_timed, partial(qrepack.offload, device="cpu", max_memory="1MB"), loaded),
        "save": partial(_timed, lambda _: qrepack.save(model, folder / "whole")),
        "save, a shard for each layer": partial(
            _timed, lambda _: qrepack.save(model, folder / "shards", max_shard_size=70_000)
        ),
    }


def run(options: Options) -> Iterator[Row]:
    keep_freed_memory()
    for qtype in ("qint4", "qint8"):
        with tempfile.TemporaryDirectory() as folder:
            many, few = (medians(_steps(n, qtype, Path(folder, str(n))), options.repeats + 2) for n in (_MANY, _FEW))
        what = f"{qtype}, {_MANY:,} layers of {_WIDTH} x {_WIDTH}"
        yield time_beside(f"load, {what}", many["load"], "load_file + clone", many.pop("floor"))
        yield from (time_beside(f"{step}, {what}", many[step], f"{_FEW} layers", few[step]) for step in many)
