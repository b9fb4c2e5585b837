"""Measures a step from inside its process: its memory, where its time goes, and whether its result is right."""

import threading
import time
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from .._files.stored_tensors import StoredTensors
from .._formats.quanto import spelled
from .._runtime import memory, native
from .._runtime.transfer import StagedUpload, Transfer
from .._save.state import state_of
from . import steps
from .stock import LOAD_PHASES

_PHASES = {
    "qrepack": [
        (StoredTensors, "__init__", "reading"),
        (StoredTensors, "take", "reading"),
        (native.lib, "prefault", "mapping new memory"),
        (native.lib, "read_batch", "reading and repacking in one pass"),
        (native.lib, "repack", "repacking"),
        (native.lib, "convert_scales", "repacking"),
        (memory, "copy_to", "copying"),
        (Transfer, "send", "copying"),
        (StagedUpload, "send", "copying"),
        (StagedUpload, "finish", "copying"),
    ],
    "quanto": [(steps, "read_files", "reading"), *LOAD_PHASES],
}
_SAMPLED_LAYERS = 8


@contextmanager
def phases_of(contender: str | None) -> Iterator[dict[str, float]]:
    """Adds up the seconds spent in each phase of a load. A call inside another counts only for its own phase."""
    seconds: dict[str, float] = defaultdict(float)
    open_calls: list[str] = []

    def timed(function: Callable[..., object], phase: str) -> Callable[..., Any]:
        def run(*args: object, **kwargs: object) -> object:
            # Another thread's work is not timed. It shows in the phase in which the main thread waits for it.
            if threading.current_thread() is not threading.main_thread():
                return function(*args, **kwargs)
            open_calls.append(phase)
            started = time.perf_counter()
            try:
                return function(*args, **kwargs)
            finally:
                seconds[open_calls.pop()] += (elapsed := time.perf_counter() - started)
                if open_calls:
                    seconds[open_calls[-1]] -= elapsed

        return run

    with ExitStack() as stack:
        for owner, name, phase in _PHASES.get(contender or "", ()):
            stack.enter_context(patch.object(owner, name, timed(getattr(owner, name), phase)))
        yield seconds


def status_bytes(field: str) -> int:
    """Reads one of this process's memory figures, such as `VmRSS`. Linux only."""
    return int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0]) * 1024


@contextmanager
def peak_memory(device: torch.device) -> Iterator[dict[str, int]]:
    """Records how far memory grows: a CUDA device's, and on Linux the host's, mapped files included."""
    before: dict[str, int] = {}
    growth: dict[str, int] = {}
    with suppress(OSError, IndexError):
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        before["host"] = status_bytes("VmRSS")
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before["device"] = torch.cuda.memory_allocated(device)
    yield growth
    for place, start in before.items():
        peak = status_bytes("VmHWM") if place == "host" else torch.cuda.max_memory_allocated(device)
        growth[place] = max(0, peak - start)


def peak_resident_bytes(step: Callable[[], object]) -> int:
    """Returns how far a step grows the resident memory, mapped files included. Linux only."""
    with peak_memory(torch.device("cpu")) as growth:
        step()
    return growth["host"]


def peak_allocated_bytes(step: Callable[[], object]) -> int:
    """Returns how far a step grows the resident memory that no file backs, sampled every millisecond. Linux only."""
    before = peak = status_bytes("RssAnon")
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(step)
        while wait([running], 0.001).not_done:
            peak = max(peak, status_bytes("RssAnon"))
    running.result()
    return max(peak, status_bytes("RssAnon")) - before


def _checksum(tensor: Tensor) -> int:
    return zlib.crc32(native.as_bytes(tensor.cpu()).numpy().data)


def checksums_of(result: nn.Module | dict[str, Tensor]) -> dict[str, int]:
    if not isinstance(result, nn.Module):
        return {key: _checksum(tensor) for key, tensor in result.items()}
    return {key: _checksum(tensor.read()) for key, tensor in spelled(state_of(result).entries).items()}


def sample_outputs(model: nn.Module) -> list[list[float]]:
    """Runs a few layers on a fixed input. The bias is left out, since quanto's Marlin drops it."""
    layers, outputs = steps.linears(model), []
    for layer in layers[:: max(1, len(layers) // _SAMPLED_LAYERS)]:
        weight = layer.weight
        inputs = torch.linspace(-1, 1, layer.in_features)[None].to(weight.dtype).to(weight.device)
        outputs.append(nn.functional.linear(inputs, weight).flatten().float().tolist())
    return outputs
