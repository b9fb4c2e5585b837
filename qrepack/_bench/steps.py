"""What `qrepack bench` times. A step prepares itself, and returns the function to time and what to check after it."""

import os
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from optimum import quanto
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn import functional

from .._files.places import Place
from .._files.weight_files import open_weight_file
from .._formats.quanto_keys import tensor_key
from .._load.load import load
from .._matmul.preference import use_matmul
from .._model.move import to_device
from .._offload.budgets import smallest_budget
from .._offload.offload import offload
from .._offload.offloaded_tensor import OffloadedTensor
from .._patches.optimizations import disable_optimizations
from .._runtime.devices import CPU
from .._save.save import save
from .stock import leave_and_enter_layouts, make_stock
from .subject import Subject

# For each number of input rows, the forward step runs layers with about this many values in all. For one row they must
# not fit in the CPU's cache.
_FORWARD_WEIGHTS = {1: 400e6, 512: 20e6}


@dataclass(frozen=True)
class Task:
    subject: Subject
    device: torch.device
    folder: Path  # An empty folder, for whatever the step writes.
    step: str = ""
    phases: dict[str, float] = field(default_factory=dict)  # A step adds the seconds of its own phases here.


# A prepared step is the function to time, and the result to check afterwards: a model, its tensors, or the folder that
# it is saved to.
Prepared = tuple[Callable[[], object], nn.Module | dict[str, Tensor] | Path]
Step = Callable[[Task], Prepared]


def read_files(files: list[Path]) -> dict[str, Tensor]:
    """Maps the files' tensors without reading them yet, as `load_file` does."""
    tensors: dict[str, Tensor] = {}
    for file in map(open_weight_file, files):
        file.unchecked.clear()  # quanto's way checks nothing.
        places = [Place.of(file, key) for key in file.extents]
        tensors |= {p.key: p.mapped(is_writable=True) if p.can_be_mapped else p.read() for p in places}
        tensors |= {key: file.objects[key] for key in file.headers if key not in file.extents}
    return tensors


def linears(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, quanto.nn.QLinear)]


def _use_every_layer(model: nn.Module, device: torch.device) -> None:
    for layer in linears(model):
        layer(torch.ones(1, layer.in_features, dtype=layer.weight.dtype, device=device))


def _write(state: dict[str, Tensor], folder: Path) -> None:
    """Saves tensors and flushes them to the disk, as `qrepack.save` does."""
    save_file({key: tensor.contiguous() for key, tensor in state.items()}, folder / "model.safetensors")
    with (folder / "model.safetensors").open("r+b") as file:
        os.fsync(file.fileno())


def _copied(task: Task, device: torch.device) -> dict[str, Tensor]:
    return {key: tensor.to(device, copy=True) for key, tensor in read_files(task.subject.files).items()}


def _loaded(task: Task, device: torch.device) -> nn.Module:
    run, model = load_qrepack(replace(task, device=device))
    run()
    return model


def _loaded_for_quanto(task: Task, device: torch.device) -> nn.Module:
    """Load the model with the tensors, and in the layouts, that quanto's own load would give it."""
    with use_matmul("quanto"):
        model = _loaded(task, device)
    make_stock(model)
    return model


def load_floor(task: Task) -> Prepared:
    state: dict[str, Tensor] = {}
    return lambda: state.update(_copied(task, task.device)), state


def load_quanto(task: Task, requantize: Callable[..., object] = quanto.requantize) -> Prepared:
    model, entries = task.subject.skeleton(), task.subject.quantization_map()
    return lambda: requantize(model, read_files(task.subject.files), entries, task.device), model


def load_qrepack(task: Task) -> tuple[Callable[[], object], nn.Module]:
    model, entries = task.subject.skeleton(), task.subject.quantization_map()
    return lambda: load(model, task.subject.entry, device=task.device, quantization_map=entries), model


def quantize_quanto(task: Task) -> Prepared:
    model = task.subject.skeleton()

    def load_and_quantize() -> None:
        model.load_state_dict(read_files(task.subject.files), assign=True)
        quanto.quantize(model.to(task.device), weights=task.subject.weights())
        quanto.freeze(model)

    return load_and_quantize, model


def quantize_qrepack(task: Task) -> Prepared:
    model = task.subject.skeleton()
    return partial(load, model, task.subject.entry, weights=task.subject.weights(), device=task.device), model


def move_floor(task: Task) -> Prepared:
    state = _copied(task, CPU)
    trips = ((key, state[key].to(device, copy=True)) for device in (task.device, CPU) for key in state)
    return partial(state.update, trips), state


def move_quanto(task: Task, runs_layers: bool = False) -> Prepared:
    model = _loaded_for_quanto(task, CPU)

    def there_and_back() -> None:
        leave_and_enter_layouts(model) if task.device == CPU else model.to(task.device)
        if runs_layers:
            _use_every_layer(model, task.device)
        model.to(CPU)

    return there_and_back, model


def move_qrepack(task: Task) -> Prepared:
    model = _loaded(task, CPU)

    def to_plain_and_back() -> None:
        with disable_optimizations():
            model._apply(lambda tensor: tensor.to(CPU, copy=True))
        model._apply(lambda tensor: tensor.to(CPU, copy=True))

    return to_plain_and_back if task.device == CPU else lambda: to_device(to_device(model, task.device), CPU), model


def save_floor(task: Task) -> Prepared:
    return partial(_write, _copied(task, task.device), task.folder), task.folder


def save_quanto(task: Task) -> Prepared:
    model = _loaded_for_quanto(task, task.device)
    return lambda: _write(model.state_dict(), task.folder), task.folder


def save_qrepack(task: Task) -> Prepared:
    return partial(save, _loaded(task, task.device), task.folder), task.folder


def offload_floor(task: Task) -> Prepared:
    state = {key: t.pin_memory() if task.device.type == "cuda" else t for key, t in _copied(task, CPU).items()}
    buffer = torch.zeros(max(tensor.nbytes for tensor in state.values()), dtype=torch.uint8, device=task.device)
    used = [tensor for key, tensor in state.items() if tensor_key(key).rpartition(".")[0] in task.subject.layers]
    places = [(buffer[: tensor.nbytes].view(tensor.dtype).view(tensor.shape), tensor) for tensor in used]
    return lambda: [place.copy_(tensor, non_blocking=True) for place, tensor in places], state


def offload_qrepack(task: Task) -> Prepared:
    model = _loaded(task, CPU)
    model.forward = partial(_use_every_layer, model, task.device)
    offload(model, task.device, max_memory=2 * smallest_budget(model, task.device))
    model()  # The first run teaches the scheduler the order of the blocks.

    def borrow_timed(tensor: OffloadedTensor, tensors: Any, use: Callable[[Any], object]) -> object:
        def timed(lent: Any) -> object:
            started = time.perf_counter()
            result = use(lent)
            task.phases["matmuls"] = task.phases.get("matmuls", 0) + time.perf_counter() - started
            return result

        return borrow(tensor, tensors, timed)

    borrow = OffloadedTensor.borrow
    # The matmuls are timed apart only on the CPU. On another device they overlap the copies.
    return patch.object(OffloadedTensor, "borrow", borrow_timed)(model.__call__) if task.device == CPU else model, model


def _forward(kind: str, rows: int, task: Task) -> Prepared:
    """Run layers from all over the model. The dense ones have the same values, in the same dtype."""
    model = _loaded_for_quanto(task, task.device) if kind == "quanto" else _loaded(task, task.device)
    layers = linears(model)
    count = sum(layer.weight.numel() for layer in layers)
    layers = layers[:: max(1, round(count / _FORWARD_WEIGHTS[rows]))]
    weights = [layer.weight.dequantize() if kind == "floor" else layer.weight for layer in layers]
    inputs = [torch.randn(rows, weight.shape[1]).to(task.device, weight.dtype) for weight in weights]
    calls = [
        partial(functional.linear, input, weight, layer.bias)
        for input, weight, layer in zip(inputs, weights, layers, strict=True)
    ]
    for call in calls[: None if rows == 1 else 1]:  # A kernel's first use is slow.
        call()
    return lambda: deque((call() for call in calls), maxlen=0), model


STEPS: dict[str, dict[str, Step]] = {
    "quantize": {"floor": load_floor, "quanto": quantize_quanto, "qrepack": quantize_qrepack},
    "load": {"floor": load_floor, "quanto": load_quanto, "qrepack": load_qrepack},
    **{
        f"forward {rows}": {kind: partial(_forward, kind, rows) for kind in ("floor", "quanto", "qrepack")}
        for rows in _FORWARD_WEIGHTS
    },
    "move": {"floor": move_floor, "quanto": move_quanto, "qrepack": move_qrepack},
    "save": {"floor": save_floor, "quanto": save_quanto, "qrepack": save_qrepack},
    "offload": {"floor": offload_floor, "quanto": partial(move_quanto, runs_layers=True), "qrepack": offload_qrepack},
}
