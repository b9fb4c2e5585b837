"""Writes a conversion's tensors in a format other than quanto's."""

from collections.abc import Callable, Mapping
from pathlib import Path

from torch import Tensor
from tqdm import tqdm

from .._destination.companions import copy_companion
from .._destination.new_model import NewModel, Staging
from .._destination.saving import save_folder, save_single_file
from .._errors import CheckpointError
from .._files.file_names import ADAPTER_CONFIG, DIFFUSERS_STEM, TRANSFORMERS_STEM, index_name
from .._files.json_files import write_json
from .._formats.comfy import ComfyFormat
from .._formats.compressed_tensors import CompressedTensorsFormat
from .._formats.floats import FloatFormat
from .._formats.interface import Format
from .._formats.lazy import Entries, Lazy, LazyTensor, LazyWeight
from .._libraries.configs import CONFIG, GENERATION_CONFIG, Json
from .._weight.scheme import Scheme
from .converting import Converting
from .model_saving import SaveOptions
from .streaming import progress_bar
from .writing import TensorsToWrite, save_file


def export_comfy(job: Converting, file: Path, saving: SaveOptions) -> list[str]:
    entries = job.entries(job.model_explains_layers, ComfyFormat)
    schemes = _schemes_in(job, entries, ComfyFormat.why_not_written)
    if ADAPTER_CONFIG in job.origin.names():
        job.changes.remarks.append("The adapter beside the source is not in the file. To keep it, merge it first.")

    def write(staging: Staging) -> None:
        with progress_bar("Converting", sum(value.nbytes for value in entries.values())) as bar:
            groups = [_group(ComfyFormat, *entry, bar) for entry in entries.items()]
            save_file(groups, staging.path / file.name, {**ComfyFormat.notes_for(job.checkpoint), **staging.notes})
        job.checkpoint.location.check_unchanged()

    new = NewModel(write, file.stem, is_quantized=True, converted_files=saving.converted_files)
    save_single_file(file, new, overwrite=saving.overwrite)
    return list(schemes)


def export_compressed_tensors(job: Converting, folder: Path, saving: SaveOptions) -> list[str]:
    job.check_fit(entries := job.entries(job.model_class is not None, CompressedTensorsFormat))
    schemes = _schemes_in(job, entries, CompressedTensorsFormat.why_not_written)
    _write_folder(job, entries, CompressedTensorsFormat, folder, saving)
    return list(schemes)


def export_floats(job: Converting, folder: Path, saving: SaveOptions) -> list[str]:
    entries = job.entries(job.model_class is not None, FloatFormat)
    job.changes.widened.clear()  # The caller asked for floats, so the notes need not list them.
    if job.model_class is not None:
        job.check_fit(entries)
    _write_folder(job, entries, FloatFormat, folder, saving)
    return []


def _schemes_in(job: Converting, entries: Entries, why_not: Callable[[Scheme], str | None]) -> dict[str, Scheme]:
    """Return the scheme of each quantized layer, and refuse one that the format cannot hold."""
    schemes = {key[:-7]: value.scheme for key, value in entries.items() if isinstance(value, LazyWeight)}
    for name, scheme in schemes.items():
        if (reason := why_not(scheme)) is None:
            continue
        example = "qint8" if why_not(scheme._replace(has_zero_points=True)) else scheme.qtype
        remedy = f"weights={example!r} (--weights on the command line)"
        if job.options.weights is not None:
            raise CheckpointError(f"That format cannot hold {scheme.qtype}: {reason}. Pass {remedy} instead.")
        raise CheckpointError(
            f"{name} is {scheme.qtype}, which has no exact form in that format: {reason}. Pass `weights`, such as "
            f"{remedy}, to quantize it again."
        )
    return schemes


def _group(format: type[Format], key: str, value: Lazy, bar: tqdm) -> TensorsToWrite:
    def make() -> Mapping[str, Tensor]:
        tensors = format.write(key, value.read()) if isinstance(value, LazyWeight) else {key: value.read()}
        bar.update(value.nbytes)
        return tensors

    if isinstance(value, LazyTensor):
        return TensorsToWrite({key: value.header}, make)
    return TensorsToWrite(format.headers_for(key, value), make)


def _without_ties(job: Converting, entries: Entries, config: Json) -> Entries:
    """Leave out the copies that the config ties. If a head has values of its own, the config gives up its ties."""
    ties = job.ties if job.model_class is not None else []
    followers = {follower for _, follower in ties if follower in entries}
    # A quantized layer cannot be tied, and a head that was quantized has come apart from its embedding.
    is_untied = any(isinstance(entries[key], LazyWeight) for key in followers) or any(
        key in job.format.stored_weights and not job.checkpoint.aliases.issuperset(job.format.stored_weights[key].keys)
        for key in followers
    )
    if not is_untied:
        leaders = {follower: leader for leader, follower in ties if leader in entries}
        return {k: v for k, v in entries.items() if k not in leaders or k not in job.checkpoint.aliases}
    if not job.keeps_tie_flag:
        for part in (config, config.get("text_config")):
            if isinstance(part, dict):
                part["tie_word_embeddings"] = False
    return {follower: entries[leader] for leader, follower in ties if leader in entries} | entries


def _write_folder(job: Converting, entries: Entries, format: type[Format], folder: Path, saving: SaveOptions) -> None:
    from huggingface_hub import split_state_dict_into_shards_factory

    config = format.config_for(job.export(entries, with_model=job.model_class is not None))
    for name in config.keys() & {"dtype", "torch_dtype"}:
        config[name] = str(job.dtype).removeprefix("torch.")
    entries = _without_ties(job, entries, config)
    stem = DIFFUSERS_STEM if "_class_name" in config else TRANSFORMERS_STEM
    split = split_state_dict_into_shards_factory(
        entries,
        get_storage_size=lambda value: value.nbytes,
        filename_pattern=f"{stem}{{suffix}}.safetensors",
        max_shard_size=saving.shard_bytes,
    )

    def write(staging: Staging) -> None:
        weight_map: dict[str, str] = {}
        with progress_bar("Converting", sum(value.nbytes for value in entries.values())) as bar:
            for name, keys in split.filename_to_tensors.items():
                groups = [_group(format, key, entries[key], bar) for key in keys]
                record = {} if weight_map else staging.notes
                save_file(groups, staging.path / name, {**format.notes_for(job.checkpoint), **record})
                weight_map |= {key: name for group in groups for key in group.headers}
        if split.is_sharded:
            write_json(staging.path / index_name(stem), {"metadata": split.metadata, "weight_map": weight_map})
        if config:
            write_json(staging.path / CONFIG, config)
            if generation := job.checkpoint.location.folder.files.get(GENERATION_CONFIG):
                copy_companion(generation, staging.path / GENERATION_CONFIG)
        job.checkpoint.location.check_unchanged()

    new = NewModel(
        write,
        stem,
        is_quantized=format is not FloatFormat,
        source=saving.source,
        converted_files=saving.converted_files,
        takes_adapter=True,
    )
    save_folder(folder, new, overwrite=saving.overwrite)
