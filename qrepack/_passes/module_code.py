"""Runs the loading code that modules bring along: hooks, their own `_load_from_state_dict`, and extra state."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Mapping
from copy import deepcopy
from dataclasses import replace
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import _IncompatibleKeys

from .._entries.lazy import Entries, LazyTensor, LazyWeight
from .._entries.state import EXTRA_STATE, GivenTensor, State
from .._errors import CheckpointError
from .._formats.quanto import spelled, with_weights
from .._model.inventory import slots_of
from .._model.qmodules import is_qmodule


def through_module_code(model: nn.Module, state: State) -> State:
    """Let modules rename, convert and fill in their entries, as they would under `load_state_dict`.

    Their code takes a state dict, so the entries below such a module are read now.
    """
    roots = dict(_modules_with_code(model, ""))
    if not roots:
        return state
    entries = dict(state.entries)
    objects = dict(state.objects)
    keys = sorted([*entries, *objects])
    for prefix, root in roots.items():
        below = keys[bisect_left(keys, prefix) : bisect_left(keys, f"{prefix}\U0010ffff")]
        taken = {key: entries.pop(key) for key in below if key in entries}
        tensors = spelled(taken)
        given = {key: _value_of(tensor, state) for key, tensor in tensors.items()}
        given |= {key: objects.pop(key) for key in below if key in objects}
        values = dict(given)
        _rewrite_subtree(root, values, prefix, state.metadata)
        entries |= _as_entries(values, given, tensors, taken)
        objects |= {key: value for key, value in values.items() if _is_object(key, value)}
    return replace(state, entries=entries, objects=objects)


def _modules_with_code(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    """List the outermost modules that have loading code, each after its prefix."""
    if module._load_state_dict_pre_hooks or _has_own_loader(module):
        yield prefix, module
        return
    for name, child in module._modules.items():
        if child is not None:
            yield from _modules_with_code(child, f"{prefix}{name}.")


def _value_of(tensor: LazyTensor, state: State) -> Any:
    if isinstance(tensor, GivenTensor) and not isinstance(tensor.value(), Tensor):
        return tensor.value()
    if tensor.place is not None and state.files is not None:
        return state.files.take(tensor.place, "keep")
    return tensor.read()


def _is_object(key: str, value: object) -> bool:
    return not isinstance(value, Tensor) or key.endswith(EXTRA_STATE)


def _as_entries(
    values: Mapping[str, Any], given: Mapping[str, Any], tensors: Mapping[str, LazyTensor], taken: Entries
) -> Entries:
    """Describe the state dict that the code has left. It was `given` the values of `tensors`, which spell `taken`."""
    sources = {id(given[key]): tensor for key, tensor in tensors.items()}
    uses = Counter(map(id, values.values()))
    results: Entries = {}
    origins: dict[object, Any] = {}
    for key, value in values.items():
        if _is_object(key, value):
            continue
        source = sources.get(id(value))
        # The model may keep a tensor that was read for this load, unless the code has put it under two keys.
        is_ours = source is not None and not source.is_borrowed and uses[id(value)] == 1
        is_renamed = value is not given.get(key)
        name = key if is_renamed or source is None else source.key
        held = LazyTensor.holding(value.detach(), name, is_borrowed=not is_ours)
        results[key] = replace(held, encoding=None if source is None else source.encoding)
        origins[results[key]] = source
    entries = with_weights(results)
    # A weight that still has its own codes keeps what was known of it.
    known = {weight.parts[0]: weight for weight in taken.values() if isinstance(weight, LazyWeight)}
    for key, entry in entries.items():
        if isinstance(entry, LazyWeight) and origins[entry.parts[0]] in known:
            entries[key] = replace(known[origins[entry.parts[0]]], parts=entry.parts)
    return entries


def overrides_load_state_dict(model: nn.Module) -> bool:
    return getattr(model.load_state_dict, "__func__", None) is not nn.Module.load_state_dict


def _has_own_loader(module: nn.Module) -> bool:
    return type(module)._load_from_state_dict is not nn.Module._load_from_state_dict and not is_qmodule(module)


def _rewrite_subtree(root: nn.Module, entries: dict[str, Any], root_prefix: str, stored: Mapping[str, Any]) -> None:
    for name, module in root.named_modules(prefix=root_prefix[:-1], remove_duplicate=False):
        prefix = name and f"{name}."
        metadata = {**stored.get(name, {}), "assign_to_params_buffers": True}
        errors: list[str] = []
        if _has_own_loader(module):
            _run_loader(module, entries, prefix, metadata, errors)
        else:
            for hook in module._load_state_dict_pre_hooks.values():
                hook(entries, prefix, metadata, True, [], [], errors)
        if errors:
            raise CheckpointError(f"{' '.join(errors)} Use the model configuration that the checkpoint was saved with.")


def _run_loader(module: nn.Module, entries: dict[str, Any], prefix: str, metadata: object, errors: list[str]) -> None:
    """Run a module's own loader. What it assigns goes back among the entries, to be checked and moved."""
    before = {slot.name: slot.tensor for slot in slots_of(module) if slot.is_persistent}
    for key in (prefix + name for name in before):  # The loader may write into what it has assigned.
        if type(entries.get(key)) is Tensor:
            entries[key] = entries[key].clone()
    missing: list[str] = []
    module._load_from_state_dict(entries, prefix, metadata, True, missing, [], errors)
    for slot in [slot for slot in slots_of(module, prefix[:-1]) if slot.is_persistent and slot.key not in missing]:
        skeleton = before.get(slot.name)
        if not (slot.tensor is skeleton and skeleton.is_meta):
            entries[slot.key] = slot.tensor
        if skeleton is not None and skeleton.shape == slot.tensor.shape:
            slot.put(skeleton)


def extra_state_owners(modules: dict[str, nn.Module]) -> dict[str, nn.Module]:
    """Return the modules that expect extra state, by its key."""
    return {
        f"{name}.{EXTRA_STATE}" if name else EXTRA_STATE: module
        for name, module in modules.items()
        if type(module).set_extra_state is not nn.Module.set_extra_state
    }


def set_extra_state(owners: dict[str, nn.Module], values: Mapping[str, object]) -> None:
    for key, value in values.items():
        owners[key].set_extra_state(deepcopy(value))


def run_post_hooks(model: nn.Module, missing_keys: list[str], unexpected_keys: list[str]) -> None:
    for child in model.children():
        run_post_hooks(child, missing_keys, unexpected_keys)
    for hook in model._load_state_dict_post_hooks.values():
        hook(model, _IncompatibleKeys(missing_keys, unexpected_keys))
