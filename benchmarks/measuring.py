"""Timing, memory and process isolation."""

import multiprocessing
import statistics
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch


class Row(NamedTuple):
    """One line of the results: `ratio` compares `value` with `baseline`."""

    what: str
    value: str
    baseline: str
    ratio: str


def duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"


def faster_than(what: str, seconds: float, peer: str, peer_seconds: float) -> Row:
    return Row(what, duration(seconds), f"{peer}: {duration(peer_seconds)}", f"{peer_seconds / seconds:,.1f}x faster")


def time_beside(what: str, seconds: float, floor: str, floor_seconds: float) -> Row:
    return Row(what, duration(seconds), f"{floor}: {duration(floor_seconds)}", f"{seconds / floor_seconds:.2f}x")


def size_beside(what: str, size: int, floor: str, floor_size: int) -> Row:
    return Row(what, f"{size / 1e6:,.0f} MB", f"{floor}: {floor_size / 1e6:,.0f} MB", f"{size / floor_size:.3f}x")


def print_table(rows: list[Row]) -> None:
    rows = [Row("what", "qrepack", "beside", "ratio"), Row(*["---"] * 4), *rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("|", " | ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)), "|")


def seconds_of(step: Callable[[], Any]) -> float:
    started = time.perf_counter()
    result = step()  # Freeing it is not part of the step.
    elapsed = time.perf_counter() - started
    del result
    return elapsed


def seconds_on(device: torch.device, step: Callable[[], Any]) -> float:
    """Until the device has finished it."""

    def finished() -> Any:
        result = step()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return result

    return seconds_of(finished)


def medians(steps: Mapping[Any, Callable[[], float]], repeats: int) -> dict[Any, float]:
    """The steps take turns, so that a slow moment of the machine hits them all."""
    samples = [[step() for step in steps.values()] for _ in range(repeats)]
    return dict(zip(steps, map(statistics.median, zip(*samples, strict=True)), strict=True))


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def _status_bytes(field: str) -> int:
    return int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0]) * 1024


def _anonymous_bytes() -> int:
    return _status_bytes("RssAnon")


def peak_resident_bytes(step: Callable[[], Any]) -> int:
    """The growth of the resident memory, mapped files included, as the kernel records it. Linux only."""
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = _status_bytes("VmRSS")
    step()
    return _status_bytes("VmHWM") - before


def peak_allocated_bytes(step: Callable[[], Any]) -> int:
    """The growth of the resident memory that no file backs, sampled every millisecond. Linux only."""
    samples, done = [_anonymous_bytes()], threading.Event()

    def sample() -> None:
        while not done.wait(0.001):
            samples.append(_anonymous_bytes())

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        result = step()
        samples.append(_anonymous_bytes())
        del result
    finally:
        done.set()
        sampler.join()
    return max(samples) - samples[0]
