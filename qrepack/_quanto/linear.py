"""Calls quanto's matmuls the way that they need to be called."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .._core.devices import describe
from .._errors import QRepackError

# quanto's own `linear` for the weight's class.
StockLinear = Callable[[Tensor, Any, Tensor | None], Tensor]


def contiguous_linear(stock: StockLinear, input: Tensor, weight: Any, bias: Tensor | None = None) -> Tensor:
    """The kernels refuse or misread other strides."""
    return stock(input.contiguous(), weight, bias)


def marlin_linear(stock: StockLinear, input: Tensor, weight: Any, bias: Tensor | None = None) -> Tensor:
    """quanto's kernel runs on the current device, wherever its tensors are."""
    with torch.cuda.device_of(input):
        return contiguous_linear(stock, input, weight, bias)


def marlin8_linear(stock: StockLinear, input: Tensor, weight: Any, bias: Tensor | None = None) -> Tensor:
    """quanto's drops the bias, and takes no single vector."""
    output = contiguous_linear(stock, input.reshape(-1, input.shape[-1]), weight)
    output = output.view(*input.shape[:-1], output.shape[-1])
    return output if bias is None else output + bias


def awq_linear(stock: StockLinear, input: Tensor, weight: Any, bias: Tensor | None = None) -> Tensor:
    """quanto's kernels run on the current device's default stream, wherever their tensors are."""
    input = input.contiguous()
    if not input.is_cuda or torch.compiler.is_compiling():
        return stock(input, weight, bias)
    with torch.cuda.device(input.device):
        if torch.cuda.is_current_stream_capturing():  # The default stream cannot be captured.
            if not describe(input.device).has_qrepack_kernels:
                raise QRepackError(
                    "An awq weight can run in a CUDA graph only with qrepack's CUDA kernels. Rebuild qrepack with "
                    "nvcc, or load the model under `disable_optimizations()`."
                )
            return functional.linear(input, weight.dequantize(), bias)
        return on_default_stream(lambda: stock(input, weight, bias), torch.cuda)


def on_default_stream(compute: Callable[[], Tensor], streams: Any) -> Tensor:
    """Orders work on the default stream as if it ran on the current one. `streams` is `torch.cuda`, or a stand-in."""
    current, default = streams.current_stream(), streams.default_stream()
    if current == default:
        return compute()
    default.wait_stream(current)
    with streams.stream(default):
        output = compute()
    # This wait also covers the inputs: the current stream cannot reuse their memory before it.
    current.wait_stream(default)
    output.record_stream(current)
    return output
