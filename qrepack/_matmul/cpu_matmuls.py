"""Calls torch's int8 and int4 matmuls for the CPU, the way that each needs to be called."""

import torch
from torch import Tensor

from .._weight.weight import Weight
from .plain_scopes import optimizations_enabled

_ALIGNMENT = 64
# torch's qint8 x bfloat16 kernel reads whole aligned vectors of this many inputs, whatever a row's length.
INT8_VECTOR = {"AVX512": 16, "DEFAULT": 1}.get(torch.backends.cpu.get_cpu_capability(), 8)


def int8_matmul(rows: Tensor, weight: Weight) -> Tensor | None:
    codes = weight.data
    if weight.scale.numel() != weight.shape[0]:
        return None
    if not codes.is_contiguous() or codes.data_ptr() % INT8_VECTOR:
        codes = codes.clone(memory_format=torch.contiguous_format)
    if not rows.is_contiguous() or rows.data_ptr() % _ALIGNMENT:
        rows = rows.clone(memory_format=torch.contiguous_format)
    return torch._weight_int8pack_mm(rows, codes, weight.scale.flatten())


def int4_matmul(rows: Tensor, weight: Weight) -> Tensor:
    group_size = weight.group_size or weight.shape[1]
    return torch._weight_int4pack_mm_for_cpu(rows.contiguous(), weight.data, group_size, weight.scale)


def repacking_int4_matmul(rows: Tensor, weight: Weight) -> Tensor | None:
    """Give quanto's bits for a plain weight that quanto would have repacked, as it does unless told not to."""
    return int4_matmul(rows, weight.repack("tinygemm_cpu")) if optimizations_enabled() else None
