"""Lets `load_state_dict` cross between a float model and a quantized one, whose keys for one weight differ.

With `strict=False`, torch would skip such keys, and leave the layer as it was.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from .._errors import CheckpointError
from .._formats.quanto_keys import ACTIVATION_SCALES, StoredParts, assembled, scale_key
from .._libraries.transformers_layers import has_transposed_stacks, is_conv1d, stacks_of
from .._tensor.views import values_of
from .._weight.parts import why_not_parts_of
from .._weight.scheme import Scheme
from .qmodules import scheme_of
from .unfolding import as_linear_weight, lists_in


def suit_entries_to(module: nn.Module, state: dict[str, Any], prefix: str) -> None:
    """Give the entries for the module's own weights the form in which the module has them."""
    weight = module._parameters.get("weight")
    if weight is not None and scale_key(f"{prefix}weight") in state and scheme_of(module) is None:
        if is_conv1d(module):
            state[f"{prefix}weight"] = _take_dequantized(state, prefix, weight.shape[::-1]).T.contiguous()
        else:
            state[f"{prefix}weight"] = _take_dequantized(state, prefix, weight.shape)
    for name in stacks_of(module):
        if name in lists_in(module):
            _split_stack(module, name, state, prefix + name)
        else:
            _join_experts(module, name, state, prefix + name)


def _take_dequantized(state: dict[str, Any], prefix: str, shape: tuple[int, ...]) -> Tensor:
    """Take a quantized layer's weight out of the state, and return its values."""
    key = f"{prefix}weight"
    stored = StoredParts(key, state.get)
    if stored.absent:
        raise CheckpointError(f"{key} is quantized, and lacks {stored.absent[0]}. Load all its parts in one call.")
    has_groups = stored.is_packed and stored.grouped_shape[0] != shape[0]
    group_size = math.prod(stored.grouped_shape[1:]) if has_groups else None
    schemes = [Scheme(qtype, group_size) for qtype in stored.qtypes]
    schemes = [scheme for scheme in schemes if not why_not_parts_of(scheme, shape, stored.parts)]
    if len(schemes) != 1:
        raise CheckpointError(
            f"{key} is quantized, and its parts do not give one weight of shape {list(shape)}. Check the model's "
            "configuration, or load the state dict with qrepack.requantize and its map."
        )
    weight = assembled(key, state, schemes[0], torch.empty(shape, device="meta"))
    for used in (*stored.parts, *(prefix + name for name in ACTIVATION_SCALES)):
        state.pop(used, None)
    return weight.dequantize()


def _split_stack(module: nn.Module, name: str, state: dict[str, Any], key: str) -> None:
    """Give each matrix of a float stack to its expert. See Note [Unfolded layers]."""
    if key not in state:
        return
    stack = state.pop(key)
    expected = lists_in(module)[name].shape
    if not isinstance(stack, Tensor) or stack.shape != expected:
        found = list(stack.shape) if isinstance(stack, Tensor) else type(stack).__name__
        raise CheckpointError(f"size mismatch for {key}: expected a tensor of shape {list(expected)}, found {found}.")
    # These are views, so that only one expert at a time is copied.
    for number, matrix in enumerate(stack):
        state[f"{key}.{number}.weight"] = matrix.T if has_transposed_stacks(module) else matrix


def _join_experts(module: nn.Module, name: str, state: dict[str, Any], key: str) -> None:
    """Make a float stack of the experts of a quantized model."""
    if not any(stored.startswith(f"{key}.") for stored in state):
        return
    count, *shape = getattr(module, name).shape
    expert_shape = tuple(shape[::-1] if has_transposed_stacks(module) else shape)
    matrices = []
    for prefix in (f"{key}.{number}." for number in range(count)):
        if f"{prefix}weight" in state:
            values = values_of(state.pop(f"{prefix}weight"))
        else:
            values = _take_dequantized(state, prefix, expert_shape)
        matrices.append(as_linear_weight(module, values))
    state[key] = torch.stack(matrices)
