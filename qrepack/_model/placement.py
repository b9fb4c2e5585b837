"""Decides which device each tensor of a load goes to."""

import torch
from torch import Tensor, nn

from .._core.devices import CPU, DeviceLike, resolve_device
from .._core.weight import Weight
from .plans import GroupPlan
from .source import Source


class Placement:
    """One device for everything."""

    def __init__(self, model: nn.Module, device: DeviceLike | None) -> None:
        first = next(model.parameters(), None)
        default = CPU if first is None or first.is_meta else first.device
        self._device = default if device is None else resolve_device(device)

    def plan(self, model: nn.Module, plans: list[GroupPlan], source: Source) -> None:
        """Called once the model has its quantized modules, before any tensor is built."""

    def device_of(self, key: str) -> torch.device:
        return self._device

    def leave(self, key: str, stored: Weight | Tensor) -> None:
        """Gets the checkpoint's own memory for a tensor that goes to `meta`."""

    def finish(self, model: nn.Module) -> None:
        """Called once the model has its tensors."""
