import ctypes
import mmap
import os
import sys

import pytest
import torch

from qrepack._runtime import native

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


@pytest.mark.parametrize("threads", [1, 3])
def test_a_cached_read_is_whole_or_says_that_it_is_not(tmp_path, threads):
    content, found = torch.randint(256, [MB], dtype=torch.uint8), torch.zeros(MB - 11, dtype=torch.uint8)
    (tmp_path / "file").write_bytes(content.numpy())
    with open(tmp_path / "file", "rb") as file:
        try:
            os.preadv(file.fileno(), [bytearray(1)], 0, os.RWF_NOWAIT)
        except OSError:
            pytest.skip("this file system does not tell what it has cached")
        assert native.lib.read_cached(file.fileno(), 11, native.buffer(found), threads)
        assert torch.equal(found, content[11:])
        assert not native.lib.read_cached(file.fileno(), 12, native.buffer(found), threads)
    assert not native.lib.read_cached(-1, 0, native.buffer(found), threads)
