"""Loading a FLUX-shaped checkpoint from the page cache, each time in a new process."""

import json
import mmap
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from optimum import quanto
from safetensors.torch import load_file, save_file

from qrepack import load, requantize

from . import flux
from .measuring import (
    Row,
    faster_than,
    in_new_process,
    medians,
    peak_allocated_bytes,
    seconds_of,
    size_beside,
    time_beside,
)


def _write_checkpoint(path: Path, scale: float) -> None:
    save_file(flux.random_checkpoint(flux.skeleton(scale)), path)
    path.with_name("quanto_qmap.json").write_text(json.dumps(flux.quantization_map(flux.skeleton(scale))))


def _touch_free_memory(size: int) -> None:
    """A virtual machine may have handed its free pages to the host, and then a first touch costs several times more."""
    if hasattr(mmap, "MAP_POPULATE"):
        mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE).close()


def _measure(
    meter: Callable[[Callable[[], Any]], float], loader: str, path: Path, scale: float, touched: bool
) -> float:
    model = flux.skeleton(scale)
    quantization_map = flux.quantization_map(model)
    if loader == "quanto":
        torch.ops.quanto.unpack(torch.zeros(1, 1, dtype=torch.uint8), 4)  # Compiles outside the measurement.
    if touched:
        _touch_free_memory(path.stat().st_size * 5 // 4)
    if loader == "clone":
        return meter(lambda: {key: tensor.clone() for key, tensor in load_file(path).items()})
    if loader == "load":
        return meter(lambda: load(model, path))
    if loader == "qrepack":
        return meter(lambda: requantize(model, load_file(path), quantization_map, "cpu"))
    return meter(lambda: quanto.requantize(model, load_file(path), quantization_map, torch.device("cpu")))


def run(scale: float, repeats: int) -> list[Row]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "flux.safetensors")
        in_new_process(_write_checkpoint, path, scale)
        size = path.stat().st_size
        rows = []
        for touched in (True, False):
            steps = {
                loader: partial(in_new_process, _measure, seconds_of, loader, path, scale, touched)
                for loader in ("clone", "qrepack", "load", "quanto")
            }
            times = medians(steps, repeats)
            what = f"load_file + requantize, {size / 1e9:.2f} GB, {'touched' if touched else 'idle'} memory"
            rows.append(faster_than(what, times["qrepack"], "quanto", times["quanto"]))
            rows.append(time_beside(what, times["qrepack"], "load_file + clone", times["clone"]))
            what = what.replace("load_file + requantize", "qrepack.load")
            rows.append(time_beside(what, times["load"], "load_file + clone", times["clone"]))
        if sys.platform == "linux":
            allocated = in_new_process(_measure, peak_allocated_bytes, "qrepack", path, scale, False)
            rows.append(size_beside("memory allocated during the load", allocated, "checkpoint", size))
    return rows
