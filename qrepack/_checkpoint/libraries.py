"""What transformers and diffusers keep beside the weights: reading a model's config, and writing it."""

from collections import Counter
from copy import deepcopy
from importlib import import_module
from pathlib import Path
from typing import Any, cast

import torch
from torch import nn

from .._errors import CheckpointError, warn
from .._model.weightless import weightless
from .._model.wrappers import is_instance_of
from .._tensor.stored import ACTIVATION_SCALES, SCALE
from .file_names import CONFIG, DIFFUSERS_STEM, GENERATION_CONFIG, TRANSFORMERS_STEM
from .json_files import read_json
from .tensors import StoredTensors

_BUILD_IT = "Build the model yourself, and pass it to qrepack.load."


def checkpoint_dtype(tensors: StoredTensors) -> torch.dtype:
    """That of the quantized modules. Other tensors may have been kept in float32."""
    for ending in (f"weight{SCALE}", ACTIVATION_SCALES, ""):
        dtypes = [header.dtype for key, header in tensors.headers.items() if key.endswith(ending)]
        if floats := Counter(dtype for dtype in dtypes if dtype.is_floating_point and dtype.itemsize > 1):
            return floats.most_common(1)[0][0]
    return torch.float32


def read_config(tensors: StoredTensors) -> dict[str, Any]:
    folder = tensors.location.folder
    if CONFIG not in folder.files:
        raise CheckpointError(f"{folder.path} has no {CONFIG}. Copy the original model's there, or: {_BUILD_IT}")
    config = read_json(folder.files[CONFIG])
    config.pop("quantization_config", None)  # It would hand the model to the library's own quantizer.
    return config


def class_named_by(config: dict[str, Any]) -> Any:
    is_diffusers = "_class_name" in config
    name = config["_class_name"] if is_diffusers else next(iter(config.get("architectures") or ()), None)
    library = "diffusers" if is_diffusers else "transformers"
    try:
        return getattr(import_module(library), str(name))
    except (ImportError, AttributeError) as error:
        raise CheckpointError(
            f"{CONFIG} names the class {name!r}, and no installed {library} has it. {_BUILD_IT}"
        ) from error


def build_empty(model_class: Any, tensors: StoredTensors) -> nn.Module:
    """In the checkpoint's dtype, with its weights on `meta`."""
    # quanto's wrappers name the class that they wrap.
    model_class = getattr(model_class, "auto_class", None) or getattr(model_class, "base_class", None) or model_class
    if not isinstance(model_class, type) or not any(
        hasattr(model_class, way) for way in ("from_config", "_from_config")
    ):
        raise TypeError(
            f"from_pretrained takes a class of transformers or diffusers, not {model_class!r:.80}. {_BUILD_IT}"
        )
    config, dtype, folder = read_config(tensors), checkpoint_dtype(tensors), tensors.location.folder
    try:
        if not hasattr(model_class, "load_config"):
            return _build_transformers(model_class, config, dtype, folder.files.get(GENERATION_CONFIG))
        diffusers_class: Any = model_class if issubclass(model_class, nn.Module) else class_named_by(config)
        if (saved := config.get("_class_name")) not in (None, *(base.__name__ for base in diffusers_class.__mro__)):
            warn(f"The checkpoint was saved from a {saved}, and is loaded into a {diffusers_class.__name__}.")
        with weightless(dtype):
            model: nn.Module = diffusers_class.from_config(config)
        return model
    except CheckpointError:
        raise
    except Exception as error:  # Any constructor may run here.
        reason = f"{type(error).__name__}: {error}".partition("\n")[0]
        raise CheckpointError(
            f"Cannot build a {model_class.__name__} from {folder.files[CONFIG]} ({reason:.200}). "
            f"Pass the class that it was saved from, or: {_BUILD_IT}"
        ) from error


def _build_transformers(
    model_class: Any, content: dict[str, Any], dtype: torch.dtype, generation: Path | None
) -> nn.Module:
    import transformers

    model: Any
    is_auto = not issubclass(model_class, nn.Module)
    config_class = transformers.CONFIG_MAPPING[content["model_type"]] if is_auto else model_class.config_class
    saved_type = content.get("model_type", config_class.model_type)
    if saved_type != config_class.model_type and saved_type in transformers.CONFIG_MAPPING and not is_auto:
        raise ValueError(f"the config is that of a {saved_type} model")
    content.pop("dtype", None)
    config = config_class.from_dict(_with_special_floats(content) | {"torch_dtype": dtype})
    with weightless(dtype):
        model = (
            model_class.from_config(config, trust_remote_code=False) if is_auto else model_class._from_config(config)
        )
    if generation is not None and model.can_generate():
        model.generation_config = transformers.GenerationConfig.from_dict(read_json(generation))
    return cast(nn.Module, model)


def _with_special_floats(value: Any) -> Any:
    """transformers 5 writes infinity as {"__float__": "Infinity"}."""
    if not isinstance(value, dict):
        return list(map(_with_special_floats, value)) if isinstance(value, list) else value
    return (
        float(value["__float__"])
        if list(value) == ["__float__"]
        else {k: _with_special_floats(v) for k, v in value.items()}
    )


def weights_stem(model: nn.Module) -> str:
    return DIFFUSERS_STEM if is_instance_of(model, "diffusers", "ModelMixin") else TRANSFORMERS_STEM


def write_config(model: Any, folder: Path, is_untied: bool) -> list[str]:
    """Returns the names of the files. `is_untied` says that a tie which the model declares no longer holds."""
    if is_instance_of(model, "diffusers", "ModelMixin"):
        model.to_json_file(folder / CONFIG)
        return [CONFIG]
    if not is_instance_of(model, "transformers", "PreTrainedModel"):
        return []
    config = deepcopy(model.config)
    config.architectures = [type(model).__name__]
    setattr(config, "dtype" if hasattr(config, "dtype") else "torch_dtype", model.dtype)
    # Otherwise quanto's loader would replace the head by the embedding. T5 also reads the flag to scale its outputs.
    if is_untied and not getattr(config, "is_encoder_decoder", False):
        config.tie_word_embeddings = False
    config.to_json_file(folder / CONFIG)
    if not model.can_generate():
        return [CONFIG]
    model.generation_config.to_json_file(folder / GENERATION_CONFIG)
    return [CONFIG, GENERATION_CONFIG]
