"""Checks each matmul on its first use: it must give the right product, and quanto's must also compile."""

import threading
from collections.abc import Callable
from functools import cache

import torch
from optimum.quanto.library.extensions import get_extension
from torch import Tensor

from .._errors import warn
from .._runtime import native
from .._runtime.toolchain import bounded_lock_waits, why_no_toolchain
from .._runtime.torch_private import inference, is_recording, real_tensors
from .._weight.first_use import text_of, why_failing
from .._weight.weight import Weight

Kernel = Callable[[Tensor, Weight], Tensor]

_SHAPE, _GROUP_SIZE = (256, 512), 128
# Each kernel has variants for different numbers of rows.
_ROW_COUNTS = (1, 3, 7, 24, 100, 150, 300)
# A 16-bit matmul is well within this share of the product's norm. A misplaced code or scale is far outside it.
_TOLERANCE = 0.02

_lock = threading.RLock()
_verdicts: dict[tuple[object, ...], bool] = {}
_reported: set[str] = set()


def is_sound(kernel: Kernel, weight: Weight, most_rows: int, is_own: bool = False) -> bool:
    """Tell whether `kernel` can run weights like this one. The first call checks that, and warns if it cannot."""
    # qrepack's own matmul has variants for each instruction set, for short groups and for zero-points.
    variant = (native.current_isa(), weight.scheme) if is_own else None
    key = weight.packing, weight.dtype, weight.device, variant
    if (verdict := _verdicts.get(key)) is not None:
        return verdict
    if weight.data.is_cuda and is_recording():  # The check synchronises, so it waits for a later call.
        return False
    with _lock, real_tensors(), inference(False), torch.no_grad():
        name = f"qrepack's {weight.qtype}" if is_own else f"quanto's {weight.layout}"
        problem = None if is_own else _why_not_loaded()
        problem = problem or _why_wrong(name, kernel, _sample_like(weight), most_rows)
        _verdicts[key] = problem is None
        if problem is not None and problem not in _reported:
            _reported.add(problem)
            warn(f"{problem} Weights that need it are dequantized for each matmul instead, which is slower.")
    return problem is None


@cache
def _why_not_loaded() -> str | None:
    if missing := why_no_toolchain():
        return f"quanto cannot build its CUDA extension, since {missing}."
    try:
        with bounded_lock_waits():
            _ = get_extension("quanto_cuda").lib
    except Exception as error:  # A compiler, a linker, the loader or a read-only folder: each fails in its own way.
        return f"quanto's CUDA extension did not build or load ({text_of(error)})."
    return None


def _sample_like(weight: Weight) -> Weight:
    """Make a small weight with the same packing, dtype and device. The user's own may be all zeros, or hold a NaN."""
    packing, (n, k), random = weight.packing, _SHAPE, torch.Generator().manual_seed(0)
    own_size = weight.group_size
    size = own_size if own_size is not None and own_size <= k else _GROUP_SIZE
    k = k // size * size
    rows, columns = (n * k // size, size) if packing.codes.has_groups else (n, k)
    scale = (torch.rand(rows, 1, generator=random) + 0.5).div(16).to(weight.dtype)
    if not packing.codes.has_offsets:
        data, shift, group_size = torch.randn(n, k, generator=random).mul(20).to(packing.codes.dtype), None, None
    else:
        data = torch.randint(256, (rows * packing.bits // 8, columns), generator=random, dtype=torch.uint8)
        middle = 2**packing.bits * (0.25 + torch.rand(rows, 1, generator=random) / 2)
        shift = middle.to(torch.uint8) if weight.scheme.has_zero_points else (scale * middle).to(weight.dtype)
        group_size = size
    sample = Weight(data, scale, shift, torch.Size([n, k]), group_size, packing.plain, (k, 1))
    return sample.converted(packing, weight.device)


def _why_wrong(name: str, kernel: Kernel, sample: Weight, most_rows: int) -> str | None:
    counts = [count for count in _ROW_COUNTS if count <= most_rows]
    inputs = torch.randn(max(counts), sample.shape[1], generator=torch.Generator().manual_seed(1)).to(sample.dtype)
    expected = inputs.float() @ sample.dequantize().cpu().float().t()

    def is_close(count: int) -> bool:
        found = kernel(inputs[:count].to(sample.device), sample).cpu().float()
        return bool((found - expected[:count]).norm() < _TOLERANCE * expected[:count].norm())

    reason = why_failing(lambda: all(map(is_close, counts)))
    return reason and f"{name} matmul on {sample.device} does not give the dequantized product ({reason})."
