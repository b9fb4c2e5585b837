"""What a file of tensors holds, and where."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from .._errors import CheckpointError

MAX_RANK, MAX_KEY_LENGTH = 64, 1024


def refuse_oversized(origin: object, key: str, rank: int = 0) -> None:
    """Refuse a key or a shape that no model has, since the work on either grows faster than its length."""
    if len(key) > MAX_KEY_LENGTH or rank > MAX_RANK:
        raise CheckpointError(
            f"{origin} has an entry {key!r:.60} of {len(key):,} characters and {rank:,} dimensions. The limits are "
            f"{MAX_KEY_LENGTH:,} and {MAX_RANK}. Is it the right file?"
        )


class Header(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Extent(NamedTuple):
    """The bytes of a file that a tensor lies in."""

    offset: int
    nbytes: int
    stride: tuple[int, ...] | None = None  # None if it is contiguous.


@dataclass
class Contents:
    headers: dict[str, Header] = field(default_factory=dict)
    extents: dict[str, Extent] = field(default_factory=dict)
    # What has no extent, and was read with the file's description: values that are not tensors, and unusual tensors.
    objects: dict[str, Any] = field(default_factory=dict)
    aliases: dict[str, str] = field(default_factory=dict)  # Tied keys that were left out, and the key that holds each.
    module_metadata: Mapping[str, Any] = field(default_factory=dict)
    notes: Mapping[str, str] = field(default_factory=dict)  # This is the `__metadata__` of a safetensors file.
    siblings: Mapping[str, object] = field(default_factory=dict)  # A pickle has these beside its state dict.
