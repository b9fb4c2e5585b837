"""The first-use check of the quantize kernels. Their bits must be those of torch's operators on the same device."""

from functools import cache

import torch
from torch import Tensor

from .._errors import warn
from .._runtime import native
from .._runtime.torch_private import real_tensors
from . import ops
from .first_use import why_failing
from .packings import Packing
from .torch_quantize import quantize_rows


def quantize_kernel_agrees(packing: Packing, dtype: torch.dtype, device: torch.device) -> bool:
    """Tell whether the kernel can be trusted. Each is checked once, so a process pays only for those that it uses."""
    return _check(packing, dtype, device, native.current_isa())


@cache
def _check(packing: Packing, dtype: torch.dtype, device: torch.device, isa: str) -> bool:
    # These shapes leave a vector or a byte partly filled, which takes other paths through the kernels.
    shapes = [(67, 128), (6, 75)]
    with real_tensors():
        reason = why_failing(lambda: all(_agrees(_sample(n, k, dtype, device), packing) for n, k in shapes))
    if reason is not None:
        warn(
            f"qrepack's {isa if device.type == 'cpu' else 'CUDA'} kernel that quantizes {dtype} to {packing.qtype} "
            f"does not match torch {torch.__version__} on {device} ({reason}), so torch's slower operators quantize "
            f"there. Please report this."
        )
    return reason is None


def _sample(n: int, k: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Make rows of many magnitudes, the first of them zero. A hash stands in for the random generator."""
    hashed = (torch.arange(n * k, device=device) * 2654435761 % 2**32).view(n, k).float() / 2**31 - 1
    values = (hashed * hashed.abs() * torch.arange(n, device=device).view(n, 1) / 7).to(dtype)
    # Adding 0 turns -0 into 0. Otherwise either could count as a row's minimum, and the shifts' bits could differ.
    return values + 0


def _agrees(values: Tensor, packing: Packing) -> bool:
    pairs = zip(ops.quantize(values, packing.key), quantize_rows(values, packing), strict=True)
    return all(torch.equal(native.as_bytes(ours), native.as_bytes(theirs)) for ours, theirs in pairs)
