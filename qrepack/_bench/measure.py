"""Runs the trials in turns, checks that their results agree, and sums them up."""

import platform
import statistics
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from .._errors import QRepackError
from .._tensor.stored import BYTE_CODES
from .steps import Step, Task
from .subject import Subject
from .trials import Trial, run_trial, set_page_cache

_ROUNDING = 0.02  # Of a layer's outputs. quanto changes bits of the shifts whenever they pass through TinyGemm.


@dataclass(frozen=True)
class Settings:
    device: torch.device
    repeats: int
    time_limit: float
    is_warm: bool
    folder: Path


def measure(subject: Subject, steps: Mapping[str, Mapping[str, Step]], settings: Settings) -> dict[str, Any]:
    trials: dict[tuple[str, str], list[Trial]] = {(name, who): [] for name, group in steps.items() for who in group}
    rounds = [(name, who) for name, group in steps.items() for _ in range(settings.repeats) for who in group]
    for name, who in (bar := tqdm(rounds, unit="run", leave=False, disable=not sys.stderr.isatty())):
        earlier, limit = trials[name, who], None if who in ("floor", "qrepack") else settings.time_limit
        spent = sum(trial.seconds or 0 for trial in earlier)
        if any(trial.failure for trial in earlier) or (limit is not None and spent > limit):
            continue
        bar.set_description(f"{name}, {who}")
        set_page_cache(subject.files, settings.is_warm or name != "load")
        with tempfile.TemporaryDirectory(dir=settings.folder) as folder:
            earlier.append(
                run_trial(steps[name][who], who, Task(subject, settings.device, Path(folder)), not earlier, limit)
            )
        if limit is None and earlier[-1].failure:
            raise QRepackError(f"The {name} step of {who} {earlier[-1].failure}")
    return {
        "subject": subject.name,
        "bytes": subject.nbytes,
        "layers": len(subject.layers),
        "guessed_shapes": subject.guessed_shapes,
        "device": str(settings.device),
        "hardware": hardware(settings.device),
        "cache": "warm" if settings.is_warm else "cold",
        "versions": {name: version(name) for name in ("torch", "optimum-quanto", "safetensors")},
        "agreement": _agreement({key: found[0] for key, found in trials.items()}),
        "results": [_summary(name, who, found, subject.nbytes) for (name, who), found in trials.items()],
    }


def hardware(device: torch.device) -> str:
    name = platform.processor() or platform.machine()
    if (info := Path("/proc/cpuinfo")).exists():
        name = info.read_text().partition("model name")[2].partition("\n")[0].strip(" \t:") or name
    cpu = f"{name} ({torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads)"
    return f"{torch.cuda.get_device_name(device)}, {cpu}" if device.type == "cuda" else cpu


def _agreement(trials: dict[tuple[str, str], Trial]) -> str:
    """qrepack must keep every tensor of the file. The others must keep its codes, and compute about the same."""
    for (name, who), trial in trials.items():
        expected, found = trials[name, "floor"].checksums or {}, trial.checksums
        for key in expected if found is not None else ():
            if (
                found is not None
                and found.get(key) != expected[key]
                and (who in ("qrepack", "requantize") or key.endswith(BYTE_CODES))
            ):
                raise QRepackError(f"After {who}'s {name}, {key} differs from the checkpoint's. Please report this.")
    verdict = "Every tensor of qrepack's results has the checkpoint's bits."
    ours, theirs = (trials.get(("load", who), Trial()).outputs for who in ("qrepack", "quanto"))
    if not ours or not theirs:
        return verdict
    if ours == theirs:
        return f"{verdict} Loaded by quanto, the sampled layers give bit-identical outputs."
    for first, second in zip(map(torch.tensor, ours), map(torch.tensor, theirs), strict=True):
        if not (first - second).norm() <= _ROUNDING * second.norm():
            raise QRepackError("A layer's outputs differ between quanto and qrepack. Please report this.")
    return f"{verdict} Loaded by quanto, the sampled layers give outputs within {_ROUNDING:.0%}."


def _summary(name: str, who: str, trials: list[Trial], nbytes: int) -> dict[str, Any]:
    summary: dict[str, Any] = {"step": name, "contender": who, "failure": trials[-1].failure}
    if trials[-1].failure:
        return summary
    seconds = [trial.seconds or 0 for trial in trials]
    median, typical = statistics.median(seconds), trials[seconds.index(statistics.median_low(seconds))]
    summary |= {"seconds": seconds, "median": median, "spread": (max(seconds) - min(seconds)) / median}
    summary |= {"gb_per_s": nbytes / median / 1e9, "peak_bytes": typical.peak_bytes}
    if name == "load" and typical.phases and typical.seconds:
        phases = typical.phases | {"the rest": typical.seconds - sum(typical.phases.values())}
        summary["phases"] = {phase: part / typical.seconds for phase, part in phases.items()}
    return summary
