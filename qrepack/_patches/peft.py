"""Wraps the methods of PEFT that would mistake a quantized layer. Each wrapper gets the original first."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from .._adapters import merging
from .._adapters.base_record import FIELD, forget_base, record_base, remember_experts
from .._adapters.injecting import keeping_rewritten_bases
from .._errors import QRepackError, abridged, warn
from .._libraries.peft import adapter_modules
from .._load.empty_models import forget_as_base
from .._model.qmodules import is_qmodule, replace_modules, to_float_module
from .._model.unfolding import disguise_lists, fold_stacks, lists_in, reveal_lists
from .._model.widen import widen, widen_layers
from .._tensor.cell import cell_of, is_offloaded, weight_of


def warn_of_quantized_adapters(model: nn.Module) -> None:
    kinds = [kind for kind, module in adapter_modules(model.modules()) if is_qmodule(module) and not module.frozen]
    if kinds:
        patterns = sorted({f"*{kind.partition('_')[0]}_*" if "_" in kind else f"*.{kind}.*" for kind in kinds})
        warn(
            f"{len(kinds)} layers of the model's adapters are being frozen, and will not train. Pass "
            f"exclude={patterns[0] if len(patterns) == 1 else patterns!r} to quanto's quantize."
        )


def train_copies_as_floats(original: Callable[..., None], wrapper: Any, *args: object, **options: object) -> None:
    original(wrapper, *args, **options)
    copies = wrapper.modules_to_save
    for module in list(copies.modules()):
        reveal_lists(module)
    if any(cell_of(parameter) for parameter in copies.parameters()):
        widen_layers(copies, {name: m for name, m in copies.named_modules() if is_qmodule(m) and m.frozen}, "float")


def adapt_with_float_layers(original: Callable[..., None], layer: Any, *args: Any, **options: Any) -> None:
    original(layer, *args, **options)
    for adapter in (layer.lora_A, layer.lora_B):
        unset = [module for module in adapter.values() if is_qmodule(module) and module.weight_qtype is None]
        replace_modules([adapter], {id(module): to_float_module(module) for module in unset})


def adapt_like_the_float_model(
    original: Callable[..., object], tuner: Any, model: nn.Module, *args: object, **options: object
) -> object:
    """Keep single experts out of PEFT's sight, so that a config gives the same adapter as on the float model."""
    if not any(map(is_qmodule, model.modules())):
        for config in tuner.peft_config.values():
            forget_base(config)
    holders = [module for module in model.modules() if lists_in(module)]
    try:
        for module in holders:
            disguise_lists(module)
        with keeping_rewritten_bases(model):
            return original(tuner, model, *args, **options)
    finally:
        for module in holders:
            reveal_lists(module)
            for experts in lists_in(module).values():
                experts.requires_grad_(False)  # PEFT has frozen all that it saw.


def adapt_stacks_as_floats(
    original: Callable[..., object], tuner: object, peft_config: Any, model: nn.Module, *args: object, **options: object
) -> object:
    """Dequantize each stack of experts that gets an adapter, because PEFT adds its change to the whole tensor."""
    widened = []
    for path, module in list(model.named_modules()):
        for name, experts in lists_in(module).items():
            key = f".{path}.{name}".replace(".base_layer", "")
            if any(key.endswith(f".{target}") for target in peft_config.target_parameters):
                reveal_lists(module)
                if any(weight.is_meta or is_offloaded(weight) for weight in experts.parameters()):
                    raise QRepackError(f"{key[1:]} is offloaded. Add an adapter for it before offloading the model.")
                remember_experts(module, name, experts)
                widen(experts, "float")
                fold_stacks(module)
                disguise_lists(module)
                widened.append(key[1:])
    if widened:
        warn(
            f"PEFT adapts only float stacks of experts, so these were dequantized: {abridged(widened)}. To keep their "
            "full precision, load with exclude='*.experts'. To keep them quantized, adapt only other layers."
        )
    return original(tuner, peft_config, model, *args, **options)


def merge_and_keep_update(original: Callable[..., None], layer: Any, *args: object, **options: object) -> None:
    merging.merge(layer, partial(original, layer, *args, **options))


def unmerge_and_restore_base(original: Callable[..., None], layer: Any, *args: object, **options: object) -> None:
    merging.unmerge(layer, partial(original, layer, *args, **options))


def check_before_merging(original: Callable[..., None], model: nn.Module, *args: object, **options: object) -> None:
    for module in model.modules():
        merging.refuse_unmergeable(module)
    original(model, *args, **options)


def untie_before_merging(original: Callable[..., None], tuner: Any, *args: object, **options: object) -> None:
    original(tuner, *args, **options)
    merging.untie_adapted_layers(tuner.model)


def merge_and_forget_base(
    original: Callable[..., nn.Module], tuner: Any, *args: object, **options: object
) -> nn.Module:
    merged = original(tuner, *args, **options)
    if any(map(is_qmodule, merged.modules())):
        forget_as_base(merged)
    return merged


def run_on_floats(original: Callable[..., object], layer: nn.Module, *args: object, **options: object) -> object:
    if (base := merging.quantized_base(layer)) is None:
        return original(layer, *args, **options)
    with merging.holding_floats(base, weight_of(base.weight).dequantize()):
        return original(layer, *args, **options)


def save_with_base_record(original: Callable[..., None], model: nn.Module, *args: object, **options: object) -> None:
    record_base(model)
    original(model, *args, **options)


def keep_base_record(original: Callable[..., None], config: Any, *args: object, **options: Any) -> None:
    if FIELD in (config.auto_mapping or {}) and options.get("auto_mapping_dict"):
        options["auto_mapping_dict"] = options["auto_mapping_dict"] | {FIELD: config.auto_mapping[FIELD]}
    original(config, *args, **options)
