"""What a test can ask of the stand-in, and impose on it."""

import ctypes
import gc
import itertools
from collections import Counter
from contextlib import contextmanager

import torch

PINNED = 2
_PLACES = ("cpu", "cuda:0", "cuda:1")

library = ctypes.CDLL(None)


def _call(name, result, *arguments):
    function = getattr(library, f"stand_in_{name}")
    function.restype = result
    return function(*arguments)


def count(name):
    """The launches so far of a kernel in csrc/cuda/table.h, or the bytes copied between two places: "cpu cuda:0"."""
    return _call("count", ctypes.c_size_t, name.encode())


@contextmanager
def traffic():
    """Gives a Counter, which afterwards holds the bytes that the block copied, by (source, destination)."""
    routes = list(itertools.product(_PLACES, repeat=2))
    moved, before = Counter(), [count(" ".join(route)) for route in routes]
    yield moved
    moved += {route: count(" ".join(route)) - start for route, start in zip(routes, before, strict=True)}


def take_faults():
    """The races and refused launches since the last call. See Note [Late work and races]."""
    return _call("take_faults", ctypes.c_char_p).decode().splitlines()


def memory_in_use():
    gc.collect()
    return torch.cuda.memory_allocated()


@contextmanager
def only_free(place, size):
    """Leaves `size` bytes to allocate on the device with that index, or in PINNED memory."""
    gc.collect()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    torch._C._host_emptyCache()
    before = _call("leave", ctypes.c_size_t, place, ctypes.c_size_t(size))
    try:
        yield
    finally:
        _call("leave", ctypes.c_size_t, place, ctypes.c_size_t(before))
