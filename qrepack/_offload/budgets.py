"""What some models need of device memory and pinned memory, and the sizes that qrepack chooses or suggests."""

import re
import sys
from typing import NamedTuple

import torch
from torch import nn

from .._errors import QRepackError
from .._files.file_access import is_mapped
from .._sizes import parse_size
from .._weight.weight import parts_of
from .blocks import Block
from .host_memory import default_pinned_budget, pinned_size
from .placing import Division, divide_tensors, piece_of

_LEAST_MARGIN = 2 * 10**9
_FAILED_ALLOCATION = re.compile(r"Tried to allocate ([\d.]+ [KMG]iB)")


class Limits(NamedTuple):
    smallest_budget: int
    fixed_bytes: int  # These are the trainable parameters and the buffers.
    repack_bytes: int  # A plan that uploads loose blocks at each step sets this much aside.
    max_pinned: int

    def check(self, budget: int) -> None:
        if budget < self.smallest_budget:
            raise QRepackError(
                f"A budget of {budget:,} bytes is too small: max_memory must be at least {self.smallest_budget:,}, of "
                f"which {self.fixed_bytes:,} are trainable parameters and buffers, and the rest serves the largest "
                "block. To offload parameters that you do not train, call `requires_grad_(False)` on them."
            )


class MemoryNeeds:
    """The blocks of some models, and the least memory that they run in. Nothing is copied or changed."""

    def __init__(self, division: Division, device: torch.device, max_pinned: int | None) -> None:
        self.blocks = [
            Block([piece_of(tied, device) for tied in cut.ties], max(map(len, cut.ties)), cut.is_expert)
            for cut in division.blocks
        ]
        fixed = (part for _, tied in division.fixed for part in parts_of(piece_of(tied, device).outline))
        fixed_bytes = sum(part.nbytes for part in fixed)
        sizes = [block.nbytes for block in self.blocks]
        if max_pinned is None:
            parts = (part for block in self.blocks for _, part in block.stored_parts())
            max_pinned = default_pinned_budget(sum(p.nbytes for p in parts if p.is_cpu and not is_mapped(p)))
        repack_bytes = 0
        if pinned_size(sizes) > max_pinned:  # The weights of a loose block are repacked one at a time.
            repacked = (piece.nbytes for block in self.blocks for piece in block.pieces if piece.needs_repack)
            repack_bytes = max(repacked, default=0)
        smallest = fixed_bytes + min(repack_bytes + max(sizes, default=0), sum(sizes))
        self.limits = Limits(smallest, fixed_bytes, repack_bytes, max_pinned)


def smallest_budget(model: nn.Module, device: torch.device, max_pinned: int | None = None) -> int:
    return MemoryNeeds(divide_tensors([model]), device, max_pinned).limits.smallest_budget


def smaller_budget(budget: int, held: int, error: BaseException, limits: Limits) -> int | None:
    """Suggest a budget after running out with `held` bytes taken, or return None if no smaller one would run.

    It gives up a quarter at least, since the allocation that failed is seldom the last one.
    """
    if budget <= limits.smallest_budget:
        return None
    held, wanted = min(held, budget), _FAILED_ALLOCATION.search(str(error))
    freed = max(held // 4, parse_size(wanted[1], "The allocation") if wanted else 1)
    return max(held - freed, limits.smallest_budget)


def advice_for(budget: int, held: int, error: BaseException, limits: Limits) -> str:
    situation = f"qrepack.offload holds {held:,} bytes there, and the model can still be used."
    if (smaller := smaller_budget(budget, held, error, limits)) is None:
        return (
            f"{situation} `handle.resize` cannot go below {limits.smallest_budget:,}, so use smaller inputs, or free "
            "other memory."
        )
    megabytes = smaller // 10**6
    is_round = megabytes >= 10 and megabytes * 10**6 >= limits.smallest_budget
    size = f'"{megabytes}MB"' if is_round else f"{smaller:_}"
    return f"{situation} To leave more room, call `handle.resize({size})` and run it again."


def free_memory(device: torch.device, held: int = 0) -> int:
    """Return the free memory, with the `held` bytes that are qrepack's, less a margin for activations.

    The margin is a quarter, or 2 GB if that is more and under half.
    """
    module = torch.get_device_module(device)
    if hasattr(module, "mem_get_info"):
        free = module.mem_get_info(device)[0] + module.memory_reserved(device) - module.memory_allocated(device)
    elif hasattr(module, "recommended_max_memory"):
        free = module.recommended_max_memory() - module.current_allocated_memory()
    else:
        return sys.maxsize
    free += held
    return int(free - max(free // 4, min(_LEAST_MARGIN, free // 2)))
