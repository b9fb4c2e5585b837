"""Gives dequantized weights the form that the float model has for them. See Note [Unfolded layers]."""

from collections.abc import Collection

import torch
from torch import nn

from .._errors import CheckpointError
from .._formats.floats import FloatFormat
from .._formats.interface import Format
from .._formats.lazy import Entries, LazyTensor
from .._formats.quanto import QuantoFormat
from .._libraries import transformers_keys
from .._libraries.transformers_layers import has_transposed_stacks, is_conv1d, stacks_of
from .._model.inventory import modules_in
from .._model.names import Names
from .rows import joined
from .tracing import as_entries, as_state_dict


def folded(model: nn.Module, entries: Entries, widened: Collection[str], target: type[Format]) -> Entries:
    """Transpose the widened weights of each `Conv1D` back, and stack those of the experts again."""
    modules, translate, result = modules_in(model), Names(model).of_keys(entries), dict(entries)
    stacks = {f"{path}.{name}": (module, name) for path, module in modules.items() for name in stacks_of(module)}
    experts: dict[str, dict[str, LazyTensor]] = {}
    for key in widened:
        layer, values = translate(key).rpartition(".")[0], entries[key].values()
        stack, _, number = layer.rpartition(".")
        if stack in stacks:
            del result[key]
            experts.setdefault(stack, {})[number] = (
                _transposed(values) if has_transposed_stacks(stacks[stack][0]) else values
            )
        elif layer in modules and is_conv1d(modules[layer]):
            result[key] = _transposed(values)
    for stack, found in experts.items():
        if target not in (FloatFormat, QuantoFormat):
            raise CheckpointError(
                f"The experts of {stack} are stored fused, which {target.name} has no form for. Convert the float "
                "checkpoint instead, with `weights`."
            )
        numbers = list(map(str, range(len(getattr(*stacks[stack])))))
        if found.keys() != set(numbers):
            raise CheckpointError(f"Only some experts of {stack} would be quantized. Choose all of them, or none.")
        result[stack] = joined([found[number].reshaped((1, *found[number].shape)) for number in numbers])
    if experts and target is FloatFormat and transformers_keys.saves_other_keys(model):
        return as_entries(transformers_keys.as_saved(model, as_state_dict(result)))
    return result


def _transposed(values: LazyTensor) -> LazyTensor:
    return values.then(torch.t, values.shape[::-1])
