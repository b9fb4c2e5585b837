"""Moves the blocks that are uploaded again and again into pinned memory, and sizes the staging for the others."""

from collections import Counter
from collections.abc import Sequence, Set

from .._runtime.torch_private import inference
from .blocks import Block
from .planning import Demand, plan_pinning
from .tenants import Tenant


def pin_blocks(tenants: Sequence[Tenant], streamed: Set[Block], takes_turns: bool, max_pinned: int) -> None:
    """Pin what is left of the budget's worth. `streamed` are uploaded at every step.

    Where the models take turns, the other blocks are uploaded once for each turn, and so come second.
    """
    owned = [(tenant, block) for tenant in tenants for block in tenant.own_blocks]
    demands, left_out = [], set()
    for index, (tenant, block) in enumerate(owned):
        uses = tenant.runs * block.uses * (2 if block in streamed else 1)
        demands.append(Demand(block.nbytes, uses, block.is_expert, model=tenant.number))
        if block.host is not None or not (takes_turns or block in streamed):
            left_out.add(index)
    room = max_pinned - sum(tenant.host_memory.carved_bytes for tenant in tenants)
    chosen = [owned[index] for index in plan_pinning(demands, left_out, max(room, 0))]
    with inference(False):
        for tenant in tenants:
            blocks = [block for owner, block in chosen if owner is tenant]
            for index, host in tenant.host_memory.carve([block.nbytes for block in blocks]):
                blocks[index].read_ahead()
                blocks[index].pin(host)
        for piece in (piece for _, block in owned if block.host is None for piece in block.pieces):
            piece.leave_loose()


def staged_bytes(tenants: Sequence[Tenant], streamed: Set[Block], takes_turns: bool) -> int:
    """Return the size of the largest loose block that is worth a staging slot.

    Of the blocks that arrive once for each turn, those are a model's repeated layers. Its one huge embedding is not.
    """
    loose = [block for tenant in tenants for block in tenant.own_blocks if block.host is None]
    counts = Counter(block.nbytes for block in loose)
    worthy = (block for block in loose if block in streamed or (takes_turns and counts[block.nbytes] > 1))
    return max((block.nbytes for block in worthy), default=0)
