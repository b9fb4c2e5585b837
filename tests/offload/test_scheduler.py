"""The scheduler without streams. tests/gpu/test_scheduler.py has it with them."""

import pytest
import torch

from qrepack import QRepackError
from qrepack._core.devices import CPU
from qrepack._offload.scheduler import Block, Scheduler
from qrepack._offload.tensor import Backing, OffloadedTensor

SIZE = 16


@pytest.mark.parametrize("host", [lambda memory: memory.clone(), lambda memory: memory[SIZE // 2 :]])
def test_a_tensor_outside_its_block_is_refused(host):
    memory, scheduler = (
        torch.zeros(2 * SIZE, dtype=torch.uint8),
        Scheduler(CPU, [torch.zeros(2 * SIZE, dtype=torch.uint8)]),
    )
    with pytest.raises(QRepackError, match="outside its block"):
        OffloadedTensor.over(host(memory), CPU, Backing(scheduler, Block(memory[:SIZE]))).sum()
