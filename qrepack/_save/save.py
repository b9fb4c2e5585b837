"""`save`. The libraries' `save_pretrained` takes the same way."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import nn

from .. import _libraries
from .._destination.saving import save_folder, save_pipeline_folder
from .._errors import CheckpointError
from .._files.file_names import PIPELINE_INDEX
from .._files.sources import HubOptions, PathLike, Source
from .._libraries.classes import has_quanto_config
from .._libraries.diffusers_pipelines import Pipeline
from .._libraries.wrappers import module_inside, unwrapped
from .._load.load import ORIGINS
from .._model.qmodules import is_qmodule
from .._sizes import parse_size
from .model_saving import ModelSave, SaveOptions
from .sentence_models import is_sentence_model, taken_apart
from .state import state_of


def save(
    model: nn.Module | Pipeline, folder: PathLike, *, overwrite: bool = False, max_shard_size: int | str = "5GB"
) -> None:
    """Save a model with its quantization map, its config and the tokenizer that it was loaded beside.

    Whatever interrupts it, `load` finds the folder's old checkpoint or the new one, whole.

    Args:
        model: It may be on any device, wrapped or offloaded. A diffusers pipeline is saved with all its components.
            A model without quantized layers is saved as an ordinary float checkpoint.
        folder: It is created if need be. A quantized checkpoint of the same name in it is replaced.
        overwrite: Whether the model's source, a float checkpoint or a file of the user's may be replaced or removed.
        max_shard_size: The bytes in one file, or a size such as "2GB".
    """
    options = SaveOptions(parse_size(max_shard_size, "max_shard_size"), overwrite)
    if _libraries.diffusers_pipelines.is_pipeline_class(type(model)):
        save_pipeline(model, folder, options)
        return
    module = module_inside(model, "save takes a torch.nn.Module or a pipeline")
    if is_sentence_model(module):
        with taken_apart(module) as (inner, rest):
            save_model(inner, folder, options._replace(source=rest))
    else:
        save_model(module, folder, options._replace(source=source_of(module)))


def save_model(
    model: nn.Module,
    folder: PathLike,
    options: SaveOptions,
    state_dict: Mapping[str, object] | None = None,
) -> None:
    state = state_of(model, state_dict=state_dict)
    save_folder(folder, ModelSave(model, state, options).new_model, overwrite=options.overwrite)


def source_of(model: nn.Module) -> Source | None:
    """Find where a model was loaded from, by qrepack or by its library. Of a hub id, only the cache is then used."""
    model = unwrapped(model)
    if model in ORIGINS:
        return ORIGINS[model]
    is_known = _libraries.diffusers.is_model(model) or _libraries.transformers.is_model(model)
    name = getattr(getattr(model, "config", None), "_name_or_path", None) if is_known else None
    with suppress(CheckpointError):
        return Source(os.fspath(name), hub=HubOptions(local_files_only=True)) if name else None
    return None


def save_pipeline(pipeline: Any, folder: PathLike, options: SaveOptions) -> None:
    models = _libraries.diffusers.models_in(pipeline) or {}
    saves, others = {}, {}
    for name, part in (pipeline.components | models).items():
        is_quantized = name in models and any(map(is_qmodule, part.modules()))
        if name in models and _is_plain(unwrapped(part), is_quantized):
            own_options = options._replace(source=source_of(part), is_component=True)
            saves[name] = ModelSave(part, state_of(part), own_options).new_model
        elif not is_quantized and hasattr(part, "save_pretrained"):
            others[name] = part
        elif part is not None:
            raise CheckpointError(
                f"The pipeline's {name} is a {type(part).__name__}, which could not be built again from its files. "
                "Save it apart, set it to None, and pass it in when you load the pipeline."
            )
    index = _libraries.diffusers_pipelines.index_of(pipeline, models)

    def write_rest(staging: Path) -> None:
        for name, part in others.items():
            part.save_pretrained(str(staging / name))
        (staging / PIPELINE_INDEX).write_text(index, encoding="utf-8")

    save_pipeline_folder(folder, saves, write_rest, overwrite=options.overwrite)


def _is_plain(model: nn.Module, is_quantized: bool) -> bool:
    """Tell whether a config and a state dict are all there is to a model. Other quantizers have their own formats."""
    is_known = _libraries.diffusers.is_model(model) or _libraries.transformers.is_model(model)
    is_foreign = getattr(model, "hf_quantizer", None) is not None and not has_quanto_config(model)
    return is_known and hasattr(model, "config") and (is_quantized or not is_foreign)
