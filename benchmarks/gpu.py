"""Loading a FLUX-shaped model onto a GPU, and moving it there and back."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from optimum import quanto
from torch import Tensor, nn

import qrepack
from qrepack import PackedWeight
from qrepack._bench.rows import Row, faster_than, size_beside, time_beside
from qrepack._bench.timing import medians, seconds_of

from . import Options, flux

DEVICES = ("cuda",)


def _tensors_of(model: nn.Module) -> list[Tensor]:
    """What a move has to send."""
    tensors = []
    for tensor in [*model.parameters(), *model.buffers()]:
        tensors += (
            PackedWeight.from_quanto(tensor)._weight.tensors()
            if isinstance(tensor, quanto.QTensor)
            else [tensor.detach()]
        )
    return tensors


def _loads(device: torch.device, scale: float, repeats: int) -> list[Row]:
    checkpoint = flux.random_checkpoint(flux.skeleton(scale))
    size = sum(tensor.nbytes for tensor in checkpoint.values())

    def load(requantize: Callable[..., Any]) -> float:
        model = flux.skeleton(scale)
        return seconds_of(lambda: requantize(model, checkpoint, flux.quantization_map(model), device), device)

    load(qrepack.requantize)  # Runs the first-use checks and pins the staging memory.
    what, rows = f"requantize onto the GPU, {size / 1e9:.2f} GB", []
    if device.type == "cuda":
        before = torch.cuda.memory_allocated(device)
        torch.cuda.reset_peak_memory_stats(device)
        load(qrepack.requantize)
        rows.append(
            size_beside("peak GPU memory", torch.cuda.max_memory_allocated(device) - before, "checkpoint", size)
        )
    steps = {
        "qrepack": lambda: load(qrepack.requantize),
        "copy": lambda: seconds_of(lambda: [tensor.to(device) for tensor in checkpoint.values()], device),
    }
    times = medians(steps, repeats)
    rows.append(time_beside(what, times["qrepack"], "copy", times["copy"]))
    return [*rows, faster_than(what, times["qrepack"], "quanto", load(quanto.requantize))]


def _moves(device: torch.device, scale: float, repeats: int) -> list[Row]:
    model, cpu = flux.skeleton(scale), torch.device("cpu")
    qrepack.requantize(model, flux.random_checkpoint(model), flux.quantization_map(model), cpu)
    directions, steps = {"host -> GPU": device, "GPU -> host": cpu}, {}
    for name, target in directions.items():
        steps[name, "copy"] = lambda to=target: seconds_of(lambda: [t.to(to) for t in _tensors_of(model)], device)
        steps[name, "qrepack"] = lambda to=target: seconds_of(lambda: qrepack.to_device(model, to), device)
    times = medians(steps, repeats)
    rows = [time_beside(f"move {name}", times[name, "qrepack"], "copy", times[name, "copy"]) for name in directions]

    # quanto needs minutes for a model, so the two are compared on one layer.
    layers = {"qrepack": flux.one_layer(), "quanto": flux.one_layer()}
    checkpoint = flux.random_checkpoint(flux.one_layer())
    for library, layer in zip((qrepack, quanto), layers.values(), strict=True):
        library.requantize(layer, checkpoint, flux.quantization_map(layer), cpu)
    times = medians(
        {
            (name, library): lambda layer=layer, to=target: seconds_of(lambda: layer.to(to), device)
            for name, target in directions.items()
            for library, layer in layers.items()
        },
        repeats,
    )
    what = f"{flux.WIDTH} x {flux.WIDTH}"
    return rows + [
        faster_than(f"move {name}, {what}", times[name, "qrepack"], "quanto", times[name, "quanto"])
        for name in directions
    ]


def run(options: Options) -> Iterator[Row]:
    yield from _loads(*options)
    yield from _moves(*options)
