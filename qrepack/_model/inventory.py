"""Lists a model's tensors, and finds the ties between them. Loading, saving, moving and offloading all start here."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from .._formats.quanto_keys import part_keys
from .._tensor.cell import cell_of, weight_of, why_unreadable
from .._weight.scheme import Scheme
from .._weight.weight import on_host
from .qmodules import scheme_of

_TABLES = ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set", "_forward_hooks", "_forward_pre_hooks")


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
    def scheme(self) -> Scheme | None:
        """What a quantized module expects here, if this is its weight."""
        return scheme_of(self.module) if self.name == "weight" else None

    def frozen_keys(self) -> tuple[str, ...]:
        return () if self.scheme is None else part_keys(self.key, self.scheme.qtype)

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
    return (
        id(tensor) if why_unreadable(tensor) else (tensor.device, *(t.data_ptr() for t in weight_of(tensor).tensors()))
    )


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


def restorer_of(model: nn.Module) -> Callable[[], None]:
    """Return a function that puts back each module's attributes, tensors and children. No tensor is copied."""
    tables: list[Any] = []
    for module in model.modules():
        tables += [vars(module), *(vars(module)[name] for name in _TABLES)]
    contents: list[Any] = [table.copy() if isinstance(table, dict | set) else dict(table.items()) for table in tables]

    def restore() -> None:
        for table, content in zip(tables, contents, strict=True):
            if isinstance(table, dict | set):
                table.clear()
                table.update(content)
            else:  # TorchScript's tables have fixed keys.
                for name in [name for name, value in table.items() if value is not content[name]]:
                    table[name] = content[name]

    return restore


@contextmanager
def restored_on_error(model: nn.Module) -> Iterator[ExitStack]:
    """Put back each module's attributes, tensors and children if the block raises, for whatever reason.

    No tensor is copied. To change one in place, the block first adds the undoing to the stack that it is given.
    """
    restore = restorer_of(model)
    undo = ExitStack()
    try:
        yield undo
    except BaseException:
        undo.close()
        restore()
        raise
