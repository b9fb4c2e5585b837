"""Asks diffusers how it builds a model, what it keeps in float32, and what a pipeline holds."""

import inspect
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import TYPE_CHECKING

import torch
from torch import nn

from .._errors import CheckpointError, warn
from .._runtime.weightless import weightless
from .classes import has_quanto_config, is_instance_of, shallow_copy, tensors_in
from .configs import MARKER, Json, RemoteCode, UnknownOptions, class_named_by, is_marked

if TYPE_CHECKING:
    from diffusers import ModelMixin

DENOISERS = ("transformer", "transformer_2", "unet")
# A pipeline runs these in turn with its denoiser, at every step.
DENOISER_HELPERS = ("controlnet", "brushnet", "unconditional_transformer")


def is_model(module: nn.Module) -> bool:
    return is_instance_of(module, "diffusers", "ModelMixin")


def constructor_of(module: "ModelMixin") -> Callable[[], nn.Module] | None:
    """Return a function that builds the module anew from its config, if it has one."""
    is_configured = is_instance_of(module, "diffusers", "ConfigMixin")
    return (lambda: type(module).from_config(module.config)) if is_configured else None


def renames(model: "ModelMixin", keys: Collection[str]) -> dict[str, str]:
    """Map the keys that diffusers renames, those of its early attention blocks, to the model's."""
    origins = {key: key for key in keys}
    if is_model(model):
        model._fix_state_dict_keys_on_load(origins)
    return {old: new for new, old in origins.items() if old != new}


def float32_keys(model: "ModelMixin", dtype: torch.dtype) -> list[str]:
    """List the tensors that the library's own loader keeps in float32, whatever dtype it is asked for."""
    names = getattr(model, "_keep_in_fp32_modules", None) or []
    kept = {names} if isinstance(names, str) else set(names)
    return [key for key in tensors_in(model) if not kept.isdisjoint(key.split("."))]


def build_empty(
    model_class: "type[ModelMixin]", config: Json, dtype: torch.dtype, overrides: Json, remote: RemoteCode | None
) -> nn.Module:
    is_auto = not issubclass(model_class, nn.Module)
    if is_auto and "auto_map" in config:
        if remote is None:
            raise CheckpointError("The checkpoint brings its own code. If you trust it, pass trust_remote_code=True.")
        model_class = _remote_class(config["auto_map"][model_class.__name__], remote)
    else:
        model_class = class_named_by(config) if is_auto else model_class
        if (saved := config.get("_class_name")) not in (None, *(base.__name__ for base in model_class.__mro__)):
            warn(f"The checkpoint was saved from a {saved}, and is loaded into a {model_class.__name__}.")
    with weightless(dtype):
        model: nn.Module = model_class.from_config(config, **overrides)
    if unknown := [name for name in overrides if name not in inspect.signature(type(model).__init__).parameters]:
        raise UnknownOptions(unknown, type(model).__name__)
    return model


def _remote_class(reference: str, remote: RemoteCode) -> "type[ModelMixin]":
    """Import the class that a checkpoint brings along. The loader has asked for the caller's trust already."""
    from diffusers.utils.dynamic_modules_utils import get_class_from_dynamic_module

    file, name = reference.split(".")
    options = {"subfolder": remote.subfolder, "module_file": f"{file}.py", "class_name": name, **remote.hub}
    if "trust_remote_code" in inspect.signature(get_class_from_dynamic_module).parameters:
        options["trust_remote_code"] = True
    found: type[ModelMixin] = get_class_from_dynamic_module(remote.source, **options)
    return found


def stand_in_for_saving(model: "ModelMixin", has_marker: bool) -> "ModelMixin":
    """Return a shallow copy of a model, with the config that its files need. See Note [The marker]."""
    model = shallow_copy(model)
    if has_marker:
        model.register_to_config(quantization_config={"quant_method": MARKER})
    elif is_marked(model.config) or has_quanto_config(model):
        model._internal_dict = type(model.config)({k: v for k, v in model.config.items() if k != "quantization_config"})
        model.hf_quantizer = None
    return model


def made_by_quanto_config(model: nn.Module, layers: Iterable[nn.Module]) -> bool:
    """Tell whether diffusers' `QuantoConfig` has quantized all these layers. It notes on each what class that had."""
    return has_quanto_config(model) and all("source_cls" in vars(layer) for layer in layers)


def models_in(pipeline: object) -> dict[str, nn.Module] | None:
    """Return a pipeline's models by name, or None if it is no pipeline."""
    components = None if isinstance(pipeline, nn.Module) else getattr(pipeline, "components", None)
    if not isinstance(components, Mapping):
        return None
    found = {name: getattr(part, "_wrapped", part) for name, part in components.items()}
    return {name: part for name, part in found.items() if isinstance(part, nn.Module)}


def has_group_offloading(module: nn.Module) -> bool:
    return "group_offloading" in getattr(vars(module).get("_diffusers_hook"), "hooks", ())
