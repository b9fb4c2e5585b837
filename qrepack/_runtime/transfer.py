"""Copies between devices: direct ones, and a load's uploads through pinned memory."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor

from . import memory, native


class Transfer:
    # This says whether a model may keep the copies that were sent with `to_repack`, or has to copy them again.
    is_keepable = True

    def __init__(self, non_blocking: bool = False) -> None:
        self._non_blocking = non_blocking

    def send(self, tensors: Sequence[Tensor], device: torch.device, *, to_repack: bool = False) -> list[Tensor]:
        """Copy tensors to a device. With `to_repack`, a kernel reads the copies next, and then they are dropped."""
        # Copies to a GPU arrive in order, so waiting for the last waits for all.
        early = self._non_blocking or (device.type == "cuda" and all(tensor.is_cpu for tensor in tensors))
        last = len(tensors) - 1
        return [memory.copy_to(t, device, early if i < last else self._non_blocking) for i, t in enumerate(tensors)]

    def settle(self, device: torch.device) -> None:
        """Wait for the repack that follows a blocking upload, since any stream may read the result next."""
        if device.type == "cuda" and not self._non_blocking and self.is_keepable:
            torch.cuda.current_stream(device).synchronize()


class StagedUpload(Transfer):
    """Uploads through a ring of pinned slots, so that reading, uploading and repacking overlap.

    Note [Stream order of a load]
    - The host fills a slot while earlier ones are uploaded. When a slot is full, an event is recorded on each stream,
      and the host waits for both events before it fills that slot again.
    - Bytes that will be repacked travel on a side stream, beside the previous weight's repack. The current stream then
      waits for the side stream, and `record_stream` keeps their memory from being reused before the repack has run.
    - Everything that the model keeps is allocated and written on the current stream, so its memory belongs to that
      stream's pool and needs no further care.
    """

    is_keepable = False
    SLOTS = 4
    SLOT_BYTES = 16 << 20
    _ALIGNMENT = 256

    def __init__(self, device: torch.device, slots: Sequence[Tensor]) -> None:
        super().__init__()
        self._device = device
        self._current, self._side = torch.cuda.current_stream(device), _side_stream(device)
        self._ring: deque[tuple[Tensor, list[torch.cuda.Event]]] = deque((slot, []) for slot in slots)
        self._used = 0

    def send(self, tensors: Sequence[Tensor], device: torch.device, *, to_repack: bool = False) -> list[Tensor]:
        if device != self._device or not all(map(_can_be_staged, tensors)):
            return super().send(tensors, device, to_repack=to_repack)
        if not to_repack:
            return [self._upload(tensor) for tensor in tensors]
        with torch.cuda.stream(self._side):
            copies = [self._upload(tensor) for tensor in tensors]
        self._current.wait_stream(self._side)
        for copy in copies:
            copy.record_stream(self._current)
        return copies

    def finish(self) -> None:
        self._side.synchronize()
        self._current.synchronize()

    def _upload(self, tensor: Tensor) -> Tensor:
        copy = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=self._device)
        source, target = native.as_bytes(tensor), native.as_bytes(copy)
        done = 0
        while done < len(source):
            staged = self._reserve(len(source) - done)
            staged.copy_(source[done : done + len(staged)])
            target[done : done + len(staged)].copy_(staged, non_blocking=True)
            done += len(staged)
        return copy

    def _reserve(self, size: int) -> Tensor:
        """Take up to `size` pinned bytes that no upload is still reading."""
        slot, events = self._ring[0]
        if self._used >= len(slot):
            events[:] = [self._side.record_event(), self._current.record_event()]
            self._ring.rotate(-1)
            slot, events = self._ring[0]
            for event in events:
                event.synchronize()
            self._used = 0
        staged = slot[self._used : self._used + size]
        self._used += -(-len(staged) // self._ALIGNMENT) * self._ALIGNMENT
        return staged


def _can_be_staged(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.is_cpu and tensor.layout == torch.strided and tensor.is_contiguous()


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """Keep one upload stream per device, because torch caches freed memory by stream."""
    return torch.cuda.Stream(device)


def _pinned_slots() -> list[Tensor]:
    """Allocate the pinned slots, or return no slots if the system refuses to pin. torch caches them for later loads."""
    try:
        size = StagedUpload.SLOT_BYTES
        return [torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True) for _ in range(StagedUpload.SLOTS)]
    except RuntimeError:
        return []


@contextmanager
def transfer_for_load(device: torch.device) -> Iterator[Transfer]:
    """Choose how a load reaches a device. When the block ends, all that it sent has arrived."""
    if device.type != "cuda":
        yield Transfer()
        return
    with torch.cuda.device(device):
        if not (slots := _pinned_slots()):
            yield Transfer()
            torch.cuda.current_stream(device).synchronize()
            return
        upload = StagedUpload(device, slots)
        try:
            yield upload
        finally:
            upload.finish()
