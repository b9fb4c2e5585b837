"""Saves a diffusers pipeline. Every component is written before any old file is replaced."""

import shutil
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from .. import _libraries
from .._errors import CheckpointError
from .._model.qmodules import is_qmodule
from .._model.wrappers import unwrapped
from .file_names import PIPELINE_INDEX
from .folder import Folder, saving_alone
from .replacing import replace_files

_STAGING = ".qrepack-pipeline"


class SavePlan(NamedTuple):
    """The two steps of one model's save, as `replace_files` takes them."""

    write: Callable[[Path], list[str]]
    superseded: Callable[[Folder], Iterable[str]]


def save_pipeline(pipeline: Any, path: Path, plan_save: Callable[[nn.Module], SavePlan]) -> None:
    models = _libraries.diffusers.models_in(pipeline) or {}
    quantized = {name for name, model in models.items() if any(map(is_qmodule, model.modules()))}
    if not quantized:
        raise CheckpointError("The pipeline has no quantized module. Quantize a component first.")
    plans, others = {}, {}
    for name, part in (pipeline.components | models).items():
        if name in models and _is_plain(unwrapped(part), name in quantized):
            plans[name] = plan_save(part)
        elif name not in quantized and hasattr(part, "save_pretrained"):
            others[name] = part
        elif part is not None:
            raise CheckpointError(
                f"The pipeline's {name} is a {type(part).__name__}, which could not be built again from its files. "
                "Save it apart, set it to None, and pass it in when you load the pipeline."
            )
    index = _libraries.diffusers_pipelines.index_of(pipeline, models)
    path.mkdir(parents=True, exist_ok=True)
    with saving_alone(path):
        for name, plan in plans.items():  # A folder that has to be refused is refused before anything changes.
            if (path / name).exists():
                plan.superseded(Folder(path / name))
        shutil.rmtree(staging := path / _STAGING, ignore_errors=True)
        staging.mkdir(mode=0o700)
        try:
            _write_and_replace(path, staging, plans, others, index)
        finally:
            shutil.rmtree(staging, ignore_errors=True)


def _is_plain(model: nn.Module, is_quantized: bool) -> bool:
    """Tell whether a config and a state dict are all there is to a model. Other quantizers have their own formats."""
    is_known = _libraries.diffusers.is_model(model) or _libraries.transformers.is_model(model)
    return is_known and hasattr(model, "config") and (is_quantized or getattr(model, "hf_quantizer", None) is None)


def _write_and_replace(
    path: Path, staging: Path, plans: dict[str, SavePlan], others: dict[str, Any], index: str
) -> None:
    written = {}
    for name, plan in plans.items():
        (staging / name).mkdir()
        written[name] = plan.write(staging / name)
    for name, part in others.items():
        part.save_pretrained(str(staging / name))
    (staging / PIPELINE_INDEX).write_text(index, encoding="utf-8")

    for name, plan in plans.items():
        replace_files(path / name, partial(_move, staging / name, written[name]), plan.superseded)
    for name in others:
        shutil.copytree(staging / name, path / name, dirs_exist_ok=True, copy_function=shutil.move)
    (staging / PIPELINE_INDEX).replace(path / PIPELINE_INDEX)


def _move(source: Path, names: list[str], target: Path) -> list[str]:
    for name in names:
        shutil.move(source / name, target / name)  # A component's folder may be a link to another disk.
    return names
