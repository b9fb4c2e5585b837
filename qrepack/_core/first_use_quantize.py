"""The first-use check of the quantize kernels. Their bits must be those of torch's operators on the same device."""

from functools import cache

import torch
from torch import Tensor

from .._errors import warn
from . import native, ops
from .first_use import why_failing
from .formats import Format
from .torch_private import real_tensors
from .torch_quantize import quantize_rows


def quantize_kernel_agrees(format: Format, dtype: torch.dtype, device: torch.device) -> bool:
    """Tell whether the kernel can be trusted. Each is checked once, so a process pays only for those that it uses."""
    return _check(format, dtype, device, native.current_isa())


@cache
def _check(format: Format, dtype: torch.dtype, device: torch.device, isa: str) -> bool:
    # Rows that fill no whole vector or byte take other paths through the kernels.
    shapes = [(67, 128), (6, 75)]
    with real_tensors():
        reason = why_failing(lambda: all(_agrees(_sample(n, k, dtype, device), format) for n, k in shapes))
    if reason is not None:
        warn(
            f"qrepack's {isa if device.type == 'cpu' else 'CUDA'} kernel that quantizes {dtype} to {format.qtype} does "
            f"not match torch {torch.__version__} on {device} ({reason}), so torch's slower operators quantize there. "
            "Please report this."
        )
    return reason is None


def _sample(n: int, k: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Make rows of many magnitudes, the first of them zero. They are hashed, to leave the random generator alone."""
    hashed = (torch.arange(n * k, device=device) * 2654435761 % 2**32).view(n, k).float() / 2**31 - 1
    values = (hashed * hashed.abs() * torch.arange(n, device=device).view(n, 1) / 7).to(dtype)
    return values + 0  # This turns -0 into 0: which of the two is a row's least is not defined.


def _agrees(values: Tensor, format: Format) -> bool:
    pairs = zip(ops.quantize(values, format.key), quantize_rows(values, format), strict=True)
    return all(torch.equal(native.as_bytes(ours), native.as_bytes(theirs)) for ours, theirs in pairs)
