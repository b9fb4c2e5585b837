"""The four questions that every format answers. docs/architecture.md shows how to add a format."""

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from .._weight.scheme import Scheme
from .._weight.weight import Weight
from .checkpoint import Checkpoint


class StoredWeight(NamedTuple):
    """What a checkpoint's headers say of one quantized weight."""

    keys: tuple[str, ...]  # These are the tensors that hold it.
    scheme: Scheme
    shape: tuple[int, ...]
    dtype: torch.dtype
    # Codes in groups may not show the length of a row. The shape then has one group in each row.
    is_shape_known: bool = True


class Format(ABC):
    """One way to store quantized weights. An instance reads one checkpoint."""

    name: ClassVar[str]

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint

    @staticmethod
    @abstractmethod
    def claims(checkpoint: Checkpoint) -> bool:
        """Tell whether a checkpoint is in this format, without reading a weight."""

    @abstractmethod
    def weights(self) -> dict[str, StoredWeight]:
        """List the quantized weights, each by the key that a float checkpoint has for it."""

    @abstractmethod
    def read(self, key: str, stored: StoredWeight) -> Weight | Tensor:
        """Read one weight, in the plain layout."""

    @staticmethod
    @abstractmethod
    def write(key: str, weight: Weight) -> dict[str, Tensor]:
        """Return the tensors that stand for a plain weight in a file."""
