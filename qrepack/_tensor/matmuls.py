"""Multiplies by a weight with the kernel that quanto uses for its layout, called the way that it needs to be."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from optimum.quanto import QTensor
from torch import Tensor

from .._core.devices import describe
from .._core.weight import Weight
from .._errors import QRepackError
from .attributes import marlin_workspace

_ALIGNMENT = 64
# torch's qint8 x bfloat16 kernel reads whole aligned vectors of this many inputs, whatever a row's length.
_INT8_VECTOR = {"AVX512": 16, "DEFAULT": 1}.get(torch.backends.cpu.get_cpu_capability(), 8)


def matmul(input: Tensor, weight: Weight) -> Tensor:
    """Compute `input @ weight.T`, with quanto's bits. The input is a plain tensor or a quantized activation."""
    format, (n, k) = weight.format, weight.shape
    if isinstance(input, QTensor):
        if format.is_unpacked:
            return _codes_by_codes(input, weight)
        input = input.dequantize()
    if format is format.plain and format.bits < 8:
        return torch.matmul(input, weight.dequantize().t())
    if input.ndim == 0 or input.shape[-1] != k:  # Some kernels would read past the input.
        raise RuntimeError(f"An input of shape {list(input.shape)} cannot be multiplied by a {n} x {k} weight.")
    if input.ndim == 2:
        return _KERNELS[format.layout](input, weight)
    return _KERNELS[format.layout](input.reshape(-1, k), weight).reshape(*input.shape[:-1], n)


def _codes_by_codes(input: Any, weight: Weight) -> Tensor:
    codes, scale = input._data, input._scale * weight.scale
    if codes.dtype == weight.data.dtype == torch.int8:
        return torch.ops.quanto.qbytes_mm(codes, weight.data, scale)  # type: ignore[no-any-return]
    return _dequantized(codes, replace(weight, scale=scale))


def _dequantized(rows: Tensor, weight: Weight) -> Tensor:
    return torch.matmul(rows.to(weight.dtype), weight.dequantize().t())


def _bytes(rows: Tensor, weight: Weight) -> Tensor:
    """Use torch's int8 kernel where quanto does and it is sound. Otherwise quanto dequantizes, in several passes."""
    codes, scale, (n, k) = weight.data, weight.scale, weight.shape
    has_kernel = rows.is_cpu and codes.dtype == torch.int8 and rows.dtype == scale.dtype == torch.bfloat16
    if not has_kernel or k % max(4, _INT8_VECTOR) or scale.numel() != n:
        return _dequantized(rows, weight)
    if not codes.is_contiguous() or codes.data_ptr() % _INT8_VECTOR:
        codes = codes.clone(memory_format=torch.contiguous_format)
    if not rows.is_contiguous() or rows.data_ptr() % _ALIGNMENT:
        rows = rows.clone(memory_format=torch.contiguous_format)
    return torch._weight_int8pack_mm(rows, codes, scale.flatten())


def _tinygemm(rows: Tensor, weight: Weight) -> Tensor:
    kernel = torch._weight_int4pack_mm_for_cpu if weight.layout == "tinygemm_cpu" else torch._weight_int4pack_mm
    return kernel(rows.contiguous(), weight.data, weight.group_size or weight.shape[1], weight.scale)


def _marlin(rows: Tensor, weight: Weight) -> Any:
    with torch.cuda.device_of(rows):  # The kernel runs on the current device, wherever its tensors are.
        sides = weight.scale, weight.shift, marlin_workspace(weight)
        return torch.ops.quanto.gemm_f16i4_marlin(rows.contiguous(), weight.data, *sides)


def _marlin8(rows: Tensor, weight: Weight) -> Any:
    tensors = {"b_q_weight": weight.data, "b_scales": weight.scale, "workspace": marlin_workspace(weight)}
    sizes = {"size_m": len(rows), "size_n": weight.shape[0], "size_k": weight.shape[1]}
    return torch.ops.quanto.gemm_f16f8_marlin(rows.contiguous(), **tensors, num_bits=8, **sizes)


def _awq(rows: Tensor, weight: Weight) -> Tensor:
    """Run quanto's AWQ kernels, which use the current device's default stream, wherever their tensors are."""
    rows = rows.contiguous()

    def compute() -> Any:
        sizes = {"rows": len(rows), "out_cols": weight.shape[0], "in_cols": weight.shape[1]}
        tensors = rows, weight.data, weight.scale, weight.shift
        return torch.ops.quanto.gemm_f16i4_awq(
            *tensors, **sizes, bits=4, group_size=weight.group_size or weight.shape[1]
        )

    if not rows.is_cuda:
        return compute()  # type: ignore[no-any-return]
    with torch.cuda.device(rows.device):
        if not torch.cuda.is_current_stream_capturing():
            return on_default_stream(compute, torch.cuda)
        if not describe(rows.device).has_qrepack_kernels:
            raise QRepackError(
                "An awq weight can run in a CUDA graph only with qrepack's CUDA kernels. Rebuild qrepack with "
                "nvcc, or load the model under `disable_optimizations()`."
            )
        return _dequantized(rows, weight)  # The default stream cannot be captured.


_KERNELS: dict[str, Callable[[Tensor, Weight], Tensor]] = {
    "plain": _bytes,
    "tinygemm_cpu": _tinygemm,
    "tinygemm_cuda": _tinygemm,
    "awq": _awq,
    "marlin": _marlin,
    "marlin8": _marlin8,
}


def on_default_stream(compute: Callable[[], Tensor], streams: Any) -> Tensor:
    """Order work on the default stream as if it ran on the current one. `streams` is `torch.cuda`, or a stand-in."""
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
