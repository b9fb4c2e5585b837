"""Calls qrepack's own matmul, which reads the codes directly. See Note [Integer matmuls]."""

from torch import Tensor

from .._runtime.torch_private import is_transformed
from .._weight import ops
from .._weight.weight import Weight
from .trust import is_sound

# The first-use check stops here, since more rows would reach no other kernel.
_CHECKED_ROWS = 100


def native_matmul(input: Tensor, weight: Weight, bias: Tensor | None) -> Tensor | None:
    """Compute `input @ weight.T + bias`, or return None if the kernel cannot take this call."""
    # The kernel has no rule for vmap or for a forward derivative.
    return _run(input, weight, bias) if type(input) is Tensor and not is_transformed() and can_run(weight) else None


def can_run(weight: Weight) -> bool:
    return weight.suits_kernels() and is_sound(_run, weight, _CHECKED_ROWS, is_own=True)


def _run(input: Tensor, weight: Weight, bias: Tensor | None = None) -> Tensor:
    sides = weight.scale, weight.shift, bias
    return ops.multiply_codes(input, weight.data, weight.packing.key, *sides, weight.shape[0], weight.groups())
