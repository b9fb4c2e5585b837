"""Computes the gradient of a quantized layer's input, which is `gradient @ weight`.

A qint8 weight has one scale for each output. Here the sum runs over the outputs, so the scales can go into the
gradient, and the transposed codes are then a weight for the integer kernels. The product with the scales is rounded
once, as a dequantized weight is. In float16 it would underflow, and a weight with groups has too many scales for this.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from .._runtime.torch_private import is_watched
from .._weight.capabilities import describe
from .._weight.weight import RemoteTensor, Weight
from .dense import dense_input_gradient
from .native_matmul import can_run, native_matmul
from .preference import is_fastest
from .table import own_rows

# The codes are transposed a panel of columns at a time. The kernel prepares the gradient anew for each panel, which a
# narrow one would not repay.
_PANEL_BYTES, _LEAST_COLUMNS = 8 << 20, 768
_BLOCK_ROWS, _LEAST_BLOCK_ROWS = 64, 16
_LEAST_GRADIENT_ROWS = 32  # With fewer, the transposition costs more than the integer products save.


def input_gradient(gradient: Tensor, weight: Weight) -> Tensor:
    if isinstance(weight.data, RemoteTensor):
        return weight.data.borrow(weight.tensors(), lambda lent: input_gradient(gradient, weight.with_tensors(lent)))
    if not _suits_integers(gradient, weight):
        return dense_input_gradient(gradient, weight)
    outputs, inputs = weight.shape
    scaled = gradient * weight.scale.flatten()
    panels = math.ceil(inputs / max(_LEAST_COLUMNS, _PANEL_BYTES // outputs))
    parts = [native_matmul(scaled, _transposed(weight, codes), None) for codes in weight.data.chunk(panels, dim=1)]
    found = [part for part in parts if part is not None]
    assert len(found) == len(parts)  # `_suits_integers` has asked all that the kernel would decline for.
    return found[0] if len(found) == 1 else torch.cat(found, dim=-1)


def _suits_integers(gradient: Tensor, weight: Weight) -> bool:
    if (weight.qtype, weight.layout, weight.dtype) != ("qint8", "plain", torch.bfloat16) or not is_fastest():
        return False
    if not (gradient.is_cpu and weight.data.is_cpu and type(gradient) is type(weight.data) is Tensor):
        return False
    if gradient.dtype != weight.dtype or gradient.layout != torch.strided or is_watched():
        return False
    if not gradient.numel() or math.prod(gradient.shape[:-1]) < _LEAST_GRADIENT_ROWS:
        return False
    if gradient.requires_grad and torch.is_grad_enabled():  # The kernel has no second derivative.
        return False
    is_faster = own_rows(weight.traits(), describe(weight.device)) == math.inf
    return is_faster and weight.shape[0] % _LEAST_BLOCK_ROWS == 0 and weight.shape[1] > 0 and can_run(weight)


def _transposed(weight: Weight, codes: Tensor) -> Weight:
    """Make some columns of a weight's codes the rows of a weight whose scales are 1."""
    outputs, inputs = codes.shape
    # torch transposes twice as fast in two steps, since the first stays in the cache and the second moves whole lines.
    blocks = codes.unflatten(0, (-1, math.gcd(outputs, _BLOCK_ROWS))).transpose(1, 2).contiguous()
    data = blocks.transpose(0, 1).contiguous().view(inputs, outputs)
    return replace(weight, data=data, scale=weight.scale.new_ones(inputs, 1), shape=data.shape, stride=(outputs, 1))
