"""`load` and `save`: their memory, and how a load's time grows with the number of layers. Each in a new process."""

import json
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from optimum import quanto
from safetensors.torch import load_file, save_file
from torch import nn

from qrepack import load, save
from qrepack._bench.meters import peak_allocated_bytes, peak_resident_bytes
from qrepack._bench.rows import Row, size_beside, time_beside
from qrepack._bench.timing import in_new_process, medians, seconds_of

from . import Options, flux

_LAYER_COUNTS = (500, 5000)
_SHARDS = 8
_Build = Callable[[], nn.Module]
_Meter = Callable[[Callable[[], Any]], float]


def _small_layers(count: int) -> nn.Module:
    return nn.Sequential(*(nn.Linear(256, 256, device="meta", dtype=torch.bfloat16) for _ in range(count)))


def _write(build: _Build, path: Path) -> None:
    model = build()
    (torch.save if path.suffix == ".pt" else save_file)(flux.random_checkpoint(model), path)
    path.with_name("quanto_qmap.json").write_text(json.dumps(flux.quantization_map(model)))


def _load(meter: _Meter, library: str, build: _Build, path: Path) -> float:
    model = build()
    if library == "qrepack":
        return meter(lambda: load(model, path))
    torch.ops.quanto.unpack(torch.zeros(1, 1, dtype=torch.uint8), 4)  # Compiles outside the measurement.
    return meter(lambda: quanto.requantize(model, load_file(path), flux.quantization_map(model), torch.device("cpu")))


def _save(build: _Build, path: Path, shard_bytes: int) -> float:
    load(model := build(), path)
    return peak_resident_bytes(lambda: save(model, path.parent / "saved", max_shard_size=shard_bytes))


def _memory(folder: Path, scale: float) -> Iterator[Row]:
    build = partial(flux.skeleton, scale)
    for name, libraries in (("model.pt", ["qrepack"]), ("model.safetensors", ["qrepack", "quanto"])):
        in_new_process(_write, build, path := folder / name)
        size = path.stat().st_size
        for library in libraries:
            peak = in_new_process(_load, peak_resident_bytes, library, build, path)
            yield size_beside(f"peak RSS growth, {library} loading {name}", peak, "checkpoint", size)
    allocated = in_new_process(_load, peak_allocated_bytes, "qrepack", build, path)
    yield size_beside("memory allocated during the load", allocated, "checkpoint", size)
    peak = in_new_process(_save, build, path, size // _SHARDS)
    yield size_beside("peak RSS growth, save", peak, "one shard", size // _SHARDS)


def _growth(folder: Path, repeats: int) -> Row:
    steps = {}
    for count in _LAYER_COUNTS:
        build, path = partial(_small_layers, count), folder / str(count) / "model.safetensors"
        path.parent.mkdir()
        _write(build, path)
        steps[count] = partial(in_new_process, _load, seconds_of, "qrepack", build, path)
    times, (few, many) = medians(steps, repeats), _LAYER_COUNTS
    return time_beside(f"load, per layer of {many:,}", times[many] / many, f"per layer of {few}", times[few] / few)


def run(options: Options) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        if sys.platform == "linux":
            yield from _memory(Path(folder), options.scale)
        yield _growth(Path(folder), options.repeats)
