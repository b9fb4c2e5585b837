"""The matmuls of a Linear's backward pass."""

from functools import cache

import torch
from torch import Tensor

from .._runtime.torch_private import has_bfloat16_instructions
from .._weight.weight import Weight

# Values that are widened at a time. A whole float32 weight would cost more in page faults than its matmul.
_CHUNK = 1 << 20


@cache
def _is_slow_on_cpu(dtype: torch.dtype) -> bool:
    """Without instructions for it, torch's matmul of a 16-bit dtype can take 100 times as long as that of float32."""
    return dtype.itemsize == 2 and not (dtype == torch.bfloat16 and has_bfloat16_instructions())


def product(left: Tensor, right: Tensor) -> Tensor:
    """Compute `left @ right` for matrices, in the dtype of `left`."""
    if not (left.is_cpu and _is_slow_on_cpu(left.dtype)):
        return left @ right.to(left.dtype)
    wide, rows = left.float(), max(1, _CHUNK // max(1, right.shape[1]))
    total = wide.new_zeros(len(left), right.shape[1])
    with torch.autocast("cpu", enabled=False):
        for start in range(0, len(right), rows):
            total.addmm_(wide[:, start : start + rows], right[start : start + rows].float())
    return total.to(left.dtype)


def input_gradient(gradient: Tensor, weight: Weight) -> Tensor:
    outputs, inputs = weight.shape
    return product(gradient.reshape(-1, outputs), weight.dequantize()).view(*gradient.shape[:-1], inputs)


def weight_gradient(gradient: Tensor, input: Tensor) -> Tensor:
    return product(gradient.reshape(-1, gradient.shape[-1]).t(), input.reshape(-1, input.shape[-1]))
