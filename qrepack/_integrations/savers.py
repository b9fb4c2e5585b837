"""The libraries' `save_pretrained` under `patch()`, which adds the quantization map and the marker."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .._checkpoint.configs import weights_stem
from .._checkpoint.file_names import QUANTO_MAP
from .._checkpoint.json_files import write_json
from .._checkpoint.save import map_entries
from .._libraries import shallow_copy
from .._tensor.stored import tensor_key
from . import diffusers, transformers, transformers_configs


def save_model(original: Callable[..., Any], model: Any, /, save_directory: Any, *args: Any, **options: Any) -> Any:
    """Have the library save a stand-in that shares the model's tensors, and has the config that the files need."""
    given = inspect.signature(original).bind(model, save_directory, *args).arguments | options
    entries, state = map_entries(model), given.get("state_dict")
    is_transformers = transformers.is_model(model)
    # Trainers that want floats replace `state_dict` or pass one, and transformers saves adapters without their base.
    saves_floats = "state_dict" in vars(model) if state is None else all(tensor_key(key) == key for key in state)
    saves_adapters = is_transformers and getattr(model, "_hf_peft_config_loaded", False)
    if not entries or saves_floats or saves_adapters or not hasattr(model, "config"):
        return original(model, save_directory, *args, **options)
    # A variant shares its config with the other variants, which may be floats.
    variant = given.get("variant")
    stand_in = shallow_copy(model)
    (transformers_configs if is_transformers else diffusers).prepare_stand_in(stand_in, is_marked=not variant)
    result = original(stand_in, save_directory, *args, **options)
    if Path(save_directory).is_dir() and given.get("is_main_process", True):
        name = f"{weights_stem(model)}.{variant}_map.json" if variant else QUANTO_MAP
        write_json(Path(save_directory, name), entries)
    return result
