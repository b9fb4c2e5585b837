"""Calls qrepack's own matmul, which reads the codes directly and sums in float32. It suits a few rows."""

from collections.abc import Callable

import torch
from torch import Tensor

from .._runtime import native
from .._runtime.native import buffer, lib
from .._runtime.torch_private import is_watched
from .._weight.ops import aligned, native_codes, native_scales
from .._weight.weight import Weight
from .trust import is_sound

_CHECKED_ROWS = 24  # The kernels take rows in batches of up to eight, so more would test nothing new.


def native_matmul(input: Tensor, weight: Weight, bias: Tensor | None) -> Tensor | None:
    """Compute `input @ weight.T + bias`, or return None if the kernel cannot take this call."""
    # The kernel is no operator of torch's, so a tracer or a transform would not see it.
    return _run(input, weight, bias) if type(input) is Tensor and not is_watched() and can_run(weight) else None


def can_run(weight: Weight) -> bool:
    return weight.suits_kernels() and is_sound(_run, weight, _CHECKED_ROWS, is_own=True)


def _run(input: Tensor, weight: Weight, bias: Tensor | None = None) -> Tensor:
    if input.is_cpu:
        return _launch(native.cpu_launch(), Tensor.contiguous, input, weight, bias)
    with torch.cuda.device_of(input):
        return _launch(native.cuda_launch(input.device), aligned, input, weight, bias)


def _launch(
    launch: lib.Launch, prepared: Callable[[Tensor], Tensor], input: Tensor, weight: Weight, bias: Tensor | None
) -> Tensor:
    (n, k), key = weight.shape, weight.packing.key
    input, codes, scale = prepared(input.resolve_neg()), prepared(weight.data), prepared(weight.scale)
    shift, bias = None if weight.shift is None else prepared(weight.shift), None if bias is None else prepared(bias)
    output = input.new_empty((*input.shape[:-1], n))
    stored, scales, groups = (
        native_codes(codes, key),
        native_scales(scale, key, shift, key),
        k // (weight.group_size or k),
    )
    lib.matmul(buffer(input), input.numel() // k, stored, scales, buffer(bias), buffer(output), (n, k), groups, launch)
    return output
