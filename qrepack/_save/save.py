"""`save`. The libraries' `save_pretrained` and `qrepack quantize` take the same way."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import nn

from .. import _libraries
from .._errors import CheckpointError
from .._files.file_names import PIPELINE_INDEX
from .._files.pipeline_recovery import finish_pipeline_save
from .._files.replacing import Superseded, replace_files
from .._files.sources import PathLike
from .._libraries.classes import has_quanto_config
from .._libraries.diffusers_pipelines import Pipeline
from .._libraries.wrappers import module_inside, unwrapped
from .._model.qmodules import is_qmodule
from .._sizes import parse_size
from .companions import tokenizer_files
from .model_saving import ModelSave, SaveOptions
from .state import Fetchers


def save(
    model: nn.Module | Pipeline, folder: PathLike, *, overwrite: bool = False, max_shard_size: int | str = "5GB"
) -> None:
    """Save a model with its quantization map, its config and the tokenizer that it was loaded beside.

    Whatever interrupts it, `load` finds the folder's old checkpoint or the new one, whole.

    Args:
        model: It may be on any device, wrapped or offloaded. A diffusers pipeline is saved with all its components.
            A model without quantized layers is saved as an ordinary float checkpoint.
        folder: It is created if need be. A quantized checkpoint of the same name in it is replaced.
        overwrite: Whether a float checkpoint in the folder may be replaced, or lose the config that it needs.
        max_shard_size: The bytes in one file, or a size such as "2GB".
    """
    options = SaveOptions(parse_size(max_shard_size, "max_shard_size"), overwrite, spares_floats=True)
    if _libraries.diffusers_pipelines.is_pipeline_class(type(model)):
        save_pipeline(model, folder, options)
    else:
        module = module_inside(model, "save takes a torch.nn.Module or a pipeline")
        save_model(module, folder, options)


def save_model(
    model: nn.Module,
    folder: PathLike,
    options: SaveOptions,
    fetchers: Fetchers | None = None,
    state: Mapping[str, object] | None = None,
) -> None:
    saving = ModelSave(model, options, fetchers, state)
    with saving_into(folder) as path:
        replace_files(path, saving.write, {"": saving.superseded})


def save_pipeline(pipeline: Any, folder: PathLike, options: SaveOptions) -> None:
    models = _libraries.diffusers.models_in(pipeline) or {}
    saves, others = {}, {}
    # The float components of a quantized pipeline go with it, as they would with a float one that diffusers saves.
    spares_floats = options.spares_floats and not any(is_qmodule(m) for part in models.values() for m in part.modules())
    for name, part in (pipeline.components | models).items():
        is_quantized = name in models and any(map(is_qmodule, part.modules()))
        if name in models and _is_plain(unwrapped(part), is_quantized):
            saves[name] = ModelSave(part, options._replace(has_companions=False, spares_floats=spares_floats))
        elif not is_quantized and hasattr(part, "save_pretrained"):
            others[name] = part
        elif part is not None:
            raise CheckpointError(
                f"The pipeline's {name} is a {type(part).__name__}, which could not be built again from its files. "
                "Save it apart, set it to None, and pass it in when you load the pipeline."
            )
    index = _libraries.diffusers_pipelines.index_of(pipeline, models)

    def write(staging: Path) -> None:
        for name, saving in saves.items():
            (staging / name).mkdir()
            saving.write(staging / name)
        for name, part in others.items():
            part.save_pretrained(str(staging / name))
        (staging / PIPELINE_INDEX).write_text(index, encoding="utf-8")

    superseded: dict[str, Superseded] = dict.fromkeys(others, tokenizer_files)
    with saving_into(folder) as path:
        finish_pipeline_save(path)
        replace_files(path, write, superseded | {name: saving.superseded for name, saving in saves.items()})


def _is_plain(model: nn.Module, is_quantized: bool) -> bool:
    """Tell whether a config and a state dict are all there is to a model. Other quantizers have their own formats."""
    is_known = _libraries.diffusers.is_model(model) or _libraries.transformers.is_model(model)
    is_foreign = getattr(model, "hf_quantizer", None) is not None and not has_quanto_config(model)
    return is_known and hasattr(model, "config") and (is_quantized or not is_foreign)


@contextmanager
def saving_into(folder: PathLike) -> Iterator[Path]:
    try:
        yield (path := Path(os.path.expanduser(folder)))
    except OSError as error:
        raise CheckpointError(
            f"Cannot save into {path}: {error}. The folder still holds a whole checkpoint, if it held one. Check the "
            "free space and the permissions, and save again."
        ) from error
