"""Calls quanto's matmuls the way that they need to be called."""

from collections.abc import Callable
from typing import Any

import torch
from optimum.quanto import QTensor
from optimum.quanto.tensor.function import QuantizedLinearFunction
from optimum.quanto.tensor.weights.awq.qbits import AWQWeightQBitsLinearFunction
from optimum.quanto.tensor.weights.marlin.fp8.qbits import MarlinF8QBytesLinearFunction
from optimum.quanto.tensor.weights.marlin.int4.qbits import MarlinQBitsLinearFunction
from optimum.quanto.tensor.weights.qbytes import WeightQBytesLinearFunction
from optimum.quanto.tensor.weights.tinygemm.qbits import TinyGemmQBitsLinearFunction
from torch import Tensor

from .._core.devices import describe
from .._core.streamed import Streamed, lending_lock
from .._core.weight import Weight
from .._errors import QRepackError
from .cell import INNER_TENSORS, format_of, read
from .tensor import build, inference

_ALIGNMENT = 64
# torch's qint8 x bfloat16 kernel reads whole aligned vectors of this many inputs, whatever a row's length.
_INT8_VECTOR = {"AVX512": 16, "DEFAULT": 1}.get(torch.backends.cpu.get_cpu_capability(), 8)


class _NoGraph:
    """Stands in for autograd's context, when only the forward of one of quanto's functions is wanted."""

    @staticmethod
    def save_for_backward(*tensors: Any) -> None:
        pass


def matmul(input: Tensor, weight: Any) -> Tensor:
    """`input @ weight.T`, with quanto's bits. No gradient is recorded."""
    format = format_of(weight._fields)
    assert format is not None
    if isinstance(
        codes := weight._data if format is format.plain and format.bits == 8 else weight._data._data, Streamed
    ):
        input = input.clone() if isinstance(input, Streamed) else input
        with lending_lock:
            return matmul(input, _borrowed(weight, codes))
    if type(input) is not Tensor and not isinstance(input, QTensor):
        input = input.clone()  # quanto would dequantize a Parameter, into float32.
    if format is format.plain:
        return _bytes(input, weight) if format.bits == 8 else _run(QuantizedLinearFunction, input, weight)
    input = input.contiguous()  # The kernels refuse or misread other strides.
    if format.interleaves_scales:
        return _run(TinyGemmQBitsLinearFunction, input, weight)
    if format.layout == "awq":
        return _awq(input, weight)
    if format.layout == "marlin8":  # It takes no single vector.
        output = _run(MarlinF8QBytesLinearFunction, input.reshape(-1, input.shape[-1]), weight)
        return output.view(*input.shape[:-1], output.shape[-1])
    with torch.cuda.device_of(input):  # Its kernel runs on the current device, wherever its tensors are.
        return _run(MarlinQBitsLinearFunction, input, weight)


def _borrowed(weight: Any, codes: Streamed) -> Any:
    """An offloaded weight over its device copy. One loan for the whole matmul is faster, and leaves autocast on."""
    fields = weight._fields
    parts = [codes, *(part for name in INNER_TENSORS[1:] if isinstance(part := fields.get(name), Streamed))]
    lent, known = codes.home.lender.lend(parts), fields.setdefault("_borrowed", {})
    if (borrowed := known.get(id(lent[0]))) is None:
        with inference(False):
            borrowed = build(read(weight, Weight).with_tensors(lent), fields.get("_workspace"))
        if any(loan is lent[0] for loan in codes.loans.values()):  # Otherwise it is a copy for this call alone.
            known[id(lent[0])] = borrowed
    return borrowed


def _run(function: Any, input: Tensor, weight: Any) -> Tensor:
    output: Tensor = function.forward(_NoGraph, input, weight, None)
    return output


def _bytes(input: Tensor, weight: Any) -> Tensor:
    codes = weight._data
    if input.is_cpu and (input.dtype, codes.dtype) == (torch.bfloat16, torch.int8) and not isinstance(input, QTensor):
        inputs, scales = input.shape[-1], weight._scale
        is_readable = inputs % _INT8_VECTOR == 0 and codes.is_contiguous() and codes.data_ptr() % _INT8_VECTOR == 0
        if inputs % 4 == 0 and not (is_readable and scales.dtype == input.dtype and scales.numel() == len(codes)):
            return torch.matmul(input.to(scales.dtype), weight.dequantize().t())
        if inputs % 4 == 0 and (not input.is_contiguous() or input.data_ptr() % _ALIGNMENT):
            input = input.clone(memory_format=torch.contiguous_format)
    return _run(WeightQBytesLinearFunction, input, weight)


def _awq(input: Tensor, weight: Any) -> Tensor:
    """quanto's kernels run on the current device's default stream, wherever their tensors are."""
    if not input.is_cuda:
        return _run(AWQWeightQBitsLinearFunction, input, weight)
    with torch.cuda.device(input.device):
        if torch.cuda.is_current_stream_capturing():  # The default stream cannot be captured.
            if not describe(input.device).has_qrepack_kernels:
                raise QRepackError(
                    "An awq weight can run in a CUDA graph only with qrepack's CUDA kernels. Rebuild qrepack with "
                    "nvcc, or load the model under `disable_optimizations()`."
                )
            return torch.matmul(input, weight.dequantize().t())
        return on_default_stream(lambda: _run(AWQWeightQBitsLinearFunction, input, weight), torch.cuda)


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
