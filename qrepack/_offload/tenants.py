"""One offloaded model: its blocks, its other tensors, and the steps that make it an ordinary model again.

Note [Who keeps a model alive]
A model's offloaded tensors and its hooks hold a lease, which holds the residency, which holds the tenant with its
blocks. Nothing leads back: a tenant and a handle know modules only weakly. So a deleted model is freed at once, and the
end of its lease tells the residency to let go of its blocks. A part of it that is still in use keeps the lease alive.
"""

import threading
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import Literal

import torch
from torch import Tensor, nn

from .._files.file_access import is_mapped
from .._model.inventory import slots_of
from .._tensor.cell import cell_of, is_offloaded, weight_of
from .blocks import Block
from .host_memory import HostMemory
from .parking import ParkedTensor, ParkingLot

Place = Literal["device", "pinned", "mapped", "pageable"]


class Undoing:
    """Steps that are taken in reverse order. Each is safe to repeat, and is forgotten only once it is done."""

    def __init__(self) -> None:
        self._steps: list[Callable[[], object]] = []

    def callback(self, function: Callable[..., object], *args: object) -> None:
        self._steps.append(partial(function, *args))

    def __call__(self) -> None:
        while self._steps:
            self._steps[-1]()
            self._steps.pop()


class Tenant:
    def __init__(self, number: int, name: str, model: nn.Module, runs: int, host_memory: HostMemory) -> None:
        self.number, self.host_memory = number, host_memory
        self.name = f"{name} {type(model).__name__}".strip() if name.isdigit() or not name else name
        self.runs = runs  # This estimates its steps for one result of its pipeline.
        self.own_blocks: list[Block] = []
        self.blocks: dict[Block, None] = {}  # These include the blocks that it shares with an earlier model, in order.
        self.lot = ParkingLot()
        self.undo = Undoing()
        self.may_have_parked = False
        self.is_trained = False  # A backward pass has followed its latest step.
        self.graphs: weakref.WeakSet[object] = weakref.WeakSet()  # Each stands for an output that awaits its gradient.
        self.callers: weakref.WeakSet[threading.Thread] = weakref.WeakSet()  # These threads are in its forward.
        self.step_bytes = 0
        self._root = weakref.ref(model)
        self._modules = weakref.WeakSet(model.modules())

    def modules(self) -> Iterable[nn.Module]:
        """List its modules, with any that were added since. Without the model, these are the ones that outlive it."""
        if (root := self._root()) is not None:
            return root.modules()
        return {module for survivor in self._modules for module in survivor.modules()}

    def fixed_tensors(self) -> list[Tensor]:
        """List the tensors that are in no block, parked or not."""
        tensors = (slot.tensor for module in self.modules() for slot in slots_of(module))
        return list({id(tensor): tensor for tensor in tensors if not is_offloaded(tensor)}.values())

    def awaits_backward(self) -> bool:
        """Tell whether a backward pass is likely to come.

        An encoder that was merely called outside `no_grad` leaves a graph too, but has nothing to train.
        """
        if not self.graphs:
            return False
        return torch.is_grad_enabled() or any(tensor.requires_grad for tensor in self.fixed_tensors())

    def bytes_on_host(self) -> dict[Place, int]:
        held: dict[Place, int] = {"pinned": self.host_memory.pinned_bytes, "mapped": 0, "pageable": 0}
        for _, part in (found for block in self.own_blocks for found in block.stored_parts()):
            if not any(part.data_ptr() in addresses for addresses in self.host_memory.pinned):
                held["mapped" if is_mapped(part) else "pageable"] += part.nbytes
        return held


def bytes_on(device: torch.device, tensors: Iterable[Tensor], with_parked: bool = False) -> int:
    """Add up the memory of those fixed tensors that are on the device, or would be."""
    counted = {id(t): t for t in tensors if t.device == device and (with_parked or not isinstance(t, ParkedTensor))}
    parts = (part for t in counted.values() for part in (weight_of(t).tensors() if cell_of(t) else [t]))
    return sum(part.numel() * part.element_size() for part in parts)
