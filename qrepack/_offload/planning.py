"""Cuts a model into blocks, and decides which of them stay on the device."""

from collections.abc import Collection, Iterator, Sequence, Set
from itertools import pairwise
from typing import NamedTuple

from torch import nn

from .._model.unfolding import ExpertList
from .host_memory import pinned_size

_LISTS = (nn.ModuleList, nn.Sequential)
_GOLDEN_RATIO = 0.6180339887
_SMALL_SHARE = 1 / 8  # A block is small if it fills less of a buffer than this.
USUAL_STEPS = 20  # A denoiser runs about this often for one image.


def expert_lists_in(model: nn.Module) -> list[nn.Module]:
    """Find the lists of a mixture's experts: those that qrepack made of stacks, and those that a model has itself."""
    return [
        module
        for path, module in model.named_modules()
        if isinstance(module, ExpertList)
        or (isinstance(module, nn.ModuleList | nn.ModuleDict) and path.rpartition(".")[2] == "experts")
    ]


def blocks_of(
    module: nn.Module, left_out: Set[nn.Module] = frozenset(), is_element: bool = False, is_root: bool = True
) -> Iterator[list[nn.Module]]:
    """List the modules of each block: an element of an outermost list, or a subtree without such a list.

    An element that has repeated layers of its own, as a stage of a U-Net does, is cut further.
    """
    inside = [part for part in module.modules() if part not in left_out]
    is_cut = any(map(_repeats_layers, inside)) or (not is_element and any(isinstance(m, nn.ModuleList) for m in inside))
    if not (is_root or is_cut or (isinstance(module, _LISTS) and not is_element)):
        yield inside
        return
    yield [module]
    for child in module.children():
        if child not in left_out:
            yield from blocks_of(child, left_out, is_element=isinstance(module, _LISTS), is_root=False)


def _repeats_layers(module: nn.Module) -> bool:
    layers = list(module.children()) if isinstance(module, _LISTS) else []
    return any(type(first) is type(second) and first._modules for first, second in pairwise(layers))


class Demand(NamedTuple):
    """What a plan needs to know of a block."""

    nbytes: int
    uses: int  # An estimate of how often it runs, beside the others.
    is_expert: bool = False
    has_arrived: bool = False  # It is resident already, so keeping it saves an upload.
    model: int = 0  # Models share no pinned memory, so that each can be freed alone.


class Plan(NamedTuple):
    """The blocks that stay on the device, by their index, and the sizes of the buffers that serve the others."""

    resident: set[int]
    buffers: list[int]
    expert_buffers: list[int]  # Without these, experts pass through the other buffers.


def plan_device(demands: Sequence[Demand], room: int, repack_bytes: int = 0) -> Plan:
    """Plan for the blocks of the models that share the device. `repack_bytes` is set aside unless all of them fit.

    A room that is too small gives the smallest plan that runs.
    """
    sizes = [demand.nbytes for demand in demands]
    if sum(sizes) <= max(room, max(sizes, default=0) + repack_bytes):
        return Plan(set(range(len(sizes))), [], [])
    room = max(room - repack_bytes, max(sizes))
    experts = [index for index, demand in enumerate(demands) if demand.is_expert]
    others = [index for index, demand in enumerate(demands) if not demand.is_expert]
    expert_size = max((sizes[index] for index in experts), default=0)
    other_size = max((sizes[index] for index in others), default=0)
    count = min(2, (room - other_size) // expert_size) if experts else 0
    if not count:
        return plan_memory(demands, room)
    # Every token needs the other blocks, so the experts get only the room that those leave.
    room -= count * expert_size
    plan = plan_memory([demands[index] for index in others], room)
    resident = {others[index] for index in plan.resident}
    room -= sum(plan.buffers) + sum(sizes[index] for index in resident)
    return Plan(resident | set(_fitting(demands, experts, room)), plan.buffers, [expert_size] * count)


def plan_memory(demands: Sequence[Demand], room: int) -> Plan:
    """Choose the resident blocks and one set of buffers for the others. `room` holds at least the largest block."""
    sizes = [demand.nbytes for demand in demands]
    if sum(sizes) <= room:
        return Plan(set(range(len(sizes))), [], [])
    # Two buffers let an upload overlap the work. A few large blocks that stay resident allow smaller buffers.
    options = [(count, size) for count in (2, 1) for size in sorted(set(sizes))]
    count, size = next((n, size) for n, size in options if n * size + sum(s for s in sizes if s > size) <= room)
    large = {index for index, other in enumerate(sizes) if other > size}
    room -= count * size + sum(sizes[index] for index in large)
    rest = [index for index in range(len(sizes)) if index not in large]
    # Keeping what has arrived saves uploads now, but may fill the room less well, which costs at every step.
    afresh = [demand._replace(has_arrived=False) for demand in demands]
    choices = [_fitting(demands, rest, room), _fitting(afresh, rest, room)]
    # A norm's few bytes may keep out a whole layer, so one choice gives such blocks only the room that is left.
    layers = _fitting(demands, [index for index in rest if sizes[index] >= size * _SMALL_SHARE], room)
    small = [index for index in rest if sizes[index] < size * _SMALL_SHARE]
    choices.append(layers + _fitting(demands, small, room - sum(sizes[index] for index in layers)))
    chosen = max(choices, key=lambda choice: sum(_bytes_saved(demands[index]) for index in choice))
    return Plan(large | set(chosen), [size] * count, [])


def _bytes_saved(demand: Demand) -> int:
    """Estimate the uploads that a block is spared by being resident for one result's steps."""
    return demand.nbytes * (USUAL_STEPS * demand.uses - (0 if demand.has_arrived else 1))


def plan_pinning(demands: Sequence[Demand], left_out: Set[int], budget: int) -> list[int]:
    """Choose the blocks to pin. `left_out` has those that are pinned already, or are uploaded only once."""
    chosen = _fitting(demands, [index for index in range(len(demands)) if index not in left_out], budget)
    models = {demand.model for demand in demands}
    while sum(pinned_size([demands[i].nbytes for i in chosen if demands[i].model == m]) for m in models) > budget:
        chosen.pop()
    return chosen


def _fitting(demands: Sequence[Demand], candidates: Collection[int], room: int) -> list[int]:
    """Take as many of the candidates as fit, the busiest first.

    Equal ones are spread evenly. Resident blocks then give each upload the most work to hide behind, and pinned blocks
    give the disk the most time for the others.
    """

    def priority(index: int) -> tuple[bool, int, bool, float]:
        demand = demands[index]
        return demand.is_expert, -demand.uses, not demand.has_arrived, index * _GOLDEN_RATIO % 1

    chosen = []
    for index in sorted(candidates, key=priority):
        if demands[index].nbytes <= room:
            chosen.append(index)
            room -= demands[index].nbytes
    return chosen
