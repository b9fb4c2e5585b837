"""Runs one step once, in a process of its own, under a time limit."""

import gc
import multiprocessing
import os
import sys
import time
import warnings
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .._core.devices import CPU, describe
from .._errors import QRepackError, QRepackWarning
from .meters import checksums_of, peak_memory, phases_of, sample_outputs
from .steps import Step, Task
from .stock import compile_unpacking


@dataclass
class Trial:
    seconds: float | None = None
    failure: str | None = None  # Such as "over 30 s".
    peak_bytes: dict[str, int] = field(default_factory=dict)
    phases: dict[str, float] = field(default_factory=dict)
    checksums: dict[str, int] | None = None
    outputs: list[list[float]] | None = None


def set_page_cache(files: list[Path], is_warm: bool) -> None:
    for path in files:
        with path.open("rb", buffering=0) as file:
            if is_warm:
                chunk = bytearray(16 << 20)
                while file.readinto(chunk):
                    pass
            elif sys.platform == "linux":
                with suppress(OSError):
                    os.fsync(file.fileno())  # Only clean pages can be dropped.
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            else:
                raise QRepackError("Only on Linux can a file be dropped from the page cache. Use --cache warm.")


def _finish(device: torch.device) -> None:
    if device != CPU:
        torch.get_device_module(device).synchronize()


def _measure(pipe: Any, step: Step, contender: str, task: Task, check: bool) -> None:
    with suppress(OSError):  # If memory runs out, Linux then ends this process and no other.
        Path("/proc/self/oom_score_adj").write_text("1000")
    warnings.simplefilter("ignore", QRepackWarning)
    sys.stderr = open(os.devnull, "w")  # noqa: SIM115  No bar of a load may cross the benchmark's own.
    try:
        with torch.no_grad():
            if contender == "quanto":
                compile_unpacking(task.device)
            if task.device != CPU:
                describe(task.device)  # Starts the device, for everyone.
            stages = step(task)
            timed = next(stages)
            gc.collect()
            _finish(task.device)
            pipe.send(None)
            with peak_memory(task.device) as peak, phases_of(contender) as phases:
                started = time.perf_counter()
                timed()
                _finish(task.device)
                trial = Trial(time.perf_counter() - started)
            pipe.send(None)
            trial.peak_bytes, trial.phases = peak, dict(phases)
            if check:
                trial.checksums = checksums_of(result := next(stages))
                trial.outputs = sample_outputs(result) if isinstance(result, nn.Module) else None
    except Exception as error:
        trial = Trial(failure=f"failed: {type(error).__name__}: {' '.join(str(error).split()):.200}")
    pipe.send(trial)


def _context() -> Any:
    """A fork of a server that has only imported the libraries is as fresh as a new process, and starts at once."""
    if sys.platform != "linux":
        return multiprocessing.get_context("spawn")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    return context


def run_trial(step: Step, contender: str, task: Task, check: bool, time_limit: float | None) -> Trial:
    context = _context()
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_measure, args=(sender, step, contender, task, check), daemon=True)
    process.start()
    sender.close()
    try:
        for limit in (None, time_limit, None):  # For the start of the timed part, its end, and the result.
            if not receiver.poll(limit):
                return Trial(failure=f"over {limit:g} s")
            if (trial := receiver.recv()) is not None:
                break
        assert isinstance(trial, Trial)
        return trial
    except EOFError:
        process.join()
        return Trial(failure=f"failed: its process ended with status {process.exitcode}, perhaps out of memory")
    finally:
        process.kill()
        process.join()
        receiver.close()
