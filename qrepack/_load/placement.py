"""Says which device each tensor of a load goes to."""

import torch
from torch import nn

from .._entries.lazy import Lazy
from .._model.inventory import Slot
from .._runtime.devices import CPU, DeviceLike, resolve_device
from .entry_reader import EntryReader
from .planning import Plan


class Placement:
    """Puts everything on one device. A subclass spreads a model over several."""

    def __init__(self, model: nn.Module, device: DeviceLike | None) -> None:
        first = next(model.parameters(), None)
        default = CPU if first is None or first.is_meta else first.device
        self._device = default if device is None else resolve_device(device)

    def choose_devices(self, model: nn.Module, plan: Plan) -> None:
        """It is called once the model has its quantized modules, and before any tensor is built."""

    def device_of(self, key: str) -> torch.device:
        return self._device

    def leave(self, slot: Slot, entry: Lazy, reader: EntryReader) -> None:
        """Take note of the values of a slot that goes to `meta`."""

    def finish(self, model: nn.Module) -> None:
        """Make the model ready to run, once it has its tensors."""
