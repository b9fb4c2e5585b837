"""Cuts a model into blocks, and decides which of them stay on the device."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from torch import nn

from .host_memory import pinned_size

_LISTS = (nn.ModuleList, nn.Sequential)
_GOLDEN_RATIO = 0.6180339887


def blocks_of(module: nn.Module, is_element: bool = False, is_root: bool = True) -> Iterator[list[nn.Module]]:
    """List the modules of each block: an element of an outermost list, or a subtree without such a list.

    An element that has repeated layers of its own, as a stage of a U-Net does, is cut further.
    """
    inside = list(module.modules())
    is_cut = any(map(_repeats_layers, inside)) or (not is_element and any(isinstance(m, nn.ModuleList) for m in inside))
    if not (is_root or is_cut or (isinstance(module, _LISTS) and not is_element)):
        yield inside
        return
    yield [module]
    for child in module.children():
        yield from blocks_of(child, isinstance(module, _LISTS), is_root=False)


def _repeats_layers(module: nn.Module) -> bool:
    layers = list(module.children()) if isinstance(module, _LISTS) else []
    return any(type(first) is type(second) and first._modules for first, second in pairwise(layers))


class Demand(NamedTuple):
    nbytes: int
    uses: int  # An estimate of how often it runs, beside the others.


class Plan(NamedTuple):
    resident: set[int]
    buffers: list[int]


def plan_memory(demands: Sequence[Demand], room: int) -> Plan:
    """Choose the resident blocks and the buffers for the others. `room` holds at least the largest block."""
    sizes = [demand.nbytes for demand in demands]
    if sum(sizes) <= room:
        return Plan(set(range(len(sizes))), [])
    # Two buffers let an upload overlap the work. A few large blocks that stay resident allow smaller buffers.
    options = [(count, size) for count in (2, 1) for size in sorted(set(sizes))]
    count, size = next((n, size) for n, size in options if n * size + sum(s for s in sizes if s > size) <= room)
    resident = {index for index, other in enumerate(sizes) if other > size}
    room -= count * size + sum(sizes[index] for index in resident)
    # Spread evenly, the resident blocks give each upload the most work to hide behind.
    for index in _by_priority(demands):
        if index not in resident and sizes[index] <= room:
            resident.add(index)
            room -= sizes[index]
    return Plan(resident, [size] * count)


def plan_pinning(demands: Sequence[Demand], resident: set[int], budget: int) -> list[int]:
    """Choose the blocks to pin. A resident block is uploaded only once, so it is never among them."""
    chosen, room = [], budget
    for index in _by_priority(demands):  # Spread evenly, the pinned blocks give the disk time for the others.
        if index not in resident and demands[index].nbytes <= room:
            chosen.append(index)
            room -= demands[index].nbytes
    while pinned_size([demands[index].nbytes for index in chosen]) > budget:
        chosen.pop()
    return chosen


def _by_priority(demands: Sequence[Demand]) -> list[int]:
    """Order the blocks by their uses, and equal ones so that any first few of them are spread evenly."""
    return sorted(range(len(demands)), key=lambda index: (-demands[index].uses, index * _GOLDEN_RATIO % 1))
