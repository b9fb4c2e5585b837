"""Puts memory into a known state before a step, since that decides most of a load's time.

A virtual machine may hand its free pages to the host within seconds. Their next touch then costs many times more.
"""

import mmap
import sys
import time
from contextlib import suppress

import torch

from qrepack._bench.steps import Prepared, Step, Task
from qrepack._bench.timing import keep_freed_memory

_POPULATE_WRITE = 23
_IDLE_SECONDS = 4


def at_hand(step: Step, task: Task) -> Prepared:
    """The new pages were in use a moment ago, so they cost what they do on a machine of its own."""
    prepared = step(task)
    if sys.platform == "linux":
        with mmap.mmap(-1, task.subject.nbytes * 5 // 4, flags=mmap.MAP_PRIVATE) as pages, suppress(OSError):
            pages.madvise(_POPULATE_WRITE)
    return prepared


def idle(step: Step, task: Task) -> Prepared:
    """The host has had the time to take the free pages back."""
    prepared = step(task)
    time.sleep(_IDLE_SECONDS)
    return prepared


def reused(step: Step, task: Task) -> Prepared:
    """The process still holds the pages of an earlier run, as with an allocator that keeps what is freed."""
    keep_freed_memory()
    torch.ones(task.subject.nbytes * 5 // 4, dtype=torch.uint8)
    step(task)[0]()
    return step(task)
