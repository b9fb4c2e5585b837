"""Shares out the budgets of device memory and pinned memory among a model's blocks."""

import sys
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import nn

from .._errors import QRepackError
from .._files.file_access import is_mapped
from .._weight.weight import parts_of
from .blocks import Block
from .host_memory import default_pinned_budget, pinned_size
from .placing import divide_tensors, piece_of
from .planning import Demand, plan_memory, plan_pinning

_LEAST_MARGIN = 2 * 10**9


class Shares(NamedTuple):
    """Where each block goes, by its index, and what that takes on the device."""

    resident: set[int]
    pinned: list[int]
    buffers: list[int]
    placed_bytes: int  # These are the resident blocks and the fixed tensors.
    working_bytes: int  # These are the buffers and the room for a repack.
    staged_bytes: int  # This is the size of the largest loose block that is uploaded at each step.


class MemoryNeeds:
    """The blocks of some models, and the tensors that stay on the device. Nothing is copied or changed."""

    def __init__(self, models: list[nn.Module], device: torch.device, max_pinned: int | None) -> None:
        self.division = divide_tensors(models)
        self.blocks = [Block([piece_of(tied, device) for tied in ties]) for _, ties in self.division.blocks]
        fixed = (part for tied in self.division.fixed for part in parts_of(piece_of(tied, device).outline))
        self._fixed_bytes = sum(part.nbytes for part in fixed)
        self._sizes = [block.nbytes for block in self.blocks]
        if max_pinned is None:
            parts = (part for block in self.blocks for _, part in block.stored_parts())
            max_pinned = default_pinned_budget(sum(p.nbytes for p in parts if p.is_cpu and not is_mapped(p)))
        self._max_pinned, self._repack_bytes = max_pinned, 0
        if pinned_size(self._sizes) > max_pinned:  # The weights of a loose block are repacked one at a time.
            repacked = (piece.nbytes for block in self.blocks for piece in block.pieces if piece.needs_repack)
            self._repack_bytes = max(repacked, default=0)

    @property
    def smallest_budget(self) -> int:
        return self._fixed_bytes + min(self._repack_bytes + max(self._sizes, default=0), sum(self._sizes))

    def share_out(self, budget: int, uses: Mapping[nn.Module, int]) -> Shares:
        """Plan within `budget` bytes on the device. `uses` says how often each model runs, beside the others."""
        if budget < self.smallest_budget:
            raise QRepackError(
                f"A budget of {budget:,} bytes is too small: max_memory must be at least {self.smallest_budget:,}, of "
                f"which {self._fixed_bytes:,} are trainable parameters and buffers, and the rest serves the largest "
                "block. To offload parameters that you do not train, call `requires_grad_(False)` on them."
            )
        # A block with a tied tensor runs twice.
        demands = [
            Demand(size, uses[model] * max(map(len, ties)))
            for size, (model, ties) in zip(self._sizes, self.division.blocks, strict=True)
        ]
        room = budget - self._fixed_bytes
        resident, buffers = plan_memory(demands, room if sum(self._sizes) <= room else room - self._repack_bytes)
        pinned = plan_pinning(demands, resident, self._max_pinned)
        unstaged = resident | set(pinned)
        staged = [size for index, size in enumerate(self._sizes) if index not in unstaged]
        placed = self._fixed_bytes + sum(self._sizes[index] for index in resident)
        working = sum(buffers) + (self._repack_bytes if staged else 0)
        return Shares(resident, pinned, buffers, placed, working, max(staged, default=0))


def free_memory(device: torch.device) -> int:
    """Return the free memory, less a margin for activations: a quarter, or 2 GB if that is more and under half."""
    module = torch.get_device_module(device)
    if hasattr(module, "mem_get_info"):
        free = module.mem_get_info(device)[0] + module.memory_reserved(device) - module.memory_allocated(device)
    elif hasattr(module, "recommended_max_memory"):
        free = module.recommended_max_memory() - module.current_allocated_memory()
    else:
        return sys.maxsize
    return int(free - max(free // 4, min(_LEAST_MARGIN, free // 2)))
