"""Timing, memory and process isolation."""

import ctypes
import multiprocessing
import platform
import statistics
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import torch

from qrepack._bench.meters import peak_memory, status_bytes
from qrepack._bench.report import duration


class Row(NamedTuple):
    """One line of the results: `ratio` compares `value` with `baseline`."""

    what: str
    value: str
    baseline: str
    ratio: str


def faster_than(what: str, seconds: float, peer: str, peer_seconds: float) -> Row:
    ratio = (
        f"{peer_seconds / seconds:,.1f}x faster"
        if seconds <= peer_seconds
        else f"{seconds / peer_seconds:,.1f}x SLOWER"
    )
    return Row(what, duration(seconds), f"{peer}: {duration(peer_seconds)}", ratio)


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


def keep_freed_memory() -> None:
    """Otherwise glibc hands pages back at times, and faulting them in again swamps whichever step comes next."""
    if platform.libc_ver()[0] == "glibc":
        mallopt, trim_threshold, mmap_max = ctypes.CDLL(None).mallopt, -1, -4
        mallopt(trim_threshold, 2**31 - 1)
        mallopt(mmap_max, 0)


def peak_resident_bytes(step: Callable[[], Any]) -> int:
    """The growth of the resident memory, mapped files included. Linux only."""
    with peak_memory(torch.device("cpu")) as growth:
        step()
    return growth["host"]


def peak_allocated_bytes(step: Callable[[], Any]) -> int:
    """The growth of the resident memory that no file backs, sampled every millisecond. Linux only."""
    samples, done = [status_bytes("RssAnon")], threading.Event()

    def sample() -> None:
        while not done.wait(0.001):
            samples.append(status_bytes("RssAnon"))

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        result = step()
        samples.append(status_bytes("RssAnon"))
        del result
    finally:
        done.set()
        sampler.join()
    return max(samples) - samples[0]
