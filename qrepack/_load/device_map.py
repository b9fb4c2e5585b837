"""Spreads a load over several devices, and has accelerate pass the activations on and fetch what is offloaded."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from .. import _libraries
from .._entries.lazy import Lazy, LazyWeight
from .._errors import CheckpointError, QRepackError, abridged
from .._files.reading import Use
from .._libraries.wrappers import bare_name, unwrapped
from .._model.inventory import Slot, modules_in
from .._runtime.devices import CPU, META, DeviceLike, resolve_device
from .._tensor.tensor import whole_weights
from .disk import OffloadedWeights
from .entry_reader import EntryReader, source_of
from .options import DeviceMap, LoadOptions, MaxMemory
from .placement import Placement
from .planning import Plan

STRATEGIES = ("auto", "balanced", "balanced_low_0", "sequential")


def choose_placement(model: nn.Module, options: LoadOptions) -> Placement:
    device, device_map = options.device, options.device_map
    if device is not None and device_map is not None:
        raise CheckpointError("Both a device and a device_map were given. Pass one of them.")
    if options.max_memory is not None and device_map not in STRATEGIES:
        raise CheckpointError(f"max_memory needs a device_map that is to be planned. Pass one of {list(STRATEGIES)}.")
    if device_map == "disk":
        device_map = {"": "disk"}
    if device_map is None:
        if device is None and (current := getattr(model, "hf_device_map", None)):
            return _Spread(model, current, LoadOptions(), dispatch=False)
        return Placement(model, device)
    if isinstance(device_map, Mapping) or device_map in STRATEGIES:
        return _Spread(model, device_map, options, dispatch=True)
    return Placement(model, _resolve("", device_map))


def _resolve(name: str, device: DeviceLike) -> torch.device:
    try:
        return resolve_device(device)
    except QRepackError as error:
        raise CheckpointError(f"The device_map's entry {name!r}: {error}") from error


class _Spread(Placement):
    def __init__(self, model: nn.Module, request: DeviceMap, options: LoadOptions, dispatch: bool) -> None:
        super().__init__(model, None)
        self._request, self._max_memory, self._dispatch = request, options.max_memory, dispatch
        self._folder, self._on_disk = options.offload_folder, set[str]()
        self._entries: dict[str, Any] = {}
        self._devices: dict[str, torch.device] = {}

    def choose_devices(self, model: nn.Module, plan: Plan) -> None:
        if isinstance(self._request, Mapping):
            self._entries = _in_models_names(model, self._request)
        else:
            with _packed_sizes(plan):
                self._entries = _infer(model, str(self._request), self._max_memory)
        keys = [slot.key for slot in plan.slots]
        known = {*keys, *modules_in(model), *dict(model.named_buffers())}
        if strangers := [repr(name) for name in self._entries if name not in known]:
            raise CheckpointError(
                f"The device_map names {abridged(strangers)}, which the model lacks. Correct the names."
            )
        self._devices = {
            name: _resolve(name, CPU if device == "disk" else device) for name, device in self._entries.items()
        }
        if unplaced := [key for key in keys if self._entry_of(key) is None]:
            raise CheckpointError(f"The device_map gives no device for {abridged(unplaced)}. Add their modules to it.")
        self._device = next((device for device in self._devices.values() if device != CPU), CPU)
        self._offloaded = OffloadedWeights(self._device, self._folder)
        for group in plan.groups:  # Ties that reach beyond the disk, and what the checkpoint lacks, stay in memory.
            if all(slot.key in plan.entries and self._may_stay_on_disk(slot) for slot in group):
                self._on_disk.update(slot.key for slot in group)
        if self._needs_hooks():
            _libraries.accelerate.require()

    def _may_stay_on_disk(self, slot: Slot) -> bool:
        return (
            self._dispatch
            and isinstance(slot.tensor, nn.Parameter)
            and self._entries[self._entry_of(slot.key) or ""] == "disk"
        )

    def _needs_hooks(self) -> bool:
        return self._dispatch and (len(set(self._devices.values())) > 1 or "disk" in self._entries.values())

    def _entry_of(self, key: str) -> str | None:
        while key and key not in self._entries:
            key = key.rpartition(".")[0]
        return key if key in self._entries else None

    def device_of(self, key: str) -> torch.device:
        if key in self._on_disk:
            return META
        entry = self._entry_of(key)
        return self._device if entry is None else self._devices[entry]

    def leave(self, slot: Slot, entry: Lazy, reader: EntryReader) -> None:
        if self._folder is None and source_of(entry) is not entry:
            raise CheckpointError(
                f"{slot.key} goes to the disk, and the checkpoint's own file does not hold it quantized or cast as it "
                "should be. Pass an offload_folder for it."
            )
        use: Use = "leave" if self._folder is None else "convert"
        stored = reader.weight(slot, entry, use) if isinstance(entry, LazyWeight) else reader.tensor(entry, use)
        self._offloaded.leave_on_disk(slot.key, stored)

    def finish(self, model: nn.Module) -> None:
        self._offloaded.map_copies()
        if self._needs_hooks():
            # accelerate knows these two only by name, and offloads them unless the CPU runs the model.
            places = {
                name: "disk" if self._entries[name] == "disk" else "cpu" if device == CPU else device
                for name, device in self._devices.items()
            }
            offloading = ("disk",) if self._device == CPU else ("disk", "cpu")
            for key, parameter in model.named_parameters(remove_duplicate=False):
                if key not in self._on_disk and places[self._entry_of(key) or ""] in offloading:
                    self._offloaded.in_memory[key] = parameter.detach()
            skip_keys = getattr(unwrapped(model), "_skip_keys_device_placement", None)
            with whole_weights():  # accelerate calls `state_dict()` on every module, only for the keys.
                _libraries.accelerate.dispatch(model, places, self._device, self._offloaded, skip_keys)
        if self._dispatch:
            vars(model)["hf_device_map"] = self._entries


def _in_models_names(model: nn.Module, device_map: Mapping[str, object]) -> dict[str, Any]:
    """Let a wrapped model take the bare one's names too. An outer module comes first, and covers its wrappers."""
    names = [*modules_in(model), *dict(model.named_parameters(remove_duplicate=False))]
    known = {bare_name(name, model): name for name in reversed(names)} | {name: name for name in names}
    return {known.get(name, name): device for name, device in device_map.items()}


def _infer(model: nn.Module, strategy: str, max_memory: MaxMemory | None) -> dict[str, Any]:
    if not isinstance(max_memory, Mapping | None):
        raise CheckpointError(f"max_memory is {max_memory!r}. Pass a size per device: {{0: '8GB', 'cpu': '32GB'}}.")
    memory: Any = None if max_memory is None else dict(max_memory)
    for device in memory or ():
        if device not in ("cpu", "disk"):
            _resolve("max_memory", device)
    try:
        return _libraries.accelerate.infer_device_map(model, strategy, memory)
    except (TypeError, ValueError) as error:
        raise CheckpointError(f"Cannot plan a device_map: {error}. Correct max_memory.") from error


@contextmanager
def _packed_sizes(plan: Plan) -> Iterator[None]:
    """Give the model stand-ins of the true sizes for a moment, since accelerate sizes a tensor by shape and dtype."""
    originals = {slot: slot.table[slot.name] for slot in plan.slots if slot.key in plan.entries}
    try:
        for slot in originals:
            if slot in plan.twins:
                twin = plan.twins[slot]
                slot.put(twin.table[twin.name])
                continue
            entry = plan.entries[slot.key]
            shifts = entry.parts[2:] if isinstance(entry, LazyWeight) else ()  # Some layouts keep these twice.
            size = entry.nbytes + sum(shift.nbytes for shift in shifts)
            stand_in = torch.empty(size, dtype=torch.uint8, device="meta")
            slot.put(nn.Parameter(stand_in, requires_grad=False) if isinstance(slot.tensor, nn.Parameter) else stand_in)
        yield
    finally:
        for slot, original in originals.items():
            slot.table[slot.name] = original
