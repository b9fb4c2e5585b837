"""Builds the model that a checkpoint's config describes, without weights."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from .. import _libraries
from .._errors import CheckpointError
from .._files.json_files import read_json
from .._files.plain_copies import plain_config
from .._formats.checkpoint import Checkpoint
from .._formats.detection import format_of
from .._libraries.classes import refuse_old_library
from .._libraries.configs import BUILD_IT, CONFIG, GENERATION_CONFIG, RemoteCode, UnknownOptions


def build_empty(
    model_class: object,
    checkpoint: Checkpoint,
    dtype: torch.dtype | None = None,
    overrides: Mapping[str, object] | None = None,
    remote: RemoteCode | None = None,
) -> nn.Module:
    """Build the model that the config describes, with its weights on `meta`, by default in the checkpoint's dtype."""
    # quanto's wrappers name the class that they wrap.
    model_class = getattr(model_class, "auto_class", None) or getattr(model_class, "base_class", None) or model_class
    if not isinstance(model_class, type) or not any(
        hasattr(model_class, way) for way in ("from_config", "_from_config")
    ):
        raise TypeError(
            f"from_pretrained takes a class of transformers or diffusers, not {model_class!r:.80}. {BUILD_IT}"
        )
    refuse_old_library(model_class)
    overrides = dict(overrides or {})
    dtype = dtype or format_of(checkpoint).dtype()
    folder = checkpoint.location.folder
    config = checkpoint.read_config() if checkpoint.has_config or overrides.get("config") is None else {}
    try:
        if hasattr(model_class, "load_config"):
            return _libraries.diffusers.build_empty(model_class, config, dtype, overrides, remote)
        overrides["config"] = plain_config(overrides.get("config"))
        generation = read_json(folder.files[GENERATION_CONFIG]) if GENERATION_CONFIG in folder.files else None
        return _libraries.transformers_configs.build_empty(model_class, config, generation, dtype, overrides, remote)
    except (CheckpointError, UnknownOptions):
        raise
    except Exception as error:  # Any constructor may run here.
        reason = f"{type(error).__name__}: {error}".partition("\n")[0]
        origin = (
            f"the config inside {checkpoint.location.path}, or given for it"
            if checkpoint.embedded_config
            else folder.path / CONFIG
        )
        raise CheckpointError(
            f"Cannot build a {model_class.__name__} from {origin} ({reason:.200}). "
            f"Pass the class that it was saved from, or: {BUILD_IT}"
        ) from error


def record_source(model: Any, source: str) -> None:
    """Note where the model came from, which PEFT saves as an adapter's base."""
    if _libraries.transformers.is_model(model):
        model.name_or_path = model.config.name_or_path = source
    elif _libraries.diffusers.is_model(model):
        model.register_to_config(_name_or_path=source)


def forget_as_base(model: Any) -> None:
    """Keep PEFT from naming the source as a later adapter's base, since the source lacks what was merged in."""
    if _libraries.transformers.is_model(model):
        model.name_or_path = None
