"""Quantizing, dequantizing and every pair of layouts, with scales and allocation, on weights that leave the cache."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from optimum import quanto

import qrepack
from qrepack import PackedWeight
from qrepack._bench.rows import Row, faster_than, time_beside
from qrepack._bench.timing import keep_freed_memory, medians, seconds_of
from qrepack._matmul.layout_choice import placed
from qrepack._weight.quantizing import quantized

from . import Options, flux

DEVICES = ("cpu", "cuda")
_LAYOUTS = {
    "qint4": ["plain", "tinygemm_cpu", "tinygemm_cuda", "awq", "marlin"],
    "qint8": ["plain", "marlin8"],
    "qfloat8_e4m3fn": ["plain", "marlin8"],
}
_SHAPE = (4 * flux.WIDTH, flux.WIDTH)
_OTHER_SHAPES = [(3072, 3072), (3072, 12288)]
_ROTATION_BYTES = 400e6 if flux.WIDTH == 3072 else 10 * flux.WIDTH**2  # A rehearsal has no cache to leave.
_ROUNDS = 11
_Step = Callable[[PackedWeight], Any]


def _weights(qtype: str, shape: tuple[int, int], device: torch.device) -> list[PackedWeight]:
    model = flux.one_layer(*shape)
    qrepack.requantize(model, flux.random_checkpoint(model, qtype), flux.quantization_map(model, qtype))
    weight = PackedWeight.from_quanto(model[0].weight).repack("plain")
    return [weight.to(device, "plain", copy=True) for _ in range(round(_ROTATION_BYTES / weight.nbytes))]


def _rotating(step: _Step, weights: Sequence[PackedWeight]) -> Callable[[], float]:
    """Seconds per weight. Each result replaces an old one, so outputs leave the cache too, but reuse mapped pages."""
    results: list[Any] = [None] * len(weights)

    def replace(index: int) -> None:
        results[index] = step(weights[index])

    def run_on_cpu() -> float:
        total = 0.0
        for index in range(len(weights)):
            results[index] = None
            total += seconds_of(partial(replace, index))
        return total / len(weights)

    if weights[0].device.type != "cuda":
        return run_on_cpu
    # A kernel takes less time than the Python that launches it, so a captured graph is replayed.
    step(weights[0])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for index in range(len(weights)):
            replace(index)

    def replay() -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph.replay()  # Keeps the GPU busy while the timed replay is queued.
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3 / len(results)

    return replay


def _clone(weight: PackedWeight) -> Any:
    return [tensor.clone() for tensor in (weight.data, weight.scale, weight.shift) if tensor is not None]


def _fill(weight: PackedWeight) -> Any:
    return torch.ones(weight.shape, dtype=weight.dtype, device=weight.device)


def _compare(steps: dict[str, _Step], floor: _Step, weights: Sequence[PackedWeight]) -> Iterable[Row]:
    name = floor.__name__.lstrip("_")
    times = medians({what: _rotating(step, weights) for what, step in {name: floor, **steps}.items()}, _ROUNDS)
    n, k = weights[0].shape
    return (time_beside(f"{weights[0].qtype} {what}, {n} x {k}", times[what], name, times[name]) for what in steps)


def _pairs(qtype: str, layouts: list[str], shape: tuple[int, int], device: torch.device) -> Iterable[Row]:
    weights = _weights(qtype, shape, device)
    for source in layouts:
        weights = [weight.repack(source) for weight in weights]
        others = [layout for layout in layouts if layout != source]
        yield from _compare(
            {f"{source} -> {to}": partial(PackedWeight.repack, layout=to) for to in others}, _clone, weights
        )
        if shape == _SHAPE:  # Dequantized weights are up to four times as large.
            yield from _compare({f"{source} -> floats": PackedWeight.dequantize}, _fill, weights[: len(weights) // 2])


def _quantize_as_quanto(values: torch.Tensor, qtype: quanto.qtype, group_size: int | None) -> torch.Tensor:
    """Does what `freeze` does, up to the plain layout."""
    if group_size is None:
        scale, shift = quanto.AbsmaxOptimizer()(values, qtype, 0), None
    else:
        scale, shift = quanto.MaxOptimizer()(values, qtype, 0, group_size)
    return quanto.quantize_weight(values, qtype, 0, scale, shift, group_size, optimized=False)


def _quantizing(qtype: str, device: torch.device) -> Iterator[Row]:
    values = torch.randn(_SHAPE, device=device).mul_(0.02).bfloat16()
    group_size = 128 if qtype == "qint4" else None
    ours = partial(quantized, values, qtype, group_size)
    steps: dict[str, Callable[[], object]] = {
        "clone": values.clone,
        "quanto": partial(_quantize_as_quanto, values, quanto.qtypes[qtype], group_size),
        "plain": ours,
    }
    if (layout := placed(ours(), device).layout) != "plain":
        steps[layout] = lambda: placed(ours(), device)
    times = medians({name: partial(seconds_of, step, device) for name, step in steps.items()}, _ROUNDS)
    what = {name: f"bf16 -> {qtype} {name}, {_SHAPE[0]} x {_SHAPE[1]}" for name in ("plain", layout)}
    yield faster_than(what["plain"], times["plain"], "quanto", times["quanto"])
    yield from (time_beside(what[name], times[name], "clone of the floats", times["clone"]) for name in what)


def run(options: Options) -> Iterator[Row]:
    keep_freed_memory()
    for qtype in _LAYOUTS:
        yield from _quantizing(qtype, options.device)
    for qtype, layouts in _LAYOUTS.items():
        yield from _pairs(qtype, layouts, _SHAPE, options.device)
    for shape in _OTHER_SHAPES if options.device.type == "cpu" else ():
        yield from _pairs("qint4", ["plain", "tinygemm_cpu"], shape, options.device)
