"""`load`, and the steps from an opened checkpoint to a loaded model."""

import logging
import time
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from .._adapters.additions import Merge, merges_folder
from .._entries.forms import Changes
from .._files.sources import HubOptions, PathLike, Source
from .._formats.checkpoint import Checkpoint
from .._formats.detection import format_of
from .._formats.interface import Format
from .._formats.quanto import QuantoFormat
from .._libraries.configs import RemoteCode
from .._libraries.wrappers import module_inside, unwrapped
from .._matmul.layout_choice import requested_layout
from .._model.choice import GivenWeights, Patterns
from .._model.move import layout_refusals, warn_of_refusals, weights_in
from .._passes.bundles import one_model
from .._runtime.devices import DeviceLike
from .._runtime.scoped import without_collections
from .._weight.packings import Layout
from .adapters import Adapter
from .device_map import choose_placement
from .empty_models import build_empty, forget_as_base, record_source
from .options import DeviceMap, LoadOptions, MaxMemory
from .placement import Placement
from .report import LoadReport
from .requantize import fill_model
from .saved_adapters import add_adapters, for_adapters_base, holds_adapters, modules_saved_by
from .state_of_checkpoint import dtype_for, refuse_floats_without_weights, state_for

# This has the folder that each model came from, for a save to copy its tokenizer. It is kept out of the model, which
# may be pickled, because a source may hold a token.
ORIGINS = WeakKeyDictionary[nn.Module, Source]()
_LOG = logging.getLogger("qrepack")


@without_collections()
def load(
    model: nn.Module,
    source: PathLike,
    *,
    weights: GivenWeights | None = None,
    group_size: int | None = None,
    include: Patterns = None,
    exclude: Patterns = None,
    merge: Merge = None,
    dtype: torch.dtype | str | None = None,
    device: DeviceLike | None = None,
    layout: Layout | None = None,
    device_map: DeviceMap | None = None,
    max_memory: MaxMemory | None = None,
    offload_folder: PathLike | None = None,
    quantization_map: Mapping[str, Any] | PathLike | None = None,
    strict: bool = True,
    mmap: bool = False,
    checksums: bool = True,
    subfolder: str | None = None,
    variant: str | None = None,
    revision: str | None = None,
    token: str | bool | None = None,
    cache_dir: PathLike | None = None,
    local_files_only: bool = False,
) -> LoadReport:
    """Load a quantized checkpoint, or quantize a float one, from a file, a folder, an index or the hub into `model`.

    It is `requantize`, tensor by tensor. Any error leaves the model as it was. The checkpoint may also be ComfyUI's,
    compressed-tensors' or a GGUF file, and for a model of diffusers it may have the original names.

    Args:
        model: It may be on the meta device, and is changed in place.
        source: A file, a folder, an index or the id of a Hugging Face repository.
        weights: The qtype, such as "qint8", to which a float checkpoint is quantized as it is read, or a dict
            with a qtype for each shell pattern. A layer gets that of its first match. Another format's weights are
            quantized again, unless they have their qtype. Or a recipe of `calibrate`, or its path.
        group_size: With `weights`, how many values share a scale below 8 bits: 32, 64 or 128.
        include: With `weights`, shell patterns, of which a layer's name must match one.
        exclude: With `weights`, shell patterns for the names of layers that stay float.
        merge: An adapter to merge on the way, a list of them, or a dict that gives each a strength. Each is PEFT's
            folder or, for diffusers, a LoRA file. Floats take it before they are quantized, and a layer that is
            quantized already becomes qint8.
        dtype: What the floats are cast to, before they are quantized. By default each keeps the checkpoint's.
        device: Where the tensors go. By default the model's device, or the CPU for a model on `meta`.
        layout: The layout for every weight that can run in it, in place of the one that the device wants. The report
            names the others.
        device_map: In place of `device`, a device, "cpu" or "disk" for each module, or a strategy such as "auto".
        max_memory: With a strategy, the size that each device may hold.
        offload_folder: Where "disk" keeps its copies. By default it reads the checkpoint's own files.
        quantization_map: The map or its file. By default it is found beside the weights, or derived from them.
            With a float checkpoint, it says what to quantize.
        strict: Whether a missing key, or a map entry without a module, raises. Otherwise it warns.
        mmap: Whether tensors that need no repack stay in the mapped file, and are read only when they are used. The
            file must then not be edited while the model lives.
        checksums: Whether a tensor that differs from the checksum in its file is refused. Turn it off only for a file
            that was edited on purpose.
        subfolder: A folder inside `source`, such as "transformer".
        variant: The "fp16" of a name such as model.fp16.safetensors.
        revision: A branch, tag or commit on the hub.
        token: The hub's access token. By default that of your login.
        cache_dir: Where the hub's files are kept.
        local_files_only: Whether a hub id is looked for in that cache alone, without any request.
    """
    started = time.perf_counter()
    hub = HubOptions(revision=revision, token=token, cache_dir=cache_dir, local_files_only=local_files_only)
    arguments = {
        "weights": weights,
        "group_size": group_size,
        "include": include,
        "exclude": exclude,
        "merge": merge,
        "dtype": dtype,
        "device": device,
        "layout": layout,
        "device_map": device_map,
        "max_memory": max_memory,
        "offload_folder": offload_folder,
        "quantization_map": quantization_map,
        "strict": strict,
        "mmap": mmap,
        "checksums": checksums,
    }
    options = LoadOptions.among(arguments | hub._asdict())
    module = module_inside(model, "load takes a torch.nn.Module")
    placement = choose_placement(module, options)
    found = Source(source, subfolder, hub)
    checkpoint = options.open(found.locate(variant))
    with checkpoint.location.blaming_changes():
        format = format_of(one_model(checkpoint, type(unwrapped(module)), lambda: module))
        report = load_format(module, format, options, placement, Changes())
    if options.merge:
        forget_as_base(unwrapped(module))
    if report.layouts:
        ORIGINS[unwrapped(module)] = found.around(checkpoint.location)
    return replace(report, seconds=time.perf_counter() - started)


def load_format(
    model: nn.Module, format: Format, options: LoadOptions, placement: Placement, changes: Changes
) -> LoadReport:
    """Fill a model from an opened checkpoint."""
    options = replace(options, dtype=dtype_for(model, format, options))
    state = state_for(model, format, options, changes)
    with requested_layout(options.layout):
        report = fill_model(model, state, options, placement, changes)
    if options.layout is not None:
        report.layout_refusals.update(layout_refusals(weights_in({"": model}), options.layout))
    return report


@without_collections()
def build_and_load(
    model_class: type,
    source: Source,
    checkpoint: Checkpoint,
    options: LoadOptions,
    overrides: Mapping[str, object],
    adapter: Adapter | None = None,
    trusts_code: bool | None = False,
) -> tuple[nn.Module, LoadReport]:
    """Build the model that a checkpoint's config describes, load it, and return it in eval mode."""
    origin = source.around(checkpoint.location)
    remote = RemoteCode(origin.name, origin.subfolder or None, source.hub._asdict()) if trusts_code else None
    options = for_adapters_base(options, checkpoint, adapter)
    if adapter is not None and merges_folder(options.merge, adapter.folder):
        adapter = None
    options = replace(options, loads_adapter=adapter is not None or holds_adapters(checkpoint))
    options = replace(options, adapters_modules=modules_saved_by(adapter))
    with checkpoint.location.blaming_changes():
        build_any = partial(build_empty, model_class, checkpoint, torch.float32, overrides, remote)
        format = format_of(one_model(checkpoint, model_class, build_any))
        refuse_floats_without_weights(format, options)
        dtype = options.dtype or format.dtype()
        if not isinstance(format, QuantoFormat):  # The libraries give a float model one dtype.
            options = replace(options, dtype=dtype)
        model = build_empty(model_class, checkpoint, dtype, overrides, remote)
        report = load_format(model, format, options, choose_placement(model, options), Changes())
    ORIGINS[model] = origin
    if report.notes:  # The caller gets only the model.
        _LOG.warning("%s: %s", checkpoint.location.path, " ".join(report.notes))
    if options.layout is not None:
        warn_of_refusals(report.layout_refusals, options.layout)
    record_source(model, source.name)
    if options.merge:
        forget_as_base(model)
    add_adapters(model, checkpoint, adapter, strict=options.strict)
    return model.eval(), report
