"""A mapped FLUX-shaped checkpoint under `offload`: its private memory, and its outputs beside a resident model's.

Linux only. On the CPU, the device's share is private memory too.
"""

import sys
import tempfile
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

import qrepack
from qrepack._bench import presets, steps
from qrepack._bench.meters import peak_allocated_bytes, status_bytes
from qrepack._bench.rows import Row, size_beside, time_beside
from qrepack._bench.subject import Subject
from qrepack._bench.timing import in_new_process, seconds_of
from qrepack._offload.budgets import smallest_budget

from . import Options, flux

DEVICES = ("cpu", "cuda")
_SPARE_BLOCKS = 3
_LEAST_SCALE = 0.25  # In a smaller model, a few blocks are most of it.


class _Outcome(NamedTuple):
    checksums: list[int]  # There is one for each step.
    seconds: float  # This is the last step's.
    private: int = 0
    allowed: int = 0


@torch.no_grad()
def _step(model: nn.Module, device: torch.device) -> int:
    """Runs each layer on one token, and returns a checksum of all their outputs."""
    checksum = 0
    for layer in steps.linears(model):
        output = layer(torch.linspace(-1, 1, layer.in_features)[None].to(device, torch.bfloat16))
        checksum = zlib.crc32(output.cpu().view(torch.uint8).numpy().data, checksum)
    return checksum


def _two_steps(model: nn.Module, device: torch.device) -> _Outcome:
    model.forward = partial(_step, model, device)
    checksums = [model()]
    return _Outcome(checksums, seconds_of(lambda: checksums.append(model()), device))


def _resident(subject: Subject, device: torch.device) -> _Outcome:
    qrepack.load(model := subject.skeleton(), subject.entry, device=device)
    return _two_steps(model, device)


def _offloaded(subject: Subject, device: torch.device, max_pinned: int, limit: int | None) -> _Outcome:
    """With `limit`, the process may allocate no more than that once the file is mapped."""
    torch.ones(1 << 20, device=device).sum()  # The device and the threads are not the model's memory.
    model, outcomes = subject.skeleton(), []

    def run() -> None:
        qrepack.load(model, subject.entry, mmap=True)
        weights = [layer.weight for layer in steps.linears(model.double_blocks[0])]
        block = sum(qrepack.PackedWeight.from_quanto(weight).nbytes for weight in weights)
        budget = smallest_budget(model, device, max_pinned) + (0 if limit else block)
        if limit:  # The mapping counts towards this limit, although it takes no memory.
            import resource

            resource.setrlimit(resource.RLIMIT_DATA, (status_bytes("VmData") + limit,) * 2)
        qrepack.offload(model, device, max_memory=budget, max_pinned=max_pinned)
        allowed = max_pinned + _SPARE_BLOCKS * block + (budget if device.type == "cpu" else 0)
        outcomes.append(_two_steps(model, device)._replace(allowed=allowed))

    private = peak_allocated_bytes(run)
    return outcomes[0]._replace(private=private)


def _rows(subject: Subject, device: torch.device, qtype: str) -> Iterator[Row]:
    what = f"{qtype}, {subject.nbytes / 1e9:.2f} GB"
    expected = in_new_process(_resident, subject, device)
    found = in_new_process(_offloaded, subject, device, subject.nbytes // 8, None)
    assert found.checksums == expected.checksums, "The offloaded model's outputs differ."
    yield size_beside(f"private memory, mapped and offloaded, {what}", found.private, "allowed", found.allowed)
    yield time_beside("its second step, with bit-identical outputs", found.seconds, "resident", expected.seconds)
    if device.type == "cpu":  # CUDA reserves far more addresses than it uses, and they would count.
        found = in_new_process(_offloaded, subject, device, 0, limit := subject.nbytes // 2)
        assert found.checksums == expected.checksums, "The offloaded model's outputs differ."
        yield size_beside("the same, limited to half of the checkpoint", found.private, "limit", limit)


def run(options: Options) -> Iterator[Row]:
    scale = max(options.scale, _LEAST_SCALE)
    for qtype in ("qint8", "qint4") if sys.platform == "linux" else ():
        with tempfile.TemporaryDirectory() as folder:
            subject = presets.generate("flux", scale, qtype, Path(folder), shapes=presets.flux(scale, flux.WIDTH))
            yield from _rows(subject, options.device, qtype)
