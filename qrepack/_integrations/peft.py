"""PEFT: its wrappers, and its adapters in a model whose base is loaded or frozen."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .._errors import CheckpointError, warn
from .._libraries import is_instance_of
from .._model.inventory import Slot
from .._model.qmodules import is_qmodule, replace_modules, to_float_module
from .._model.source import Source
from .._model.widen import widen_layers
from .._tensor.cell import cell_of
from .._tensor.tensor import whole_weights
from .._tensor.views import values_of

MODEL_PATH = "base_model.model"  # This leads from a `PeftModel` to the model inside.
ADAPTED_PARTS = ("base_layer", "original_module")
_COPY = re.compile(r"\.modules_to_save\.[^.]+\.")
_ADAPTER_KEY = re.compile(r"\.(lora_(embedding_)?[AB]|lora_magnitude_vector|modules_to_save)\.|\.(hada|lokr|ia3)_\w+\.")
# With these, a new LoRA leaves the base's outputs as they are.
_INITIALIZERS = {
    "lora_A": lambda tensor: nn.init.kaiming_uniform_(tensor, a=math.sqrt(5)),
    "lora_B": nn.init.zeros_,
    "lora_embedding_A": nn.init.zeros_,
    "lora_embedding_B": nn.init.normal_,
}


def wrapped_part(module: nn.Module) -> str | None:
    """Name the module inside one of PEFT's two wrappers of a whole model."""
    if is_instance_of(module, "peft", "PeftModel"):
        return "base_model"
    return "model" if is_instance_of(module, "peft", "BaseTuner") else None


def adapted_part(module: nn.Module) -> str | None:
    """Name the original layer, if this one adds adapters to it."""
    if not hasattr(type(module), "adapter_layer_names"):
        return None
    return next((part for part in ADAPTED_PARTS if part in module._modules), None)


def _adapter_modules(modules: Iterable[nn.Module]) -> Iterator[tuple[str, nn.Module]]:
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


def warn_of_quantized_adapters(model: nn.Module) -> None:
    kinds = [kind for kind, module in _adapter_modules(model.modules()) if is_qmodule(module) and not module.frozen]
    if kinds:
        patterns = sorted({f"*{kind.partition('_')[0]}_*" if "_" in kind else f"*.{kind}.*" for kind in kinds})
        warn(
            f"{len(kinds)} layers of the model's adapters are being frozen, and will not train. Pass "
            f"exclude={patterns[0] if len(patterns) == 1 else patterns!r} to quanto's quantize."
        )


def has_adapters(model: nn.Module) -> bool:
    return any(map(adapted_part, model.modules()))


def is_adapter_key(key: str) -> bool:
    return _ADAPTER_KEY.search(key) is not None


def skip_adapter_keys(model: nn.Module, source: Source, is_allowed: bool, strict: bool) -> None:
    """Refuse to load a checkpoint without its adapters, unless they are loaded from their own files afterwards."""
    keys = [key for key in source.origins if is_adapter_key(key)]
    places = {name for name, _ in model.named_parameters(remove_duplicate=False)} if keys else set()
    if (keys := [key for key in keys if key not in places]) and is_allowed:
        source.skip(keys)
    elif keys and strict:
        raise CheckpointError(
            f"The checkpoint has adapters, such as {keys[0]}, and the model has none. Add the same adapters first and "
            "call qrepack.load, or pass strict=False for the base model alone."
        )


def load_adapter(model: Any, folder: Path, name: str | None = None) -> None:
    if find_spec("peft") is None:
        raise CheckpointError(f"{folder} holds an adapter, and loading it needs PEFT. Run `pip install peft`.")
    model.load_adapter(str(folder), adapter_name=name)


def write_adapter(model: Any, folder: Path) -> bool:
    """Write the one adapter that changes a model's outputs as PEFT's own files, and tell whether it has such a one."""
    configs = getattr(model, "peft_config", {})
    layers = [module for module in model.modules() if adapted_part(module) == "base_layer"]
    if len(configs) != 1 or not layers or any(layer.merged or layer.disable_adapters for layer in layers):
        return False
    from peft import get_peft_model_state_dict
    from safetensors.torch import save_file

    ((name, config),) = configs.items()
    with whole_weights():
        state = get_peft_model_state_dict(model, adapter_name=name, save_embedding_layers=False)
    prefix = "" if wrapped_part(model) else f"{MODEL_PATH}."
    tensors = {prefix + key: values_of(value).detach().cpu().clone().contiguous() for key, value in state.items()}
    save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
    config.save_pretrained(str(folder))
    return True


def train_copies_as_floats(original: Callable[..., None], wrapper: Any, *args: Any, **options: Any) -> None:
    original(wrapper, *args, **options)
    copies = wrapper.modules_to_save
    if any(cell_of(parameter) for parameter in copies.parameters()):
        widen_layers(copies, {name: m for name, m in copies.named_modules() if is_qmodule(m) and m.frozen}, "float")


def adapt_with_float_layers(original: Callable[..., None], layer: Any, *args: Any, **options: Any) -> None:
    original(layer, *args, **options)
    for adapter in (layer.lora_A, layer.lora_B):
        unset = [module for module in adapter.values() if is_qmodule(module) and module.weight_qtype is None]
        replace_modules([adapter], {id(module): to_float_module(module) for module in unset})


def unsaved_adapters(modules: dict[str, nn.Module], groups: list[list[Slot]], source: Source) -> set[Slot]:
    """Find the slots of adapters that need nothing from a checkpoint which has no adapters at all.

    Those that are on `meta` get PEFT's initial values, and a trainable copy of a layer gets that layer's.
    """
    kinds = {id(module._parameters): kind for kind, module in _adapter_modules(modules.values())}
    for model in modules.values():
        if is_instance_of(model, "peft", "PeftModel") and (prompts := model._modules.get("prompt_encoder")):
            kinds |= {id(module._parameters): "prompt_encoder" for module in prompts.modules()}
    every_slot = [slot for group in groups for slot in group]
    slots = [slot for slot in every_slot if id(slot.table) in kinds]
    copies = [slot for slot in every_slot if ".modules_to_save." in slot.key]
    if any(key in source for slot in slots + copies for key in (slot.key, *slot.frozen_keys())):
        return set()
    for slot in copies:
        original = _COPY.sub(".original_module.", slot.key)
        tied = (other.key for group in groups if any(s.key == original for s in group) for other in group)
        if stored := next((key for key in (original, *tied) if key in source), None):
            source.duplicate(stored, slot.key)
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
