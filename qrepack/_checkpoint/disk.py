"""The weights that a `device_map` offloads, as accelerate asks for them."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor

from .._core.torch_private import inference
from .._core.weight import Weight
from .._errors import CheckpointError
from .._tensor.tensor import build
from .location import PathLike
from .weight_files import open_weight_file
from .writing import Batch, save_file


class OffloadedWeights(Mapping[str, Tensor]):
    """Those on disk stay mapped, so they outlast a save that replaces their file."""

    def __init__(self, device: torch.device, folder: PathLike | None) -> None:
        self._device, self._folder = device, folder
        self._own_folder: TemporaryDirectory[str] | None = None  # It goes when the model does.
        self._mapped: dict[str, Weight | Tensor] = {}
        self.in_memory: dict[str, Tensor] = {}

    def leave_on_disk(self, key: str, stored: Weight | Tensor) -> None:
        if self._folder is not None:
            copies = self._copied(stored.tensors() if isinstance(stored, Weight) else [stored], self._folder)
            stored = stored.with_tensors(copies) if isinstance(stored, Weight) else copies[0]
        self._mapped[key] = stored

    def _copied(self, tensors: list[Tensor], folder: PathLike) -> list[Tensor]:
        try:
            if self._own_folder is None:
                os.makedirs(folder := os.path.expanduser(folder), exist_ok=True)
                self._own_folder = TemporaryDirectory(prefix="qrepack-", dir=folder, ignore_cleanup_errors=True)
            path = Path(self._own_folder.name, f"{len(self._mapped)}.safetensors")
            named = {str(number): tensor for number, tensor in enumerate(tensors)}
            save_file([Batch.like(named, lambda: named)], path, {})
            file = open_weight_file(path)
            return [file.mapped(key, is_writable=False) if t.numel() else t for key, t in named.items()]
        except OSError as error:
            raise CheckpointError(f"Cannot offload into {folder}: {error}. Name a folder with enough room.") from error

    def __getitem__(self, key: str) -> Any:
        if key in self.in_memory:
            return self.in_memory[key]
        with inference(False):
            copy = self._mapped[key].to(self._device, copy=True)
            return build(copy) if isinstance(copy, Weight) else copy

    def __contains__(self, key: object) -> bool:
        return key in self.in_memory or key in self._mapped

    def __iter__(self) -> Iterator[str]:
        return iter([*self.in_memory, *self._mapped])

    def __len__(self) -> int:
        return len(self.in_memory) + len(self._mapped)
