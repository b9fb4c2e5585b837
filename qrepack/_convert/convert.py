"""`convert`."""

import os
import re
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, get_args

import torch

from .._adapters.additions import Merge
from .._destination.new_model import ADAPTER_STEM
from .._destination.saving import save_folder, save_single_file
from .._errors import CheckpointError, QRepackError
from .._files.file_names import PIPELINE_INDEX, SAFETENSORS_SUFFIXES, is_weights, stem_of
from .._files.sources import HubOptions, PathLike, Source
from .._formats.checkpoint import Checkpoint
from .._formats.comfy import ComfyFormat
from .._formats.compressed_tensors import CompressedTensorsFormat
from .._formats.floats import FloatFormat
from .._formats.interface import Format
from .._formats.quanto import QuantoFormat
from .._load.options import LoadOptions
from .._load.report import LoadReport
from .._model.choice import GivenWeights, Patterns
from .._passes.single_files import GivenConfig, read_given_config
from .._runtime.scoped import without_collections
from .._runtime.torch_private import inference
from .._save.model_saving import SaveOptions
from .._sizes import parse_size
from .job import Job
from .pipelines import convert_pipeline
from .targets import prepare

Target = Literal["quanto", "compressed-tensors", "comfy", "float"]
_TARGETS: dict[str, type[Format]] = {
    "quanto": QuantoFormat,
    "compressed-tensors": CompressedTensorsFormat,
    "comfy": ComfyFormat,
    "float": FloatFormat,
}
# The matrices of LoRA and its relatives, as PEFT, diffusers, kohya and LyCORIS name them.
_ADAPTER_FACTOR = re.compile(
    r"[._](lora[._](A|B|up|down|mid|embedding_[AB])|(lokr|hada)_[wt]\w+|dora_scale|diff)(\.|$)"
)


@without_collections()
def convert(
    source: PathLike,
    destination: PathLike,
    *,
    to: Target = "quanto",
    weights: GivenWeights | Mapping[str, GivenWeights] | None = None,
    group_size: int | Mapping[str, int] | None = None,
    include: Patterns | Mapping[str, Patterns] = None,
    exclude: Patterns | Mapping[str, Patterns] = None,
    merge: Merge = None,
    dtype: torch.dtype | str | None = None,
    config: GivenConfig = None,
    quantization_map: Mapping[str, Any] | PathLike | None = None,
    checksums: bool = True,
    overwrite: bool = False,
    max_shard_size: int | str = "5GB",
    subfolder: str | None = None,
    variant: str | None = None,
    revision: str | None = None,
    token: str | bool | None = None,
    cache_dir: PathLike | None = None,
    local_files_only: bool = False,
) -> LoadReport:
    """Write a checkpoint in another format, holding only a few tensors in memory.

    The codes are kept exactly, or the conversion is refused, unless `weights` asks to quantize again. Whatever
    interrupts it, the destination has its old checkpoint or the new one, whole. The arguments that are not listed here
    are those of `load` and `save`.

    Args:
        source: Anything that `load` takes, or a pipeline's folder or hub id.
        destination: A folder, or for "comfy" the path of one safetensors file.
        to: "quanto", "compressed-tensors" for transformers and vLLM, "comfy" for ComfyUI's int8, or "float".
        weights: The qtype to which other weights are quantized, or a dict with one for each pattern. Without any
            patterns, a quantized source decides which layers stay float. In a pipeline, it applies to the denoisers and
            the text encoders, except where its keys are components. Or a recipe of `calibrate`, or its path.
        config: The folder, the hub id or the dict of the model's config, for a source that has none. A single file
            then gets diffusers' names. Without it, the file keeps its own.
        overwrite: Whether the source, a float checkpoint or another library's may be replaced.

    Returns:
        A report, whose `notes` and `largest_added_error` say what has changed.
    """
    started = time.perf_counter()
    if to not in get_args(Target):
        raise QRepackError(f"to is {to!r:.80}. Pass one of {list(get_args(Target))}.")
    if to == "float" and weights is not None:
        raise QRepackError("to='float' quantizes nothing. Leave out weights.")
    if to == "comfy" and config is not None:
        raise QRepackError("to='comfy' keeps the source's own names, and writes no config. Leave out config.")
    saving = SaveOptions(parse_size(max_shard_size, "max_shard_size"), overwrite=overwrite)
    path = Path(os.path.expanduser(destination))
    _check_destination(path, to)
    hub = HubOptions(revision=revision, token=token, cache_dir=cache_dir, local_files_only=local_files_only)
    arguments = {
        "weights": weights,
        "group_size": group_size,
        "include": include,
        "exclude": exclude,
        "merge": merge,
        "dtype": dtype,
        "config": config,
        "quantization_map": quantization_map,
        "checksums": checksums,
        "variant": variant,
        **hub._asdict(),
    }
    found = Source(source, subfolder, hub)
    convert_source = convert_pipeline if PIPELINE_INDEX in found.names() else _convert_model
    with inference(False), torch.no_grad():
        report = convert_source(found, path, _TARGETS[to], arguments, saving)
    return replace(report, seconds=time.perf_counter() - started)


def _check_destination(path: Path, to: Target) -> None:
    suffix = path.suffix[1:].lower()
    is_one_file = _TARGETS[to].is_one_file
    remedy = "Name a .safetensors file." if is_one_file else "Name a folder."
    written = "one file" if is_one_file else "a folder"
    if suffix == "gguf" and not path.is_dir():
        raise CheckpointError(
            f"to={to!r} writes {written}, and qrepack writes no GGUF, so {path} is misnamed. {remedy}"
        )
    if is_one_file and (suffix not in SAFETENSORS_SUFFIXES or path.is_dir()):
        raise CheckpointError(f"to={to!r} writes one file, not the folder {path}. {remedy}")
    if not is_one_file and is_weights(path.name) and not path.is_dir():
        raise CheckpointError(f"to={to!r} writes a folder, not the file {path}. {remedy}")


def _convert_model(
    source: Source, destination: Path, target: type[Format], arguments: Mapping[str, Any], saving: SaveOptions
) -> LoadReport:
    options = LoadOptions.among(arguments)
    checkpoint = options.open(source.locate(arguments["variant"]))
    _refuse_adapter_alone(checkpoint)
    config = arguments["config"]
    if config is not None:
        checkpoint.use_config(read_given_config(config, None, source.hub._replace(revision=None), None))
    with checkpoint.location.blaming_changes():
        job = Job(checkpoint, source.around(checkpoint.location), options, needs_class=config is not None)
        if isinstance(job.format, FloatFormat) and target is not FloatFormat and options.weights is None:
            raise CheckpointError(
                f"{checkpoint.location.path} holds no quantized weights. Pass `weights`, such as weights='qint8' "
                "(--weights on the command line)."
            )
        prepared = prepare(job, target, saving, destination.name)
    save = save_single_file if target.is_one_file else save_folder
    save(destination, prepared.new_model, overwrite=saving.overwrite)
    return prepared.report()


def _refuse_adapter_alone(checkpoint: Checkpoint) -> None:
    """PEFT's own file is known by its name, since it may also hold whole layers, such as a new head."""
    matrices = [key for key, header in checkpoint.headers.items() if len(header.shape) > 1]
    has_only_factors = bool(matrices) and all(map(_ADAPTER_FACTOR.search, matrices))
    if has_only_factors or stem_of(checkpoint.location.entry) == ADAPTER_STEM:
        raise CheckpointError(
            f"{checkpoint.location.path} holds only an adapter, and no model to quantize or convert. Name its base "
            "model as the source, and this as `merge` (--merge on the command line)."
        )
