"""The operators that read a weight in a way of their own. One that returns NotImplemented gets the general way.

The general way is `run_on_values`, which runs the operator on the whole dequantized weight.
"""

import torch
from optimum.quanto import QTensor
from torch import Tensor

from .._matmul.dense import in_working_dtype
from .._runtime import torch_private
from .._runtime.torch_private import Operator, map_arguments
from .._weight.rows import has_own_scales_per_row, rows_of
from .._weight.weight import on_host
from .cell import cell_of, weight_of, why_unreadable
from .views import Transposed, values_of


def transpose(tensor: QTensor) -> object:
    stays_quantized = weight_of(tensor).packing.is_unpacked and tensor.ndim == 2 and not torch_private.is_traced(tensor)
    return Transposed.of(tensor._cell, tensor.is_inference()) if stays_quantized else NotImplemented


def embedding(table: Tensor, indices: Tensor, *_: object) -> object:
    """Dequantize only the rows that are looked up. Those of an offloaded table are all that is uploaded."""
    if not cell_of(table) or table.ndim != 2 or not has_own_scales_per_row(weight := weight_of(table)):
        return NotImplemented
    is_unusual = indices.dtype not in (torch.int32, torch.int64) or indices.device != weight.device
    # In a packed layout the lookup has to read the indices' values, which meta and traced tensors lack.
    if is_unusual or (weight.layout != "plain" and (indices.is_meta or torch_private.is_traced(indices))):
        return NotImplemented
    if indices.numel() == 0:
        return torch.empty(*indices.shape, weight.shape[1], dtype=weight.dtype, device=weight.device)
    stored = weight.with_tensors(map(on_host, weight.tensors()))
    rows = rows_of(stored, indices.flatten().to(stored.device, torch.int64))
    return rows.converted(rows.packing, weight.device).dequantize().view(*indices.shape, -1)


def take_apart(input: Tensor, weight: Tensor, *others: object) -> object:
    """Turn `qrepack::matmul` into an operator on plain tensors. See Note [Compiled linear]."""
    if why_unreadable(weight):
        return NotImplemented
    return torch.ops.qrepack.packed_matmul(input, weight_of(weight).tensors(), weight_of(weight).signature, *others)


def convolution(op: Operator, *args: object) -> object:
    """Run a convolution or its backward pass on the dequantized weight."""
    return in_working_dtype(op, map_arguments(values_of, Tensor, args))
