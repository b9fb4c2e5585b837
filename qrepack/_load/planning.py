"""Runs the passes of a load. They give each slot of the model its entry, and keep no weight in memory."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import nn

from .. import _libraries
from .._adapters.additions import merges_own_adapter
from .._entries.forms import Changes, in_forms
from .._entries.lazy import Entries, LazyTensor
from .._entries.state import GivenTensor, State, no_tensor, stored_keys
from .._formats.comfy_extras import is_comfy_extra
from .._formats.quanto_keys import ACTIVATION_SCALES
from .._libraries.transformers_keys import is_never_loaded, is_never_saved
from .._libraries.wrappers import bare_name, unwrapped
from .._model.buffers import initialize_absent
from .._model.freezing import float32_keys
from .._model.inventory import Slot, empty_keys, modules_in, slots_in, tied_groups
from .._model.names import Names
from .._model.qmodules import CALIBRATED, REMOVED_HOOKS, has_quantizable_weight, is_qmodule, remove_hooks
from .._model.recipe import Recipe
from .._model.selection import layers_by_recipe
from .._passes.experts import as_the_model_has_them, with_conv1ds_transposed
from .._passes.fitting import fitted, forms_for, with_lost_dimensions
from .._passes.merged_adapters import Merging, with_merged
from .._passes.module_code import extra_state_owners, through_module_code
from .._passes.renaming import under_model_names
from .._passes.ties import with_abandoned_ties, with_ties, without_tied_copies
from .._weight.guide import Guide
from .adapters import unsaved_adapters, with_trainable_copies, without_adapter_keys
from .layers import apply_map, choose_layers, refuse_other_groups, unfold_experts, with_groups_kept
from .mismatches import (
    complain_of_missing,
    complain_of_unmatched,
    refuse_contradicted_marker,
    refuse_lost_biases,
    refuse_offloaded,
)
from .options import LoadOptions


@dataclass(frozen=True)
class Plan:
    """What each slot of a model gets."""

    modules: dict[str, nn.Module]
    groups: list[list[Slot]]  # The slots of a group are tied. Those that have an entry of their own come first.
    entries: Entries  # These are by the slot's key. A slot without one keeps its tensor.
    extra_state: dict[str, object]
    missing_keys: list[str]
    unexpected_keys: list[str]
    missing_modules: list[str]

    @cached_property
    def twins(self) -> dict[Slot, Slot]:
        """For each slot that stays tied, the first slot that gets the same tensor."""
        twins = {}
        for group in (group for group in self.groups if len(group) > 1):
            firsts: dict[int, Slot] = {}
            for slot in group:
                first = firsts.setdefault(id(self.entries.get(slot.key, slot.tensor)), slot)
                if first is not slot:
                    twins[slot] = first
        return twins

    @cached_property
    def slots(self) -> list[Slot]:
        return [slot for group in self.groups for slot in group]


def plan_load(model: nn.Module, state: State, options: LoadOptions, changes: Changes) -> Plan:
    """Give the model its quantized modules, and fit the state to it."""
    state = under_model_names(Names(model), state)
    has_own_files = options.loads_adapter or merges_own_adapter(options.merge, state.files)
    state = without_adapter_keys(model, state, is_allowed=has_own_files, strict=options.strict)
    if state.kind == "float":  # The modules' loading code sees the float model, which is what it was written for.
        state = through_module_code(model, state)
    unmerged = state.entries
    state = with_merged(model, state, Merging(options.merge, dtype=options.dtype, weights=options.weights))
    merged_keys = {key for key, entry in state.entries.items() if entry is not unmerged.get(key)}

    quantizations = unfold_experts(model, choose_layers(model, state, options), state)
    quantizations = with_groups_kept(quantizations, state)
    unmatched = apply_map(model, quantizations)
    complain_of_unmatched(unmatched, strict=options.strict)
    if state.kind != "float":
        state = through_module_code(model, state)
    modules = modules_in(model)
    for name, module in modules.items():
        remove_hooks(module, state.metadata.get(name, {}).get(REMOVED_HOOKS))

    slots = [slot for slot in slots_in(modules) if slot.is_persistent]
    groups = tied_groups(slots, [*_libraries.transformers.declared_ties(modules), *state.ties.items()])
    new_layers = {modules[name] for name in quantizations if name not in unmatched and state.kind != "quanto"}
    state, transposed_layers = _in_model_shapes(state, modules, groups)
    refuse_other_groups(state, options.group_size)
    groups = [sorted(group, key=lambda slot: slot.key not in state.entries) for group in groups]
    if merged_keys:  # A merge needs large temporaries, so it runs before the other tensors take their memory.
        groups.sort(key=lambda group: group[0].key not in merged_keys)
    state = _tied(state, modules, groups)
    guides = {} if options.recipe is None or not new_layers else _guides_in(model, state, options.recipe)
    for module in guides:
        vars(module)[CALIBRATED] = True
    state = _in_model_forms(state, modules, slots, new_layers | transposed_layers, guides, options.dtype, changes)
    state = _with_activation_scales(state, slots, new_layers)
    return _accounted_for(model, state, modules, groups, list(unmatched), options)


def _in_model_shapes(
    state: State, modules: Mapping[str, nn.Module], groups: list[list[Slot]]
) -> tuple[State, set[nn.Module]]:
    """Also return the layers whose floats were transposed.

    The load must freeze those, because a float weight that they saved would be taken for a `Conv1D`'s again.
    """
    slots = [slot for group in groups for slot in group]
    for slot in slots:
        if slot.key in state.objects:
            raise no_tensor(slot.key, state.objects[slot.key])
    state = without_tied_copies(state, groups)
    entries = as_the_model_has_them(modules, state.entries)
    oriented = with_conv1ds_transposed(modules, entries, is_quantos=state.kind == "quanto")
    transposed = {slot.module for slot in slots if oriented.get(slot.key) is not entries.get(slot.key)}
    if state.may_lack_dimensions:
        oriented = with_lost_dimensions(oriented, slots)
    return replace(state, entries=fitted(replace(state, entries=oriented), slots)), transposed


def _tied(state: State, modules: dict[str, nn.Module], groups: list[list[Slot]]) -> State:
    entries = with_abandoned_ties(modules, groups, state.entries)
    entries = with_trainable_copies(modules, groups, entries)
    return with_ties(replace(state, entries=entries), groups)


def _guides_in(model: nn.Module, state: State, recipe: Recipe) -> dict[nn.Module, Guide]:
    """Check that the recipe was made for these weights. It takes reading a few of them."""
    layers = layers_by_recipe(model, recipe)
    entries = {bare_name(name, model): state.entries.get(f"{name}.weight") for name in layers}

    def values_of(name: str) -> torch.Tensor | None:
        entry = entries.get(name)
        return None if entry is None else entry.values().peek()

    recipe.check_values(values_of)
    modules = modules_in(model)
    return {modules[name]: layer.guide for name, layer in layers.items() if layer.guide and name in modules}


def _in_model_forms(
    state: State,
    modules: Mapping[str, nn.Module],
    slots: Sequence[Slot],
    frozen_layers: Container[nn.Module],
    guides: Mapping[nn.Module, Guide],
    dtype: torch.dtype | None,
    changes: Changes,
) -> State:
    kept = set() if dtype is None else float32_keys(modules, dtype)
    forms = forms_for(state, slots, frozen_layers, dtype, kept, guides)
    return replace(state, entries=in_forms(state.entries, forms, changes))


def _with_activation_scales(state: State, slots: Sequence[Slot], new_layers: Container[nn.Module]) -> State:
    """Give the layers that a load quantizes the scales of 1 that quanto starts with, in the dtype of their weight."""
    scales = {}
    for slot in slots:
        if slot.name in ACTIVATION_SCALES and slot.module in new_layers and is_qmodule(slot.module):
            weight = state.entries.get(slot.key.removesuffix(slot.name) + "weight")
            scales[slot.key] = LazyTensor.full((), 1, slot.tensor.dtype if weight is None else weight.dtype)
    return replace(state, entries=state.entries | scales)


def _accounted_for(
    model: nn.Module,
    state: State,
    modules: dict[str, nn.Module],
    groups: list[list[Slot]],
    missing_modules: list[str],
    options: LoadOptions,
) -> Plan:
    """Find the slots that have no entry, and the entries that have no slot."""
    slots = [slot for group in groups for slot in group]
    spare = dict(state.entries)
    entries = {slot.key: spare.pop(slot.key) for slot in slots if slot.key in spare}
    refuse_offloaded(modules, [slot for slot in slots if slot.key in entries])

    excused = unsaved_adapters(modules, groups, entries)
    missing = [slot for slot in slots if slot.key not in entries and slot not in excused]
    missing = _still_missing(model, modules, missing, options)
    missing_keys = []
    for slot in missing:  # The rest of an incomplete weight is not unexpected.
        missing_keys += [key for key in slot.frozen_keys() or (slot.key,) if spare.pop(key, None) is None]

    objects = dict(state.objects)
    owners = extra_state_owners(modules)
    extra_state = {key: objects.pop(key) for key in owners if key in objects}
    extra_state |= {key: spare.pop(key).values().read() for key in owners if key in spare}
    missing_keys += [key for key in owners if key not in extra_state]

    unexpected_keys = _unexpected_keys(model, modules, spare, objects)
    complain_of_missing(missing_keys, missing, unexpected_keys, strict=options.strict)
    if options.strict:
        refuse_contradicted_marker(unexpected_keys)
        refuse_lost_biases(modules, unexpected_keys)
    return Plan(modules, groups, entries, extra_state, missing_keys, unexpected_keys, missing_modules)


def _still_missing(
    model: nn.Module, modules: dict[str, nn.Module], missing: list[Slot], options: LoadOptions
) -> list[Slot]:
    """Have the model's library initialise what the checkpoint lacks. What it never saves is then not missing."""
    inner = unwrapped(model)
    floats = [slot for slot in missing if slot.scheme is None]
    # A Linear that nothing fills would be random, whatever the library lists.
    others = [slot for slot in floats if not has_quantizable_weight(slot.module)]
    never_saved = [slot for slot in others if is_never_saved(inner, bare_name(slot.key, model))]
    never_saved += [slot for slot in floats if _is_inside(slot.key, options.adapters_modules)]
    initialize_absent(modules, never_saved if options.strict else floats, options.dtype)
    initialized = {slot for slot in never_saved if not slot.tensor.is_meta}
    return [slot for slot in missing if slot not in initialized]


def _is_inside(key: str, module_names: tuple[str, ...]) -> bool:
    return any(f".{name}." in f".{key}" for name in module_names)


def _unexpected_keys(
    model: nn.Module, modules: Mapping[str, nn.Module], spare: Entries, objects: Mapping[str, object]
) -> list[str]:
    # quanto saves None as the weight of a LayerNorm that has none.
    nones = {key for key in empty_keys(modules) if _is_none(key, spare, objects)} if spare or objects else set()
    unused = {key: entry for key, entry in spare.items() if key not in nones and not entry.is_alias}
    keys = [stored for key, entry in unused.items() for stored in stored_keys(key, entry)]
    keys += [key for key in objects if key not in nones]
    inner = unwrapped(model)
    return [key for key in dict.fromkeys(keys) if not is_never_loaded(inner, key) and not is_comfy_extra(inner, key)]


def _is_none(key: str, spare: Entries, objects: Mapping[str, object]) -> bool:
    entry = spare.get(key)
    if isinstance(entry, GivenTensor):
        return entry.value() is None
    return key in objects and objects[key] is None
