"""Gives a model the quantized layers that a map names, and has the checkpoint's floats fit them."""

from collections.abc import Callable, Mapping
from functools import partial

from torch import Tensor, nn

from .. import _libraries
from .._errors import CheckpointError
from .._formats.quanto_keys import MISFIT_REMEDY
from .._libraries.transformers_layers import stacks_of
from .._model.inventory import modules_in, slots_in, tied_groups
from .._model.module_methods import give_methods
from .._model.qmodules import is_qmodule, replace_modules, to_qmodule
from .._model.state_reader import Derived, StateReader
from .._model.unfolding import TransposedLinear, as_linear_weight, experts_for, unfold_stack
from .._weight.scheme import Quantization


def without_new_layers(
    model: nn.Module, layers: Mapping[str, Quantization], reader: StateReader
) -> dict[str, Quantization]:
    """Leave out the layers, such as a new head, whose weights a float checkpoint lacks. They have yet to be trained."""
    modules = modules_in(model)
    absent = {f"{name}.weight" for name in layers if name in modules and f"{name}.weight" not in reader}
    ties = [*_libraries.transformers.declared_ties(modules), *reader.ties.items()] if absent else []
    new = set()
    for group in tied_groups(slots_in(modules), ties) if absent else ():
        if not any(slot.key in reader for slot in group):
            new |= {slot.key for slot in group if slot.key in absent and not is_qmodule(slot.module)}
    return {name: entry for name, entry in layers.items() if f"{name}.weight" not in new}


def unfold_experts(
    model: nn.Module, quantizations: Mapping[str, Quantization], reader: StateReader
) -> dict[str, Quantization]:
    """Unfold each stack that the map names, whole or by its experts. Return the map with an entry for each expert.

    See Note [Unfolded layers].
    """
    entries = reader.names.implied_entries() | dict(quantizations)
    stacks = {f"{path}.{name}".lstrip("."): (m, name) for path, m in modules_in(model).items() for name in stacks_of(m)}
    named_by_expert = {name.rpartition(".")[0] for name in entries} if stacks else set()
    for key, (module, name) in stacks.items():
        shape = getattr(module, name).shape
        if (entry := entries.pop(key, None)) and (key in reader or key in named_by_expert):
            entries = {f"{key}.{number}": entry for number in range(shape[0])} | entries
            named_by_expert.add(key)
        if name in module._parameters and key in named_by_expert:
            unfold_stack(module, name, experts_for(module, name))
        if name in module._modules and key in reader:
            outline = as_linear_weight(module, _outline(reader, key, tuple(shape))[0])
            read = partial(_read_expert, module, reader.slice_reader(key))
            reader.replace(key, {f"{key}.{n}.weight": Derived(outline, partial(read, n)) for n in range(shape[0])})
    return entries


def _read_expert(module: nn.Module, read: Callable[[int], Tensor], number: int) -> Tensor:
    return as_linear_weight(module, read(number))


def transpose_conv1ds(modules: Mapping[str, nn.Module], reader: StateReader) -> set[nn.Module]:
    """Transpose the floats of each `Conv1D` that is a Linear now, and return those layers.

    The load must freeze them, because a float weight that they saved would be taken for a `Conv1D`'s again.
    """
    layers: set[nn.Module] = set()
    for path, module in modules.items():
        if (
            isinstance(module, TransposedLinear)
            and (key := f"{path}.weight") in reader
            and reader.outline_of(key) is not None
        ):
            outline = _outline(reader, key, (module.in_features, module.out_features))
            reader.replace(key, {key: Derived(outline.T, partial(_read_transposed, reader.reader(key)))})
            layers.add(module)
    return layers


def _read_transposed(read: Callable[[], Tensor]) -> Tensor:
    return read().T.contiguous()


def _outline(reader: StateReader, key: str, shape: tuple[int, ...]) -> Tensor:
    if (outline := reader.outline_of(key)) is None or outline.shape != shape:
        found = "no plain tensor" if outline is None else list(outline.shape)
        raise CheckpointError(f"{key}: expected shape {list(shape)}, found {found}. {MISFIT_REMEDY}")
    return outline


def apply_map(model: nn.Module, quantizations: Mapping[str, Quantization]) -> dict[str, str]:
    """Quantize the modules that the map names. Return the entries that it could not apply, with what it found."""
    modules = modules_in(model)
    unmatched, replacements = {}, {}
    for name, quantization in quantizations.items():
        module = modules.get(name)
        qmodule = None if module is None else to_qmodule(module, name, quantization)
        if qmodule is None:
            unmatched[name] = "no module" if module is None else f"a module of type {type(module).__name__}"
        elif module is model and qmodule is not model:
            raise CheckpointError(
                f"The quantization map's entry {name!r}: expected a submodule, found the model itself, which cannot "
                "be replaced. Put it inside a torch.nn.Sequential, and prefix the keys with '0.'."
            )
        elif qmodule is not module:
            replacements[id(module)] = qmodule
    replace_modules(modules.values(), replacements)
    give_methods(replacements.get(id(module), module) for name, module in modules.items() if name in quantizations)
    return unmatched
