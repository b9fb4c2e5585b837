"""Leaving tinygemm_cpu: a move to a second device, and `state_dict()`. The device is simulated in host memory."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from optimum import quanto
from torch import nn

import qrepack
from qrepack._bench.rows import Row, faster_than, size_beside, time_beside
from qrepack._bench.timing import keep_freed_memory, medians, seconds_of

from . import Options, flux, host_device

# qrepack's steps take about a millisecond, and need more samples than quanto's.
_FAST_REPEATS = 31


def _loaded(requantize: Callable[..., Any], model: nn.Module, checkpoint: Any, device: torch.device) -> nn.Module:
    requantize(model, checkpoint, flux.quantization_map(model), device)
    return model


def _time_layer(device: torch.device, repeats: int) -> list[Row]:
    keep_freed_memory()
    checkpoint = flux.random_checkpoint(flux.one_layer())

    def timed(requantize: Callable[..., Any], step: Callable[[nn.Module], Any]) -> Callable[[], float]:
        def run() -> float:
            with qrepack.use_matmul("quanto"):  # Otherwise the CPU keeps the plain layout.
                model = _loaded(requantize, flux.one_layer(), checkpoint, torch.device("cpu"))
            return seconds_of(lambda: step(model))

        return run

    steps = {"move off the CPU": lambda model: model.to(device), "state_dict()": nn.Module.state_dict}
    copies = {"move off the CPU": lambda tensor: tensor.to(device), "state_dict()": torch.clone}
    rows = []
    for name, step in steps.items():
        slow = medians({"quanto": timed(quanto.requantize, step)}, repeats)
        copy = timed(qrepack.requantize, lambda _, name=name: list(map(copies[name], checkpoint.values())))
        fast = medians({"qrepack": timed(qrepack.requantize, step), "copy": copy}, _FAST_REPEATS)
        what = f"{name}, {flux.WIDTH} x {flux.WIDTH}"
        rows.append(faster_than(what, fast["qrepack"], "quanto", slow["quanto"]))
        rows.append(time_beside(what, fast["qrepack"], "copy", fast["copy"]))
    return rows


def _count_traffic(device: torch.device, scale: float) -> list[Row]:
    checkpoint = flux.random_checkpoint(flux.skeleton(scale))
    size = sum(tensor.nbytes for tensor in checkpoint.values())

    def traffic(what: str, step: Callable[[], Any]) -> Row:
        host_device.traffic.clear()
        step()
        return size_beside(f"bytes sent by {what}", host_device.traffic.total(), "checkpoint", size)

    model = flux.skeleton(scale)
    return [
        traffic("a load onto the device", lambda: _loaded(qrepack.requantize, model, checkpoint, device)),
        traffic("the move to the CPU", lambda: model.to("cpu")),
        traffic("the move back", lambda: model.to(device)),
    ]


def run(options: Options) -> Iterator[Row]:
    device = host_device.install()
    yield from _time_layer(device, options.repeats)
    yield from _count_traffic(device, options.scale)
