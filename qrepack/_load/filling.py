"""The consumer that fills a model: it builds each tensor of a plan once, on its device."""

from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack

import torch
from torch import Tensor, nn
from tqdm import tqdm

from .._entries.lazy import Lazy, LazyTensor, LazyWeight, refuse_broken_scales
from .._entries.state import is_deferred
from .._errors import CheckpointError
from .._files.places import Place
from .._files.reading import Batch, Use
from .._files.stored_tensors import StoredTensors
from .._formats.quanto_keys import MISFIT_REMEDY
from .._matmul.layout_choice import packing_for, wanted_packing
from .._model.freezing import quantize_onto
from .._model.inventory import Slot
from .._model.move import move_tensor
from .._model.qmodules import take_groups_of_weight
from .._passes.fitting import fitted_to
from .._runtime.devices import CPU, META
from .._runtime.memory import taken_from
from .._runtime.scratch import Scratch
from .._runtime.transfer import Transfer, transfer_for_load
from .._tensor.attributes import QUANTIZED_WEIGHTS
from .._tensor.cell import weight_of, why_unreadable
from .._tensor.tensor import as_parameter, tensor_for
from .._weight.capabilities import describe
from .._weight.parts import plain_weight
from .._weight.quantizing import checking_later
from .._weight.scheme import WeightTraits
from .._weight.weight import Weight
from .batched import BatchedRead, plan_batched_reads, start_read
from .entry_reader import EntryReader, places_read, source_of
from .placement import Placement
from .planning import Plan


class Filler:
    """Collects the new tensors. The model gets none of them before `commit`."""

    def __init__(self, plan: Plan, files: StoredTensors | None, placement: Placement) -> None:
        self._plan = plan
        self._files = files
        self._placement = placement
        self._reader = EntryReader(files)
        self._stack = ExitStack()
        self._transfers: dict[torch.device, Transfer] = {}
        self._scratch = Scratch()
        self._values: dict[Slot, Tensor] = {}
        self._source_bytes: dict[Lazy, int] = {}
        self.layouts: dict[str, str] = {}

    @property
    def bytes(self) -> int:
        """The size of the source's tensors that were loaded."""
        return sum(self._source_bytes.values())

    def build(self) -> None:
        """Read every entry. When this returns, all tensors have arrived on their devices."""
        plan = self._plan
        allows_batches = self._files is not None and self._files.allows_batches
        reads = plan_batched_reads(plan, self._placement) if allows_batches else {}
        batched: dict[Slot, Weight] = {}
        with self._stack:
            self._stack.enter_context(checking_later())
            batch = self._start_reading(reads)
            for slot in self._slots_with_progress():
                if slot in plan.twins:
                    self._share(slot, plan.twins[slot])
                elif batch is not None and slot in reads:
                    value = start_read(slot, reads[slot], batch)
                    if isinstance(value, Weight) and reads[slot].has_stored_scales:
                        batched[slot] = value
                    self._assign_entry(slot, plan.entries[slot.key], value)
                    batch.flush_if_full()
                elif slot.key in plan.entries:
                    self._fill(slot, plan.entries[slot.key])
                else:
                    self._keep(slot)
        for slot, weight in batched.items():
            refuse_broken_scales(slot.key, weight)

    def commit(self) -> None:
        for slot, value in self._values.items():
            slot.put(value)
            if slot.scheme is not None:
                take_groups_of_weight(slot.module)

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

    def _slots_with_progress(self) -> Iterable[Slot]:
        """The bar of the files counts only what is read from them directly."""
        entries = self._plan.entries.values()
        if not any(isinstance(entry, LazyWeight) and entry.is_fitted for entry in entries):
            return self._plan.slots
        bar: Iterable[Slot] = tqdm(self._plan.slots, "Fitting", unit="tensor", leave=False, disable=None, delay=1)
        return bar

    def _start_reading(self, reads: dict[Slot, BatchedRead]) -> Batch | None:
        """Announce what will be taken from the files. A wrong use costs time, and changes no value."""
        if self._files is None:
            return None
        uses: dict[Place, Use] = {}
        for slot in self._plan.slots:
            entry = self._plan.entries.get(slot.key)
            if entry is not None and slot not in self._plan.twins and self._device_of(slot) != META:
                uses.update(places_read(entry, "batch" if slot in reads else self._use_of(slot, entry)))
        return self._stack.enter_context(self._files.reading(uses))

    def _use_of(self, slot: Slot, entry: Lazy) -> Use:
        if self._device_of(slot) != CPU:
            return "convert"
        if isinstance(entry, LazyTensor):
            return "keep"
        packing = wanted_packing(WeightTraits(entry.scheme, entry.shape, entry.dtype), describe(CPU))
        return "keep" if entry.floats is None and packing is packing.plain else "convert"

    def _device_of(self, slot: Slot) -> torch.device:
        return self._placement.device_of(slot.key)

    def _transfer_to(self, device: torch.device) -> Transfer:
        if device not in self._transfers:
            self._transfers[device] = self._stack.enter_context(transfer_for_load(device))
        return self._transfers[device]

    def _fill(self, slot: Slot, entry: Lazy) -> None:
        device = self._device_of(slot)
        is_given = is_deferred(entry)
        if is_given:
            entry = fitted_to(slot, entry)
        if device == META and not is_given:
            value = _outline(slot, entry)
        elif isinstance(entry, LazyTensor):
            value = self._tensor(slot, entry, device)
        elif entry.floats is None:
            use = self._use_of(slot, entry)
            stored = self._reader.weight(slot, entry, use)
            _refuse_meta(slot, stored.tensors(), device)
            value = self._placed(stored, device, copy=entry.is_borrowed or use != "keep")
        else:
            with taken_from(self._scratch):  # The floats are dropped at once.
                floats = self._reader.tensor(entry.floats, "convert")
                _refuse_meta(slot, [floats], device)
                value = quantize_onto(_module_name(slot), floats, entry.scheme, device, self._transfer_to(device))
        self._assign_entry(slot, entry, value)
        if device == META:
            self._placement.leave(slot, entry, self._reader)

    def _tensor(self, slot: Slot, entry: LazyTensor, device: torch.device) -> Weight | Tensor:
        use = self._use_of(slot, entry)
        stored = self._reader.tensor(entry, use)
        _refuse_meta(slot, [stored], device)
        if not why_unreadable(stored):  # The caller's state dict may hold a quantized weight as one tensor.
            return self._placed(_checked_frozen(slot, weight_of(stored)), device, copy=True)
        if isinstance(stored, QUANTIZED_WEIGHTS):
            return move_tensor(stored, device, copy=True)
        skeleton = slot.tensor
        if stored.layout == torch.strided and stored.stride() != skeleton.stride():
            # quanto copies into the skeleton, and kernels round differently in other memory formats.
            template = torch.empty_strided(skeleton.shape, skeleton.stride(), device=META)
            return torch.empty_like(template, dtype=stored.dtype, device=device).copy_(stored)
        if use == "keep" and not entry.is_borrowed:
            return stored
        return self._transfer_to(device).send([stored], device)[0]

    def _placed(self, weight: Weight, device: torch.device, *, copy: bool) -> Weight:
        return weight.converted(packing_for(weight, device), device, copy, self._transfer_to(device))

    def _keep(self, slot: Slot) -> None:
        skeleton = slot.tensor
        device = self._device_of(slot)
        if skeleton.is_meta and device != META:
            # Left on meta, it would ignore a later load_state_dict, and some matmuls would return arbitrary numbers.
            filling = torch.nan if skeleton.is_floating_point() else 0
            self._assign(slot, torch.full(skeleton.shape, filling, dtype=skeleton.dtype, device=device))
            return
        if not why_unreadable(skeleton):
            _checked_frozen(slot, weight_of(skeleton))
        if skeleton.device == device:
            self._values[slot] = skeleton
        else:
            self._assign(slot, move_tensor(skeleton.detach(), device))

    def _share(self, slot: Slot, twin: Slot) -> None:
        value = self._values[twin]
        device = self._device_of(slot)
        if value.device == device:
            self._values[slot] = value
        else:  # A tie cannot span devices.
            self._assign(slot, move_tensor(value.detach(), device))
        if _module_name(twin) in self.layouts and not why_unreadable(value):
            self.layouts[_module_name(slot)] = weight_of(self._values[slot]).layout
        if device == META and slot.key in self._plan.entries:
            self._placement.leave(slot, self._plan.entries[slot.key], self._reader)

    def _assign_entry(self, slot: Slot, entry: Lazy, value: Weight | Tensor) -> None:
        source = source_of(entry)
        self._source_bytes[source] = source.nbytes
        if isinstance(value, Weight):
            self.layouts[_module_name(slot)] = value.layout
            value = tensor_for(value)
        self._assign(slot, value)

    def _assign(self, slot: Slot, value: Tensor) -> None:
        is_parameter = isinstance(slot.tensor, nn.Parameter)
        self._values[slot] = as_parameter(value, slot.tensor.requires_grad) if is_parameter else value


def _module_name(slot: Slot) -> str:
    return slot.key.rpartition(".")[0]


def _outline(slot: Slot, entry: Lazy) -> Weight | Tensor:
    if isinstance(entry, LazyWeight):
        return plain_weight(entry.scheme, [part.outline() for part in entry.parts], slot.tensor)
    return torch.empty_strided(entry.shape, slot.tensor.stride(), dtype=entry.dtype, device=META)


def _checked_frozen(slot: Slot, weight: Weight) -> Weight:
    if slot.scheme is not None and not slot.scheme.admits(weight.scheme):
        raise CheckpointError(f"{slot.key}: expected a weight of {slot.scheme}, found {weight}. {MISFIT_REMEDY}")
    return weight


def _refuse_meta(slot: Slot, tensors: list[Tensor], device: torch.device) -> None:
    if device != META and any(tensor.is_meta for tensor in tensors):
        raise CheckpointError(
            f"{slot.key}: expected values, found a tensor on the meta device. Take the state dict from a loaded model."
        )
