"""`linear` with a quantized weight: in eager mode, through autograd, and under torch.compile.

Note [Compiled linear]
Dynamo records `qrepack::matmul`, which takes the weight whole. When AOTAutograd takes the weight apart, the operator
becomes `qrepack::packed_matmul` on the tensors inside. That one is opaque to inductor, and runs the eager code.
"""

from typing import Any

import torch
from optimum.quanto import QTensor
from torch import Tensor
from torch.nn import functional

from .._core.gradients import input_gradient, product, weight_gradient
from .cell import flattened, format_of, unflattened, why_unreadable
from .matmuls import matmul
from .tensor import FUNCTIONS, OPERATORS, Repackable, build, handles, is_traced


class _Matmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Any) -> Tensor:
        # The tensors inside are saved, not the Parameter, so that it stays free to be moved or written to.
        inner, ctx.description = flattened(weight)
        ctx.save_for_backward(input if ctx.needs_input_grad[1] else None, *inner.values())
        return matmul(input, weight)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (gradient,), (input, *inner) = gradients, ctx.saved_tensors
        for_input, for_weight = ctx.needs_input_grad
        return (
            input_gradient(gradient, unflattened(inner, ctx.description)[0]) if for_input else None,
            weight_gradient(gradient, input.dequantize() if isinstance(input, QTensor) else input)
            if for_weight
            else None,
        )


@handles(FUNCTIONS, functional.linear)
def _linear(func: Any, input: Tensor, weight: Any, bias: Tensor | None = None) -> Any:
    if not isinstance(weight, Repackable):
        return func(input.dequantize(), weight, bias) if isinstance(input, Repackable) else NotImplemented
    if is_traced(input):
        return traced_linear(input, weight, bias)
    format = format_of(weight._fields)
    assert format is not None
    if format is not format.plain and input.dtype != weight.dtype and torch.is_autocast_enabled(input.device.type):
        input = input.to(weight.dtype)  # Autocast does not know these kernels.
    with torch._C.DisableTorchFunctionSubclass():
        is_recorded = torch.is_grad_enabled() and (input.requires_grad or weight.requires_grad)
        output = _Matmul.apply(input, weight) if is_recorded else matmul(input, weight)
    return output if bias is None else output + bias


def traced_linear(input: Tensor, weight: Any, bias: Tensor | None = None) -> Any:
    if isinstance(input, QTensor):
        return NotImplemented
    with torch._C.DisableTorchFunctionSubclass():
        output = torch.ops.qrepack.matmul(input.to(weight.dtype), weight, False)
    return output if bias is None else output + bias


@torch.library.custom_op("qrepack::matmul", mutates_args=())
def _whole_matmul(input: Tensor, weight: Tensor, backward: bool) -> Tensor:
    """`input @ weight.T`, or with `backward`, `input @ weight`. This body sees only dense weights."""
    right = weight if backward else weight.t()
    return product(input.reshape(-1, len(right)), right).view(*input.shape[:-1], right.shape[1])


@_whole_matmul.register_fake
def _(input: Tensor, weight: Tensor, backward: bool) -> Tensor:
    return input.new_empty(*input.shape[:-1], weight.shape[backward])


def _save_operands(ctx: Any, inputs: tuple[Tensor, Tensor, bool], output: Tensor) -> None:
    input, weight, ctx.is_backward = inputs
    ctx.save_for_backward(input if weight.requires_grad else None, weight)


def _differentiate(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
    input, weight = ctx.saved_tensors
    for_input = _whole_matmul(gradient, weight, not ctx.is_backward) if ctx.needs_input_grad[0] else None
    if not ctx.needs_input_grad[1]:
        return for_input, None, None
    left, right = (
        operand.reshape(-1, operand.shape[-1])
        for operand in ((input, gradient) if ctx.is_backward else (gradient, input))
    )
    return for_input, _whole_matmul(left.t(), right, True), None


_whole_matmul.register_autograd(_differentiate, setup_context=_save_operands)


@handles(OPERATORS, torch.ops.qrepack.matmul)
def _take_apart(op: Any, input: Tensor, weight: Any, backward: bool) -> Any:
    if why_unreadable(weight):
        return NotImplemented
    inner, description = flattened(weight)
    return _packed_matmul(input, list(inner.values()), description, backward)


# torch 2.6 cannot infer this schema.
@torch.library.custom_op(
    "qrepack::packed_matmul",
    mutates_args=(),
    schema="(Tensor input, Tensor[] inner, str description, bool backward) -> Tensor",
)
def _packed_matmul(input: Tensor, inner: list[Tensor], description: str, backward: bool) -> Tensor:
    weight, workspace = unflattened(inner, description)
    with torch._C._DisableAutocast(), torch._C.DisableTorchFunctionSubclass():
        output = input_gradient(input, weight) if backward else matmul(input, build(weight, workspace))
    return output.contiguous()


@_packed_matmul.register_fake
def _(input: Tensor, inner: list[Tensor], description: str, backward: bool) -> Tensor:
    return input.new_empty(*input.shape[:-1], unflattened(inner, description)[0].shape[backward])
