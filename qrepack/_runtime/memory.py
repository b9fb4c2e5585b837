"""Allocates tensors that are about to be filled.

The first write to each new page makes the system supply that page, which costs more than any kernel. So the pages of a
large tensor are requested at once, on several threads. This is called prefaulting.
"""

import ctypes
import math
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar

import torch
from torch import Tensor

from .native import buffer, lib, threads
from .scoped import set_to
from .scratch import Scratch

LARGE_BYTES = 64 << 10  # A smaller tensor is not prefaulted, and takes no scratch memory.

# Only glibc has this function, and only its heap keeps the holes.
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
_scratch: ContextVar[Scratch | None] = ContextVar("qrepack_scratch", default=None)


def taken_from(scratch: Scratch | None) -> AbstractContextManager[None]:
    """Have `empty` and `cast` take host memory from `scratch` in this thread or task. None turns that off."""
    return set_to(_scratch, scratch)


def empty(size: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    if (
        device.type == "cpu"
        and (scratch := _scratch.get()) is not None
        and math.prod(size) * dtype.itemsize >= LARGE_BYTES
    ):
        return _prefaulted(scratch.empty(size, dtype))
    return _prefaulted(torch.empty(size, dtype=dtype, device=device))


def copy_to(tensor: Tensor, device: torch.device, non_blocking: bool = False) -> Tensor:
    """Make a copy that shares no memory with `tensor`, and keeps its memory format."""
    if device.type != "cpu" or tensor.layout != torch.strided or not _is_large_and_on_host(tensor):
        return tensor.to(device, non_blocking=non_blocking, copy=True)
    return _prefaulted(torch.empty_like(tensor, device=device)).copy_(tensor)


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Give the values in another dtype, with the strides that `Tensor.to` would."""
    is_dense = tensor.layout == torch.strided and tensor.is_contiguous()
    if _scratch.get() is None or not (is_dense and _is_large_and_on_host(tensor)):
        return tensor.to(dtype)
    return empty(tensor.shape, dtype, tensor.device).as_strided_(tensor.shape, tensor.stride()).copy_(tensor)


def release_freed() -> None:
    """Give the pages of freed memory back to the system, after code whose temporaries cannot come from a `Scratch`."""
    if _malloc_trim is not None:
        _malloc_trim(ctypes.c_size_t(0))


def _is_large_and_on_host(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.is_cpu and tensor.nbytes >= LARGE_BYTES


def _prefaulted(tensor: Tensor) -> Tensor:
    if _is_large_and_on_host(tensor):
        lib.prefault(buffer(tensor), threads())
    return tensor
