"""The weights that a `device_map` offloads, as accelerate asks for them."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor

from .._errors import CheckpointError
from .._files.file_access import MappedFile, memory_of
from .._files.sources import PathLike
from .._matmul.layout_choice import placed
from .._runtime.torch_private import inference
from .._tensor.tensor import tensor_for
from .._weight.weight import Weight, parts_of, with_parts

_FILE, _ALIGNMENT = "weights", 64


class OffloadedWeights(Mapping[str, Tensor]):
    """Those on disk stay mapped, so they outlast a save that replaces their file."""

    def __init__(self, device: torch.device, folder: PathLike | None) -> None:
        self._device, self._folder = device, folder
        self._own_folder: TemporaryDirectory[str] | None = None  # It goes when the model does.
        self._stored: dict[str, Weight | Tensor] = {}
        self._offsets: dict[str, list[int]] = {}  # In the one file of copies, for tensors that are not mapped yet.
        self.in_memory: dict[str, Tensor] = {}

    def leave_on_disk(self, key: str, stored: Weight | Tensor) -> None:
        if self._folder is not None:
            self._offsets[key] = self._append(parts_of(stored), self._folder)
            stored = with_parts(stored, [torch.empty(t.shape, dtype=t.dtype, device="meta") for t in parts_of(stored)])
        self._stored[key] = stored

    def _append(self, tensors: list[Tensor], folder: PathLike) -> list[int]:
        """All copies share one file, because each mapping keeps its file open."""
        try:
            if self._own_folder is None:
                os.makedirs(folder := os.path.expanduser(folder), exist_ok=True)
                self._own_folder = TemporaryDirectory(prefix="qrepack-", dir=folder, ignore_cleanup_errors=True)
            with Path(self._own_folder.name, _FILE).open("ab") as file:
                offsets = []
                for tensor in (tensor.contiguous() for tensor in tensors):
                    file.write(bytes(_ALIGNMENT - file.tell() % _ALIGNMENT))
                    offsets.append(file.tell())
                    file.write(memory_of(tensor, tensor.nbytes))
                return offsets
        except OSError as error:
            raise CheckpointError(f"Cannot offload into {folder}: {error}. Name a folder with enough room.") from error

    def map_copies(self) -> None:
        """Call it once, after the last tensor."""
        if self._own_folder is None:
            return
        file = MappedFile(Path(self._own_folder.name, _FILE), is_writable=False)
        for key, offsets in self._offsets.items():
            parts = [
                file.tensor(offset, t.nbytes, t.dtype).view(t.shape) if t.numel() else torch.empty_like(t, device="cpu")
                for offset, t in zip(offsets, parts_of(self._stored[key]), strict=True)
            ]
            self._stored[key] = with_parts(self._stored[key], parts)

    def __getitem__(self, key: str) -> Tensor:
        if key in self.in_memory:
            return self.in_memory[key]
        with inference(False):
            if isinstance(stored := self._stored[key], Weight):
                return tensor_for(placed(stored, self._device, copy=True))
            return stored.to(self._device, copy=True)

    def __contains__(self, key: object) -> bool:
        return key in self.in_memory or key in self._stored

    def __iter__(self) -> Iterator[str]:
        return iter([*self.in_memory, *self._stored])

    def __len__(self) -> int:
        return len(self.in_memory) + len(self._stored)
