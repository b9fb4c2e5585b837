"""Decides, from the keys alone, where each slot gets its values from and which device they go to."""

from collections.abc import Container
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from .. import _libraries
from .._errors import CheckpointError
from .._formats.quanto_keys import ACTIVATION_SCALES, MISFIT_REMEDY, part_keys, scale_key
from .._libraries.wrappers import bare_name, unwrapped
from .._model.buffers import initialize_absent
from .._model.conversion import Conversion
from .._model.inventory import Slot
from .._model.qmodules import has_quantizable_weight
from .._model.state_reader import StateReader
from .._runtime.devices import CPU, DeviceLike, resolve_device
from .._weight.weight import Weight


@dataclass
class GroupPlan:
    """Where each slot of a tied group gets its values from."""

    stored: dict[Slot, tuple[str, ...]] = field(default_factory=dict)  # With the keys that hold it.
    borrowed: dict[Slot, Slot] = field(default_factory=dict)  # An absent slot, and the tied one that stands in.
    missing: dict[Slot, list[str]] = field(default_factory=dict)

    def slots(self) -> list[Slot]:
        return [*self.stored, *self.borrowed, *self.missing]


def plan_group(group: list[Slot], reader: StateReader, excused: Container[Slot]) -> GroupPlan:
    """Plan one tied group. The `excused` slots keep their values, and no key of theirs counts as missing."""
    absent = {slot: absent_keys(slot, reader) for slot in group}
    plan = GroupPlan()
    for slot, keys in absent.items():
        if not keys:
            plan.stored[slot] = (slot.key,) if slot.key in reader else slot.frozen_keys()
    for slot, keys in absent.items():
        if not keys:
            continue
        is_incomplete = len(keys) < len(slot.frozen_keys())
        if not is_incomplete and (donor := _donor(slot, list(plan.stored), reader)):
            plan.borrowed[slot] = donor
        else:
            plan.missing[slot] = [] if slot in excused else keys
    return plan


def initialize_missing(
    model: nn.Module, modules: dict[str, nn.Module], plans: list[GroupPlan], dtype: torch.dtype | None, strict: bool
) -> None:
    """Have the model's library initialise what the checkpoint lacks. What it never saves is then not missing."""
    inner = unwrapped(model)
    missing = {slot: plan for plan in plans for slot, keys in plan.missing.items() if keys and slot.scheme is None}
    # A Linear that nothing fills would be random, whatever the library lists.
    never_saved = [
        slot
        for slot in missing
        if _libraries.transformers_keys.is_never_saved(inner, bare_name(slot.key, model))
        and not has_quantizable_weight(slot.module)
    ]
    initialize_absent(modules, never_saved if strict else list(missing), dtype)
    for slot in never_saved:
        if not slot.tensor.is_meta:
            missing[slot].missing[slot] = []


def add_activation_scales(groups: list[list[Slot]], reader: StateReader, conversion: Conversion) -> None:
    """Give the layers that a load quantizes the scales of 1 that quanto starts with, in the dtype of their weight."""
    weights = {slot.module: [slot, *group] for group in groups for slot in group if slot.name == "weight"}
    for group in groups:
        for slot in group:
            if slot.module in conversion.frozen_layers and slot.name in ACTIVATION_SCALES:
                stored = [reader.dtype_of(weight.key) for weight in weights.get(slot.module, ())]
                dtype = next(filter(None, stored), slot.tensor.dtype)
                reader.put({slot.key: torch.ones((), dtype=dtype, device=CPU)})


def fill_in_abandoned_ties(modules: dict[str, nn.Module], groups: list[list[Slot]], reader: StateReader) -> None:
    """Copy a tensor that was saved once to the key that is no longer tied to it. An untied head is never copied."""
    alone = {group[0].key: group[0] for group in groups if len(group) == 1 and group[0].scheme is None}
    for tie in _libraries.transformers.possible_ties(modules):
        for stored, absent in (tie, tie[::-1]):
            if absent in alone and stored in reader and absent not in reader and scale_key(absent) not in reader:
                owner = modules[absent.rpartition(".")[0]]
                if not (isinstance(owner, nn.Linear) and alone[absent].name == "weight"):
                    reader.duplicate(stored, absent)


def skip_tied_copies(groups: list[list[Slot]], reader: StateReader) -> None:
    """Have slots that the file ties borrow their tensor, instead of reading it again, where no other could stand in."""
    for group in groups if reader.ties else ():
        followers = [slot for slot in group if slot.key in reader.ties]
        stored = {slot.key for slot in group if slot not in followers and not absent_keys(slot, reader)}
        if len(stored) == 1 and stored == {reader.ties[slot.key] for slot in followers}:
            reader.skip(key for slot in followers for key in (slot.key, *slot.frozen_keys()))


def _donor(slot: Slot, stored: list[Slot], reader: StateReader) -> Slot | None:
    floats = [other for other in stored if other.key in reader]
    frozen = [other for other in stored if other.key not in reader]
    # A quantized module takes a float weight too, and quantizes it on the fly.
    candidates = (
        floats + frozen if slot.scheme is None else [other for other in frozen if other.scheme == slot.scheme] + floats
    )
    return next(iter(candidates), None)


class Placement:
    """Puts everything on one device. A subclass spreads a model over several."""

    def __init__(self, model: nn.Module, device: DeviceLike | None) -> None:
        first = next(model.parameters(), None)
        default = CPU if first is None or first.is_meta else first.device
        self._device = default if device is None else resolve_device(device)

    def plan(self, model: nn.Module, plans: list[GroupPlan], reader: StateReader, conversion: Conversion) -> None:
        """Choose the devices, once the model has its quantized modules and before any tensor is built."""

    def device_of(self, key: str) -> torch.device:
        return self._device

    def leave(self, slot: Slot, stored: Weight | Tensor) -> None:
        """Take the checkpoint's own memory for a tensor that goes to `meta`."""

    def finish(self, model: nn.Module) -> None:
        """Make the model ready to run, once it has its tensors."""


def absent_keys(slot: Slot, reader: StateReader) -> list[str]:
    """List the slot's keys that the checkpoint lacks. Raise if it has the slot in another qtype."""
    if slot.key in reader:
        return []
    expected = slot.frozen_keys() or (slot.key,)
    if expected[0] not in reader:
        for qtype, found in (("qint4", "a qint2 or qint4 weight"), ("qint8", "an 8-bit weight")):
            if (codes := part_keys(slot.key, qtype)[0]) in reader:
                wanted = f"a {slot.scheme.qtype} weight" if slot.scheme else "an unquantized tensor"
                raise CheckpointError(
                    f"{slot.key}: expected {wanted}, as the quantization map says, found {found} ({codes}). "
                    f"{MISFIT_REMEDY}"
                )
    return [key for key in expected if key not in reader]
