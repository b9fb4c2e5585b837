"""Multiplies by a weight with the kernel that quanto uses for its layout, called the way that it needs to be."""

from collections.abc import Callable
from dataclasses import replace

import torch
from optimum.quanto import QTensor
from torch import Tensor

from .._weight.weight import Weight
from .gpu_matmuls import GPU_KERNELS, kernel_for

_ALIGNMENT = 64
# torch's qint8 x bfloat16 kernel reads whole aligned vectors of this many inputs, whatever a row's length.
_INT8_VECTOR = {"AVX512": 16, "DEFAULT": 1}.get(torch.backends.cpu.get_cpu_capability(), 8)


def matmul(input: Tensor, weight: Weight) -> Tensor:
    """Compute `input @ weight.T`, with quanto's bits. The input is a plain tensor or a quantized activation."""
    packing, (n, k) = weight.packing, weight.shape
    if isinstance(input, QTensor):
        if packing.is_unpacked:
            return _codes_by_codes(input, weight)
        input = input.dequantize()
    if packing is packing.plain and packing.codes.is_packed:
        return torch.matmul(input, weight.dequantize().t())
    if input.ndim == 0 or input.shape[-1] != k:  # Some kernels would read past the input.
        raise RuntimeError(f"An input of shape {list(input.shape)} cannot be multiplied by a {n} x {k} weight.")
    if input.ndim == 2:
        return _KERNELS[packing.layout](input, weight)
    return _KERNELS[packing.layout](input.reshape(-1, k), weight).reshape(*input.shape[:-1], n)


def _codes_by_codes(input: QTensor, weight: Weight) -> Tensor:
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


def _tinygemm_cpu(rows: Tensor, weight: Weight) -> Tensor:
    group_size = weight.group_size or weight.shape[1]
    return torch._weight_int4pack_mm_for_cpu(rows.contiguous(), weight.data, group_size, weight.scale)


def _on_a_gpu(rows: Tensor, weight: Weight) -> Tensor:
    """Use the layout's kernel if it is sound for this call, and otherwise dequantize the same bytes."""
    return (kernel_for(rows, weight) or _dequantized)(rows, weight)


_KERNELS: dict[str, Callable[[Tensor, Weight], Tensor]] = {
    "plain": _bytes,
    "tinygemm_cpu": _tinygemm_cpu,
    **dict.fromkeys(GPU_KERNELS, _on_a_gpu),
}
