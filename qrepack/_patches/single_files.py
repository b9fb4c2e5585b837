"""diffusers' `from_single_file` under `patch()`. Only a quantized file or a `QuantoConfig` takes another way."""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from .._errors import CheckpointError, warn
from .._files.sources import HubOptions, Source
from .._formats.checkpoint import Checkpoint
from .._formats.detection import format_of
from .._formats.floats import FloatFormat, UnscaledFloat8Format
from .._formats.gguf import GgufFormat
from .._formats.interface import Format, foreign_mark_in
from .._formats.quanto import QuantoFormat
from .._formats.quanto_keys import is_part
from .._libraries import diffusers_single_files as library
from .._libraries.loader_options import drop_library_options
from .._load.empty_models import build_empty
from .._load.load import build_and_load
from .._load.options import LoadOptions
from .._model.quantize import quantize
from .._passes.bundles import one_model
from .._passes.single_files import choose_config, outline_of_file, read_given_config

_LOADING = ("dtype", "torch_dtype", "device", "device_map")


def load_single_file(
    original: Callable[..., Any], cls: type, /, pretrained_model_link_or_path_or_dict: Any = None, **options: Any
) -> object:
    given = pretrained_model_link_or_path_or_dict or options.get("pretrained_model_link_or_path")
    request = library.quanto_request(cls, options.get("quantization_config"))
    if given is None or not library.has_converter(cls) or (options.get("quantization_config") and request is None):
        return original(cls, pretrained_model_link_or_path_or_dict, **options)
    if isinstance(given, Mapping):
        return _from_state_dict(original, cls, given, options)
    source = checkpoint = None
    with suppress(CheckpointError):  # diffusers has its own words for a file that cannot be opened.
        if path := _local_file(given, options):
            checkpoint = Checkpoint((source := Source(path)).locate())
    if source is None or checkpoint is None:
        return _from_state_dict(original, cls, given, options) if request else original(cls, given, **options)
    if request is None and not _has_scales(_format_for(cls, checkpoint)):
        return original(cls, pretrained_model_link_or_path_or_dict, **options)
    return _load(cls, source, checkpoint, library.with_current_names(cls, options))


def _format_for(cls: type, checkpoint: Checkpoint) -> Format:
    return format_of(one_model(checkpoint, cls, partial(build_empty, cls, checkpoint)))


def _has_scales(format: Format) -> bool:
    return not isinstance(format, FloatFormat | UnscaledFloat8Format | GgufFormat)


def _local_file(link: Any, options: Mapping[str, Any]) -> str | None:
    if os.path.isfile(link):
        return str(os.fspath(link))
    if (found := library.hub_file(str(link))) is None:
        return None
    from huggingface_hub import hf_hub_download

    try:
        return str(hf_hub_download(*found, **HubOptions.among(options)._asdict()))
    except Exception:  # The errors differ between the hub's versions. diffusers will meet the same one.
        return None


def _from_state_dict(original: Callable[..., Any], cls: type, given: Any, options: dict[str, Any]) -> object:
    """Have diffusers load floats that qrepack cannot stream, and quantize them afterwards if that is asked for."""
    keys = list(given) if isinstance(given, Mapping) else []
    # A pipeline hands its whole file to each component, and only the denoiser's part of it is ever quantized.
    if library.usual_subfolders(cls)[0] in ("transformer", "unet") and (
        any(map(is_part, keys)) or foreign_mark_in(keys)
    ):
        raise CheckpointError(
            f"from_single_file cannot take a quantized state dict. Pass the file's path to {cls.__name__}."
            "from_single_file, and then that model to the pipeline."
        )
    request = library.quanto_request(cls, options.pop("quantization_config", None))
    model = original(cls, given, **options)
    if request is not None:
        qtype, stays_float = request
        layers = [name for name, module in model.named_modules() if not stays_float(name, module)]
        quantize(model, qtype, include=layers)
    return model


def _load(cls: type, source: Source, checkpoint: Checkpoint, options: dict[str, Any]) -> object:
    format = _format_for(cls, checkpoint)
    request = library.quanto_request(cls, options.pop("quantization_config", None))
    if request is not None and isinstance(format, QuantoFormat):
        request = None
        warn(f"{source.name} is quantized already, so quantization_config is ignored.")
    qtype, stays_float = request or (None, None)
    loading = LoadOptions.among({name: options.pop(name, None) for name in _LOADING} | {"weights": qtype})
    if loading.dtype is None and isinstance(format, FloatFormat):  # This is diffusers' default under a `QuantoConfig`.
        loading = replace(loading, dtype=torch.float32)
    hub = HubOptions.among(options)._replace(revision=options.pop("config_revision", None))
    config, subfolder, yaml = (options.pop(name, None) for name in ("config", "subfolder", "original_config"))
    if yaml is not None:
        state = outline_of_file(checkpoint)
        if config is not None or (config := library.config_from_original(cls, yaml, state, options)) is None:
            raise CheckpointError(f"A {cls.__name__} cannot take this original_config. Pass only `config`.")
    found = choose_config(cls, checkpoint, hub) if config is None else read_given_config(config, subfolder, hub, cls)
    if found is not None:
        checkpoint.use_config(found)
    overrides = {name: value for name, value in options.items() if name not in (*HubOptions._fields, "user_agent")}
    overrides.pop("pretrained_model_link_or_path", None)
    drop_library_options(overrides, source.name)
    return build_and_load(cls, source, checkpoint, replace(loading, stays_float=stays_float), overrides)[0]
