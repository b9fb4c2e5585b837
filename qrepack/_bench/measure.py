"""Runs each step's contenders in turns, checks that their results agree, and sums them up.

The contenders are qrepack, its peers such as quanto, and the floor, which is the plain read, copy or dense layer that
the others are compared with.
"""

import statistics
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from tqdm import tqdm

from .._errors import QRepackError
from .._formats.quanto_keys import is_codes
from .steps import Step, Task
from .subject import Subject
from .trials import Trial, run_trial, set_page_cache

_NOISE = 0.25
# A layer's outputs may differ by this share of their norm. The matmuls round differently, and quanto changes bits of
# the shifts whenever they pass through TinyGemm.
_ROUNDING = 0.02


class Settings(NamedTuple):
    device: torch.device
    repeats: int
    time_limit: float
    is_warm: bool
    folder: Path


class Result(NamedTuple):
    """One contender's figures at one step. They mean nothing after a failure."""

    step: str
    contender: str
    failure: str | None
    seconds: list[float]
    seconds_less_matmuls: list[float]
    peak_bytes: dict[str, int]
    phases: dict[str, float]  # This has each phase's share of the time.
    agreement: str | None  # A sentence on how quanto's result compares with qrepack's.
    nbytes: int  # This is the size of the checkpoint.

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    @property
    def stopped_after(self) -> float:
        """The time limit that it ran into, or 0."""
        return float(self.failure.split()[1]) if self.failure and self.failure.startswith("over ") else 0

    @property
    def spread(self) -> float:
        return (max(self.seconds) - min(self.seconds)) / self.median

    @property
    def is_noisy(self) -> bool:
        """Whether the middle half of the runs lies far apart. Unlike the spread, that does not grow with more runs."""
        quartiles = statistics.quantiles(self.seconds, method="inclusive") if len(self.seconds) > 1 else [0.0]
        return quartiles[-1] - quartiles[0] > _NOISE * self.median


def measure(subject: Subject, step: str, contenders: Mapping[str, Step], settings: Settings) -> dict[str, Result]:
    """Returns each contender's result. Peers may fail or run out of time, but the floor and qrepack may not."""
    trials: dict[str, list[Trial]] = {name: [] for name in contenders}
    for name, earlier in tqdm([*trials.items()] * settings.repeats, step, unit="run", leave=False, disable=None):
        limit = None if name in ("floor", "qrepack") else settings.time_limit
        with_another = sum(trial.seconds for trial in [*earlier, *earlier[-1:]])
        if any(trial.failure for trial in earlier) or (limit and with_another > limit):
            continue
        set_page_cache(subject.files, settings.is_warm or step not in ("load", "quantize"))
        with tempfile.TemporaryDirectory(dir=settings.folder) as folder:
            task = Task(subject, settings.device, Path(folder), step)
            earlier.append(run_trial(contenders[name], name, task, not earlier, limit))
        if earlier[-1].failure and not limit:
            raise QRepackError(f"The {step} step of {name} {earlier[-1].failure}")
    # After the step, qrepack must have the file's bits in every tensor that it did not quantize. Its peers must have
    # them only in the codes.
    kept = trials["floor"][0].checksums.keys() - {f"{name}.weight" for name in subject.layers}
    for name, (first, *_) in trials.items():
        for key in () if first.failure else sorted(kept):
            is_kept = first.checksums.get(key) == trials["floor"][0].checksums[key]
            if not is_kept and (name in ("qrepack", "requantize") or is_codes(key)):
                raise QRepackError(f"After {name}'s {step}, {key} differs from the checkpoint's. Please report this.")
    return {name: _summary(subject, step, name, found, trials["qrepack"][0]) for name, found in trials.items()}


def _compare_outputs(ours: Trial, theirs: Trial) -> str:
    for first, second in zip(map(torch.tensor, ours.outputs), map(torch.tensor, theirs.outputs), strict=True):
        if not (first - second).norm() <= _ROUNDING * second.norm():
            raise QRepackError("A layer's outputs differ between quanto and qrepack. Please report this.")
    match = "bit-identical outputs" if ours.outputs == theirs.outputs else f"outputs within {_ROUNDING:.0%}"
    return f"Loaded by quanto, the sampled layers give {match}."


def _compare_codes(ours: Trial, theirs: Trial) -> str:
    """Count the layers to which quanto and qrepack gave the same codes.

    A difference is no error, because quanto's float8 turns a row of zeros into NaN.
    """
    same = [theirs.checksums.get(key) == sum_ for key, sum_ in ours.checksums.items() if is_codes(key)]
    return f"Quantized by quanto, {sum(same)} of {len(same)} layers have qrepack's codes."


def _summary(subject: Subject, step: str, name: str, trials: list[Trial], ours: Trial) -> Result:
    if failure := trials[-1].failure:
        return Result(step, name, failure, [], [], {}, {}, None, subject.nbytes)
    seconds = [trial.seconds for trial in trials]
    typical = trials[seconds.index(statistics.median_low(seconds))]
    phases = {phase: part / typical.seconds for phase, part in typical.phases.items() if step == "load"}
    phases |= {"the rest": 1 - sum(phases.values())} if phases else {}
    compare = {"load": _compare_outputs, "quantize": _compare_codes}.get(step)
    agreement = compare(ours, trials[0]) if compare and name == "quanto" else None
    rest = [max(trial.seconds - trial.phases["matmuls"], 1e-6) for trial in trials if "matmuls" in trial.phases]
    return Result(step, name, None, seconds, rest, typical.peak_bytes, phases, agreement, subject.nbytes)
