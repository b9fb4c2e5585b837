"""Builds the tensors of each group of tied slots, once, on the target device."""

from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from .._core.transfer import Transfer
from .._core.weight import Weight
from .._quanto.equality import same_bytes, same_stored_weight
from .._quanto.fields import QUANTIZED_WEIGHTS, read, why_unreadable
from .._quanto.moves import move_tensor
from .._quanto.tensors import wrap
from .slots import Slot
from .source import Source
from .stored import absent_keys, check_frozen, take_stored


@dataclass
class GroupPlan:
    """Where each slot of a group gets its values from. It depends on the keys alone."""

    stored: list[Slot] = field(default_factory=list)
    borrowed: dict[Slot, Slot] = field(default_factory=dict)  # An absent slot, and the tied one that stands in.
    missing: dict[Slot, list[str]] = field(default_factory=dict)


def plan_group(group: list[Slot], source: Source) -> GroupPlan:
    absent = {slot: absent_keys(slot, source) for slot in group}
    plan = GroupPlan(stored=[slot for slot, keys in absent.items() if not keys])
    for slot, keys in absent.items():
        if not keys:
            continue
        is_incomplete = len(keys) < len(slot.frozen_keys())
        if not is_incomplete and (donor := _donor(slot, plan.stored, source)):
            plan.borrowed[slot] = donor
        else:
            plan.missing[slot] = keys
    return plan


def _donor(slot: Slot, stored: list[Slot], source: Source) -> Slot | None:
    floats = [other for other in stored if other.key in source]
    frozen = [other for other in stored if other.key not in source]
    # A quantized module takes a float weight too, and quantizes it on the fly.
    candidates = (
        floats + frozen if slot.spec is None else [other for other in frozen if other.spec == slot.spec] + floats
    )
    return next(iter(candidates), None)


class Filler:
    """Collects the new tensors. The model gets none of them before `commit`."""

    def __init__(self, source: Source, device: torch.device, transfer: Transfer) -> None:
        self._source, self._device, self._transfer = source, device, transfer
        self._values: dict[Slot, Tensor] = {}
        self.layouts: dict[str, str] = {}
        self.bytes = 0

    def fill(self, plan: GroupPlan) -> None:
        distinct: dict[Slot, Weight | Tensor] = {}
        for slot in plan.stored:
            stored = take_stored(slot, self._source, self._device)
            # Tied tensors that were saved with different values had been untied, and stay so.
            if twin := next((other for other, value in distinct.items() if _same(value, stored)), None):
                self._share(slot, twin)
            else:
                distinct[slot] = stored
                self._build(slot, stored)
        for slot, donor in plan.borrowed.items():
            self._share(slot, donor)
        kept: dict[int, Slot] = {}
        for slot in plan.missing:
            self._source.skip(slot.frozen_keys())  # The rest of an incomplete weight is not unexpected.
            if (twin := kept.setdefault(id(slot.skeleton), slot)) is slot:
                self._keep(slot)
            else:
                self._share(slot, twin)

    def commit(self) -> None:
        for slot, value in self._values.items():
            slot.table[slot.name] = value

    def replacements(self) -> dict[int, Tensor]:
        """The new tensors, by the id of the skeleton's."""
        return {id(slot.skeleton): value for slot, value in self._values.items()}

    def new_dtype(self) -> torch.dtype | None:
        """The dtype that the checkpoint gave the first quantized weight, if the skeleton had another."""
        slot = next((slot for slot in self._values if slot.spec), None)
        return self._values[slot].dtype if slot and self._values[slot].dtype != slot.skeleton.dtype else None

    def _build(self, slot: Slot, stored: Weight | Tensor) -> None:
        self.bytes += stored.nbytes
        if isinstance(stored, Weight):
            weight = stored._converted(stored._wanted_by(self._device), self._device, True, self._transfer)
            self.layouts[_module_name(slot)] = weight.layout
            self._assign(slot, wrap(weight))
        elif isinstance(stored, QUANTIZED_WEIGHTS):
            self._assign(slot, move_tensor(stored, self._device, copy=True))
        else:
            self._assign(slot, self._copy(stored, slot.skeleton))

    def _copy(self, stored: Tensor, skeleton: Tensor) -> Tensor:
        """With the skeleton's strides, as in quanto: kernels round differently in other memory formats."""
        if stored.layout != torch.strided or stored.stride() == skeleton.stride():
            return self._transfer.send([stored], self._device)[0]
        template = torch.empty_strided(skeleton.shape, skeleton.stride(), device="meta")
        return torch.empty_like(template, dtype=stored.dtype, device=self._device).copy_(stored)

    def _keep(self, slot: Slot) -> None:
        skeleton = slot.skeleton
        if skeleton.is_meta and self._device.type != "meta":
            # Left on meta, it would ignore a later load_state_dict, and some matmuls would return arbitrary numbers.
            filling = torch.nan if skeleton.is_floating_point() else 0
            return self._assign(slot, torch.full(skeleton.shape, filling, dtype=skeleton.dtype, device=self._device))
        if not why_unreadable(skeleton):
            check_frozen(slot, read(skeleton, Weight))
        if skeleton.device == self._device:
            self._values[slot] = skeleton
        else:
            self._assign(slot, move_tensor(skeleton.detach(), self._device))

    def _share(self, slot: Slot, donor: Slot) -> None:
        self._values[slot] = self._values[donor]
        if isinstance(self._values[slot], QUANTIZED_WEIGHTS) and _module_name(donor) in self.layouts:
            self.layouts[_module_name(slot)] = self.layouts[_module_name(donor)]

    def _assign(self, slot: Slot, value: Tensor) -> None:
        is_parameter = isinstance(slot.skeleton, nn.Parameter)
        self._values[slot] = nn.Parameter(value, slot.skeleton.requires_grad) if is_parameter else value


def _module_name(slot: Slot) -> str:
    return slot.key.rpartition(".")[0]


def _same(first: Weight | Tensor, second: Weight | Tensor) -> bool:
    if first.device.type == "meta" or second.device.type == "meta":
        return type(first) is type(second)
    if isinstance(first, Weight) and isinstance(second, Weight):
        return same_stored_weight(first, second)
    return type(first) is Tensor and type(second) is Tensor and same_bytes(first, second)
