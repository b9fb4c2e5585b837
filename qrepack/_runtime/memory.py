"""Allocates tensors that are about to be filled. Backing their new pages costs more than any kernel."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar

import torch
from torch import Tensor

from .native import buffer, lib, threads
from .scoped import set_to
from .scratch import Scratch

LARGE_BYTES = 64 << 10  # Smaller tensors are left to the allocator, and to a fault on each page.


class Arena:
    """Host memory for the parts of many weights, which will last. See Note [The arena of a load].

    Its storages cannot be resized, so it gives none to a tensor that becomes a parameter itself.
    """

    def __init__(self) -> None:
        self._native: lib.Arena | None = None
        self.scratch = Scratch()  # For what is made on the way to those parts.

    def empty(self, size: Sequence[int], dtype: torch.dtype) -> Tensor:
        nbytes = math.prod(size) * dtype.itemsize
        native = self._native if nbytes >= LARGE_BYTES else None
        if native is not None and (allocation := native.allocate(nbytes, threads())) is not None:
            return torch.frombuffer(allocation, dtype=dtype).view(size).data  # As a view, it would show a base.
        tensor = torch.empty(size, dtype=dtype, device="cpu")
        # Memory that the process has freed but still holds costs nothing, so the arena starts once that has run out.
        if self._native is None and _is_large_and_on_host(tensor) and not lib.is_backed(buffer(tensor)):
            self._native = lib.Arena()
            return self.empty(size, dtype)
        return tensor


_arena: ContextVar[Arena | Scratch | None] = ContextVar("qrepack_arena", default=None)


def taken_from(arena: Arena | Scratch | None) -> AbstractContextManager[None]:
    """Have this module's functions take host memory from an arena, or from none, in this thread or task."""
    return set_to(_arena, arena)


def temporaries() -> AbstractContextManager[None]:
    """Keep what is allocated out of the current arena, since it will not last."""
    arena = _arena.get()
    return taken_from(arena.scratch if isinstance(arena, Arena) else arena)


def empty(size: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    if device.type == "cpu" and (arena := _arena.get()) is not None and math.prod(size) * dtype.itemsize >= LARGE_BYTES:
        return _prefaulted(arena.empty(size, dtype))
    return _prefaulted(torch.empty(size, dtype=dtype, device=device))


def copy_to(tensor: Tensor, device: torch.device, non_blocking: bool = False) -> Tensor:
    """Make a copy that shares no memory with `tensor`, and keeps its memory format."""
    if device.type != "cpu" or tensor.layout != torch.strided or not _is_large_and_on_host(tensor):
        return tensor.to(device, non_blocking=non_blocking, copy=True)
    if _arena.get() is not None and tensor.is_contiguous():
        return empty(tensor.shape, tensor.dtype, device).as_strided_(tensor.shape, tensor.stride()).copy_(tensor)
    return _prefaulted(torch.empty_like(tensor, device=device)).copy_(tensor)


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Give the values in another dtype, with the strides that `Tensor.to` would."""
    is_dense = tensor.layout == torch.strided and tensor.is_contiguous()
    if _arena.get() is None or not (is_dense and _is_large_and_on_host(tensor)):
        return tensor.to(dtype)
    return empty(tensor.shape, dtype, tensor.device).as_strided_(tensor.shape, tensor.stride()).copy_(tensor)


def _is_large_and_on_host(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.is_cpu and tensor.nbytes >= LARGE_BYTES


def _prefaulted(tensor: Tensor) -> Tensor:
    if _is_large_and_on_host(tensor):
        lib.prefault(buffer(tensor), threads())
    return tensor
