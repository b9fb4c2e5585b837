"""Prepares the files of a conversion, in its target format. Nothing is read before they are written."""

import math
from dataclasses import dataclass, replace
from heapq import nlargest
from pathlib import Path

from .._adapters.outline import outline_in
from .._destination.companions import copy_companion
from .._destination.new_model import NewModel, Staging
from .._entries.forms import Changes
from .._entries.lazy import Entries, Lazy, LazyWeight
from .._entries.state import State, stored_tensors
from .._errors import CheckpointError, abridged
from .._files.file_names import (
    ADAPTER_CONFIG,
    DIFFUSERS_STEM,
    OWN_MAP,
    QUANTO_MAP,
    TRANSFORMERS_STEM,
    is_weights,
    map_names,
)
from .._files.json_files import write_json
from .._formats.floats import FloatFormat
from .._formats.interface import Format
from .._formats.quanto import QuantoFormat, quanto_state
from .._formats.quanto_maps import has_own_groups, write_map
from .._libraries.configs import CONFIG, GENERATION_CONFIG, Json
from .._libraries.transformers_configs import untie
from .._load.dry_run import DryRun, without_warnings
from .._load.load import load_format
from .._load.options import LoadOptions
from .._load.report import LoadReport
from .._load.requantize import fill_model
from .._model.selection import LISTED_FLOATS, FloatTensor
from .._save.model_saving import ModelSave, SaveOptions
from .._save.shards import Contents, is_untied, stored_once
from .._save.state import state_of
from .exported import exported_entries
from .job import Job

_TITLE = "Converting"


@dataclass(frozen=True)
class Prepared:
    job: Job
    new_model: NewModel
    outline: LoadReport  # This has all that is known before the values are read.
    file_sizes: list[int]  # Those of the weights files are added when they have been written.

    def report(self) -> LoadReport:
        changes = self.job.changes
        return replace(
            self.outline,
            bytes=self.job.whole.nbytes,
            written_bytes=sum(self.file_sizes),
            notes=changes.notes(),
            largest_added_error=changes.largest_error,
        )


def prepare(job: Job, target: type[Format], saving: SaveOptions, file_name: str = "") -> Prepared:
    """Run the passes. `file_name` is for a format that is one file."""
    _refuse_inner_adapters(job)
    job.whole.check_all()  # The new checksums would vouch for any damage, and nothing has been created yet.
    location = job.whole.location
    names = [location.entry, *job.whole.files, CONFIG, *map_names(location.folder.files, location.entry)]
    files = [location.folder.path / name for name in names if name in location.folder.files]
    saving = saving._replace(source=job.origin, converted_files=files, takes_adapter=job.takes_adapter)
    if target is QuantoFormat and job.model_class is not None:
        new_model, outline = _as_loaded(job, saving)
    else:
        new_model, outline = _as_exported(job, target, saving, file_name)

    file_sizes: list[int] = []

    def write(staging: Staging) -> None:
        with location.blaming_changes():
            new_model.write(staging)
        location.check_unchanged()
        file_sizes.extend(file.stat().st_size for file in staging.path.iterdir() if is_weights(file.name))

    return Prepared(job, replace(new_model, write=write), outline, file_sizes)


def _refuse_inner_adapters(job: Job) -> None:
    """A conversion takes an adapter along only as PEFT's files. See Note [Saved adapters]."""
    outline = outline_in(job.checkpoint)
    has_own_files = ADAPTER_CONFIG in job.checkpoint.location.folder.files and "configs" not in outline
    if outline and not has_own_files:
        raise CheckpointError(
            f"{job.checkpoint.location.path} has adapters among its weights, which a conversion has no place for. Load "
            "it with qrepack.from_pretrained, merge and unload them, save the model, and convert that."
        )


def _as_loaded(job: Job, saving: SaveOptions) -> tuple[NewModel, LoadReport]:
    """The reader of quanto's format is a load, so its passes choose the layers, and the model's library the rest."""
    model = job.empty_model()
    run = DryRun(model)
    if job.is_quantos and job.options.weights is not None:  # A load never quantizes quanto's own weights again.
        state = quanto_state(exported_entries(job, QuantoFormat, with_model=True))
        report = fill_model(model, state, LoadOptions(dtype=job.options.dtype), run, job.changes)
    else:
        options = job.options if job.is_quantos else replace(job.options, dtype=job.dtype)
        options = replace(options, loads_adapter=job.takes_adapter)
        report = load_format(model, job.format, options, run, job.changes)
    return ModelSave(model, state_of(model, unread=run.entries), saving, title=_TITLE).new_model, report


def _as_exported(job: Job, target: type[Format], saving: SaveOptions, file_name: str) -> tuple[NewModel, LoadReport]:
    if target.is_one_file and job.takes_adapter:
        raise CheckpointError(
            f"{job.origin} has an adapter beside its weights, which one file cannot hold. Pass the folder as `merge` "
            f"(--merge on the command line), or move {ADAPTER_CONFIG} out of it for the base alone."
        )
    with_model = job.model_explains_layers if target.is_one_file else job.model_class is not None
    entries = exported_entries(job, target, with_model=with_model)
    _refuse_unwritten_schemes(job, entries, target)
    if target is FloatFormat:
        job.changes.widened.clear()  # The caller asked for floats, so the notes need not list them.
    report = _report_of(entries)
    if target.is_one_file:
        return _one_file(job, entries | _other_models(job), target, file_name, saving), report
    if with_model:
        report = replace(report, unexpected_keys=_checked_against_model(job, entries))
    return _folder(job, entries, target, saving, with_model=with_model), report


def _refuse_unwritten_schemes(job: Job, entries: Entries, target: type[Format]) -> None:
    for key, entry in entries.items():
        if not isinstance(entry, LazyWeight) or (reason := target.why_not_written(entry.scheme)) is None:
            continue
        scheme = entry.scheme
        example = "qint8" if target.why_not_written(scheme._replace(has_zero_points=True)) else scheme.qtype
        remedy = f"weights={example!r} (--weights on the command line)"
        if job.options.weights is not None:
            raise CheckpointError(f"That format cannot hold {scheme.qtype}: {reason}. Pass {remedy} instead.")
        raise CheckpointError(
            f"{key.removesuffix('.weight')} is {scheme.qtype}, which has no exact form in that format: {reason}. Pass "
            f"`weights`, such as {remedy}, to quantize it again."
        )


def _report_of(entries: Entries) -> LoadReport:
    weights = {key: entry for key, entry in entries.items() if isinstance(entry, LazyWeight)}
    floats = {entry: key for key, entry in reversed(entries.items()) if key not in weights}
    quantized = sum(math.prod(weight.shape) for weight in weights.values())
    total = quantized + sum(math.prod(entry.shape) for entry in floats)
    largest = nlargest(LISTED_FLOATS, floats, key=lambda entry: entry.nbytes) if weights else []
    return LoadReport(
        missing_keys=[],
        unexpected_keys=[],
        missing_modules=[],
        layouts={key.removesuffix(".weight"): "plain" for key in weights},
        bytes=0,
        seconds=0.0,
        quantized_share=quantized / max(total, 1),
        largest_floats=[FloatTensor(floats[entry], entry.nbytes, _why_float(entry)) for entry in largest],
    )


def _why_float(entry: Lazy) -> str:
    return "biases and norms stay float" if len(entry.shape) < 2 else "it is in no layer that was chosen"


def _checked_against_model(job: Job, entries: Entries) -> list[str]:
    """Raise unless the entries make the whole model, and return the keys that it has no place for."""
    model = job.empty_model()
    # Only the shapes matter here, and those are the float model's.
    floats: Entries = {key: entry.values() for key, entry in entries.items()}
    state = State(floats, "float", quantizations={}, files=job.checkpoint, ties=job.checkpoint.ties)
    with without_warnings():
        unexpected = fill_model(model, state, LoadOptions(loads_adapter=True), DryRun(model), Changes()).unexpected_keys
    if unexpected:
        job.changes.remarks.append(
            f"The config's model has no place for these keys, which were written all the same: {abridged(unexpected)}."
        )
    return unexpected


def _other_models(job: Job) -> Entries:
    """Describe the tensors of the file's other models, which are written as they are."""
    return stored_tensors(job.whole.only(job.checkpoint.left_out))


def _one_file(job: Job, entries: Entries, target: type[Format], name: str, saving: SaveOptions) -> NewModel:
    contents = Contents(entries, target, title=_TITLE)

    def write(staging: Staging) -> None:
        contents.write_file(staging.path / name, {**target.notes_for(job.checkpoint), **staging.notes})

    return NewModel(write, Path(name).stem, is_quantized=True, converted_files=saving.converted_files)


def _folder(job: Job, entries: Entries, target: type[Format], saving: SaveOptions, *, with_model: bool) -> NewModel:
    config = {} if target is QuantoFormat else target.config_for(job.export(entries, with_model=with_model))
    for name in config.keys() & {"dtype", "torch_dtype"}:
        config[name] = str(job.dtype).removeprefix("torch.")
    state = quanto_state(entries) if target is QuantoFormat else State(entries, "foreign")
    entries = _tied_as_declared(job, entries, config) if with_model else state.entries | _other_models(job)
    contents = Contents(entries, target, title=_TITLE)
    stem = DIFFUSERS_STEM if "_class_name" in config else TRANSFORMERS_STEM
    generation_config = job.checkpoint.location.folder.files.get(GENERATION_CONFIG)

    def write(staging: Staging) -> None:
        contents.write_shards(staging.path, stem, saving.shard_bytes, target.notes_for(job.checkpoint), staging.notes)
        if state.quantizations:
            map_name = OWN_MAP if has_own_groups(state.quantizations) else QUANTO_MAP
            write_map(staging.path / map_name, state.quantizations)
        if config:
            write_json(staging.path / CONFIG, config)
        if config and generation_config is not None:
            copy_companion(generation_config, staging.path / GENERATION_CONFIG)

    return saving.new_model(write, stem, is_quantized=target is not FloatFormat)


def _tied_as_declared(job: Job, entries: Entries, config: Json) -> Entries:
    """Leave out the copies that the config ties. If a head has values of its own, the config gives up its ties."""
    ties = job.ties_among(entries)
    followers = {follower for _, follower in ties}
    # No library ties a quantized layer.
    has_quantized_follower = any(isinstance(entries.get(key), LazyWeight) for key in followers)
    keeps_ties = bool(config.get("is_encoder_decoder")) or not is_untied(entries, ties)  # `untie` says why.
    if keeps_ties and not has_quantized_follower:
        return stored_once(entries, followers.__contains__)[0]
    untie(config)
    return {follower: entries[leader] for leader, follower in ties if leader in entries} | entries
