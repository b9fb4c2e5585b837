"""`qrepack bench`."""

import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from optimum import quanto
from safetensors.torch import load_file, save_file
from torch import nn

import qrepack

from .subjects import Subject, choose_subject

_REPEATS = 3


def bench(subject: Subject | None = None) -> None:
    subject = subject or choose_subject()
    _prepare_quanto()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.safetensors")
        quantization_map = _quantize_and_save(subject, path)
        size = path.stat().st_size / 1e6
        print(f"Reloading {size:.0f} MB, {_REPEATS} times each, on {torch.get_num_threads()} threads ...", flush=True)
        copy_seconds, _ = _median_seconds(lambda _: {key: value.clone() for key, value in load_file(path).items()})
        quanto_load, quanto_model = _time_load(quanto.requantize, subject, path, quantization_map)
        qrepack_load, qrepack_model = _time_load(qrepack.requantize, subject, path, quantization_map)

        with torch.no_grad():
            if not torch.equal(subject.run(quanto_model), subject.run(qrepack_model)):
                raise qrepack.QRepackError("The outputs differ between quanto and qrepack. Please report this.")
        quanto_save, _ = _median_seconds(lambda _: quanto_model.state_dict(), repeats=1)
        qrepack_save, _ = _median_seconds(lambda _: qrepack_model.state_dict())

    print(f"\n{'':<24}{'quanto':>10}{'qrepack':>10}{'speed-up':>10}")
    for step, slow, fast in [
        ("load_file + requantize", quanto_load, qrepack_load),
        ("state_dict()", quanto_save, qrepack_save),
    ]:
        print(f"{step:<24}{slow:>8.3f} s{fast:>8.3f} s{slow / fast:>9.1f}x")
    print(f"\nReading the file and copying its tensors takes {copy_seconds:.3f} s.")
    print("The outputs are bit-identical.")
    if subject.say:
        print(subject.say(qrepack_model))


def _prepare_quanto() -> None:
    """quanto compiles its unpacking code on first use, which is no part of a load's time."""
    if shutil.which("ninja") is None:  # It is installed with quanto, but not on the PATH of an inactive environment.
        import ninja

        os.environ["PATH"] = os.pathsep.join([ninja.BIN_DIR, os.environ.get("PATH", "")])
    print("Warming up quanto (its first run compiles for about a minute) ...", flush=True)
    try:
        torch.ops.quanto.unpack(torch.zeros(1, 1, dtype=torch.uint8), 4)
    except (ImportError, OSError, RuntimeError) as error:
        raise qrepack.QRepackError(
            f"quanto could not compile its unpacking code, so there is nothing to compare with: {error!s:.200}. "
            "Install a C++ compiler. qrepack itself needs none."
        ) from error


def _quantize_and_save(subject: Subject, path: Path) -> Any:
    print(f"Quantizing {subject.name} to qint4/bf16 ...", flush=True)
    quanto.quantize(subject.model, weights="qint4")
    with qrepack.disable_optimizations():
        quanto.freeze(subject.model)
    # quanto needs a tied tensor under each of its names, and safetensors refuses shared memory.
    save_file({key: value.clone() for key, value in subject.model.state_dict().items()}, path)
    return quanto.quantization_map(subject.model)


def _time_load(
    requantize: Callable[..., Any], subject: Subject, path: Path, quantization_map: Any
) -> tuple[float, nn.Module]:
    def build_skeleton() -> nn.Module:
        with torch.device("meta"):
            return subject.build().eval()

    def load(model: nn.Module) -> nn.Module:
        requantize(model, load_file(path), quantization_map, torch.device("cpu"))
        return model

    return _median_seconds(load, build_skeleton)


def _median_seconds(
    step: Callable[[Any], Any], prepare: Callable[[], Any] = lambda: None, repeats: int = _REPEATS
) -> tuple[float, Any]:
    """The median time of `step(prepare())`, without `prepare`, and the last result."""
    times, result = [], None
    for _ in range(repeats):
        prepared, result = prepare(), None
        started = time.perf_counter()
        result = step(prepared)
        times.append(time.perf_counter() - started)
    return statistics.median(times), result
