"""Calls the GPU matmuls of torch and quanto, only in the ways in which they are sound.

Note [quanto's broken kernels]
- For 1 to 7 rows, AWQ runs a GEMV that stores into shared memory and is launched with none, which can poison the CUDA
  context. For 8 to 32 rows its GEMM synchronises on memory that it never initialises. So inputs are padded to 33 rows.
- For 65 to 128 rows, that GEMM fetches 384 columns before it looks at how many there are. So it is not called with
  that many rows on a narrower weight.
- Marlin's int4 kernel gives corrupt outputs beyond 32 rows, so it is not called with more.
- Marlin's fp8 kernel applies its scales after the sum, which a huge bfloat16 input overflows although the output would
  fit. So such an input is divided by a power of two, which changes no digit, and the output is multiplied by it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .._errors import QRepackError
from .._weight.capabilities import describe
from .._weight.ops import aligned
from .._weight.packings import MARLIN
from .._weight.weight import Weight
from .preference import is_fastest
from .trust import Kernel, is_sound

# The matmuls of torch and quanto index their operands with 32-bit integers.
MAX_ELEMENTS = 2**31 - 1

_AWQ_FEWEST_ROWS, _MARLIN_MOST_ROWS = 33, 32
_AWQ_PREFETCHING_ROWS, _AWQ_PREFETCHED_COLUMNS = range(65, 129), 384
_MARLIN8_HEADROOM = 2.0**24


def gpu_matmul(rows: Tensor, weight: Weight) -> Tensor | None:
    """Multiply a matrix with the kernel of the weight's layout, or return None if that is not sound for this call."""
    count, layout, (n, k) = len(rows), weight.layout, weight.shape
    if not 0 < count <= MAX_ELEMENTS // max(n, k) or n * k > MAX_ELEMENTS:
        return None
    if layout == "tinygemm_cuda":  # The device's first-use check has covered it.
        return _tinygemm(rows, weight)
    if layout == "marlin" and count > _MARLIN_MOST_ROWS:
        return None
    if layout == "awq" and k < _AWQ_PREFETCHED_COLUMNS and count in _AWQ_PREFETCHING_ROWS:
        return None
    # AWQ's kernel runs on the default stream, which a CUDA graph cannot capture.
    if layout == "awq" and torch.cuda.is_current_stream_capturing():
        if not describe(weight.device).has_qrepack_kernels:
            raise QRepackError(
                "An awq weight can run in a CUDA graph only with qrepack's CUDA kernels. Rebuild qrepack with "
                "nvcc, or load the model under `disable_optimizations()`."
            )
        return None
    kernel, most_rows = _KERNELS[layout], _MARLIN_MOST_ROWS if layout == "marlin" else MAX_ELEMENTS
    return kernel(rows, weight) if is_sound(kernel, weight, most_rows) else None


def _operands(rows: Tensor, weight: Weight) -> list[Tensor]:
    """List the rows, the codes, the scales and any shifts. The kernels read each in vectors of 16 bytes."""
    return [aligned(tensor) for tensor in (rows, weight.data, weight.scale, weight.shift) if tensor is not None]


def _tinygemm(rows: Tensor, weight: Weight) -> Tensor:
    rows, data, pairs = _operands(rows, weight)
    return torch._weight_int4pack_mm(rows, data, weight.group_size or weight.shape[1], pairs)


def _marlin(rows: Tensor, weight: Weight) -> Any:
    with torch.cuda.device_of(rows):  # The kernel runs on the current device, wherever its tensors are.
        return torch.ops.quanto.gemm_f16i4_marlin(*_operands(rows, weight), marlin_workspace(weight))


def _marlin8(rows: Tensor, weight: Weight) -> Any:
    sizes = {"size_m": len(rows), "size_n": weight.shape[0], "size_k": weight.shape[1]}
    may_overflow = rows.dtype == torch.bfloat16 and is_fastest()
    operands = _operands(rows / _MARLIN8_HEADROOM if may_overflow else rows, weight)
    output = torch.ops.quanto.gemm_f16f8_marlin(*operands, marlin_workspace(weight), num_bits=8, **sizes)
    return output.mul_(_MARLIN8_HEADROOM) if may_overflow else output


def _awq(rows: Tensor, weight: Weight) -> Tensor:
    count, (n, k) = len(rows), weight.shape
    padded = functional.pad(rows, (0, 0, 0, _AWQ_FEWEST_ROWS - count)) if count < _AWQ_FEWEST_ROWS else rows
    operands, sizes = _operands(padded, weight), {"rows": len(padded), "out_cols": n, "in_cols": k}
    with torch.cuda.device_of(rows):  # The kernel runs on this device's default stream, wherever its tensors are.
        output = _on_default_stream(
            lambda: torch.ops.quanto.gemm_f16i4_awq(*operands, **sizes, bits=4, group_size=weight.group_size or k)
        )
    # A slice would be a view, which autograd lets nobody change in place.
    return output if padded is rows else output[:count].clone()


def _on_default_stream(compute: Callable[[], Tensor]) -> Tensor:
    """Order work on the default stream as if it ran on the current one."""
    current, default = torch.cuda.current_stream(), torch.cuda.default_stream()
    if current == default:
        return compute()
    default.wait_stream(current)
    with torch.cuda.stream(default):
        output = compute()
    # This wait also covers the inputs: the current stream cannot reuse their memory before it.
    current.wait_stream(default)
    output.record_stream(current)
    return output


_KERNELS: dict[str, Kernel] = {"awq": _awq, "marlin": _marlin, "marlin8": _marlin8}


def marlin_workspace(weight: Weight) -> Tensor:
    """Allocate the locks that Marlin's matmuls need."""
    locks = 16 * (weight.shape[0] // (128 if weight.packing is MARLIN else 64))
    return torch.zeros(locks, dtype=torch.int32, device=weight.device)
