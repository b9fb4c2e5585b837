"""The operators that stand for `linear` under torch.compile.

Note [Compiled linear]
Dynamo records `qrepack::matmul`, which takes the weight whole. When AOTAutograd takes the weight apart, the operator
becomes `qrepack::packed_matmul` on the tensors inside. That one is opaque to inductor, and runs the eager code.
"""

from types import SimpleNamespace

import torch
from torch import Tensor

from .._matmul.gradients import input_gradient, product
from .._runtime.torch_private import Context, without_autocast, without_torch_function
from .._weight.weight import Weight
from .linear import is_foreign, quanto_function, unrecorded_linear
from .tensor import tensor_for


@torch.library.custom_op("qrepack::matmul", mutates_args=())
def _whole_matmul(input: Tensor, weight: Tensor, backward: bool) -> Tensor:
    """Compute `input @ weight.T`, or with `backward`, `input @ weight`. This body sees only dense weights."""
    right = weight if backward else weight.t()
    return product(input.reshape(-1, len(right)), right).view(*input.shape[:-1], right.shape[1])


@_whole_matmul.register_fake
def _(input: Tensor, weight: Tensor, backward: bool) -> Tensor:
    return input.new_empty(*input.shape[:-1], weight.shape[backward])


def _save_operands(ctx: Context, inputs: tuple[Tensor, Tensor, bool], output: Tensor) -> None:
    input, weight, ctx.is_backward = inputs
    ctx.save_for_backward(input if weight.requires_grad else None, weight)


def _differentiate(ctx: Context, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
    input, weight = ctx.saved_tensors
    for_input = _whole_matmul(gradient, weight, not ctx.is_backward) if ctx.needs_input_grad[0] else None
    if not ctx.needs_input_grad[1]:
        return for_input, None, None
    left, right = (input, gradient) if ctx.is_backward else (gradient, input)
    return (
        for_input,
        _whole_matmul(left.reshape(-1, left.shape[-1]).t(), right.reshape(-1, right.shape[-1]), True),
        None,
    )


_whole_matmul.register_autograd(_differentiate, setup_context=_save_operands)


# torch 2.6 cannot infer this schema.
@torch.library.custom_op(
    "qrepack::packed_matmul",
    mutates_args=(),
    schema="(Tensor input, Tensor[] inner, str signature, bool backward) -> Tensor",
)
def _packed_matmul(input: Tensor, inner: list[Tensor], signature: str, backward: bool) -> Tensor:
    weight = Weight.from_signature(signature, inner)
    function = quanto_function(weight.packing)
    with without_autocast(), without_torch_function():
        if not is_foreign(function.backward if backward else function.forward):
            return (input_gradient if backward else unrecorded_linear)(input, weight).contiguous()
        # See Note [Replaced functions]. Only the input's gradient is asked for, which does not depend on the input.
        tensor, unused_input = tensor_for(weight), input.new_empty(*input.shape[:-1], weight.shape[1])
        context = SimpleNamespace(needs_input_grad=(True, False, False), saved_tensors=(unused_input, tensor))
        output: Tensor = function.backward(context, input)[0] if backward else function.apply(input, tensor, None)
        return output.contiguous()


@_packed_matmul.register_fake
def _(input: Tensor, inner: list[Tensor], signature: str, backward: bool) -> Tensor:
    return input.new_empty(*input.shape[:-1], Weight.from_signature(signature, inner).shape[backward])
