"""`convert`."""

import os
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, get_args

import torch

from .._errors import CheckpointError, QRepackError
from .._files.file_names import SAFETENSORS_SUFFIXES, is_weights
from .._files.sources import HubOptions, PathLike, Source
from .._formats.checkpoint import Checkpoint
from .._formats.floats import FloatFormat
from .._formats.quanto import QuantoFormat
from .._imports.single_files import GivenConfig, read_given_config
from .._imports.view import View
from .._load.load import as_readable
from .._load.options import LoadOptions
from .._load.requantize import LoadReport
from .._model.inventory import modules_in
from .._model.qmodules import is_qmodule
from .._model.selection import Patterns, coverage_of
from .._runtime.scoped import without_collections
from .._runtime.torch_private import inference
from .._sizes import parse_size
from .._weight.scheme import Weights
from .converting import Converting
from .exporting import export_comfy, export_compressed_tensors, export_floats
from .model_saving import SaveOptions
from .streaming import for_conversion, stream_model
from .verify import checksum_faults

Target = Literal["quanto", "compressed-tensors", "comfy", "float"]


@without_collections()
def convert(
    source: PathLike,
    destination: PathLike,
    *,
    to: Target = "quanto",
    weights: Weights | None = None,
    include: Patterns = None,
    exclude: Patterns = None,
    dtype: torch.dtype | str | None = None,
    config: GivenConfig = None,
    quantization_map: Mapping[str, Any] | PathLike | None = None,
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
        source: Anything that `load` takes.
        destination: A folder, or for "comfy" the path of one safetensors file.
        to: "quanto", "compressed-tensors" for transformers and vLLM, "comfy" for ComfyUI's int8, or "float".
        weights: The qtype to which other weights are quantized. Without `include` and `exclude`, a quantized source
            decides which layers stay float.
        config: The folder, the hub id or the dict of the model's config, for a source that has none. A single file
            then gets diffusers' names. Without it, the file keeps its own.
        overwrite: Whether the source, a float checkpoint or another library's may be replaced.

    Returns:
        A report, whose `notes` and `largest_added_error` say what has changed.
    """
    started, options, hub = time.perf_counter(), LoadOptions.among(locals()), HubOptions.among(locals())
    if to not in get_args(Target):
        raise QRepackError(f"to is {to!r:.80}. Pass one of {list(get_args(Target))}.")
    if to == "float" and weights is not None:
        raise QRepackError("to='float' quantizes nothing. Leave out weights.")
    if to == "comfy" and config is not None:
        raise QRepackError("to='comfy' keeps the source's own names, and writes no config. Leave out config.")
    saving = SaveOptions(parse_size(max_shard_size, "max_shard_size"), overwrite)
    found, path = Source(source, subfolder, hub), Path(os.path.expanduser(destination))
    checkpoint = Checkpoint(found.locate(variant), given_map=quantization_map)
    _check_destination(path, to)
    saving = for_conversion(saving, found, checkpoint)
    if config is not None:
        checkpoint.use_config(read_given_config(config, None, hub._replace(revision=None), None))
    with inference(False), torch.no_grad(), checkpoint.location.blaming_changes():
        job = Converting(checkpoint, found.around(checkpoint.location), options, needs_class=config is not None)
        if isinstance(job.format, FloatFormat) and to != "float" and weights is None:
            raise CheckpointError(
                f"{checkpoint.location.path} holds no quantized weights. Pass `weights`, such as weights='qint8' "
                "(--weights on the command line)."
            )
        # The new files get checksums of their own, which would vouch for whatever was damaged in the source.
        if fault := next(checksum_faults(checkpoint), None):
            raise CheckpointError(fault)
        export = {"comfy": export_comfy, "compressed-tensors": export_compressed_tensors, "float": export_floats}
        layers = export.get(to, _export_quanto)(job, path, saving)
    layouts, changes, seconds = dict.fromkeys(layers, "plain"), job.changes, time.perf_counter() - started
    report = LoadReport([], job.unexpected_keys, [], layouts, checkpoint.nbytes, seconds, {}, changes.notes())
    return replace(report, largest_added_error=changes.largest_error, quantized_share=job.quantized_share)


def _check_destination(path: Path, to: Target) -> None:
    is_file_name = path.suffix[1:].lower() in SAFETENSORS_SUFFIXES and not path.is_dir()
    if to == "comfy" and not is_file_name:
        raise CheckpointError(f"to='comfy' writes one file, not the folder {path}. Name a .safetensors file.")
    is_other_file_name = (is_weights(path.name) or path.suffix.lower() == ".gguf") and not path.is_dir()
    if to != "comfy" and is_other_file_name:
        raise CheckpointError(f"to={to!r} writes a folder, not the file {path}. Name a folder.")


def _export_quanto(job: Converting, folder: Path, saving: SaveOptions) -> list[str]:
    """Save what a load would give, so that the model's library has its say in the ties and the config."""
    checkpoint, options = job.checkpoint, job.options
    is_quantized_again = isinstance(job.format, QuantoFormat) and options.weights is not None
    if job.model_class is None or is_quantized_again:
        entries = job.entries(job.model_class is not None, QuantoFormat)
        checkpoint = View(checkpoint, entries, job.changes)
        options = replace(options, weights=None, include=None, exclude=None, quantization_map=None)
        model = job.stand_in_for(entries) if job.model_class is None else job.empty_model()
    else:
        if not isinstance(job.format, QuantoFormat):
            options = replace(options, dtype=job.dtype)
        checkpoint, options = as_readable(model := job.empty_model(), checkpoint, options)
        job.changes = checkpoint.changes if isinstance(checkpoint, View) else job.changes
    errors, job.unexpected_keys = stream_model(model, checkpoint, folder, options, saving, "Converting")
    job.changes.errors |= errors
    job.quantized_share = coverage_of(modules_in(model))[0]
    return [name for name, module in model.named_modules() if is_qmodule(module)]
