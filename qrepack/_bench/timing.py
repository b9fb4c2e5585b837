"""Times functions: in turns, and in processes of their own."""

import ctypes
import multiprocessing
import platform
import statistics
import sys
import threading
import time
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from typing import TypeVar, cast

import torch
from tqdm import tqdm

from .._runtime.devices import CPU

_T = TypeVar("_T")


def seconds_of(step: Callable[[], object], device: torch.device = CPU) -> float:
    """Times one call, until `device` has finished it. Freeing its result is not counted."""
    synchronize = torch.get_device_module(device).synchronize if device != CPU else lambda: None
    synchronize()
    started = time.perf_counter()
    _result = step()
    synchronize()
    return time.perf_counter() - started


def medians(steps: Mapping[_T, Callable[[], float]], repeats: int) -> dict[_T, float]:
    """Returns the median of each step's results. They take turns, so that a slow moment of the machine hits all."""
    samples = [[step() for step in steps.values()] for _ in range(repeats)]
    return dict(zip(steps, map(statistics.median, zip(*samples, strict=True)), strict=True))


def _send_result(pipe: Connection, function: Callable[..., object], *arguments: object) -> None:
    tqdm.set_lock(threading.RLock())  # Its own lock is a semaphore, which a killed process would leak.
    pipe.send(function(*arguments))


def in_new_process(function: Callable[..., _T], *arguments: object) -> _T:
    """Calls a function in a new process. If that dies, the `ChildProcessError` has its exit status as `errno`."""
    # A fork of a server that has only imported the libraries is as fresh as a new process, and starts at once.
    # Where there is a GPU, importing quanto starts CUDA, which a fork cannot use.
    can_fork = sys.platform == "linux" and not torch.cuda.is_available()
    context = multiprocessing.get_context("forkserver" if can_fork else "spawn")
    context.set_forkserver_preload([f"{__package__}.trials"])
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_send_result, args=(sender, function, *arguments))  # type: ignore[attr-defined]
    process.start()
    sender.close()
    try:
        return cast(_T, receiver.recv())
    except EOFError:
        process.join()
        raise ChildProcessError(process.exitcode, f"its process ended with status {process.exitcode}") from None
    finally:
        process.join(1)  # After Ctrl-C, it may still have to give up quanto's build lock.
        process.kill()
        process.join()


def keep_freed_memory() -> None:
    """Stops glibc from handing freed pages back, since faulting them in again would swamp whichever step is next."""
    if platform.libc_ver()[0] == "glibc":
        mallopt, trim_threshold, mmap_max = ctypes.CDLL(None).mallopt, -1, -4
        mallopt(trim_threshold, 2**31 - 1)
        mallopt(mmap_max, 0)
