import ctypes
import mmap
import sys

import pytest
import torch

from qrepack._core import native

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux is asked to back memory")
MB = 1 << 20
MADV_POPULATE_WRITE = 23


def resident_pages(tensor):
    states = torch.empty(tensor.nbytes // mmap.PAGESIZE, dtype=torch.uint8)
    address, out = ctypes.c_void_p(tensor.data_ptr()), ctypes.c_void_p(states.data_ptr())
    assert ctypes.CDLL(None).mincore(address, ctypes.c_size_t(tensor.nbytes), out) == 0
    return (states & 1).bool()


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("size", [MB, 3 * MB, 41 * MB])
def test_a_new_buffer_is_backed_and_its_neighbours_are_not(size, threads):
    memory = mmap.mmap(-1, size + 6 * MB, flags=mmap.MAP_PRIVATE)
    try:
        memory.madvise(mmap.MADV_NOHUGEPAGE)  # Some systems give huge pages unasked.
        memory.madvise(MADV_POPULATE_WRITE, 0, mmap.PAGESIZE)
    except OSError:
        pytest.skip("this Linux lacks huge pages or MADV_POPULATE_WRITE")
    whole, margin = torch.frombuffer(memory, dtype=torch.uint8), 3 * MB // mmap.PAGESIZE
    native.lib.prefault(native.buffer(whole[3 * MB : -3 * MB]), threads)
    resident = resident_pages(whole)
    assert resident[margin:-margin].all()
    assert not resident[1:margin].any()
    assert not resident[-margin:].any()
