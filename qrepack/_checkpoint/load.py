import time
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from .. import _libraries
from .._core.choice import requested_layout
from .._core.devices import DeviceLike
from .._core.formats import Layout
from .._model.layouts import layout_refusals, weights_in
from .._model.names import Names
from .._model.plans import Placement
from .._model.qmodules import is_qmodule
from .._model.requantize import LoadReport, fill_model
from .._model.selection import Patterns, Weights
from .._model.source import Source
from .._model.wrappers import module_inside, unwrapped
from .companions import note_origin, origin_of
from .device_map import DeviceMap, MaxMemory, choose_placement
from .location import PathLike, locate
from .maps import is_quantized, require_quanto
from .tensors import StoredTensors
from .wanted import Wanted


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
    """Load a quanto checkpoint, or quantize a float one, from a file, a folder, an index or the hub into `model`.

    It is `requantize`, tensor by tensor. Any error leaves the model as it was.

    Args:
        model: It may be on the meta device, and is changed in place.
        source: A file, a folder, an index or the id of a Hugging Face repository.
        weights: The qtype, such as "qint8", to which a float checkpoint is quantized as it is read.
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
    started = time.perf_counter()
    model = module_inside(model, "load takes a torch.nn.Module")
    wanted = Wanted.of(quantization_map, weights, include, exclude, dtype, layout)
    placement = choose_placement(model, device, device_map, max_memory, offload_folder)
    hub: dict[str, Any] = {
        "revision": revision,
        "token": token,
        "cache_dir": cache_dir,
        "local_files_only": local_files_only,
    }
    tensors = StoredTensors(locate(source, subfolder, variant, **hub), mmap)
    with tensors.location.blaming_changes():
        report = load_tensors(model, tensors, wanted, placement, strict, started)
    if report.layouts:
        note_origin(unwrapped(model), origin_of(source, tensors, subfolder, hub))
    return report


def load_tensors(
    model: nn.Module,
    tensors: StoredTensors,
    wanted: Wanted,
    placement: Placement,
    strict: bool,
    started: float,
    has_adapter_files: bool = False,
) -> LoadReport:
    # Adapters are floats too, and load into a quantized model as they are.
    may_be_adapters = not strict and wanted.qtype is None and any(map(is_qmodule, model.modules()))
    if not may_be_adapters:
        require_quanto(tensors, or_floats=wanted.takes_floats)
    names = Names(model)
    is_float = wanted.takes_floats and not is_quantized(tensors) and not may_be_adapters
    source = Source(tensors, names, is_float)
    quantizations = wanted.quantizations(model, tensors, names, source)
    if not _libraries.peft.has_adapters(model):
        _libraries.peft.skip_adapter_keys(model, source, is_allowed=has_adapter_files, strict=strict)
    with requested_layout(wanted.layout):
        report = fill_model(model, source, quantizations, placement, strict, started, wanted.dtype, is_float)
    if wanted.layout is not None:
        report.layout_refusals.update(layout_refusals(weights_in({"": model}), wanted.layout))
    return report
