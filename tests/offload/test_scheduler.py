"""The scheduler without streams. tests/gpu/test_scheduler.py has it with them."""

import pytest
import torch

from qrepack import QRepackError
from qrepack._offload.blocks import Block, Piece
from qrepack._offload.offloaded_tensor import OffloadedTensor
from qrepack._offload.planning import Plan
from qrepack._offload.scheduler import Backing, Scheduler
from qrepack._runtime.devices import CPU

SIZE = 256


@pytest.mark.parametrize("view", [slice(2 * SIZE), slice(SIZE // 2, 3 * SIZE // 2)])
def test_a_tensor_outside_its_block_is_refused(view):
    block = Block([Piece(torch.zeros(SIZE, dtype=torch.uint8), CPU)])
    scheduler = Scheduler(CPU)
    scheduler.adopt([block], Plan(set(), [2 * SIZE], []))
    outline = torch.empty(2 * SIZE, dtype=torch.uint8, device="meta")[view]
    with pytest.raises(QRepackError, match="outside its block"):
        OffloadedTensor.over(outline, CPU, Backing(scheduler, block, block.pieces[0], 0)).sum()
