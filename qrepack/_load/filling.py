"""Builds the tensors of each group of tied slots, once, on the target device."""

from collections import Counter
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from .._files.reading import Batch
from .._matmul.layout_choice import packing_for
from .._model.conversion import Conversion, quantize_onto
from .._model.inventory import Slot
from .._model.move import move_tensor
from .._model.state_reader import StateReader
from .._runtime.memory import taken_from
from .._runtime.scratch import Scratch
from .._runtime.transfer import Transfer, transfer_for_load
from .._tensor.attributes import QUANTIZED_WEIGHTS
from .._tensor.cell import weight_of, why_unreadable
from .._tensor.tensor import as_parameter, tensor_for
from .._weight.weight import Weight, same_bytes
from .batched import BatchedRead, start_read
from .plans import GroupPlan, Placement
from .slot_values import check_frozen, take_stored


class Filler:
    """Collects the new tensors. The model gets none of them before `commit`."""

    def __init__(self, reader: StateReader, placement: Placement, conversion: Conversion, stack: ExitStack) -> None:
        """All tensors have arrived on their devices when `stack` closes."""
        self._reader, self._placement, self._stack = reader, placement, stack
        self._conversion = conversion
        self._transfers: dict[torch.device, Transfer] = {}
        self._scratch = Scratch()
        self._values: dict[Slot, Tensor] = {}
        self.layouts: dict[str, str] = {}
        self.bytes = 0

    def fill_from_batch(self, slot: Slot, read: BatchedRead, batch: Batch) -> None:
        value = start_read(slot, read, batch)
        self._reader.skip(slot.frozen_keys() if len(read.homes) > 1 else (slot.key,))
        self.bytes += sum(file.extents[key].nbytes for file, key in read.homes)
        if isinstance(value, Weight):
            self.layouts[_module_name(slot)] = value.layout
        self._assign(slot, tensor_for(value) if isinstance(value, Weight) else value)
        batch.flush_if_full()

    def fill(self, plan: GroupPlan) -> None:
        found: dict[Slot, Weight | Tensor] = {}
        for slot in (*plan.stored, *plan.borrowed):
            donor = plan.borrowed.get(slot)
            with taken_from(self._scratch if self._is_temporary(slot, plan) else None):
                stored = found[donor] if donor else take_stored(slot, self._reader, self._device_of(slot))
            # Tied tensors that were saved with different values, or that are converted differently, come apart.
            twins = (other for other, value in found.items() if value is stored or (not donor and _same(value, stored)))
            if twin := next((other for other in twins if self._conversion.is_alike(slot, other, stored.dtype)), None):
                self._share(slot, twin)
            else:
                self.bytes += 0 if donor else stored.nbytes
                self._build(slot, stored)
            found[slot] = stored
            if self._device_of(slot).type == "meta":
                self._placement.leave(slot, stored)
        kept: dict[int, Slot] = {}
        for slot in plan.missing:
            self._reader.skip(slot.frozen_keys())  # The rest of an incomplete weight is not unexpected.
            if (twin := kept.setdefault(id(slot.tensor), slot)) is slot:
                self._keep(slot)
            else:
                self._share(slot, twin)

    def commit(self) -> None:
        for slot, value in self._values.items():
            slot.put(value)

    def restore_trainable_identities(self, undo: ExitStack) -> None:
        """Put the new values into the old trainable Parameters, which an optimizer or DDP may hold."""
        sharers: dict[int, list[Slot]] = {}
        for slot, value in self._values.items():
            if (
                value.requires_grad
                and type(value) is type(slot.tensor) is nn.Parameter
                and slot.table[slot.name] is value
            ):
                sharers.setdefault(id(slot.tensor), []).append(slot)
        uses, old_uses = Counter(map(id, self._values.values())), Counter(id(slot.tensor) for slot in self._values)
        for slots in sharers.values():
            old, new = slots[0].tensor, self._values[slots[0]]
            is_whole_tie = uses[id(new)] == len(slots) == old_uses[id(old)]
            if is_whole_tie and old is not new and (old.device, old.dtype) == (new.device, new.dtype):
                undo.callback(setattr, old, "data", old.data)
                old.data = new.data
                for slot in slots:
                    slot.put(old)

    def replacements(self) -> dict[int, Tensor]:
        """Return the new tensors, by the id of the skeleton's."""
        return {id(slot.tensor): value for slot, value in self._values.items()}

    def new_dtype(self) -> torch.dtype | None:
        """Return the dtype that the checkpoint gave the first quantized weight, if the skeleton had another."""
        slot = next((slot for slot in self._values if slot.scheme), None)
        return self._values[slot].dtype if slot and self._values[slot].dtype != slot.tensor.dtype else None

    def _device_of(self, slot: Slot) -> torch.device:
        return self._placement.device_of(slot.key)

    def _is_temporary(self, slot: Slot, plan: GroupPlan) -> bool:
        """Tell whether a slot's floats are dropped once it is quantized, as an expert that is cut from its stack is."""
        is_only_user = len(plan.stored) == 1 and not plan.borrowed and self._device_of(slot).type != "meta"
        return is_only_user and slot.key in self._reader and self._conversion.scheme_for(slot) is not None

    def _transfer_to(self, device: torch.device) -> Transfer:
        if device not in self._transfers:
            self._transfers[device] = self._stack.enter_context(transfer_for_load(device))
        return self._transfers[device]

    def _build(self, slot: Slot, stored: Weight | Tensor) -> None:
        device, scheme = self._device_of(slot), self._conversion.scheme_for(slot)
        if device.type == "meta" and isinstance(stored, Tensor) and self._conversion.changes(slot, stored.dtype):
            stored = stored.to(device)  # Only its shape is needed, so it is not read.
        if scheme is not None and isinstance(stored, Tensor):
            with taken_from(self._scratch):
                values = self._conversion.cast(slot, stored)
                assert isinstance(values, Tensor)
                weight = quantize_onto(_module_name(slot), values, scheme, device, self._transfer_to(device))
        elif isinstance(stored := self._conversion.cast(slot, stored), Weight):
            copy = not self._reader.claim(stored.tensors())
            weight = stored.converted(packing_for(stored, device), device, copy, self._transfer_to(device))
        else:
            is_quantized = isinstance(stored, QUANTIZED_WEIGHTS)
            return self._assign(
                slot,
                move_tensor(stored, device, copy=True) if is_quantized else self._copy(stored, slot.tensor, device),
            )
        self.layouts[_module_name(slot)] = weight.layout
        self._assign(slot, tensor_for(weight))

    def _copy(self, stored: Tensor, skeleton: Tensor, device: torch.device) -> Tensor:
        """Copy with the skeleton's strides, as quanto does, since kernels round differently in other memory formats."""
        if stored.layout != torch.strided or stored.stride() == skeleton.stride():
            if stored.device == device and self._reader.claim([stored]):
                return stored
            return self._transfer_to(device).send([stored], device)[0]
        template = torch.empty_strided(skeleton.shape, skeleton.stride(), device="meta")
        return torch.empty_like(template, dtype=stored.dtype, device=device).copy_(stored)

    def _keep(self, slot: Slot) -> None:
        skeleton, device = slot.tensor, self._device_of(slot)
        if skeleton.is_meta and device.type != "meta":
            # Left on meta, it would ignore a later load_state_dict, and some matmuls would return arbitrary numbers.
            filling = torch.nan if skeleton.is_floating_point() else 0
            return self._assign(slot, torch.full(skeleton.shape, filling, dtype=skeleton.dtype, device=device))
        if not why_unreadable(skeleton):
            check_frozen(slot, weight_of(skeleton))
        if skeleton.device == device:
            self._values[slot] = skeleton
        else:
            self._assign(slot, move_tensor(skeleton.detach(), device))

    def _share(self, slot: Slot, donor: Slot) -> None:
        value, device = self._values[donor], self._device_of(slot)
        if value.device == device:
            self._values[slot] = value
        else:  # A tie cannot span devices.
            self._assign(slot, move_tensor(value.detach(), device))
        if not why_unreadable(value) and _module_name(donor) in self.layouts:
            self.layouts[_module_name(slot)] = weight_of(self._values[slot]).layout

    def _assign(self, slot: Slot, value: Tensor) -> None:
        is_parameter = isinstance(slot.tensor, nn.Parameter)
        self._values[slot] = as_parameter(value, slot.tensor.requires_grad) if is_parameter else value


def _module_name(slot: Slot) -> str:
    return slot.key.rpartition(".")[0]


def _same(first: Weight | Tensor, second: Weight | Tensor) -> bool:
    if first.device.type == "meta" or second.device.type == "meta":
        return type(first) is type(second)
    if isinstance(first, Weight) and isinstance(second, Weight):
        return first.equals(second)
    return type(first) is Tensor and type(second) is Tensor and same_bytes(first, second)
