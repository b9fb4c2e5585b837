"""The operators that stand for `linear` under torch.compile.

Note [Compiled linear]
Dynamo records `qrepack::matmul`, which takes the quantized tensor itself. When AOTAutograd replaces that tensor by the
ones inside it, the operator becomes `qrepack::packed_matmul` on those. Inductor cannot look into that operator, which
runs the eager code. So a compiled layer gives the same bits as an eager one.
"""

from contextlib import nullcontext
from types import SimpleNamespace
from typing import cast

import torch
from torch import Tensor

from .._matmul.backward import input_gradient
from .._matmul.dense import product
from .._matmul.shortcut import Shortcut, are_readable
from .._runtime.torch_private import Context, without_autocast, without_torch_function
from .._weight.weight import Weight
from .linear import deserves_shortcut, is_foreign, quanto_function, unrecorded_linear
from .tensor import tensor_for


@torch.library.custom_op("qrepack::matmul", mutates_args=())
def _whole_matmul(
    input: Tensor, weight: Tensor, backward: bool, bias: Tensor | None = None, autocast: torch.dtype | None = None
) -> Tensor:
    """Compute `input @ weight.T + bias`, or with `backward`, `input @ weight`.

    This body runs only for a dense weight. A quantized one intercepts the operator, in `readers.take_apart`.
    """
    right = weight if backward else weight.t()
    output = product(input.reshape(-1, len(right)).to(autocast), right).view(*input.shape[:-1], right.shape[1])
    return output if bias is None else output + bias


@_whole_matmul.register_fake
def _(
    input: Tensor, weight: Tensor, backward: bool, bias: Tensor | None = None, autocast: torch.dtype | None = None
) -> Tensor:
    return input.new_empty(*input.shape[:-1], weight.shape[backward], dtype=autocast)


def _save_operands(ctx: Context, inputs: tuple[Tensor, Tensor, bool, object, object], output: Tensor) -> None:
    input, weight, ctx.is_backward, *_ = inputs
    ctx.save_for_backward(input if weight.requires_grad else None, weight)


def _differentiate(ctx: Context, gradient: Tensor) -> tuple[Tensor | None, ...]:
    (input, weight), (wants_input, wants_weight, *others) = ctx.saved_tensors, ctx.needs_input_grad
    for_input = _whole_matmul(gradient, weight, not ctx.is_backward) if wants_input else None
    for_weight, rows = None, gradient.reshape(-1, gradient.shape[-1])
    if wants_weight:
        left, right = (input.reshape(-1, input.shape[-1]), rows)[:: 1 if ctx.is_backward else -1]
        for_weight = _whole_matmul(left.t(), right, True)
    # Among the other arguments, only the bias can need a gradient.
    return for_input, for_weight, *(rows.sum(0) if is_wanted else None for is_wanted in others)


_whole_matmul.register_autograd(_differentiate, setup_context=_save_operands)


# `custom_op` would wrap this operator in more Python than a small layer takes. Any new argument needs a default, since
# inductor's cache outlives an upgrade.
_library = torch.library.Library("qrepack", "FRAGMENT")
_library.define(
    "packed_matmul(Tensor input, Tensor[] inner, str signature, bool backward, Tensor? bias=None, "
    "ScalarType? autocast=None) -> Tensor",
    tags=(torch.Tag.pt2_compliant_tag,),
)
# A graph has no cell in which to keep a shortcut, so they are found by the form of the weight.
_shortcuts: dict[tuple[object, ...], Shortcut] = {}


def _packed_matmul(
    input: Tensor,
    inner: list[Tensor],
    signature: str,
    backward: bool,
    bias: Tensor | None = None,
    autocast: torch.dtype | None = None,
) -> Tensor:
    if backward or type(input) is not Tensor or not are_readable(inner):
        return _general_matmul(input, Weight.from_signature(signature, inner), backward, bias, autocast)
    form = signature, *[(part.dtype, part.nbytes, part.device) for part in inner]
    shortcut, output = _shortcuts.get(form), None
    if shortcut is not None and not is_foreign(quanto_function(shortcut.packing).forward):
        if autocast is None:
            output = shortcut.multiply(input, inner, bias)
        else:
            output = shortcut.multiply_lowered(input, inner, bias, autocast)
    if output is None:
        weight = Weight.from_signature(signature, inner)
        output = _general_matmul(input, weight, backward, bias, autocast)
        if shortcut is None and deserves_shortcut(weight, output):
            _shortcuts[form] = Shortcut(weight)
    return output


def _general_matmul(
    input: Tensor, weight: Weight, backward: bool, bias: Tensor | None, autocast: torch.dtype | None
) -> Tensor:
    dtype, function = autocast or input.dtype, quanto_function(weight.packing)
    with (
        without_autocast(),
        torch.autocast(input.device.type, autocast) if autocast else nullcontext(),
        without_torch_function(),
    ):
        if not is_foreign(function.backward if backward else function.forward):
            output = input_gradient(input, weight) if backward else unrecorded_linear(input, weight, bias)
            return output.to(dtype).contiguous()
        # See Note [Replaced functions]. Only the input's gradient is asked for, which does not depend on the input.
        tensor, unused_input = tensor_for(weight), input.new_empty(*input.shape[:-1], weight.shape[1])
        context = SimpleNamespace(needs_input_grad=(True, False, False), saved_tensors=(unused_input, tensor))
        output = (
            function.backward(context, input)[0] if backward else function.apply(input.to(weight.dtype), tensor, None)
        )
        return cast(Tensor, output if bias is None else output + bias).to(dtype).contiguous()


def _packed_outline(
    input: Tensor,
    inner: list[Tensor],
    signature: str,
    backward: bool,
    bias: Tensor | None = None,
    autocast: torch.dtype | None = None,
) -> Tensor:
    return input.new_empty(*input.shape[:-1], Weight.from_signature(signature, inner).shape[backward], dtype=autocast)


_library.impl("packed_matmul", _packed_matmul, "CompositeExplicitAutograd")
torch.library.register_fake("qrepack::packed_matmul", _packed_outline, lib=_library)
