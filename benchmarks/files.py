"""Mapped loads, loads from a cold page cache, checksums and saves: FLUX-shaped, each in a new process.

mmgp is optional: `pip install '.[peers]'`.
"""

import shutil
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import qrepack
from qrepack._bench import presets, steps
from qrepack._bench.measure import Settings, measure
from qrepack._bench.meters import peak_allocated_bytes
from qrepack._bench.rows import Row, faster_than, size_beside, time_beside
from qrepack._bench.steps import Prepared, Task
from qrepack._bench.subject import Subject
from qrepack._bench.timing import in_new_process, medians
from qrepack._bench.trials import run_trial, set_page_cache
from qrepack._runtime.devices import CPU

from . import Options, memory
from .load import _mmgp as load_mmgp

_TIME_LIMIT = 60
_CHUNK_BYTES = 16 << 20


def _load_mapped(task: Task) -> Prepared:
    model = task.subject.skeleton()
    return partial(qrepack.load, model, task.subject.entry, mmap=True), model


def _private_bytes(task: Task) -> int:
    return peak_allocated_bytes(_load_mapped(task)[0])


def _read_through(task: Task) -> Prepared:
    """Reads the files from start to end into one small buffer, and keeps nothing."""
    buffer = bytearray(_CHUNK_BYTES)

    def read() -> None:
        for path in task.subject.files:
            with path.open("rb", buffering=0) as file:
                while file.readinto(buffer):
                    pass

    return read, {}


def _read_whole(task: Task) -> Prepared:
    """Reads the files from start to end into new memory, as `Path.read_bytes` does."""
    return lambda: [path.read_bytes() for path in task.subject.files], {}


def _mapped_rows(subject: Subject, settings: Settings) -> Iterator[Row]:
    peers = {"quanto": steps.load_quanto} | ({"mmgp": load_mmgp} if find_spec("mmgp") else {})
    results = measure(subject, "load", {"floor": steps.load_floor, "qrepack": _load_mapped, **peers}, settings)
    what = f"load(mmap=True), qint8, {subject.nbytes / 1e9:.2f} GB"
    for name in peers:
        if failure := results[name].failure:
            yield Row(what, "", f"{name}: {failure}", "")
        else:
            yield faster_than(what, results["qrepack"].median, name, results[name].median)
    if sys.platform == "linux":
        private = in_new_process(_private_bytes, Task(subject, CPU, settings.folder))
        yield size_beside("private memory of that load", private, "checkpoint", subject.nbytes)


def _cold_rows(subject: Subject, settings: Settings, qtype: str) -> Iterator[Row]:
    floors = {"reading the file": _read_whole, "reading, keeping nothing": _read_through}
    contenders = {**floors, "mapping and cloning": steps.load_floor, "qrepack": steps.load_qrepack}

    def cold_seconds(name: str) -> float:
        set_page_cache(subject.files, is_warm=False)
        trial = run_trial(contenders[name], name, Task(subject, CPU, settings.folder), False, None)
        assert trial.failure is None, trial.failure
        return trial.seconds

    times = medians({name: partial(cold_seconds, name) for name in contenders}, settings.repeats)
    what, seconds = f"load, cold cache, {qtype}, {subject.nbytes / 1e9:.2f} GB", times.pop("qrepack")
    yield from (time_beside(what, seconds, name, floor) for name, floor in times.items())


def _load_saved(task: Task, folder: Path, checksums: bool) -> Prepared:
    model = task.subject.skeleton()
    return partial(qrepack.load, model, folder, checksums=checksums), model


def _save_copy(task: Task, folder: Path) -> None:
    load, model = steps.load_qrepack(task)
    load()
    qrepack.save(model, folder)


def _checksum_row(subject: Subject, settings: Settings, qtype: str) -> Row:
    """Only a file that qrepack has saved has checksums."""
    with tempfile.TemporaryDirectory() as folder:
        in_new_process(_save_copy, Task(subject, CPU, settings.folder), Path(folder))
        loads = {"floor": False, "qrepack": True}
        contenders = {
            name: partial(memory.at_hand, partial(_load_saved, folder=Path(folder), checksums=checksums))
            for name, checksums in loads.items()
        }
        results = measure(subject, "load", contenders, settings)
    what = f"load with checksums, {qtype}, {subject.nbytes / 1e9:.2f} GB"
    return time_beside(what, results["qrepack"].median, "checksums=False", results["floor"].median)


def _save_rows(subject: Subject, settings: Settings, qtype: str) -> Iterator[Row]:
    contenders = {name: partial(memory.at_hand, steps.STEPS["save"][name]) for name in ("floor", "qrepack")}
    results = measure(subject, "save", contenders, settings)
    what, ours = f"save, flushed, {qtype}, {subject.nbytes / 1e9:.2f} GB", results["qrepack"]
    yield time_beside(what, ours.median, "writing the tensors", results["floor"].median)
    if "host" in ours.peak_bytes:
        yield size_beside("peak RSS growth of that save", ours.peak_bytes["host"], "checkpoint", subject.nbytes)


def run(options: Options) -> Iterator[Row]:
    """qint8 gets half as many blocks, and so as many bytes."""
    for qtype, share in (("qint8", options.scale / 2), ("qint4", options.scale)):
        with tempfile.TemporaryDirectory() as name:
            subject = presets.generate("flux", share, qtype, folder := Path(name), shard_bytes=2**62)
            shutil.copy(folder / "quanto_qmap.json", folder / f"{subject.files[0].stem}_map.json")  # For mmgp.
            settings = Settings(CPU, options.repeats, _TIME_LIMIT, True, folder)
            if qtype == "qint8":
                yield from _mapped_rows(subject, settings)
            if sys.platform == "linux":
                yield from _cold_rows(subject, settings, qtype)
            yield _checksum_row(subject, settings, qtype)
            yield from _save_rows(subject, settings, qtype)
