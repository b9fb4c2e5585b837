"""Loading one FLUX-shaped file from the page cache, with qrepack and its peers, each time in a new process.

mmgp and fastsafetensors are optional: `pip install '.[peers]'`.
"""

import mmap
import shutil
import tempfile
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

import qrepack
from qrepack._bench import presets, steps
from qrepack._bench.measure import Settings, measure
from qrepack._bench.steps import Step, Task
from qrepack._bench.stock import compile_unpacking

from .measuring import Row, faster_than, time_beside

_TIME_LIMIT = 300


def _requantize(task: Task) -> Iterator[Any]:
    model, subject, requantize = task.subject.skeleton(), task.subject, qrepack.requantize
    yield lambda: requantize(model, load_file(subject.files[0]), subject.quantization_map(), task.device)
    yield model


def _mmgp(task: Task) -> Iterator[Any]:
    from mmgp import offload

    compile_unpacking(task.device)
    model = task.subject.skeleton()
    yield lambda: offload.load_model_data(model, str(task.subject.files[0]), verboseLevel=0)
    yield model


def _fastsafetensors(task: Task) -> Iterator[Any]:
    """Tensors only, and no model. They live in the loader's own buffer."""
    from fastsafetensors import fastsafe_open

    state, opened = {}, []

    def read() -> None:
        opened.append(file := fastsafe_open(str(task.subject.files[0]), device="cpu", nogds=True))
        state.update({key: file.get_tensor(key) for key in file.keys()})  # noqa: SIM118

    yield read
    yield state


def _in_touched_memory(step: Step, task: Task) -> Iterator[Any]:
    """A virtual machine may have handed its free pages to the host, and then a first touch costs several times more."""
    stages = step(task)
    timed = next(stages)
    if hasattr(mmap, "MAP_POPULATE"):
        mmap.mmap(-1, task.subject.nbytes * 5 // 4, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE).close()
    yield timed
    yield from stages


def _rows(qtype: str, scale: float, repeats: int, folder: Path) -> Iterator[Row]:
    subject = presets.generate("flux", scale, qtype, folder, shard_bytes=2**62)
    shutil.copy(folder / "quanto_qmap.json", folder / f"{subject.files[0].stem}_map.json")  # mmgp's name for it.
    peers = {name: step for name, step in (("mmgp", _mmgp), ("fastsafetensors", _fastsafetensors)) if find_spec(name)}
    contenders = {**steps.STEPS["load"], "requantize": _requantize, **peers}
    touched = {name: partial(_in_touched_memory, step) for name, step in contenders.items()}
    report = measure(subject, {"load": touched}, Settings(torch.device("cpu"), repeats, _TIME_LIMIT, True, folder))
    results = {result["contender"]: result for result in report["results"]}
    size = f"{qtype}, {subject.nbytes / 1e9:.2f} GB"
    for ours, what, others in (
        ("qrepack", "load", ["quanto", *peers]),
        ("requantize", "load_file + requantize", ["quanto"]),
    ):
        seconds = results[ours]["median"]
        yield time_beside(f"{what}, {size}", seconds, "load_file + clone", results["floor"]["median"])
        for name in others:
            if failure := results[name]["failure"]:
                yield Row(f"{what}, {size}", "", f"{name}: {failure}", "")
            else:
                yield faster_than(f"{what}, {size}", seconds, name, results[name]["median"])


def run(scale: float, repeats: int) -> list[Row]:
    """qint8 gets half as many blocks, and so as many bytes."""
    rows = []
    for qtype, share in (("qint4", scale), ("qint8", scale / 2)):
        with tempfile.TemporaryDirectory() as folder:
            rows += _rows(qtype, share, repeats, Path(folder))
    return rows
