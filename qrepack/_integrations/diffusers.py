"""diffusers: its configs, its LoRA loader and its group offloading."""

import inspect
from collections.abc import Callable, Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .._checkpoint.configs import MARKER, RemoteCode, UnknownOptions, class_named_by
from .._checkpoint.configs import is_marked as has_marker
from .._errors import CheckpointError, QRepackError, warn
from .._libraries import has_quanto_config, is_instance_of, shallow_copy
from .._model.inventory import modules_in, slots_in
from .._model.qmodules import is_known_to_quanto, is_qmodule
from .._model.weightless import weightless
from .._tensor.cell import cell_of
from .._tensor.tensor import whole_weights

DENOISERS = ("transformer", "transformer_2", "unet", "controlnet")


def is_model(module: nn.Module) -> bool:
    return is_instance_of(module, "diffusers", "ModelMixin")


def constructor_of(module: Any) -> Callable[[], nn.Module] | None:
    """Return a function that builds the module anew from its config, if it has one."""
    is_configured = is_instance_of(module, "diffusers", "ConfigMixin")
    return (lambda: type(module).from_config(module.config)) if is_configured else None


def renames(model: Any, keys: Collection[str]) -> dict[str, str]:
    """Map the keys that diffusers renames, those of its early attention blocks, to the model's."""
    origins = {key: key for key in keys}
    if is_model(model):
        model._fix_state_dict_keys_on_load(origins)
    return {old: new for new, old in origins.items() if old != new}


def float32_keys(model: Any, dtype: torch.dtype) -> list[str]:
    """List the tensors that the library's own loader keeps in float32, whatever dtype it is asked for."""
    names = getattr(model, "_keep_in_fp32_modules", None) or []
    kept = {names} if isinstance(names, str) else set(names)
    return [slot.key for slot in slots_in(modules_in(model)) if not kept.isdisjoint(slot.key.split("."))]


def build_empty(
    model_class: Any,
    config: dict[str, Any],
    dtype: torch.dtype,
    overrides: Mapping[str, Any],
    remote: RemoteCode | None,
) -> nn.Module:
    is_auto = not issubclass(model_class, nn.Module)
    if is_auto and "auto_map" in config:
        if remote is None:
            raise CheckpointError("The checkpoint brings its own code. If you trust it, pass trust_remote_code=True.")
        start = partial(model_class.from_config, remote.source, subfolder=remote.subfolder, **remote.hub)
        build = partial(start, trust_remote_code=True)
    else:
        model_class = class_named_by(config) if is_auto else model_class
        if (saved := config.get("_class_name")) not in (None, *(base.__name__ for base in model_class.__mro__)):
            warn(f"The checkpoint was saved from a {saved}, and is loaded into a {model_class.__name__}.")
        build = partial(model_class.from_config, config)
    with weightless(dtype):
        model: nn.Module = build(**overrides)
    if unknown := [name for name in overrides if name not in inspect.signature(type(model).__init__).parameters]:
        raise UnknownOptions(unknown, type(model).__name__)
    return model


def write_config(model: Any, folder: Path, is_marked: bool) -> None:
    prepare_stand_in(stand_in := shallow_copy(model), is_marked)
    stand_in.save_config(folder)


def prepare_stand_in(model: Any, is_marked: bool) -> None:
    """Give a shallow copy of a model the config that its files need. See Note [The marker]."""
    if is_marked and not _follows_its_quanto_config(model):
        model.register_to_config(quantization_config={"quant_method": MARKER})
    elif not is_marked and (has_marker(model.config) or has_quanto_config(model)):
        model._internal_dict = type(model.config)({k: v for k, v in model.config.items() if k != "quantization_config"})
        model.hf_quantizer = None


def _follows_its_quanto_config(model: Any) -> bool:
    """Tell whether the model is as diffusers' `QuantoConfig` made it, so that diffusers can load it unaided."""
    # diffusers notes on each layer that it replaces what class that had, and would not keep a subclass's own code.
    qmodules = filter(is_qmodule, model.modules())
    return has_quanto_config(model) and all("source_cls" in vars(m) and is_known_to_quanto(m) for m in qmodules)


def models_in(pipeline: object) -> dict[str, nn.Module] | None:
    """Return a pipeline's models by name, or None if it is no pipeline."""
    components = None if isinstance(pipeline, nn.Module) else getattr(pipeline, "components", None)
    if not isinstance(components, Mapping):
        return None
    found = {name: getattr(part, "_wrapped", part) for name, part in components.items()}
    return {name: part for name, part in found.items() if isinstance(part, nn.Module)}


def has_group_offloading(module: nn.Module) -> bool:
    return "group_offloading" in getattr(vars(module).get("_diffusers_hook"), "hooks", ())


def with_whole_weights(original: Callable[..., object], *args: Any, **options: Any) -> object:
    with whole_weights():
        return original(*args, **options)


def refuse_group_on_disk(original: Callable[..., object], group: Any) -> object:
    if any(map(cell_of, group.tensor_to_key)):
        raise QRepackError(
            "Group offloading to disk cannot store quantized weights. Leave out offload_to_disk_path, or use "
            "accelerate's disk_offload, or 'disk' in the device_map of qrepack.load."
        )
    return original(group)


def cast_only_floats(original: Callable[..., None], module: nn.Module, *args: Any, **options: Any) -> None:
    if not is_qmodule(module):
        original(module, *args, **options)
