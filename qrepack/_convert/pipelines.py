"""Converts a diffusers pipeline, component by component."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from .._destination.companions import copy_companion
from .._destination.saving import save_pipeline_folder
from .._errors import CheckpointError
from .._files.file_names import PIPELINE_INDEX, is_index, is_weights
from .._files.sources import Source
from .._formats.floats import FloatFormat
from .._formats.interface import Format
from .._formats.quanto import QuantoFormat
from .._libraries.configs import class_named_by
from .._load.empty_models import build_empty
from .._load.options import LoadOptions
from .._load.pipelines import SavedPipeline, merges_by_component, without_saves
from .._load.report import LoadReport
from .._model.components import settings_by_component, usual_weights
from .._model.selection import LISTED_FLOATS
from .._save.model_saving import SaveOptions
from .job import Job
from .targets import Prepared, prepare


def convert_pipeline(
    source: Source, destination: Path, target: type[Format], arguments: Mapping[str, Any], saving: SaveOptions
) -> LoadReport:
    """`arguments` are those of `convert`."""
    if target not in (QuantoFormat, FloatFormat):
        raise CheckpointError(
            f"{source} is a pipeline, and the readers of {target.name} take one model. Name a component with "
            "`subfolder` (--subfolder on the command line)."
        )
    for option in ("config", "quantization_map"):
        if arguments[option] is not None:
            raise CheckpointError(f"{option} belongs to one model. Name that component with `subfolder`.")
    with without_saves(source):
        saved = SavedPipeline(source, arguments["variant"])
        prepared = _prepared_components(saved, target, arguments, saving)
        others = [name for name in saved.classes if name not in prepared]
        files = {f"{name}/{file}": path for name in others for file, path in _files_of(saved, name).items()}
        files[PIPELINE_INDEX] = saved.folder / PIPELINE_INDEX

    def write_rest(staging: Path) -> None:
        for name, path in files.items():
            copy_companion(path, staging / name)

    models = {name: component.new_model for name, component in prepared.items()}
    save_pipeline_folder(destination, models, write_rest, overwrite=saving.overwrite)
    return _joined({name: component.report() for name, component in prepared.items()})


def _prepared_components(
    saved: SavedPipeline, target: type[Format], arguments: Mapping[str, Any], saving: SaveOptions
) -> dict[str, Prepared]:
    opened = {name: saved.checkpoint(name, checksums=arguments["checksums"]) for name in saved.classes}
    checkpoints = {name: checkpoint for name, checkpoint in opened.items() if checkpoint is not None}

    def skeleton_of(name: str) -> nn.Module:
        return build_empty(class_named_by(checkpoints[name].read_config()), checkpoints[name])

    settings = {**arguments, "weights": usual_weights(arguments["weights"], checkpoints, skeleton_of)}
    own_settings = settings_by_component(settings, saved.classes, checkpoints, skeleton_of)
    merges = merges_by_component(arguments, saved, checkpoints)
    jobs = {}
    for name, checkpoint in checkpoints.items():
        origin = saved.source_of(name).around(checkpoint.location)
        options = LoadOptions.among(own_settings[name] | {"merge": merges[name]})
        jobs[name] = Job(checkpoint, origin, options, needs_class=False)
        if jobs[name].takes_adapter:
            raise CheckpointError(
                f"{origin} has an adapter beside its weights, which a pipeline's conversion would leave out. Load the "
                "pipeline with qrepack.from_pretrained, and save that."
            )
    floats = {name for name, job in jobs.items() if isinstance(job.format, FloatFormat) and job.options.weights is None}
    if target is QuantoFormat and floats == jobs.keys():
        raise CheckpointError(
            f"{saved.source} holds no quantized weights. Pass `weights`, such as weights='qint8' (--weights on the "
            "command line)."
        )
    return {name: prepare(job, FloatFormat if name in floats else target, saving) for name, job in jobs.items()}


def _files_of(saved: SavedPipeline, component_name: str) -> dict[str, Path]:
    """Fetch the files of a component that is no model, such as a tokenizer."""
    component = saved.source_of(component_name)
    names = list(saved.files_of(component_name))
    if not names:
        raise CheckpointError(f"{component} is missing or empty, so the new pipeline would not load. Download it.")
    if any(is_weights(name) or is_index(name) for name in names):
        raise CheckpointError(f"{component} has weights only in another variant. Pass that as `variant`.")
    folder = component.fetch(names)
    return {name: folder / name for name in names}


def _joined(reports: Mapping[str, LoadReport]) -> LoadReport:
    """Put each component's name before what its report says."""
    nbytes = sum(report.bytes for report in reports.values())
    errors = [report.largest_added_error for report in reports.values() if report.largest_added_error is not None]
    floats = [
        tensor._replace(key=f"{name}.{tensor.key}")
        for name, report in reports.items()
        for tensor in report.largest_floats
    ]
    return LoadReport(
        missing_keys=[],
        unexpected_keys=[f"{name}.{key}" for name, report in reports.items() for key in report.unexpected_keys],
        missing_modules=[],
        layouts={f"{name}.{layer}": "plain" for name, report in reports.items() for layer in report.layouts},
        bytes=nbytes,
        written_bytes=sum(report.written_bytes for report in reports.values()),
        seconds=0.0,
        notes=[f"{name}: {note}" for name, report in reports.items() for note in report.notes],
        largest_added_error=max(errors, default=None),
        quantized_share=sum(report.quantized_share * report.bytes for report in reports.values()) / max(nbytes, 1),
        largest_floats=sorted(floats, key=lambda tensor: -tensor.bytes)[:LISTED_FLOATS],
    )
