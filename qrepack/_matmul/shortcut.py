"""Multiplies by one form of weight with as little Python as possible.

Decoding calls hundreds of small layers for each token, and `multiply` with its checks then takes longer than the
kernels. A shortcut remembers the table's choice, and has the arguments of each kernel prepared. It takes only a call
with ordinary tensors that nothing traces, and gives exactly what `multiply` would.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from .._runtime.native import FLOAT_TYPES, buffer, cpu_launch, cuda_launch, lib
from .._runtime.torch_private import empty_on_cpu, is_watched
from .._weight.capabilities import describe
from .._weight.ops import CUDA_ALIGNMENT
from .._weight.weight import Weight
from .gpu_matmuls import MAX_ELEMENTS
from .native_matmul import can_run, native_matmul
from .preference import is_fastest
from .table import Matmul, matmuls_for

_Shape = tuple[int, ...]
# This takes the input, the weight's `tensors()` and the bias. It may decline by returning None.
_Call = Callable[[Tensor, Sequence[Tensor], Tensor | None], Tensor | None]
# This makes the call for a number of rows and a shape of the output.
_Prepared = Callable[[int, _Shape], _Call]
_PLAIN = (Tensor, nn.Parameter)
_STRIDED = torch.strided


class Shortcut:
    """The shortcut of every weight with the same fields, and with tensors of the same shapes, dtypes and device.

    It holds none of the tensors. It is made after `multiply` has run such a weight, and so has checked the kernel.
    """

    def __init__(self, weight: Weight) -> None:
        self.packing, self.dtype, self._device = weight.packing, weight.dtype, weight.device
        self.device_type = weight.device.type
        self._bias_shape, self._columns = weight.shape[:1], weight.shape[1]
        self._is_on_cpu = weight.device.type == "cpu"
        matmuls = matmuls_for(weight.layout, weight.traits(), describe(weight.device), True)
        is_usable = all(weight.shape) and are_readable(weight.tensors())
        # The dense matmul has no layout, and takes too long for its Python to matter.
        self._calls = [(rows, _prepared(matmul, weight)) for rows, matmul in matmuls if is_usable and matmul.layout]
        # This is the last input's shape with its call. It is replaced as a whole, since threads may share a shortcut.
        self._last: tuple[object, _Call] = None, _decline

    def multiply(self, input: Tensor, parts: Sequence[Tensor], bias: Tensor | None) -> Tensor | None:
        """Return the product, or None if the call has to go through `multiply`. No gradient is recorded."""
        # Under a transform such as vmap, the input has no address that `_takes` could ask for.
        if is_watched() or not is_fastest() or not self._takes(input):
            return None
        if bias is not None and not (type(bias) in _PLAIN and bias.shape == self._bias_shape and self._takes(bias)):
            return None
        shape, call = self._last
        if input.shape != shape:
            call = self._call_for(input.shape)
            self._last = input.shape, call
        return call(input, parts, bias)

    def multiply_lowered(
        self, input: Tensor, parts: Sequence[Tensor], bias: Tensor | None, lowered: torch.dtype
    ) -> Tensor | None:
        """Do the same as under autocast to `lowered`."""
        dtype = self.dtype
        if dtype is lowered:
            return self.multiply(input if input.dtype is dtype else input.to(dtype), parts, bias)
        if dtype is torch.float16:  # Its kernels would overflow where bfloat16 does not.
            return None
        output = self.multiply(input.to(lowered).to(dtype), parts, None)
        if output is None:
            return None
        return output.to(lowered) if bias is None else output.to(lowered) + bias

    def _call_for(self, input_shape: torch.Size) -> _Call:
        if input_shape[-1:] != (self._columns,):
            return _decline
        rows = math.prod(input_shape[:-1])
        for most_rows, prepared in self._calls:
            if 0 < rows <= most_rows:
                return prepared(rows, (*input_shape[:-1], *self._bias_shape))
        return _decline

    def _takes(self, tensor: Tensor) -> bool:
        if tensor.dtype is not self.dtype or tensor.layout is not _STRIDED:
            return False
        if not tensor.is_contiguous() or tensor.is_neg():
            return False
        if self._is_on_cpu:
            return tensor.is_cpu
        return tensor.device == self._device and tensor.data_ptr() % CUDA_ALIGNMENT == 0


def are_readable(parts: Sequence[Tensor]) -> bool:
    """Tell whether a kernel can read these tensors of a weight from their addresses alone."""
    for part in parts:
        if type(part) is not Tensor or not part.is_contiguous() or part.is_neg():
            return False
        if not part.is_cpu and (not part.is_cuda or part.data_ptr() % CUDA_ALIGNMENT):
            return False
    return True


def _decline(input: Tensor, parts: Sequence[Tensor], bias: Tensor | None) -> None:
    return None


def _prepared(matmul: Matmul, weight: Weight) -> _Prepared:
    if matmul.call is native_matmul and can_run(weight):
        return _prepared_native(weight)
    if matmul.layout == "tinygemm_cuda":
        return _prepared_tinygemm(weight)
    rebuild = weight.rebuilder()
    return lambda rows, shape: lambda input, parts, bias: matmul.call(input, rebuild(parts), bias)


def _prepared_native(weight: Weight) -> _Prepared:
    (n, k), packing, device, has_shift = weight.shape, weight.packing.native, weight.device, weight.shift is not None
    shift = (buffer(weight.shift), packing) if has_shift else None
    scales = (buffer(weight.scale), packing), shift, FLOAT_TYPES[weight.dtype], weight.scheme.has_zero_points
    run = lib.PreparedMatmul((buffer(weight.data), packing), scales, (n, k), weight.groups()).run
    dtype, gpu = weight.dtype, None if device.type == "cpu" else device.index

    def call_for(rows: int, shape: _Shape) -> _Call:
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))

        def call(input: Tensor, parts: Sequence[Tensor], bias: Tensor | None) -> Tensor | None:
            if gpu is None:
                output, launch = empty_on_cpu(shape, strides, dtype), cpu_launch()
            elif torch.cuda.current_device() == gpu:
                output, launch = input.new_empty(*shape), cuda_launch(device)
            else:
                return None
            run(
                input.data_ptr(),
                rows,
                parts[0].data_ptr(),
                parts[1].data_ptr(),
                parts[2].data_ptr() if has_shift else 0,
                0 if bias is None else bias.data_ptr(),
                output.data_ptr(),
                launch,
            )
            return output

        return call

    return call_for


def _prepared_tinygemm(weight: Weight) -> _Prepared:
    (n, k), group_size = weight.shape, weight.group_size or weight.shape[1]

    def call_for(rows: int, shape: _Shape) -> _Call:
        def call(input: Tensor, parts: Sequence[Tensor], bias: Tensor | None) -> Tensor:
            output = torch._weight_int4pack_mm(input.view(rows, k), parts[0], group_size, parts[1])
            return (output if bias is None else output + bias).view(*shape)

        return call if rows * max(n, k) <= MAX_ELEMENTS else _decline

    return call_for
