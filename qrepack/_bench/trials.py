"""Runs one step once, in a process of its own, under a time limit."""

import gc
import os
import shutil
import sys
import threading
import warnings
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import nn

from .._errors import QRepackError, QRepackWarning
from .._matmul.preference import use_matmul
from .._runtime.devices import CPU
from .._weight.capabilities import describe
from .meters import checksums_of, peak_memory, phases_of, sample_outputs
from .steps import Step, Task, read_files
from .stock import compile_unpacking
from .timing import in_new_process, seconds_of

_OUT_OF_TIME = 124  # This is the exit status of a process that ran into the time limit.


@dataclass
class Trial:
    seconds: float = 0
    failure: str | None = None  # Such as "over 30 s".
    peak_bytes: dict[str, int] = field(default_factory=dict)
    phases: dict[str, float] = field(default_factory=dict)
    checksums: dict[str, int] = field(default_factory=dict)
    outputs: list[list[float]] = field(default_factory=list)


def set_page_cache(files: list[Path], is_warm: bool) -> None:
    """Reads the files into the page cache, or drops them from it."""
    for path in files:
        with path.open("rb") as file, open(os.devnull, "wb") as nowhere:
            if is_warm:
                shutil.copyfileobj(file, nowhere, 16 << 20)
            elif sys.platform == "linux":
                with suppress(OSError):
                    os.fsync(file.fileno())  # Only clean pages can be dropped.
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            else:
                raise QRepackError("Only on Linux can a file be dropped from the page cache. Use --cache warm.")


@torch.no_grad()
def _measure(step: Step, contender: str, task: Task, check: bool, time_limit: float | None) -> Trial:
    with suppress(OSError):  # If memory runs out, Linux then ends this process and no other.
        Path("/proc/self/oom_score_adj").write_text("1000")
    warnings.simplefilter("ignore", QRepackWarning)
    sys.stderr = open(os.devnull, "w")  # noqa: SIM115  This hides the progress bars of the loads.
    try:
        if contender == "quanto":
            compile_unpacking(task.device, task.subject.qtypes())
        if task.device != CPU:
            describe(task.device)  # This initialises the device, so that no contender's time includes that.
        timed, result = step(task)
        gc.collect()
        (watchdog := threading.Timer(time_limit or threading.TIMEOUT_MAX, os._exit, [_OUT_OF_TIME])).start()
        with peak_memory(task.device) as peak, phases_of(contender if task.step == "load" else None) as phases:
            seconds = seconds_of(timed, task.device)
        watchdog.cancel()
        trial = Trial(seconds, None, peak, task.phases | phases)
        if check:
            result = read_files(sorted(result.glob("*.safetensors"))) if isinstance(result, Path) else result
            trial.checksums = checksums_of(result)
            with use_matmul("quanto"):  # Only then are the outputs meant to have quanto's bits.
                trial.outputs = sample_outputs(result) if isinstance(result, nn.Module) else []
        return trial
    except Exception as error:
        return Trial(failure=f"failed: {type(error).__name__}: {' '.join(str(error).split()):.200}")


def run_trial(step: Step, contender: str, task: Task, check: bool, time_limit: float | None) -> Trial:
    """Times a step. With `check`, the trial also holds the evidence that its result is right."""
    try:
        return in_new_process(_measure, step, contender, task, check, time_limit)
    except ChildProcessError as error:
        died = f"failed: {error.strerror}, perhaps out of memory"
        return Trial(failure=f"over {time_limit:g} s" if error.errno == _OUT_OF_TIME else died)
