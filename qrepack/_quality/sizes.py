"""Counts the bytes that a model's parameters take."""

from collections.abc import Iterable

from torch import Tensor, nn

from .._model.inventory import identity
from .._tensor.cell import weight_of, why_unreadable


def nbytes_of(modules: Iterable[nn.Module]) -> int:
    """A quantized weight counts with its codes, scales and offsets, and tied tensors count once."""
    parameters = {identity(tensor): tensor for module in modules for tensor in module.parameters()}
    return sum(map(_nbytes, parameters.values()))


def _nbytes(tensor: Tensor) -> int:
    return tensor.numel() * tensor.itemsize if why_unreadable(tensor) else weight_of(tensor).nbytes
