"""Calls qrepack's own matmul for one weight with as little Python as possible.

Decoding calls hundreds of small layers for each token, and `multiply` with its checks then takes longer than the
kernels. A shortcut remembers the table's choice. It takes only a call with ordinary tensors and no autocast or tracing,
and gives exactly what `multiply` would.
"""

import torch
from torch import Tensor, nn

from .._runtime import native
from .._runtime.native import FLOAT_TYPES, buffer, lib
from .._runtime.torch_private import is_any_autocast_on, is_watched
from .._weight.capabilities import describe
from .._weight.ops import CUDA_ALIGNMENT
from .._weight.weight import Weight
from .native_matmul import can_run, native_matmul
from .preference import is_fastest
from .table import matmuls_for

_PLAIN = (Tensor, nn.Parameter)


class Shortcut:
    """The shortcut of one weight. It is made after `multiply` has run that weight, and so has checked the kernel."""

    def __init__(self, weight: Weight) -> None:
        self.weight, self._dtype, self._device = weight, weight.dtype, weight.device
        most_rows, first = matmuls_for(weight.layout, weight.traits(), describe(weight.device), True)[0]
        is_plain = all(type(part) is Tensor and _is_readable(part) for part in weight.tensors())
        is_taken = first.call is native_matmul and is_plain and can_run(weight)
        self._shape = n, k = weight.shape
        self._most_values, self._bias_shape = int(most_rows * k) if is_taken else -1, (n,)
        self._packing, self._groups = weight.packing.native, weight.groups()
        self._type, self._has_zero_points = FLOAT_TYPES.get(weight.dtype), weight.scheme.has_zero_points

    def __call__(self, input: Tensor, bias: Tensor | None) -> Tensor | None:
        """Return the product, or None if the call has to go through `multiply`. No gradient is recorded."""
        (n, k), weight, shape = self._shape, self.weight, input.shape
        if (count := input.numel()) > self._most_values or not shape or shape[-1] != k or not self._takes(input):
            return None
        if bias is not None and not (type(bias) in _PLAIN and bias.shape == self._bias_shape and self._takes(bias)):
            return None
        if not is_fastest() or is_watched() or is_any_autocast_on():
            return None
        if input.is_cpu:
            launch = native.cpu_launch()
        elif torch.cuda.current_device() == self._device.index:
            launch = native.cuda_launch(self._device)
        else:
            return None
        assert self._type is not None
        output, packing = input.new_empty((*shape[:-1], n)), self._packing
        shift = None if weight.shift is None else (buffer(weight.shift), packing)
        codes, scales = (
            (buffer(weight.data), packing),
            ((buffer(weight.scale), packing), shift, self._type, self._has_zero_points),
        )
        lib.matmul(buffer(input), count // k, codes, scales, buffer(bias), buffer(output), (n, k), self._groups, launch)
        return output

    def _takes(self, tensor: Tensor) -> bool:
        return tensor.dtype is self._dtype and tensor.device == self._device and _is_readable(tensor)


def _is_readable(tensor: Tensor) -> bool:
    is_dense = tensor.layout is torch.strided and tensor.is_contiguous() and not tensor.is_neg()
    return is_dense and (tensor.is_cpu or tensor.data_ptr() % CUDA_ALIGNMENT == 0)
