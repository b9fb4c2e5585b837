"""What the host spends on one call of a tiny layer, beside nn.Linear. It bounds decoding, on a GPU too.

On a GPU the clock stops when the last call returns, so the kernels themselves do not count.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial

import torch
from torch import Tensor, nn

import qrepack
from qrepack._bench.rows import Row, time_beside
from qrepack._bench.timing import medians, seconds_of

from . import Options

DEVICES = ("cpu", "cuda")
_DEPTH = 64


def _layers(qtype: str | None, device: torch.device) -> nn.Module:
    layers = nn.ModuleList(nn.Linear(256, 16, dtype=torch.bfloat16) for _ in range(_DEPTH)).requires_grad_(False)
    return qrepack.to_device(qrepack.quantize(layers, qtype) if qtype else layers, device)


def _seconds_per_call(layers: nn.Module, input: Tensor, mode: Callable[[], AbstractContextManager[object]]) -> float:
    each = list(layers.children())
    if input.is_cuda:
        torch.cuda.synchronize()
    with mode():
        return seconds_of(lambda: [layer(input) for layer in each]) / _DEPTH


def run(options: Options) -> Iterator[Row]:
    device, rounds = options.device, 3 if options.scale <= 0.05 else 201
    models = {qtype: _layers(qtype, device) for qtype in (None, "qint8", "qint4")}
    input = torch.ones(1, 256, dtype=torch.bfloat16, device=device)
    autocast = partial(torch.autocast, device.type, torch.bfloat16)
    for name, mode in {"no_grad": torch.no_grad, "gradients enabled": torch.enable_grad, "autocast": autocast}.items():
        times = medians({key: partial(_seconds_per_call, model, input, mode) for key, model in models.items()}, rounds)
        for qtype in ("qint8", "qint4"):
            yield time_beside(f"the host's cost of a call, {qtype}, {name}", times[qtype], "nn.Linear", times[None])
