"""Loading one FLUX-shaped file from the page cache, with qrepack and its peers, each time in a new process.

mmgp and fastsafetensors are optional: `pip install '.[peers]'`.
"""

import shutil
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch

import qrepack
from qrepack._bench import presets, steps
from qrepack._bench.measure import Settings, measure
from qrepack._bench.rows import Row, faster_than, time_beside
from qrepack._bench.steps import Prepared, Step, Task
from qrepack._bench.stock import compile_unpacking
from qrepack._bench.subject import Subject

from . import Options, memory

_TIME_LIMIT = 30


def _mmgp(task: Task) -> Prepared:
    from mmgp import offload

    compile_unpacking(task.device)
    model = task.subject.skeleton()
    return lambda: offload.load_model_data(model, str(task.subject.files[0]), verboseLevel=0), model


def _fastsafetensors(task: Task) -> Prepared:
    """Loads tensors only, and no model. They live in the loader's own buffer."""
    from fastsafetensors import fastsafe_open

    state, opened = {}, []

    def read() -> None:
        opened.append(file := fastsafe_open(str(task.subject.files[0]), device="cpu", nogds=True))
        state.update({key: file.get_tensor(key) for key in file.keys()})  # noqa: SIM118

    return read, state


def _beside_the_floor(
    what: str, subject: Subject, ours: Step, state: Callable[..., Prepared], settings: Settings
) -> Row:
    contenders = {"floor": partial(state, steps.load_floor), "qrepack": partial(state, ours)}
    results = measure(subject, "load", contenders, settings)
    return time_beside(what, results["qrepack"].median, "load_file + clone", results["floor"].median)


def _rows(qtype: str, scale: float, repeats: int, folder: Path) -> Iterator[Row]:
    subject = presets.generate("flux", scale, qtype, folder, shard_bytes=2**62)
    shutil.copy(folder / "quanto_qmap.json", folder / f"{subject.files[0].stem}_map.json")  # mmgp's name for it.
    peers = {name: step for name, step in (("mmgp", _mmgp), ("fastsafetensors", _fastsafetensors)) if find_spec(name)}
    requantize = partial(steps.load_quanto, requantize=qrepack.requantize)
    contenders = {**steps.STEPS["load"], "requantize": requantize, **peers}
    settings = Settings(torch.device("cpu"), repeats, _TIME_LIMIT, True, folder)
    results = measure(subject, "load", {name: partial(memory.at_hand, s) for name, s in contenders.items()}, settings)
    size = f"{qtype}, {subject.nbytes / 1e9:.2f} GB"
    for ours, what, others in (
        ("qrepack", "load", ["quanto", *peers]),
        ("requantize", "load_file + requantize", ["quanto"]),
    ):
        seconds = results[ours].median
        yield time_beside(f"{what}, {size}", seconds, "load_file + clone", results["floor"].median)
        for name in others:
            if failure := results[name].failure:
                yield Row(f"{what}, {size}", "", f"{name}: {failure}", "")
            else:
                yield faster_than(f"{what}, {size}", seconds, name, results[name].median)
    shares = ", ".join(f"{phase} {share:.0%}" for phase, share in results["qrepack"].phases.items())
    yield Row(f"that load's time: {shares}", "", "", "")
    yield _beside_the_floor(f"load, idle memory, {size}", subject, steps.load_qrepack, memory.idle, settings)
    yield _beside_the_floor(f"requantize, reused memory, {size}", subject, requantize, memory.reused, settings)


def run(options: Options) -> Iterator[Row]:
    """qint8 gets half as many blocks, and so as many bytes."""
    for qtype, share in (("qint4", options.scale), ("qint8", options.scale / 2)):
        with tempfile.TemporaryDirectory() as folder:
            yield from _rows(qtype, share, options.repeats, Path(folder))
