"""Gives a state the model's names, and builds the tensors that the model's library makes out of several others."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from torch import Tensor

from .._entries.lazy import Entries, LazyTensor, LazyWeight, together
from .._entries.rows import as_tensor, matrices_of
from .._entries.state import Quantizations, State
from .._entries.tracing import as_entries, as_state_dict
from .._files.file_contents import Header
from .._formats.quanto import quanto_state
from .._formats.quanto_keys import ACTIVATION_SCALES, is_part
from .._formats.quanto_maps import is_calibrated
from .._libraries.transformers_keys import Derivation
from .._libraries.transformers_layers import is_stored_by_expert, routers_in
from .._model.names import Names, renamed, renamed_metadata
from .._model.qmodules import has_quantizable_weight
from .._model.unfolding import Stack
from .experts import joined_experts, quantized_activations, refuse_partly_quantized, split_stack
from .fitting import in_shape, wrong_shape

_FIRST_EXPERT = re.compile(r"(.*)\.0\.down_proj\.weight")
_PROJECTIONS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


def under_model_names(names: Names, state: State) -> State:
    renames, derivations = names.rearrangement(_keys_to_ask_about(names, state))
    built: Entries = {}
    used: set[str] = set()
    for inputs, results in _built_entries(names, state, derivations):
        used.update(inputs)
        built |= results
    entries = {key: entry for key, entry in state.entries.items() if key not in used}
    quantizations = state.quantizations
    implied: Quantizations = {}
    if state.kind == "quanto" and used:
        # Some layers are gone, so their activation scales and their entries in the map give way to those of new ones.
        gone = {key.rpartition(".")[0] for key in used if isinstance(state.entries[key], LazyWeight)}
        entries = _without_layers(entries, gone)
        quantizations = quantizations and {name: entry for name, entry in quantizations.items() if name not in gone}
        completed = quanto_state(built)
        built = completed.entries
        implied = completed.quantizations or {}
    if state.kind == "quanto":  # A layer's weight must keep the name that its scales and its entry in the map get.
        renames = {key: name for key, name in renames.items() if not isinstance(entries.get(key), LazyWeight)}

    aliases = state.files.aliases if state.files is not None else ()
    keys = [*entries, *state.objects]
    by_name = names.of_keys([key for key in keys if key not in renames and key not in aliases])

    def translate(key: str) -> str:
        return names.inside_wrappers(renames[key]) if key in renames else by_name(key)

    origins = renamed(keys, translate)
    return replace(
        state,
        entries={key: entries[origin] for key, origin in origins.items() if origin in entries} | built,
        objects={key: state.objects[origin] for key, origin in origins.items() if origin not in entries},
        quantizations=None if quantizations is None else implied | names.of_map(quantizations),
        metadata=renamed_metadata(state.metadata, translate),
        ties={translate(key): translate(leader) for key, leader in state.ties.items()},
    )


def _keys_to_ask_about(names: Names, state: State) -> list[str]:
    """A quantized model's state may have the model's own keys, which must stay as they are."""
    if state.kind != "quanto":
        return list(state.entries)
    floats_and_experts = (key for key, entry in state.entries.items() if names.stacks or isinstance(entry, LazyTensor))
    return [key for key in floats_and_experts if not is_part(key) and "_scale" not in key and not names.place_of(key)]


def _without_layers(entries: Entries, layers: set[str]) -> Entries:
    for layer in sorted(layers):
        if is_calibrated(f"{layer}.", entries):
            raise quantized_activations(layer)
    scales = {f"{layer}.{name}" for layer in layers for name in ACTIVATION_SCALES}
    return {key: entry for key, entry in entries.items() if key not in scales}


def _built_entries(names: Names, state: State, derivations: list[Derivation]) -> Iterator[tuple[list[str], Entries]]:
    """Yield the keys that each step uses up, with the entries that it builds from them."""
    entries = state.entries
    for derivation in derivations:
        inputs = {key: entries[key] for key in derivation.inputs}
        target = names.inside_wrappers(derivation.target)
        stack = names.stacks.get(target)
        if stack is not None and derivation.rows_by_expert and not stack.is_transposed:
            yield derivation.inputs, _experts(target, stack, derivation.rows_by_expert, state)
        elif not any(isinstance(entry, LazyWeight) for entry in inputs.values()):
            tensors = {key: as_tensor(entry) for key, entry in inputs.items()}
            results = _converted(derivation, tensors, stack)
            yield derivation.inputs, {names.inside_wrappers(key): entry for key, entry in results.items()}
        elif state.kind == "foreign":
            results = as_entries(derivation.convert(as_state_dict(inputs)))
            yield derivation.inputs, {names.inside_wrappers(key): entry for key, entry in results.items()}
    for target, rows_by_expert in _stored_by_expert(names, entries):
        keys = [key for rows in rows_by_expert for key in rows]
        yield keys, _experts(target, names.stacks[target], rows_by_expert, state)
    if state.kind == "quanto" and names.stacks:
        yield from _widened_routers(names, entries)


def _experts(target: str, stack: Stack, rows_by_expert: list[list[str]], state: State) -> Entries:
    projections = [{key: state.entries[key] for key in rows} for rows in rows_by_expert]
    experts = joined_experts(target, stack, projections)
    if state.kind == "quanto":
        refuse_partly_quantized(target, experts)
    return experts


def _stored_by_expert(names: Names, entries: Entries) -> Iterator[tuple[str, list[list[str]]]]:
    """Find the stacks that the checkpoint has as single projections, though the library has no rule for that."""
    if not any(is_stored_by_expert(stack.module) for stack in names.stacks.values()):
        return
    for first in filter(None, map(_FIRST_EXPERT.fullmatch, entries)):
        path = first[1]
        for name, projections in _PROJECTIONS.items():
            target = names.translate(f"{path}.{name}")
            if target in names.stacks:
                numbers = range(names.stacks[target].shape[0])
                rows = [[f"{path}.{number}.{projection}.weight" for projection in projections] for number in numbers]
                yield target, [keys for keys in rows if all(key in entries for key in keys)]


def _widened_routers(names: Names, entries: Entries) -> Iterator[tuple[list[str], Entries]]:
    """A router is a Linear under transformers 4, which quanto quantizes. Under version 5 it holds a bare weight."""
    routers = {module for module in routers_in(names.modules) if not has_quantizable_weight(module)}
    last_names = {name.rpartition(".")[2] for name, module in names.modules.items() if module in routers}
    for key, entry in entries.items():
        layer = key.rpartition(".")[0]
        if isinstance(entry, LazyWeight) and layer.rpartition(".")[2] in last_names:
            place = names.translate(key)
            router = names.modules.get(place.rpartition(".")[0])
            if router in routers:
                shape = tuple(router.get_parameter("weight").shape)
                yield [key], {place: in_shape(key, entry, shape).values()}


def _converted(derivation: Derivation, inputs: dict[str, LazyTensor], stack: Stack | None) -> Entries:
    """Describe what the library's converter gives. It runs on outlines now, and on the values when they are read."""
    outlines = derivation.convert({key: tensor.outline() for key, tensor in inputs.items()})
    headers = [Header(tuple(outline.shape), outline.dtype) for outline in outlines.values()]
    encoding = next(filter(None, (tensor.encoding for tensor in inputs.values())), None)
    if stack is None or not derivation.works_on_slices:

        def convert() -> list[Tensor]:
            results = derivation.convert({key: tensor.read() for key, tensor in inputs.items()})
            return [results[key] for key in outlines]

        return dict(zip(outlines, together(convert, headers, encoding=encoding, is_borrowed=True), strict=True))

    shape, dtype = headers[0]
    if shape != stack.shape:
        raise wrong_shape(derivation.target, stack.shape, shape)
    slices = {key: matrices_of(tensor) for key, tensor in inputs.items()}

    def convert_one(number: int) -> Tensor:
        (result,) = derivation.convert(
            {key: matrices[number].read()[None] for key, matrices in slices.items()}
        ).values()
        return result[0].contiguous()

    matrices = [
        LazyTensor(shape[1:], dtype, partial(convert_one, number), encoding=encoding, is_borrowed=True)
        for number in range(shape[0])
    ]
    return split_stack(derivation.target, stack, matrices)
