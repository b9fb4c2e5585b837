"""Lists a model's tensors, and finds the ties between them. Loading, saving, moving and offloading all start here."""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from .._core.weight import on_host
from .._tensor.cell import cell_of, read, why_unreadable
from .._tensor.stored import WeightSpec
from .qmodules import weight_spec


@dataclass(eq=False)
class Slot:
    """One parameter or buffer, under one of its names. `tensor` is what it held when the slot was listed."""

    key: str
    module: nn.Module
    table: dict[str, Any]
    name: str
    tensor: Tensor

    @property
    def is_persistent(self) -> bool:
        return self.name not in self.module._non_persistent_buffers_set

    @cached_property
    def spec(self) -> WeightSpec | None:
        """What a quantized module expects here, if this is its weight."""
        return weight_spec(self.module) if self.name == "weight" else None

    def frozen_keys(self) -> tuple[str, ...]:
        return () if self.spec is None else self.spec.keys(self.key)

    def put(self, value: Tensor) -> None:
        self.table[self.name] = value


def modules_in(model: nn.Module) -> dict[str, nn.Module]:
    """Return every module by its name. One that is registered twice is there twice."""
    return dict(model.named_modules(remove_duplicate=False))


def places_of(model: nn.Module) -> dict[nn.Module, list[tuple[nn.Module, str]]]:
    """Return each module's parents, with the name that it has in each."""
    places: dict[nn.Module, list[tuple[nn.Module, str]]] = {}
    for parent in model.modules():
        for name, child in parent._modules.items():
            if child is not None:
                places.setdefault(child, []).append((parent, name))
    return places


def slots_of(module: nn.Module, path: str = "") -> Iterator[Slot]:
    """List one module's own parameters and buffers, except those that are None."""
    for table in (module._parameters, module._buffers):
        for name, tensor in table.items():
            if tensor is not None:
                yield Slot(f"{path}.{name}" if path else name, module, table, name, tensor)


def slots_in(modules: Mapping[str, nn.Module]) -> list[Slot]:
    return [slot for path, module in modules.items() for slot in slots_of(module, path)]


def empty_keys(modules: Mapping[str, nn.Module]) -> Iterator[str]:
    """List the keys of the parameters and buffers that are None, and so have no slot."""
    for path, module in modules.items():
        for table in (module._parameters, module._buffers):
            yield from (f"{path}.{name}" if path else name for name, tensor in table.items() if tensor is None)


def identity(tensor: Tensor) -> Hashable:
    """Return what tied tensors have in common: one object, or the same state, as `a.data = b.data` leaves it."""
    if cell := cell_of(tensor):
        return cell
    tensor = on_host(tensor)
    if tensor.is_meta or not tensor.numel():
        return id(tensor)
    if type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided:
        return type(tensor), tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
    return id(tensor) if why_unreadable(tensor) else (tensor.device, *(t.data_ptr() for t in read(tensor).tensors()))


def tied_groups(slots: Iterable[Slot], declared: Iterable[tuple[str, str]] = ()) -> list[list[Slot]]:
    """Group the slots that are tied, or that `declared` pairs by their keys. Most groups have one slot."""
    groups: dict[Hashable, list[Slot]] = {}
    group_of = {}
    for slot in slots:
        group_of[slot.key] = groups.setdefault(identity(slot.tensor), [])
        group_of[slot.key].append(slot)
    for first, second in ((group_of.get(a), group_of.get(b)) for a, b in declared):
        if first and second and first is not second and first[0].tensor.shape == second[0].tensor.shape:
            group_of.update((slot.key, first) for slot in second)
            first.extend(second)
            second.clear()
    return list(filter(None, groups.values()))
