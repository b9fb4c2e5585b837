"""transformers' configs: building an empty model from one, and writing one."""

import inspect
from collections.abc import Mapping
from copy import deepcopy
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from .._errors import CheckpointError
from .._runtime.weightless import weightless
from .classes import library_version, shallow_copy
from .configs import CONFIG, GENERATION_CONFIG, MARKER, Json, RemoteCode, UnknownOptions, is_marked
from .transformers import declared_ties, initialize

if TYPE_CHECKING:
    from transformers import PretrainedConfig, PreTrainedModel

# The constructor takes these, and hands them on to the configs of the model's parts.
_IMPLEMENTATIONS = ("attn_implementation", "experts_implementation")


def build_empty(
    model_class: "type[PreTrainedModel]",
    content: Json,
    generation: dict[str, Any] | None,
    dtype: torch.dtype,
    overrides: Mapping[str, object],
    remote: RemoteCode | None,
) -> nn.Module:
    import transformers

    overrides = dict(overrides)
    given_config, given_generation = overrides.pop("config", None), overrides.pop("generation_config", None)
    arguments = {name: value for name in _IMPLEMENTATIONS if (value := overrides.pop(name, None)) is not None}
    is_auto = not issubclass(model_class, nn.Module)
    if is_auto and remote is not None and (found := _remote_class(model_class.__name__, content, remote)):
        model_class, is_auto = transformers.models.auto.auto_factory.add_generation_mixin_to_remote_model(found), False
    config_class = None if is_auto else model_class.config_class
    if remote is not None:
        config_class = _remote_class("AutoConfig", content, remote) or config_class
    if given_config is None:
        config, unused = _read_config(config_class, content, dtype, overrides)
    else:
        config, unused = _copy_config(given_config, dtype, overrides)
    if is_auto:
        arguments["trust_remote_code"] = False  # Otherwise it asks at the terminal.
    concrete = model_class._model_mapping.get(type(config), None) if is_auto else model_class
    named = inspect.signature(concrete.__init__).parameters if hasattr(concrete, "config_class") else ()
    if unknown := [name for name in unused if name not in named]:
        raise UnknownOptions(unknown, type(config).__name__)
    with weightless(dtype):
        model = (model_class.from_config if is_auto else model_class._from_config)(config, **arguments, **unused)
    initialize(model)
    if model.can_generate() and (given_generation is not None or generation is not None):
        model.generation_config = deepcopy(given_generation) or transformers.GenerationConfig.from_dict(generation)
        if hasattr(model.generation_config, "_from_model_config"):
            # Version 4's `generate` compares this with the config's hash, and its `from_pretrained` sets it too.
            model.generation_config._original_object_hash = hash(model.generation_config)
    return model  # type: ignore[no-any-return]


def _remote_class(auto_class: str, content: Json, remote: RemoteCode) -> Any:
    """Import the class that the checkpoint brings along for an Auto class, if it brings one."""
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    if (reference := content.get("auto_map", {}).get(auto_class)) is None:
        return None
    found = get_class_from_dynamic_module(reference, remote.source, **remote.hub)
    found.register_for_auto_class(auto_class)  # A save then copies its code.
    return found


def _read_config(
    config_class: Any, content: Json, dtype: torch.dtype, overrides: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """Return the config, and the overrides that it has no field for."""
    from transformers import CONFIG_MAPPING

    if config_class is None and "auto_map" in content and content["model_type"] not in CONFIG_MAPPING:
        raise CheckpointError(
            f"transformers has no {content['model_type']} model, and the checkpoint brings its own code. If you trust "
            "that code, pass trust_remote_code=True to run it."
        )
    if config_class is None:
        config_class = CONFIG_MAPPING[content["model_type"]]
    elif (saved := content.get("model_type", "")) != config_class.model_type and saved in CONFIG_MAPPING:
        # Some types of model use another one's class.
        if not issubclass(CONFIG_MAPPING[saved], config_class) and not _shares_a_model(saved, config_class):
            raise ValueError(f"the config is that of a {saved} model")
        config_class = CONFIG_MAPPING[saved]
    content.pop("dtype", None)
    if _is_unscaled_t5(content):
        content["tie_word_embeddings"] = False
    # Version 5 spells infinity in a way of its own.
    content = getattr(config_class, "_decode_special_floats", dict)(content) | {"torch_dtype": dtype}
    config, unused = config_class.from_dict(content, return_unused_kwargs=True, **overrides)
    return config, unused


def _is_unscaled_t5(content: Json) -> bool:
    """Tell whether version 5 wrote this config for a T5 that does not scale its outputs, such as flan-T5 or mT5.

    Version 4 scales them if `tie_word_embeddings` is on. Version 5 forces that flag on, but also reads the older form.
    """
    is_new_mt5 = content.get("model_type") == "mt5" and str(content.get("transformers_version")).startswith("5.")
    return is_new_mt5 or content.get("scale_decoder_outputs") is False


def _shares_a_model(model_type: str, config_class: type) -> bool:
    from transformers import CONFIG_MAPPING, MODEL_MAPPING

    model = MODEL_MAPPING.get(CONFIG_MAPPING[model_type], None)
    return getattr(model, "config_class", None) is config_class


def _copy_config(given: Any, dtype: torch.dtype, overrides: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    from transformers import AutoConfig, PretrainedConfig

    is_ready = isinstance(given, PretrainedConfig)
    config = deepcopy(given) if is_ready else AutoConfig.from_pretrained(given, trust_remote_code=False)
    vars(config).pop("quantization_config", None)
    _set_dtype(config, dtype)
    config.update({name: value for name, value in overrides.items() if hasattr(config, name)})
    return config, {name: value for name, value in overrides.items() if not hasattr(config, name)}


def _set_dtype(config: "PretrainedConfig", dtype: torch.dtype) -> None:
    if library_version("transformers") >= (4, 56):
        config.dtype = dtype
        return
    config.torch_dtype = dtype
    if hasattr(config, "dtype"):  # A later version wrote this config. To this one, the field is just a string.
        config.dtype = str(dtype).removeprefix("torch.")


def _config_to_save(model: "PreTrainedModel", is_untied: bool, has_marker: bool) -> "PretrainedConfig":
    config = deepcopy(model.config)
    config.architectures = [type(model).__name__]
    _set_dtype(config, model.dtype)
    # Otherwise quanto's loader would replace the head by the embedding. T5 also reads the flag to scale its outputs.
    if is_untied and (not getattr(config, "is_encoder_decoder", False) or _is_unscaled_t5(config.to_dict())):
        config.tie_word_embeddings = False
    for name in ("quantization_config", "_pre_quantization_dtype"):  # Version 4's `QuantoConfig` adds the second.
        vars(config).pop(name, None)
    if has_marker:
        config.quantization_config = {"quant_method": "quanto", "weights": MARKER}  # See Note [The marker].
    return config


def untie(config: Json) -> None:
    """Have a config give up its ties. An encoder-decoder keeps them, since T5 scales its outputs by that flag."""
    for part in (config, config.get("text_config")):
        if isinstance(part, dict) and not config.get("is_encoder_decoder"):
            part["tie_word_embeddings"] = False


def write_config(model: "PreTrainedModel", folder: Path, is_untied: bool, has_marker: bool) -> bool:
    """Write the model's configs, and tell whether they ask for ties. `is_untied` says that one no longer holds."""
    from transformers.dynamic_module_utils import custom_object_save

    config = _config_to_save(model, is_untied, has_marker)
    for part in (config, model):
        if part._auto_class is not None:
            custom_object_save(part, folder, config)
    # The configs' `save_pretrained` refuse settings that the library loads, as those of many published models.
    config.to_json_file(folder / CONFIG)
    if model.can_generate():
        model.generation_config.to_json_file(folder / GENERATION_CONFIG)
    return bool(getattr(config, "tie_word_embeddings", True)) or _is_unscaled_t5(config.to_dict())


def stand_in_for_saving(model: "PreTrainedModel", has_marker: bool) -> "PreTrainedModel":
    """Return a shallow copy of a model that is or was quantized, whose `save_pretrained` writes what a load needs."""
    tensors, model = dict(model.named_parameters(remove_duplicate=False)), shallow_copy(model)
    is_untied = any(tensors.get(leader) is not tensors.get(follower) for leader, follower in declared_ties({"": model}))
    model.config = _config_to_save(model, is_untied, has_marker)
    model.hf_quantizer, model.is_quantized = None, False  # The quantizer behind `QuantoConfig` refuses to save.
    return model


def without_marker(config: "PretrainedConfig") -> "PretrainedConfig":
    """Return the config, or a copy of it without the marker, which would otherwise follow it to float weights."""
    if not is_marked(config):
        return config
    del (config := deepcopy(config)).quantization_config
    return config
