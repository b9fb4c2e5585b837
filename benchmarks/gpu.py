"""Loading a FLUX-shaped model onto a GPU, and moving it there and back."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from optimum import quanto
from torch import Tensor, nn

import qrepack
from qrepack import PackedWeight
from qrepack._bench.rows import Row, faster_than, size_beside, time_beside
from qrepack._bench.timing import medians, seconds_of
from qrepack._runtime.devices import CPU
from qrepack._runtime.toolchain import why_no_toolchain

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


def _loader(build: Callable[[], nn.Module], device: torch.device) -> tuple[dict[str, Tensor], Callable[[Any], float]]:
    """Returns a checkpoint, and a function that times a library's `requantize` of it."""
    checkpoint = flux.random_checkpoint(build())

    def load(library: Any) -> float:
        model = build()
        return seconds_of(lambda: library.requantize(model, checkpoint, flux.quantization_map(model), device), device)

    return checkpoint, load


def _loads(device: torch.device, scale: float, repeats: int) -> Iterator[Row]:
    checkpoint, load = _loader(partial(flux.skeleton, scale), device)
    size = sum(tensor.nbytes for tensor in checkpoint.values())
    load(qrepack)  # Runs the first-use checks and pins the staging memory.
    before = torch.cuda.memory_allocated(device)
    torch.cuda.reset_peak_memory_stats(device)
    load(qrepack)
    yield size_beside("peak GPU memory", torch.cuda.max_memory_allocated(device) - before, "checkpoint", size)
    steps = {
        "qrepack": partial(load, qrepack),
        "copy": lambda: seconds_of(lambda: [tensor.to(device) for tensor in checkpoint.values()], device),
    }
    times = medians(steps, repeats)
    yield time_beside(f"requantize onto the GPU, {size / 1e9:.2f} GB", times["qrepack"], "copy", times["copy"])


def _moves(device: torch.device, scale: float, repeats: int) -> Iterator[Row]:
    model = flux.skeleton(scale)
    qrepack.requantize(model, flux.random_checkpoint(model), flux.quantization_map(model), CPU)
    directions, steps = {"host -> GPU": device, "GPU -> host": CPU}, {}
    for name, target in directions.items():
        steps[name, "copy"] = lambda to=target: seconds_of(lambda: [t.to(to) for t in _tensors_of(model)], device)
        steps[name, "qrepack"] = lambda to=target: seconds_of(lambda: qrepack.to_device(model, to), device)
    times = medians(steps, repeats)
    for name in directions:
        yield time_beside(f"move {name}", times[name, "qrepack"], "copy", times[name, "copy"])


def _beside_quanto(device: torch.device, repeats: int) -> Iterator[Row]:
    """quanto needs minutes for a model, so the two are compared on one layer."""
    libraries, what = {"qrepack": qrepack, "quanto": quanto}, f"{flux.WIDTH} x {flux.WIDTH}"
    checkpoint, load = _loader(flux.one_layer, device)
    load(quanto)  # Loads its extensions.
    times = medians({name: partial(load, library) for name, library in libraries.items()}, repeats)
    yield faster_than(f"requantize onto the GPU, {what}", times["qrepack"], "quanto", times["quanto"])

    layers, directions = {name: flux.one_layer() for name in libraries}, {"host -> GPU": device, "GPU -> host": CPU}
    for name, layer in layers.items():
        libraries[name].requantize(layer, checkpoint, flux.quantization_map(layer), CPU)
    steps = {
        (direction, name): partial(seconds_of, partial(layer.to, target), device)
        for direction, target in directions.items()
        for name, layer in layers.items()
    }
    times = medians(steps, repeats)
    for direction in directions:
        yield faster_than(
            f"move {direction}, {what}", times[direction, "qrepack"], "quanto", times[direction, "quanto"]
        )


def run(options: Options) -> Iterator[Row]:
    yield from _loads(*options)
    yield from _moves(*options)
    if why_no_toolchain() is None:  # quanto unpacks with code that it compiles.
        yield from _beside_quanto(options.device, options.repeats)
