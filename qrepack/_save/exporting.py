"""Writes a conversion's tensors in a format other than quanto's. Every write ends in `replace_files`."""

import shutil
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from torch import Tensor, nn
from tqdm import tqdm

from .._errors import CheckpointError
from .._files.file_names import ADAPTER_CONFIG, DIFFUSERS_STEM, TRANSFORMERS_STEM, index_name, is_library_checkpoint
from .._files.folder import Folder
from .._files.json_files import write_json
from .._files.replacing import replace_files
from .._files.sources import Location
from .._formats.checkpoint import Checkpoint
from .._formats.comfy import ComfyFormat
from .._formats.compressed_tensors import CompressedTensorsFormat
from .._formats.floats import FloatFormat
from .._formats.interface import Format
from .._formats.lazy import Entries, Lazy, LazyTensor, LazyWeight
from .._libraries.configs import CONFIG, GENERATION_CONFIG, Json
from .._load.load import ORIGINS
from .._weight.scheme import Quantization, Scheme
from .companions import copy_companions
from .converting import Converting
from .model_saving import SaveOptions
from .save import saving_into
from .streaming import progress_bar
from .superseded import NewCheckpoint, superseded_files
from .writing import TensorsToWrite, save_file


def export_comfy(job: Converting, file: Path, saving: SaveOptions) -> list[str]:
    entries = job.entries(job.model_explains_layers, ComfyFormat)
    schemes = _schemes_in(job, entries, ComfyFormat.why_not_written)
    if ADAPTER_CONFIG in job.origin.names():
        job.changes.remarks.append("The adapter beside the source is not in the file. To keep it, merge it first.")

    def superseded(folder: Folder) -> list[str]:
        if file.name in folder.files and not saving.overwrite and not _is_own_comfy_file(folder, file.name):
            raise CheckpointError(
                f"{file} exists, and is no ComfyUI file that qrepack wrote. Name another file, or pass overwrite=True "
                "(--overwrite on the command line)."
            )
        others = sorted(name for name in folder.files if is_library_checkpoint(name) and name != file.name)
        if others and is_library_checkpoint(file.name) and not saving.overwrite:
            raise CheckpointError(
                f"transformers or diffusers could load {file} in place of {others[0]} beside it, and would misread "
                "its codes. Name another file, or pass overwrite=True (--overwrite on the command line)."
            )
        return [file.name] if file.name in folder.files else []

    def write(staging: Path) -> None:
        with progress_bar("Converting", sum(value.nbytes for value in entries.values())) as bar:
            groups = [_group(ComfyFormat, *entry, bar) for entry in entries.items()]
            save_file(groups, staging / file.name, ComfyFormat.notes_for(job.checkpoint))
        job.checkpoint.location.check_unchanged()

    with saving_into(file.parent) as folder:
        replace_files(folder, write, {"": superseded})
    return list(schemes)


def _is_own_comfy_file(folder: Folder, name: str) -> bool:
    try:
        old = Checkpoint(Location(folder, name))
    except CheckpointError:
        return False
    return ComfyFormat.claims(old) and old.files[name].checksums is not None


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
    layers = {k[:-7]: Quantization(v.scheme.qtype, None) for k, v in entries.items() if isinstance(v, LazyWeight)}
    # `is_frozen` lets it replace a frozen checkpoint of quanto's and no other, unless the caller passed `overwrite`.
    new = NewCheckpoint(stem, layers, bool(config), is_frozen=True, spares_floats=True, overwrite=saving.overwrite)
    split = split_state_dict_into_shards_factory(
        entries,
        get_storage_size=lambda value: value.nbytes,
        filename_pattern=f"{stem}{{suffix}}.safetensors",
        max_shard_size=saving.shard_bytes,
    )

    def write(staging: Path) -> None:
        weight_map: dict[str, str] = {}
        with progress_bar("Converting", sum(value.nbytes for value in entries.values())) as bar:
            for name, keys in split.filename_to_tensors.items():
                groups = [_group(format, key, entries[key], bar) for key in keys]
                save_file(groups, staging / name, format.notes_for(job.checkpoint))
                weight_map |= {key: name for group in groups for key in group.headers}
        if split.is_sharded:
            write_json(staging / index_name(stem), {"metadata": split.metadata, "weight_map": weight_map})
        if config:
            write_json(staging / CONFIG, config)
            if generation := job.checkpoint.location.folder.files.get(GENERATION_CONFIG):
                shutil.copyfile(generation, staging / GENERATION_CONFIG)
            ORIGINS[holder := nn.Module()] = job.origin
            copy_companions(holder, staging, folder, with_adapter=True)
        job.checkpoint.location.check_unchanged()

    with saving_into(folder) as path:
        replace_files(path, write, {"": partial(superseded_files, new=new)})
