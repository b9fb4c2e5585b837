"""PEFT's adapters in a model that receives a checkpoint of its base."""

import math

import torch
from torch import Tensor, nn

from .slots import Slot
from .source import Source
from .wrappers import adapted_part

# With these, a new LoRA leaves the base's outputs as they are.
_INITIALIZERS = {
    "lora_A": lambda tensor: nn.init.kaiming_uniform_(tensor, a=math.sqrt(5)),
    "lora_B": nn.init.zeros_,
    "lora_embedding_A": nn.init.zeros_,
    "lora_embedding_B": nn.init.normal_,
}


def unsaved_adapters(modules: dict[str, nn.Module], groups: list[list[Slot]], source: Source) -> set[Slot]:
    """The slots of adapters that need nothing from a checkpoint which has no adapters at all.

    Those that are on `meta` get PEFT's initial values. A copy of a base layer is no such adapter: it would be stale.
    """
    kinds = {
        id(module._parameters): kind
        for layer in modules.values()
        if adapted_part(layer) == "base_layer"
        for kind, adapter in layer.named_children()
        if kind != "base_layer"
        for module in adapter.modules()
    }
    slots = [slot for group in groups for slot in group if id(slot.table) in kinds] if kinds else []
    if any(key in source for slot in slots for key in (slot.key, *slot.frozen_keys())):
        return set()
    for slot in slots:
        if slot.skeleton.is_meta and (initialize := _INITIALIZERS.get(kinds[id(slot.table)])):
            values: Tensor = initialize(torch.empty_like(slot.skeleton, device="cpu"))
            slot.skeleton = nn.Parameter(values, slot.skeleton.requires_grad)
    return {slot for slot in slots if not slot.skeleton.is_meta}
