"""The libraries' `save_pretrained`, for a model or a pipeline that qrepack has loaded or quantized.

Each function is given the library's own method first. Any other model goes straight to that.
"""

import inspect
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from .._adapters.base_record import record_base
from .._destination.new_model import ADAPTER_STEM, NewModel, Staging
from .._destination.record import add_notes
from .._destination.saving import save_folder
from .._files.file_access import stamp_of
from .._formats.quanto_keys import is_part
from .._libraries import diffusers, transformers, transformers_configs
from .._libraries.classes import has_quanto_config
from .._libraries.configs import is_marked
from .._load.load import ORIGINS
from .._load.mapped import check_mapped
from .._model.qmodules import is_qmodule
from .._model.unfolding import folded_state
from .._runtime.torch_private import Arguments, Keywords
from .._save import save
from .._save.library_files import weights_stem
from .._save.model_saving import SaveOptions
from .._sizes import parse_size
from .._tensor.cell import cell_of
from .overrides import is_patched

_Method = Callable[..., Any]
_UPLOAD_OPTIONS = ("push_to_hub", "repo_id", "private", "commit_message", "create_pr")


def _is_ours(model: nn.Module) -> bool:
    if model in ORIGINS or any(cell_of(parameter) for parameter in model.parameters()):
        return True
    if any(map(is_qmodule, model.modules())):
        return is_patched()
    return has_quanto_config(model) or is_marked(getattr(model, "config", None))


def _arguments(original: _Method, args: Arguments, kwargs: Keywords) -> dict[str, Any]:
    given = inspect.signature(partial(original, None)).bind(*args, **kwargs).arguments
    return dict(given.pop("kwargs", {}) | given)


def _options(given: dict[str, Any]) -> SaveOptions:
    shard_bytes = parse_size(given.get("max_shard_size") or "5GB", "max_shard_size")
    return SaveOptions(shard_bytes, bool(given.pop("overwrite", False)), given.get("variant"))


def save_model(original: _Method, model: Any, /, *args: Any, **kwargs: Any) -> object:
    if not hasattr(model, "config") or not _is_ours(model):
        return original(model, *args, **kwargs)
    given = _arguments(original, args, kwargs)
    folder = given.pop("save_directory")
    state = given.get("state_dict")
    options = _options(given)._replace(source=save.source_of(model))
    if not given.get("is_main_process", True):
        return None
    # Trainers that want floats replace `state_dict` or pass one, and transformers saves adapters without their base.
    saves_adapters = getattr(model, "_hf_peft_config_loaded", False) and transformers.is_model(model)
    saves_floats = "state_dict" in vars(model) if state is None else not any(map(is_part, state))
    is_quantized = any(map(is_qmodule, model.modules()))
    before = _stamps_in(folder) if given.get("push_to_hub") else {}
    if is_quantized and not (saves_adapters or saves_floats):
        save.save_model(model, folder, options, state_dict=state)
    else:
        if is_quantized and not saves_adapters and transformers.is_model(model):
            given["state_dict"] = folded_state(model, model.state_dict() if state is None else state)
        record_base(model)
        _have_library_write(original, model, folder, given, options, saves_adapters)
    _upload(folder, given, before)
    return None


def _have_library_write(
    original: Any, model: Any, folder: str, given: dict[str, Any], options: SaveOptions, saves_adapters: bool
) -> None:
    """Have the library write floats or adapters into the staging folder, from a stand-in that has a float config."""
    check_mapped(model)
    library = transformers_configs if transformers.is_model(model) else diffusers
    stand_in = library.stand_in_for_saving(model, has_marker=False)
    stem = ".".join(filter(None, [ADAPTER_STEM if saves_adapters else weights_stem(model), options.variant]))
    arguments = {name: value for name, value in given.items() if name not in _UPLOAD_OPTIONS}
    arguments["max_shard_size"] = options.shard_bytes

    def write(staging: Staging) -> None:
        original(stand_in, str(staging.path), **arguments)
        written = list(staging.path.glob("*.safetensors"))
        if written:
            add_notes(min(written, key=os.path.getsize), staging.notes)

    new = NewModel(write, stem, is_quantized=False, source=options.source)
    save_folder(folder, new, overwrite=options.overwrite)


def save_pipeline(original: _Method, pipeline: object, /, *args: object, **kwargs: object) -> object:
    if not any(map(_is_ours, (diffusers.models_in(pipeline) or {}).values())):
        return original(pipeline, *args, **kwargs)
    given = _arguments(original, args, kwargs)
    folder = given["save_directory"]
    before = _stamps_in(folder) if given.get("push_to_hub") else {}
    save.save_pipeline(pipeline, folder, _options(given))
    _upload(folder, given, before)
    return None


def _stamps_in(folder: str) -> dict[str, object]:
    return {file.relative_to(folder).as_posix(): stamp_of(file) for file in Path(folder).rglob("*") if file.is_file()}


def _upload(folder: str, given: dict[str, Any], before: dict[str, object]) -> None:
    """Do what `push_to_hub=True` asks for, with the files that this save wrote and no others."""
    if not given.get("push_to_hub"):
        return
    from huggingface_hub import CommitOperationAdd, HfApi

    api, name = HfApi(token=given.get("token")), given.get("repo_id") or os.path.basename(os.path.abspath(folder))
    written = [path for path, stamp in _stamps_in(folder).items() if before.get(path) != stamp]
    api.create_commit(
        api.create_repo(name, private=given.get("private"), exist_ok=True).repo_id,
        [CommitOperationAdd(path, os.path.join(folder, path)) for path in written],
        commit_message=given.get("commit_message") or "Upload model",
        create_pr=given.get("create_pr"),
    )
