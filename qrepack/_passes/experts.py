"""Gives the entries of experts and of `Conv1D` the form that a model has for them. See Note [Unfolded layers].

A checkpoint may have one stack for all experts, or a matrix for each projection of each. Between the two, an expert is
one entry in a Linear's orientation, under the key that it has once its stack is unfolded.
"""

from collections.abc import Collection, Mapping, Sequence

from torch import Tensor, nn

from .._entries.lazy import Entries, Lazy, LazyTensor, LazyWeight
from .._entries.rows import as_tensor, joined, matrices_of, stacked
from .._entries.state import is_deferred
from .._errors import CheckpointError
from .._formats.quanto_keys import MISFIT_REMEDY
from .._libraries.transformers_layers import is_conv1d
from .._model.unfolding import Stack, TransposedLinear, stacks_in
from .fitting import in_shape, wrong_shape

_UNDER_VERSION_4 = "Load the checkpoint under transformers 4, or quantize the float model again."


def joined_experts(key: str, stack: Stack, projections: Sequence[Mapping[str, Lazy]]) -> Entries:
    """Join the rows of each expert's projections, which keeps their codes and their scales."""
    if len(projections) != stack.shape[0]:
        raise CheckpointError(
            f"{key}: expected shape {list(stack.shape)}, so expected {stack.shape[0]} experts, found "
            f"{len(projections)}. {MISFIT_REMEDY}"
        )
    height, width = stack.layer_shape
    experts = {}
    for name, pieces in zip(stack.expert_keys(key), projections, strict=True):
        shape = height // len(pieces), width
        fitted = [_piece(piece_key, piece, shape) for piece_key, piece in pieces.items()]
        if any(isinstance(piece, LazyWeight) and not piece.shape for piece in pieces.values()):
            _refuse_unlike(list(pieces), fitted)
        experts[name] = joined(fitted)
    return experts


def _piece(key: str, piece: Lazy, shape: tuple[int, int]) -> Lazy:
    if isinstance(piece, LazyWeight) and not piece.shape:
        return in_shape(key, piece, shape)
    if piece.shape != shape:
        raise wrong_shape(key, shape, piece.shape)
    return piece


def _refuse_unlike(keys: list[str], pieces: list[Lazy]) -> None:
    """quanto's layers are loaded exactly or not at all."""
    forms = {(piece.scheme, piece.dtype) if isinstance(piece, LazyWeight) else None for piece in pieces}
    if len(forms) > 1:
        raise CheckpointError(
            f"{' and '.join(keys)} are quantized differently, and transformers 5 joins them. {_UNDER_VERSION_4}"
        )


def refuse_partly_quantized(key: str, experts: Entries) -> None:
    if len({type(expert) is LazyWeight for expert in experts.values()}) > 1:
        raise CheckpointError(
            f"Only some experts of {key} are quantized. transformers 5 fuses the experts, so all of a layer's must be "
            f"quantized, or none. {_UNDER_VERSION_4}"
        )


def quantized_activations(layer: str) -> CheckpointError:
    return CheckpointError(
        f"{layer} has quantized activations, which the fused experts of transformers 5 cannot have. {_UNDER_VERSION_4}"
    )


def split_stack(key: str, stack: Stack, matrices: Sequence[LazyTensor]) -> Entries:
    """Give the matrices of a stack to its experts."""
    weights = [matrix.transposed() if stack.is_transposed else matrix for matrix in matrices]
    return dict(zip(stack.expert_keys(key), weights, strict=True))


def _stacked(stack: Stack, experts: Sequence[Lazy]) -> LazyTensor:
    weights = [expert.values() for expert in experts]
    return stacked([weight.transposed() if stack.is_transposed else weight for weight in weights])


def as_the_model_has_them(modules: Mapping[str, nn.Module], entries: Entries) -> Entries:
    """Split the stacks that the model has unfolded, stack the experts of the others, and transpose each `Conv1D`."""
    result = dict(entries)
    for key, stack in stacks_in(modules).items():
        keys = stack.expert_keys(key)
        if stack.is_unfolded and key in entries:
            whole = _floats(key, result.pop(key), stack.shape)
            result |= split_stack(key, stack, matrices_of(whole))
        elif not stack.is_unfolded and key not in entries and all(_has_shape(entries.get(name)) for name in keys):
            result[key] = _stacked(stack, [result.pop(name) for name in keys])
    return result


def _has_shape(entry: Lazy | None) -> bool:
    return entry is not None and bool(entry.shape)


def with_conv1ds_transposed(modules: Mapping[str, nn.Module], entries: Entries, *, is_quantos: bool) -> Entries:
    """Transpose the weight of each `Conv1D` that is a Linear now. quanto's codes have that orientation already."""
    result = dict(entries)
    for path, module in modules.items():
        key = f"{path}.weight"
        if isinstance(module, TransposedLinear) and key in entries and not (is_quantos and _has_codes(entries[key])):
            result[key] = _floats(key, entries[key], (module.in_features, module.out_features)).transposed()
    return result


def _has_codes(entry: Lazy) -> bool:
    """The caller's state dict may hold a quantized weight as one tensor."""
    return isinstance(entry, LazyWeight) or (is_deferred(entry) and type(entry.peek()) is not Tensor)


def _floats(key: str, entry: Lazy, shape: tuple[int, ...]) -> LazyTensor:
    if entry.shape != shape:
        raise wrong_shape(key, shape, entry.shape)
    return as_tensor(entry)


def folded(modules: Mapping[str, nn.Module], entries: Entries, widened: Mapping[str, str]) -> Entries:
    """Give dequantized weights of quanto's the float model's form. `widened` has their keys, by the model's names."""
    result = dict(entries)
    for name, key in widened.items():
        module = modules.get(name.rpartition(".")[0])
        if module is not None and is_conv1d(module):
            result[key] = entries[key].values().transposed()
    for name, stack in stacks_among(modules, widened).items():
        if not all(expert in widened for expert in stack.expert_keys(name)):
            raise CheckpointError(f"Only some experts of {name} would be quantized. Choose all of them, or none.")
        result[name] = _stacked(stack, [result.pop(widened[expert]) for expert in stack.expert_keys(name)])
    return result


def stacks_among(modules: Mapping[str, nn.Module], keys: Collection[str]) -> dict[str, Stack]:
    """Find the stacks of which these keys name an expert."""
    stacks = stacks_in(modules)
    return {name: stack for name, stack in stacks.items() if any(key in keys for key in stack.expert_keys(name))}
