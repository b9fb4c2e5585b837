"""Recognizes PEFT's wrappers and adapters."""

import re
from collections.abc import Iterable, Iterator, Mapping

from torch import nn

from .classes import is_instance_of

MODEL_PATH = "base_model.model"  # This leads from a `PeftModel` to the model inside.
ADAPTED_PARTS = ("base_layer", "original_module", "token_adapter")
_ADAPTER_KEY = re.compile(
    r"\.(lora_(embedding_)?[AB]|lora_magnitude_vector|modules_to_save)\.|\.(hada|lokr|ia3|trainable_tokens)_\w+\."
)


def wrapped_part(module: nn.Module) -> str | None:
    """Name the module inside one of PEFT's two wrappers of a whole model."""
    if is_instance_of(module, "peft", "PeftModel"):
        return "base_model"
    return "model" if is_instance_of(module, "peft", "BaseTuner") else None


def adapted_part(module: nn.Module) -> str | None:
    """Name the original layer, if this one adds adapters to it."""
    if not (hasattr(type(module), "adapter_layer_names") or is_instance_of(module, "peft", "AuxiliaryTrainingWrapper")):
        return None
    return next((part for part in ADAPTED_PARTS if module._modules.get(part) is not None), None)


def adapter_modules(modules: Iterable[nn.Module]) -> Iterator[tuple[str, nn.Module]]:
    """List the modules of the adapters, each with the name of its part, such as `lora_A`."""
    for layer in modules:
        if adapted_part(layer) == "base_layer":
            for kind, adapter in layer.named_children():
                yield from ((kind, module) for module in adapter.modules() if kind != "base_layer")


def bases_of_adapters(modules: Mapping[str, nn.Module]) -> dict[str, str]:
    """Map the name of each module inside an adapter to the name of the layer that it adapts, or is a copy of."""
    bases: dict[str, str] = {}
    for path, layer in modules.items():
        if base := adapted_part(layer):
            prefix = path and f"{path}."
            inside = (name for name, _ in layer.named_modules(remove_duplicate=False) if name.partition(".")[0] != base)
            bases |= {prefix + name: prefix + base for name in inside if name}
    return bases


def has_adapters(model: nn.Module) -> bool:
    return any(map(adapted_part, model.modules()))


def is_adapter_key(key: str) -> bool:
    return _ADAPTER_KEY.search(key) is not None
