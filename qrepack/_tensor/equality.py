"""`torch.equal` for quantized weights. quanto's own is False for a subclass, or for one weight in two layouts."""

from typing import Any

import torch
from optimum.quanto import QTensor
from torch import Tensor

from .._core.native import as_bytes
from .._core.weight import Weight
from .cell import read, why_unreadable


def same_weight(input: Any, other: Any) -> bool:
    if why_unreadable(input) or why_unreadable(other):
        return torch.equal(_values(input), _values(other))
    return same_stored_weight(read(input, Weight), read(other, Weight))


def same_stored_weight(first: Weight, second: Weight) -> bool:
    if first.traits() != second.traits() or first.activation_qtype != second.activation_qtype:
        return False
    if first.format is second.format and (first.plain_shift() is None or second.plain_shift() is None):
        # A stock tensor has lost its exact shifts, so only what the matmul reads can be compared.
        return all(map(same_bytes, (first.data, first.scale, first.shift), (second.data, second.scale, second.shift)))
    return all(map(same_bytes, first.repack("plain").tensors(), second.repack("plain").tensors()))


def same_bytes(first: Tensor | None, second: Tensor | None) -> bool:
    """Unlike `torch.equal`, this takes float8, and a NaN equals itself."""
    if first is None or second is None:
        return first is second
    if (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    return torch.equal(as_bytes(first), as_bytes(second).to(first.device))


def _values(tensor: Tensor) -> Tensor:
    return tensor.dequantize() if isinstance(tensor, QTensor) else tensor
