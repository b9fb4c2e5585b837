"""`load`, and the steps from an opened checkpoint to a loaded model."""

import logging
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from .. import _libraries
from .._errors import CheckpointError
from .._files.sources import HubOptions, PathLike, Source
from .._formats.checkpoint import Checkpoint
from .._formats.detection import format_of, is_quantized
from .._formats.floats import UnscaledFloat8Format
from .._formats.interface import ForeignFormat
from .._imports.importing import dtype_of, imported
from .._imports.view import View
from .._libraries.configs import RemoteCode
from .._libraries.wrappers import module_inside, unwrapped
from .._matmul.layout_choice import requested_layout
from .._model.move import layout_refusals, warn_of_refusals, weights_in
from .._model.names import Names
from .._model.qmodules import is_qmodule
from .._model.selection import Patterns
from .._model.state_reader import StateReader
from .._runtime.devices import DeviceLike
from .._runtime.scoped import without_collections
from .._weight.packings import Layout
from .._weight.scheme import Weights
from .adapters import Adapter, skip_adapter_keys
from .device_map import choose_placement
from .empty_models import build_empty, default_dtype, record_source
from .options import DeviceMap, LoadOptions, MaxMemory, quantizations_for
from .plans import Placement
from .requantize import LoadReport, fill_model
from .saved_adapters import add_adapters, for_adapters_base, holds_adapters

# This has the folder that each model came from, for a save to copy its tokenizer. It is kept out of the model, which
# may be pickled, because a source may hold a token.
ORIGINS = WeakKeyDictionary[nn.Module, Source]()
_LOG = logging.getLogger("qrepack")


@without_collections()
def load(
    model: nn.Module,
    source: PathLike,
    *,
    weights: Weights | None = None,
    include: Patterns = None,
    exclude: Patterns = None,
    dtype: torch.dtype | str | None = None,
    device: DeviceLike | None = None,
    layout: Layout | None = None,
    device_map: DeviceMap | None = None,
    max_memory: MaxMemory | None = None,
    offload_folder: PathLike | None = None,
    quantization_map: Mapping[str, Any] | PathLike | None = None,
    strict: bool = True,
    mmap: bool = False,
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
        weights: The qtype, such as "qint8", to which a float checkpoint is quantized as it is read. Another
            format's weights are quantized again, unless they have that qtype.
        include: With `weights`, shell patterns, of which a layer's name must match one.
        exclude: With `weights`, shell patterns for the names of layers that stay float.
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
        subfolder: A folder inside `source`, such as "transformer".
        variant: The "fp16" of a name such as model.fp16.safetensors.
        revision: A branch, tag or commit on the hub.
        token: The hub's access token. By default that of your login.
        cache_dir: Where the hub's files are kept.
        local_files_only: Whether a hub id is looked for in that cache alone, without any request.
    """
    started, options, hub = time.perf_counter(), LoadOptions.among(locals()), HubOptions.among(locals())
    model = module_inside(model, "load takes a torch.nn.Module")
    placement, found = choose_placement(model, options), Source(source, subfolder, hub)
    checkpoint = Checkpoint(found.locate(variant), mmap, quantization_map)
    with checkpoint.location.blaming_changes():
        report = load_checkpoint(model, checkpoint, options, placement, started)
    if report.layouts:
        ORIGINS[unwrapped(model)] = found.around(checkpoint.location)
    return report


def load_checkpoint(
    model: nn.Module,
    checkpoint: Checkpoint,
    options: LoadOptions,
    placement: Placement,
    started: float,
    has_adapter: bool = False,
) -> LoadReport:
    """Fill a model from an opened checkpoint. `has_adapter` says that the caller loads an adapter's own files next."""
    files = checkpoint
    # Adapters are floats too, and load into a quantized model as they are.
    may_be_adapters = not options.strict and options.weights is None and any(map(is_qmodule, model.modules()))
    if not isinstance(checkpoint, View) and not (may_be_adapters and UnscaledFloat8Format.claims(checkpoint)):
        checkpoint, options = as_readable(model, checkpoint, options)
    is_float = not may_be_adapters and _is_float(checkpoint, options)
    reader = StateReader(checkpoint, Names(model), is_float)
    quantizations = quantizations_for(model, checkpoint, reader, options)
    if not _libraries.peft.has_adapters(model):
        skip_adapter_keys(model, reader, files, is_allowed=has_adapter, strict=options.strict)
    with requested_layout(options.layout):
        report = fill_model(model, reader, quantizations, placement, options.strict, started, options.dtype, is_float)
    if options.layout is not None:
        report.layout_refusals.update(layout_refusals(weights_in({"": model}), options.layout))
    if isinstance(checkpoint, View):
        return replace(report, notes=checkpoint.changes.notes(), largest_added_error=checkpoint.changes.largest_error)
    return report


def as_readable(model: nn.Module, checkpoint: Checkpoint, options: LoadOptions) -> tuple[Checkpoint, LoadOptions]:
    """Present another format, or the original names of a model, as a checkpoint that `fill_model` reads."""
    found = imported(model, checkpoint, options.request_for(model), options.strict, options.device_map is not None)
    view, dtype = found or (checkpoint, None)
    return view, options if dtype is None else replace(options, weights=None, include=None, exclude=None, dtype=dtype)


def _is_float(checkpoint: Checkpoint, options: LoadOptions) -> bool:
    if not (is_float := not is_quantized(checkpoint)) or options.takes_floats:
        return is_float
    raise CheckpointError(
        f"{checkpoint.location.path} holds no quantized weights. Pass `weights`, such as weights='qint8', to quantize "
        f"and freeze it while it loads, or run `qrepack quantize`. `load` takes adapters for a quantized model with "
        f"strict=False."
    )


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
    options = for_adapters_base(options, checkpoint, adapter)
    has_adapter = adapter is not None or holds_adapters(checkpoint)
    with checkpoint.location.blaming_changes():
        if isinstance(format := format_of(checkpoint), ForeignFormat):
            options = replace(options, dtype=options.dtype or dtype_of(format))
        elif _is_float(checkpoint, options) and options.dtype is None:  # The libraries give a float model one dtype.
            options = replace(options, dtype=default_dtype(checkpoint))
        remote = RemoteCode(origin.name, origin.subfolder or None, source.hub._asdict()) if trusts_code else None
        model = build_empty(model_class, checkpoint, options.dtype, overrides, remote)
        placement = choose_placement(model, options)
        report = load_checkpoint(model, checkpoint, options, placement, time.perf_counter(), has_adapter)
    ORIGINS[model] = origin
    if report.notes:  # The caller gets only the model.
        _LOG.warning("%s: %s", checkpoint.location.path, " ".join(report.notes))
    if options.layout is not None:
        warn_of_refusals(report.layout_refusals, options.layout)
    record_source(model, source.name)
    add_adapters(model, checkpoint, adapter, strict=options.strict)
    return model.eval(), report
