"""What is timed. Each step prepares itself, yields the function to time, and then yields what that left behind."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from optimum import quanto
from safetensors.torch import save_file
from torch import Tensor, nn

from .._checkpoint.load import load
from .._checkpoint.save import save
from .._checkpoint.weight_files import open_weight_file
from .._core.devices import CPU
from .._integrations.optimizations import disable_optimizations
from .._model.move import to_device
from .._offload.offload import offload, smallest_budget
from .stock import leave_and_enter_layouts, make_stock
from .subject import Subject


@dataclass(frozen=True)
class Task:
    subject: Subject
    device: torch.device
    folder: Path  # Empty, for whatever the step writes.


Step = Callable[[Task], Iterator[Any]]


def read_files(files: list[Path]) -> dict[str, Tensor]:
    """As `load_file` does: mapped, and not yet read."""
    opened = [open_weight_file(path) for path in files]
    return {key: read(key) for file in opened for read in [file.open()] for key in file.headers}


def _copies(state: dict[str, Tensor], device: torch.device) -> dict[str, Tensor]:
    return {key: tensor.to(device, copy=True) for key, tensor in state.items()}


def _loaded(task: Task, device: torch.device) -> nn.Module:
    load(
        model := task.subject.skeleton(),
        task.subject.entry,
        device=device,
        quantization_map=task.subject.quantization_map(),
    )
    return model


def linears(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, quanto.nn.QLinear)]


def _use_every_layer(model: nn.Module, device: torch.device) -> None:
    for layer in linears(model):
        layer(torch.ones(1, layer.in_features, dtype=layer.weight.dtype, device=device))


def _write(state: dict[str, Tensor], folder: Path) -> None:
    """Flushed to the disk, as `qrepack.save` does."""
    save_file({key: tensor.contiguous() for key, tensor in state.items()}, folder / "model.safetensors")
    with (folder / "model.safetensors").open("r+b") as file:
        os.fsync(file.fileno())


def _saved(task: Task) -> dict[str, Tensor]:
    return read_files(sorted(task.folder.glob("*.safetensors")))


def load_floor(task: Task) -> Iterator[Any]:
    state: dict[str, Tensor] = {}
    yield lambda: state.update(_copies(read_files(task.subject.files), task.device))
    yield state


def load_quanto(task: Task) -> Iterator[Any]:
    model, subject = task.subject.skeleton(), task.subject
    yield lambda: quanto.requantize(model, read_files(subject.files), subject.quantization_map(), task.device)
    yield model


def load_qrepack(task: Task) -> Iterator[Any]:
    model, subject = task.subject.skeleton(), task.subject
    yield lambda: load(model, subject.entry, device=task.device, quantization_map=subject.quantization_map())
    yield model


def move_floor(task: Task) -> Iterator[Any]:
    state = _copies(read_files(task.subject.files), CPU)

    def there_and_back() -> None:
        for device in (task.device, CPU):
            for key, tensor in state.items():
                state[key] = tensor.to(device, copy=True)

    yield there_and_back
    yield state


def _quanto_round_trip(model: nn.Module, device: torch.device, use: Callable[[], None]) -> None:
    if device == CPU:
        leave_and_enter_layouts(model)
    model.to(device)
    use()
    model.to(CPU)


def move_quanto(task: Task) -> Iterator[Any]:
    make_stock(model := _loaded(task, CPU))
    yield lambda: _quanto_round_trip(model, task.device, lambda: None)
    yield model


def move_qrepack(task: Task) -> Iterator[Any]:
    model = _loaded(task, CPU)

    def there_and_back() -> None:
        if task.device == CPU:
            with disable_optimizations():
                model._apply(lambda tensor: tensor.to(CPU, copy=True))
            model._apply(lambda tensor: tensor.to(CPU, copy=True))
        else:
            to_device(to_device(model, task.device), CPU)

    yield there_and_back
    yield model


def save_floor(task: Task) -> Iterator[Any]:
    state = _copies(read_files(task.subject.files), task.device)
    yield lambda: _write(state, task.folder)
    yield _saved(task)


def save_quanto(task: Task) -> Iterator[Any]:
    make_stock(model := _loaded(task, task.device))
    yield lambda: _write(model.state_dict(), task.folder)
    yield _saved(task)


def save_qrepack(task: Task) -> Iterator[Any]:
    model = _loaded(task, task.device)
    yield lambda: save(model, task.folder)
    yield _saved(task)


def offload_floor(task: Task) -> Iterator[Any]:
    state = {
        key: t.pin_memory() if task.device.type == "cuda" else t.clone()
        for key, t in read_files(task.subject.files).items()
    }
    buffer = torch.zeros(max(tensor.nbytes for tensor in state.values()), dtype=torch.uint8, device=task.device)

    def upload() -> None:
        for tensor in state.values():
            buffer[: tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor, non_blocking=True)

    yield upload
    yield state


def offload_quanto(task: Task) -> Iterator[Any]:
    make_stock(model := _loaded(task, CPU))
    yield lambda: _quanto_round_trip(model, task.device, lambda: _use_every_layer(model, task.device))
    yield model


def offload_qrepack(task: Task) -> Iterator[Any]:
    model = _loaded(task, CPU)
    model.forward = lambda: _use_every_layer(model, task.device)
    offload(model, task.device, max_memory=2 * smallest_budget(model, task.device))
    model()  # The first run shows the order.
    yield model
    yield model


STEPS: dict[str, dict[str, Step]] = {
    "load": {"floor": load_floor, "quanto": load_quanto, "qrepack": load_qrepack},
    "move": {"floor": move_floor, "quanto": move_quanto, "qrepack": move_qrepack},
    "save": {"floor": save_floor, "quanto": save_quanto, "qrepack": save_qrepack},
    "offload": {"floor": offload_floor, "quanto": offload_quanto, "qrepack": offload_qrepack},
}
