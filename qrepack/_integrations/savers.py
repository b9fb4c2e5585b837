"""The libraries' `save_pretrained` under `patch()`, which adds the quantization map and the marker."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .._checkpoint.configs import MARKER, weights_stem
from .._checkpoint.file_access import Stamp, stamp_of
from .._checkpoint.file_names import QUANTO_MAP
from .._checkpoint.json_files import write_json
from .._checkpoint.listing import library_entries
from .._checkpoint.save import map_entries, save
from .._errors import CheckpointError
from .._libraries import shallow_copy
from .._model.qmodules import removed_hooks
from .._tensor.stored import tensor_key
from . import diffusers, transformers, transformers_configs
from .accelerate import offloaded_tensors


def save_model(original: Callable[..., Any], model: Any, /, save_directory: Any, *args: Any, **options: Any) -> Any:
    """Have the library save a stand-in that shares the model's tensors, and has the config that the files need."""
    given = inspect.signature(original).bind(model, save_directory, *args).arguments | options
    entries, state = map_entries(model), given.get("state_dict")
    is_transformers = transformers.is_model(model)
    # Trainers that want floats replace `state_dict` or pass one, and transformers saves adapters without their base.
    saves_floats = "state_dict" in vars(model) if state is None else all(tensor_key(key) == key for key in state)
    saves_adapters = is_transformers and getattr(model, "_hf_peft_config_loaded", False)
    if not hasattr(model, "config"):
        return original(model, save_directory, *args, **options)
    if not entries or saves_floats or saves_adapters:
        return original(_unmarked(model), save_directory, *args, **options)
    # A variant shares its config with the other variants, which may be floats.
    variant = given.get("variant")
    if any(removed_hooks(module) or offloaded_tensors(module) for module in model.modules()):
        if variant or state is not None or given.get("push_to_hub"):
            raise CheckpointError("The library cannot save a calibrated or offloaded model. Call qrepack.save on it.")
        shard_size = given.get("max_shard_size") or "5GB"
        return save(model, save_directory, max_shard_size=shard_size) if given.get("is_main_process", True) else None
    entry_names = library_entries("transformers" if is_transformers else "diffusers", variant)
    earlier = {path: stamp_of(path) for path in (Path(save_directory, name) for name in entry_names)}
    stand_in = shallow_copy(model)
    (transformers_configs if is_transformers else diffusers).prepare_stand_in(stand_in, is_marked=not variant)
    result = original(stand_in, save_directory, *args, **options)
    if Path(save_directory).is_dir() and given.get("is_main_process", True):
        name = f"{weights_stem(model)}.{variant}_map.json" if variant else QUANTO_MAP
        write_json(Path(save_directory, name), entries)
        _remove_superseded(earlier)
    return result


def _unmarked(model: Any) -> Any:
    """Return the model, or a stand-in for it whose config has lost the marker of an earlier quantized save."""
    if MARKER not in str(getattr(model.config, "quantization_config", None)):
        return model
    stand_in = shallow_copy(model)
    (transformers_configs if transformers.is_model(model) else diffusers).prepare_stand_in(stand_in, is_marked=False)
    return stand_in


def _remove_superseded(earlier: dict[Path, Stamp | None]) -> None:
    """Remove the single file that a sharded save leaves behind, or the index, since a load might take it instead."""
    unchanged = [path for path, stamp in earlier.items() if stamp_of(path) == stamp]
    written = {"safetensors" in path.name for path in earlier if path not in unchanged}
    for path in unchanged:
        if ("safetensors" in path.name) in written:
            path.unlink(missing_ok=True)
