"""What transformers and diffusers keep beside the weights: reading a model's config, and writing it.

Note [The marker]
To the libraries' loaders, a quantized weight's parts are unexpected keys and the weight is a missing one. They log
that, and return a model with random or meta weights. So a saved config has a `quantization_config` with a sentence in
it: in place of the method for diffusers, and of the qtype for transformers, which skips unknown methods. They refuse
it before they read a weight, and quote the sentence. quanto's own loaders call `from_config`, which ignores it.
"""

import os
from collections import Counter
from collections.abc import Mapping
from copy import deepcopy
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from .. import _libraries
from .._errors import CheckpointError
from .._model.conversion import checked_dtype
from .._tensor.stored import ACTIVATION_SCALES, SCALE, SCALE_DTYPES
from .file_names import CONFIG, DIFFUSERS_STEM, GENERATION_CONFIG, TRANSFORMERS_STEM
from .json_files import read_json
from .location import PathLike
from .tensors import StoredTensors

_BUILD_IT = "Build the model yourself, and pass it to qrepack.load."
MARKER = "a checkpoint of quanto's own. Call qrepack.patch() first, or load it with qrepack.from_pretrained."


class RemoteCode(NamedTuple):
    """Where to find the Python files of a checkpoint whose code the caller trusts."""

    source: str
    subfolder: str | None
    hub: dict[str, Any]


class UnknownOptions(TypeError):
    def __init__(self, names: list[str], taker: str) -> None:
        super().__init__(
            f"from_pretrained got an unexpected keyword argument: {', '.join(map(repr, names))}. Neither qrepack nor "
            f"{taker} takes that. Correct the name, or leave it out."
        )


def remote_code(source: PathLike, tensors: StoredTensors, subfolder: str | None, hub: dict[str, Any]) -> RemoteCode:
    if os.path.lexists(os.path.expanduser(source)):
        return RemoteCode(str(tensors.location.folder.path), None, hub)
    return RemoteCode(os.fspath(source), subfolder, hub)


def one_dtype(dtype: object, torch_dtype: object) -> torch.dtype | None:
    """Return the dtype that was given under either name."""
    if len(given := set(filter(None, map(checked_dtype, (dtype, torch_dtype))))) > 1:
        raise TypeError(f"dtype is {dtype} and torch_dtype is {torch_dtype}. They are one option, so pass only dtype.")
    return next(iter(given), None)


def checkpoint_dtype(tensors: StoredTensors) -> torch.dtype:
    """Find the dtype of the quantized modules. Other tensors may have been kept in float32."""
    for ending in (f"weight{SCALE}", ACTIVATION_SCALES, ""):
        dtypes = [header.dtype for key, header in tensors.headers.items() if key.endswith(ending)]
        if floats := Counter(dtype for dtype in dtypes if dtype.is_floating_point and dtype.itemsize > 1):
            return floats.most_common(1)[0][0]
    return torch.float32


def default_dtype(tensors: StoredTensors) -> torch.dtype:
    """Find the dtype of a float model: the one that its config names, as in transformers, or else its tensors'."""
    config = read_config(tensors)
    named = getattr(torch, str(config.get("dtype") or config.get("torch_dtype")), None)
    return named if isinstance(named, torch.dtype) and named in SCALE_DTYPES else checkpoint_dtype(tensors)


def has_config(tensors: StoredTensors) -> bool:
    return tensors.embedded_config is not None or CONFIG in tensors.location.folder.files


def read_config(tensors: StoredTensors) -> dict[str, Any]:
    """Read the model's config. One inside the file wins, since a folder may hold the files of many models."""
    folder = tensors.location.folder
    if not has_config(tensors):
        raise CheckpointError(f"{folder.path} has no {CONFIG}. Copy the original model's there, or: {_BUILD_IT}")
    config = deepcopy(tensors.embedded_config) or read_json(folder.files[CONFIG])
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


def build_empty(
    model_class: Any,
    tensors: StoredTensors,
    dtype: torch.dtype | None = None,
    overrides: Mapping[str, Any] | None = None,
    remote: RemoteCode | None = None,
) -> nn.Module:
    """Build the model that the config describes, with its weights on `meta`, by default in the checkpoint's dtype."""
    # quanto's wrappers name the class that they wrap.
    model_class = getattr(model_class, "auto_class", None) or getattr(model_class, "base_class", None) or model_class
    if not isinstance(model_class, type) or not any(
        hasattr(model_class, way) for way in ("from_config", "_from_config")
    ):
        raise TypeError(
            f"from_pretrained takes a class of transformers or diffusers, not {model_class!r:.80}. {_BUILD_IT}"
        )
    overrides, dtype, folder = overrides or {}, dtype or checkpoint_dtype(tensors), tensors.location.folder
    config = read_config(tensors) if has_config(tensors) or overrides.get("config") is None else {}
    try:
        if hasattr(model_class, "load_config"):
            return _libraries.diffusers.build_empty(model_class, config, dtype, overrides, remote)
        generation = read_json(folder.files[GENERATION_CONFIG]) if GENERATION_CONFIG in folder.files else None
        return _libraries.transformers_configs.build_empty(model_class, config, generation, dtype, overrides, remote)
    except (CheckpointError, UnknownOptions):
        raise
    except Exception as error:  # Any constructor may run here.
        reason = f"{type(error).__name__}: {error}".partition("\n")[0]
        origin = f"the config inside {tensors.location.path}" if tensors.embedded_config else folder.path / CONFIG
        raise CheckpointError(
            f"Cannot build a {model_class.__name__} from {origin} ({reason:.200}). "
            f"Pass the class that it was saved from, or: {_BUILD_IT}"
        ) from error


def record_source(model: Any, source: str) -> None:
    """Note where the model came from, which PEFT saves as an adapter's base."""
    if _libraries.transformers.is_model(model):
        model.name_or_path = model.config.name_or_path = source
    elif _libraries.diffusers.is_model(model):
        model.register_to_config(_name_or_path=source)


def weights_stem(model: nn.Module) -> str:
    return DIFFUSERS_STEM if _libraries.diffusers.is_model(model) else TRANSFORMERS_STEM


def is_marked(config: object) -> bool:
    return MARKER in str(getattr(config, "quantization_config", None))


def write_config(model: Any, folder: Path, is_untied: bool, is_quantized: bool) -> bool:
    """Write the model's configs. Tell whether they still declare ties, though `is_untied` says that one is gone."""
    if _libraries.diffusers.is_model(model):
        _libraries.diffusers.write_config(model, folder, is_quantized)
    return _libraries.transformers.is_model(model) and _libraries.transformers_configs.write_config(
        model, folder, is_untied, is_quantized
    )
