"""Handles PEFT's adapters in a load: those beside a checkpoint, and those that only the model has."""

import math
import re
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .._adapters.outline import outline_in
from .._entries.lazy import Entries, LazyTensor
from .._entries.state import State, stored_keys
from .._errors import CheckpointError
from .._files.file_names import ADAPTER_CONFIG
from .._files.json_files import read_json
from .._files.sources import Source
from .._libraries.classes import is_instance_of
from .._libraries.configs import CONFIG
from .._libraries.peft import adapter_modules, has_adapters, is_adapter_key
from .._model.inventory import Slot
from .._passes.ties import with_copy

_COPY = re.compile(r"\.modules_to_save\.[^.]+\.")
# With these, a new LoRA leaves the base's outputs as they are.
_INITIALIZERS = {
    "lora_A": lambda tensor: nn.init.kaiming_uniform_(tensor, a=math.sqrt(5)),
    "lora_B": nn.init.zeros_,
    "lora_embedding_A": nn.init.zeros_,
    "lora_embedding_B": nn.init.normal_,
}

ADAPTER_FILES = (ADAPTER_CONFIG, "adapter_model.safetensors", "adapter_model.bin")


class Adapter(NamedTuple):
    folder: Path
    name: str | None = None
    is_added_by_caller: bool = False  # The load then gives only the base that the adapter needs.


def base_and_adapter(source: Source) -> tuple[Source, Adapter | None]:
    """Return the source of the base model, and the adapter if the source has one."""
    if ADAPTER_CONFIG not in (names := source.names()):
        return source, None
    folder = source.fetch(ADAPTER_FILES)
    if CONFIG not in names:
        base = read_json(folder / ADAPTER_CONFIG).get("base_model_name_or_path")
        if not base:
            raise CheckpointError(
                f"{folder / ADAPTER_CONFIG} names no base model. Load the base as it was in training, and pass it to "
                "peft.PeftModel.from_pretrained. Or name the base as the source, and this folder as `merge`."
            )
        source = Source(str(base), source.subfolder, source.hub)
    return source, Adapter(folder)


def without_adapter_keys(model: nn.Module, state: State, *, is_allowed: bool, strict: bool) -> State:
    """Refuse to load a checkpoint without its adapters, unless they are loaded from their own files afterwards."""
    listed = set() if state.files is None else set(outline_in(state.files).get("keys", ()))
    keys = set(filter(is_adapter_key, state.entries))
    keys |= {key for key, entry in state.entries.items() if listed and not listed.isdisjoint(stored_keys(key, entry))}
    if not keys or has_adapters(model):
        return state
    keys -= {name for name, _ in model.named_parameters(remove_duplicate=False)}
    if is_allowed:
        return replace(state, entries={key: entry for key, entry in state.entries.items() if key not in keys})
    if keys and strict and state.files is not None:
        raise CheckpointError(
            f"The checkpoint has adapters, such as {min(keys)}, and the model has none. Add the same adapters first "
            "and call qrepack.load, or pass strict=False for the base model alone."
        )
    return state


def _adapter_kinds(modules: dict[str, nn.Module]) -> dict[int, str]:
    """Name the part of an adapter that each table of parameters holds, by the table's id."""
    kinds = {id(module._parameters): kind for kind, module in adapter_modules(modules.values())}
    for model in modules.values():
        if is_instance_of(model, "peft", "PeftModel") and (prompts := model._modules.get("prompt_encoder")):
            kinds |= {id(module._parameters): "prompt_encoder" for module in prompts.modules()}
    return kinds


def with_trainable_copies(modules: dict[str, nn.Module], groups: list[list[Slot]], entries: Entries) -> Entries:
    """If a checkpoint has no adapters at all, start each trainable copy of a layer with that layer's values."""
    copies = [slot for group in groups for slot in group if ".modules_to_save." in slot.key]
    if not copies:
        return entries
    kinds = _adapter_kinds(modules)
    slots = [slot for group in groups for slot in group if id(slot.table) in kinds]
    if any(slot.key in entries for slot in slots + copies):
        return entries
    for slot in copies:
        original = _COPY.sub(".original_module.", slot.key)
        tied = (other.key for group in groups if any(s.key == original for s in group) for other in group)
        stored = next((key for key in (original, *tied) if isinstance(entries.get(key), LazyTensor)), None)
        if stored is not None:
            entries = with_copy(entries, stored, slot.key)
    return entries


def unsaved_adapters(modules: dict[str, nn.Module], groups: list[list[Slot]], entries: Entries) -> set[Slot]:
    """Find the slots of adapters that need nothing from a checkpoint which has no adapters at all.

    Those that are on `meta` get PEFT's initial values.
    """
    kinds = _adapter_kinds(modules)
    slots = [slot for group in groups for slot in group if id(slot.table) in kinds]
    if any(slot.key in entries for slot in slots):
        return set()
    for slot in slots:
        if slot.tensor.is_meta and (initialize := _INITIALIZERS.get(kinds[id(slot.table)])):
            values: Tensor = initialize(torch.empty_like(slot.tensor, device="cpu"))
            slot.tensor = nn.Parameter(values, slot.tensor.requires_grad)
    return {slot for slot in slots if not slot.tensor.is_meta and not _depends_on_base(slot, kinds, modules)}


def _depends_on_base(slot: Slot, kinds: dict[int, str], modules: dict[str, nn.Module]) -> bool:
    """Tell whether the slot was computed from the weights that the load replaces, as in DoRA and PiSSA."""
    if kinds[id(slot.table)] == "lora_magnitude_vector":
        return True
    configs = vars(modules[""]).get("peft_config") or getattr(modules.get("base_model"), "peft_config", {})
    starts = (getattr(config, "init_lora_weights", True) for config in configs.values())
    return any(start not in (True, False, "gaussian", "orthogonal") for start in starts)
