"""Runs the loading code that modules bring along: hooks, their own `_load_from_state_dict`, and extra state."""

from copy import deepcopy
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import _IncompatibleKeys

from .._errors import CheckpointError
from .inventory import slots_of
from .qmodules import is_qmodule
from .state_reader import StateReader

_EXTRA_STATE = "_extra_state"


def rewrite_entries(module: nn.Module, reader: StateReader, prefix: str = "") -> None:
    """Let modules rename, convert and fill in their entries, as they would under `load_state_dict`."""
    if module._load_state_dict_pre_hooks or _has_own_loader(module):
        entries = reader.take_under(prefix)
        _rewrite_subtree(module, entries, prefix, reader)
        reader.put(entries)
    else:
        for name, child in module._modules.items():
            if child is not None:
                rewrite_entries(child, reader, f"{prefix}{name}.")


def overrides_load_state_dict(model: nn.Module) -> bool:
    return getattr(model.load_state_dict, "__func__", None) is not nn.Module.load_state_dict


def _has_own_loader(module: nn.Module) -> bool:
    return type(module)._load_from_state_dict is not nn.Module._load_from_state_dict and not is_qmodule(module)


def _rewrite_subtree(root: nn.Module, entries: dict[str, Any], root_prefix: str, reader: StateReader) -> None:
    for name, module in root.named_modules(prefix=root_prefix[:-1], remove_duplicate=False):
        prefix = name and f"{name}."
        metadata = {**reader.metadata.get(name, {}), "assign_to_params_buffers": True}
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
        f"{name}.{_EXTRA_STATE}" if name else _EXTRA_STATE: module
        for name, module in modules.items()
        if type(module).set_extra_state is not nn.Module.set_extra_state
    }


def set_extra_state(owners: dict[str, nn.Module], reader: StateReader) -> None:
    for key, module in owners.items():
        if key in reader:
            module.set_extra_state(deepcopy(reader.take(key)))


def run_post_hooks(model: nn.Module, missing_keys: list[str], unexpected_keys: list[str]) -> None:
    for child in model.children():
        run_post_hooks(child, missing_keys, unexpected_keys)
    for hook in model._load_state_dict_post_hooks.values():
        hook(model, _IncompatibleKeys(missing_keys, unexpected_keys))
