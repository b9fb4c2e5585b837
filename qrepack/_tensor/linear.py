"""`linear` with a quantized weight, and its gradients.

Note [Replaced functions]
Trainers and apps put their own `forward` or `backward` into quanto's autograd functions, or replace the whole class.
qrepack does not go through those functions, so it would skip such code. Each call therefore checks whether a function
has been replaced, and runs the replacement if so.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from optimum.quanto import QTensor
from optimum.quanto.tensor.weights import awq, qbits, qbytes, tinygemm
from optimum.quanto.tensor.weights.marlin import fp8, int4
from torch import Tensor, nn
from torch.nn import functional

from .._matmul.backward import input_gradient
from .._matmul.dense import weight_gradient
from .._matmul.preference import is_fastest
from .._matmul.shortcut import Shortcut
from .._matmul.table import autocast_dtype, multiply
from .._runtime.torch_private import (
    Context,
    any_requires_grad,
    is_any_autocast_on,
    is_traced,
    is_watched,
    without_autocast,
    without_torch_function,
)
from .._weight.packings import Packing
from .._weight.weight import RemoteTensor, Weight
from .cell import cell_of, weight_of
from .views import values_of

_DECODED_ROWS = 16
_QUANTO_FUNCTIONS = {
    "tinygemm_cpu": (tinygemm.qbits, "TinyGemmQBitsLinearFunction"),
    "tinygemm_cuda": (tinygemm.qbits, "TinyGemmQBitsLinearFunction"),
    "awq": (awq.qbits, "AWQWeightQBitsLinearFunction"),
    "marlin": (int4.qbits, "MarlinQBitsLinearFunction"),
    "marlin8": (fp8.qbits, "MarlinF8QBytesLinearFunction"),
    "plain": (qbits, "QuantizedLinearFunction"),
}


def quanto_function(packing: Packing) -> Any:
    """Return the autograd function that quanto would call now for a weight of this packing."""
    return qbytes.WeightQBytesLinearFunction if packing.is_unpacked else getattr(*_QUANTO_FUNCTIONS[packing.layout])


@cache
def is_foreign(function: Callable[..., object]) -> bool:
    """Tell whether a function was written outside quanto. Its globals tell, since `wraps` copies `__module__`."""
    return not getattr(function, "__globals__", {}).get("__name__", "").startswith("optimum.quanto.")


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Do `functional.linear` when any of its arguments is qrepack's."""
    if type(input) is Tensor and not torch.compiler.is_dynamo_compiling():
        product = _by_shortcut(input, weight, bias)
        if product is not None:
            return product
    if is_traced(input) and not isinstance(input, QTensor) and isinstance(weight, QTensor):
        return traced_linear(input, weight, bias)
    if torch.compiler.is_dynamo_compiling() or not (cell := cell_of(weight)):
        with without_torch_function():
            return functional.linear(input, weight, bias)
    packed = cell.weight
    packing, function = packed.packing, quanto_function(packed.packing)
    with without_torch_function():
        if is_foreign(function.forward):
            if packing is not packing.plain and autocast_dtype(input, packed.dtype):
                input = input.to(packed.dtype)  # Autocast does not know these kernels.
            # quanto's own forward for marlin8 drops the bias, and a replacement may call it.
            passed, bias = (None, bias) if packing.layout == "marlin8" else (bias, None)
            output: Tensor = function.apply(input, weight, passed)
            return output if bias is None else output + bias
        fused, late = _split_bias(input, weight, bias)
        if not torch.is_grad_enabled() or not any(t is not None and t.requires_grad for t in (input, weight, fused)):
            output = unrecorded_linear(input, packed, fused)
            # Whoever has been lent the weight's tensors may change them in ways that a shortcut would not notice.
            if cell.shortcut is None and not cell.has_lent_tensors and deserves_shortcut(packed, output):
                cell.shortcut = Shortcut(packed), packed.tensors()
        elif is_foreign(function.backward):
            output, late = _ForeignBackward.apply(input, weight, None), bias
        else:
            output = _Matmul.apply(input, _Link.apply(weight) if weight.requires_grad else None, packed, fused)
    return output if late is None else output + late


def deserves_shortcut(weight: Weight, output: Tensor) -> bool:
    """Tell whether the call that gave this output was small, and has checked the kernel that a shortcut would use."""
    return output.numel() <= _DECODED_ROWS * weight.shape[0] and is_fastest() and not is_watched()


def _by_shortcut(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    cell = cell_of(weight)
    if cell is None or cell.shortcut is None:
        return None
    shortcut, parts = cell.shortcut
    if is_foreign(quanto_function(shortcut.packing).forward):
        return None
    if torch.is_grad_enabled() and any_requires_grad(input, weight, bias):
        return None
    # Autocast changes nothing if the input and the weight have its dtype already.
    if not is_any_autocast_on() or input.dtype is shortcut.dtype is torch.get_autocast_dtype(shortcut.device_type):
        return shortcut.multiply(input, parts, bias)
    if (lowered := autocast_dtype(input, shortcut.dtype)) is None:
        return shortcut.multiply(input, parts, bias)
    with without_autocast():
        return shortcut.multiply_lowered(input, parts, bias, lowered)


def _split_bias(input: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
    """Return (bias, None) if the matmul can add the bias, which saves a pass, and otherwise (None, bias)."""
    if (
        bias is None
        or bias.dtype != weight.dtype
        or bias.shape != weight.shape[:1]
        or autocast_dtype(input, bias.dtype) not in (None, bias.dtype)
    ):
        return None, bias
    return bias, None


def traced_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Record the operator of Note [Compiled linear]."""
    with without_torch_function():
        (fused, late), lowered = _split_bias(input, weight, bias), autocast_dtype(input, weight.dtype)
        output: Tensor = torch.ops.qrepack.matmul(
            input if lowered else input.to(weight.dtype), weight, False, fused, lowered
        )
    return output if late is None else output + late


def unrecorded_linear(input: Tensor, weight: Weight, bias: Tensor | None = None) -> Tensor:
    """Do `linear` without autograd. An offloaded weight and its bias are borrowed together, which is faster."""
    if type(input) is not Tensor and (cell_of(input) or not isinstance(input, QTensor)):
        input = input.dequantize() if cell_of(input) else input.clone()  # The kernels need plain memory.
    if isinstance(weight.data, RemoteTensor):
        return weight.data.borrow(
            [*weight.tensors(), bias], lambda lent: _multiply(input, weight.with_tensors(lent[:-1]), lent[-1])
        )
    return _multiply(input, weight, bias)


def _multiply(input: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
    if bias is not None and type(bias) not in (Tensor, nn.Parameter):
        bias = values_of(bias).clone()
    return multiply(input, weight, bias)


class _Link(torch.autograd.Function):
    """Gives zeros of a weight's shape that take no memory, and passes their gradient on to the weight.

    `_Matmul` saves these in place of the Parameter, because torch cannot move a Parameter that an autograd graph has
    saved.
    """

    @staticmethod
    def forward(ctx: Context, weight: Tensor) -> Tensor:
        return torch.zeros((), dtype=weight.dtype, device=weight.device).expand(weight.shape)

    @staticmethod
    def backward(ctx: Context, *gradients: Tensor) -> Tensor:
        return gradients[0]


class _Matmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, input: Tensor, link: Tensor | None, weight: Weight, bias: Tensor | None) -> Tensor:
        ctx.rebuild = weight.rebuilder()
        ctx.save_for_backward(None if link is None else input, link, *weight.tensors())
        # The output may be a view, which autograd would forbid to change in place. `.data` hides that.
        return unrecorded_linear(input, weight, bias).data

    @staticmethod
    def backward(ctx: Context, *gradients: Tensor) -> tuple[Tensor | None, Tensor | None, None, Tensor | None]:
        (gradient,), (input, link, *inner) = gradients, ctx.saved_tensors
        for_input = input_gradient(gradient, ctx.rebuild(inner)) if ctx.needs_input_grad[0] else None
        for_bias = gradient.reshape(-1, gradient.shape[-1]).sum(0) if ctx.needs_input_grad[3] else None
        if link is None:
            return for_input, None, None, for_bias
        if for_input is not None and torch.is_grad_enabled():  # A second derivative must reach the weight too.
            for_input = for_input + gradient @ link.to(gradient.dtype)
        return for_input, weight_gradient(gradient, values_of(input)), None, for_bias


class _ForeignBackward(torch.autograd.Function):
    """Runs qrepack's forward with another library's backward, for which it saves the tensors that quanto would."""

    @staticmethod
    def forward(ctx: Context, input: Tensor, tensor: Tensor, bias: None) -> Tensor:
        ctx.save_for_backward(input, tensor.data)
        ctx.function = quanto_function(weight_of(tensor).packing)
        return unrecorded_linear(input, weight_of(tensor)).data

    @staticmethod
    def backward(ctx: Context, *gradients: Tensor) -> Any:
        return ctx.function.backward(ctx, *gradients)
