"""Turns the codes that other formats pack side by side into those of the plain layout, and back.

The plain layout pairs each 4-bit code with the one half the weight further on.
Take a byte with the neighbours (a0, a1) from the first half, and one with (b0, b1) from the second.
Exchanging a1 and b0 gives the plain bytes (a0, b0) and (a1, b1), and exchanging again undoes that.
numpy does it on slabs that stay in the cache, since each of torch's operators would wait for all of its threads.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor

from .._entries.lazy import LazyTensor
from .._files.file_access import memory_of
from .._runtime import memory
from .._runtime.devices import CPU

_SLAB_BYTES = 1 << 19
_LOW = numpy.uint32(0x0F0F0F0F)


def _exchange(first: NDArray[numpy.uint8], second: NDArray[numpy.uint8]) -> None:
    a, b = first.view(numpy.uint32), second.view(numpy.uint32)
    difference = a >> 4
    difference ^= b
    difference &= _LOW
    b ^= difference
    difference <<= 4
    a ^= difference


def _for_slabs(length: int, step: Callable[[int, int], object], at_once: int = 1) -> None:
    starts = range(0, length, _SLAB_BYTES * at_once)
    with ThreadPoolExecutor(torch.get_num_threads(), "qrepack-nibbles") as pool:
        list(pool.map(step, starts, [*starts[1:], length]))


def flip_signs(data: Tensor) -> Tensor:
    """Add 128 to each byte of a contiguous tensor in place, which turns signed codes into unsigned ones and back."""
    if not data.is_meta:
        codes = numpy.frombuffer(memory_of(data, data.nbytes), numpy.uint8)
        _for_slabs(len(codes), lambda start, end: numpy.bitwise_xor(codes[start:end], 128, out=codes[start:end]), 16)
    return data


def read_as_plain(stored: LazyTensor) -> Tensor:
    """Read neighbouring codes, whose halves are whole words, into the plain layout's flat bytes."""
    half, read = stored.nbytes // 2, stored.byte_reader()
    data = memory.empty((2 * half,), torch.uint8, CPU)
    pairs = numpy.frombuffer(memory_of(data, data.nbytes), "<u2")

    def step(start: int, end: int) -> None:
        first, second = read(start, end).numpy(), read(half + start, half + end).numpy()
        _exchange(first, second)
        numpy.multiply(second, 256, out=pairs[start:end], dtype=numpy.uint16)
        pairs[start:end] |= first

    _for_slabs(half, step)
    return data


def with_neighbours(data: Tensor) -> Tensor:
    """Undo `read_as_plain`."""
    result = memory.empty((data.numel(),), torch.uint8, CPU)
    pairs, halves = data.flatten().numpy().view("<u2"), result.numpy().reshape(2, -1)

    def step(start: int, end: int) -> None:
        first, second = halves[:, start:end]
        first[:], second[:] = pairs[start:end], pairs[start:end] >> 8
        _exchange(first, second)

    _for_slabs(len(pairs), step)
    return result
