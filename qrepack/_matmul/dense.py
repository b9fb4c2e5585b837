"""Dequantizes a weight, and hands it to torch's dense matmul or convolution.

On the CPU, the weight is dequantized a panel of rows at a time. A panel stays in the cache until the matmul reads it,
and the allocator reuses its memory, where a whole weight would get new pages in every call.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from .._runtime.torch_private import Arguments, has_bfloat16_instructions, map_arguments, without_autocast
from .._weight import ops
from .._weight.weight import Weight
from .preference import is_fastest

_PANEL_BYTES = 8 << 20
_PANEL_ROWS = 64  # A panel has a multiple of this many, so that it cuts no block of a layout in two.
_WIDENED_VALUES = 1 << 20


@cache
def is_slow_on_cpu(dtype: torch.dtype) -> bool:
    """Tell whether the CPU lacks instructions for a dtype. torch's matmul is then 3 to 100 times slower."""
    return dtype.itemsize == 2 and not (dtype == torch.bfloat16 and has_bfloat16_instructions())


def _working_dtype(tensor: Tensor) -> torch.dtype:
    return torch.float32 if tensor.is_cpu and is_slow_on_cpu(tensor.dtype) else tensor.dtype


def _has_panels(weight: Weight) -> bool:
    is_known = type(weight.data) is Tensor and weight.data.is_cpu and weight.layout in ("plain", "tinygemm_cpu")
    return is_known and all(weight.shape) and weight.suits_kernels()


def _panels(weight: Weight, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor]]:
    """Yield the dequantized weight in panels of about equal height, each after the slice of rows that it covers."""
    n, k = weight.shape
    height = _PANEL_ROWS * math.ceil(n / _PANEL_ROWS / math.ceil(n * k * dtype.itemsize / _PANEL_BYTES))
    sizes, scales = weight.sizes_for_kernels(), weight.scales_in(weight.packing.plain)
    for first in range(0, n, height):
        count, spread = min(height, n - first), sizes[0] // n
        panel = [*sizes, first * spread, count * spread]
        values = ops.dequantize_panel(weight.data, weight.packing.key, *scales, panel, dtype == torch.float32)
        yield slice(first, first + count), values.view(count, k).to(dtype)


def dense_linear(input: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
    """Compute `input @ weight.T + bias`, in the dtype of the input."""
    if not (input.is_cpu and input.layout == torch.strided and _has_panels(weight)):
        return functional.linear(input, weight.dequantize().to(input.dtype), bias)
    dtype, output = _working_dtype(input), None
    wide, wide_bias = input.to(dtype).contiguous(), None if bias is None else bias.to(dtype)
    for rows, panel in _panels(weight, dtype):
        part = functional.linear(wide, panel, None if wide_bias is None else wide_bias[rows])
        if len(panel) == weight.shape[0]:
            return part.to(input.dtype)
        output = input.new_empty(*input.shape[:-1], weight.shape[0]) if output is None else output
        output[..., rows] = part
        del part, panel  # The next panel then gets the same memory.
    assert output is not None
    return output


def whole_linear(input: Tensor, weight: Weight) -> Tensor:
    """Compute `input @ weight.T` in one matmul of the weight's dtype, which gives quanto's bits."""
    return torch.matmul(input.to(weight.dtype), weight.dequantize().t())


def product(left: Tensor, right: Tensor) -> Tensor:
    """Compute `left @ right` for dense matrices, in the dtype of `left`."""
    if _working_dtype(left) == left.dtype:
        return left @ right.to(left.dtype)
    height = max(1, _WIDENED_VALUES // max(1, right.shape[1]))
    spans = (slice(first, first + height) for first in range(0, len(right), height))
    return _summed(left, ((rows, right[rows].float()) for rows in spans), right.shape[1])


def _summed(left: Tensor, panels: Iterable[tuple[slice, Tensor]], columns: int) -> Tensor:
    """Multiply by a matrix that comes as float32 panels of its rows."""
    total = (wide := left.float()).new_zeros(len(left), columns)
    with without_autocast():
        for rows, panel in panels:
            total.addmm_(wide[:, rows], panel)
            del panel
    return total.to(left.dtype)


def dense_input_gradient(gradient: Tensor, weight: Weight) -> Tensor:
    outputs, inputs = weight.shape
    rows = gradient.reshape(-1, outputs)
    # Here the panels' products are summed, so panels are used only in float32. A 16-bit sum would be rounded after each
    # panel.
    if is_fastest() and _working_dtype(rows) == torch.float32 and rows.is_cpu and _has_panels(weight):
        return _summed(rows, _panels(weight, torch.float32), inputs).view(*gradient.shape[:-1], inputs)
    return product(rows, weight.dequantize()).view(*gradient.shape[:-1], inputs)


def weight_gradient(gradient: Tensor, input: Tensor) -> Tensor:
    return product(gradient.reshape(-1, gradient.shape[-1]).t(), input.reshape(-1, input.shape[-1]))


def in_working_dtype(operator: Callable[..., object], args: Arguments) -> object:
    """Run a convolution or its backward pass on dense tensors, in float32 if the CPU is slow in their dtype."""
    dtypes = {argument.dtype for argument in args if isinstance(argument, Tensor)}
    if not is_fastest() or len(dtypes) > 1 or _working_dtype(args[0]) == args[0].dtype:
        return operator(*args)
    return map_arguments(
        lambda result: result.to(args[0].dtype), Tensor, operator(*map_arguments(Tensor.float, Tensor, args))
    )
