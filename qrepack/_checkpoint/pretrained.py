import os
import time
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from .. import _libraries
from .._core.devices import DeviceLike
from .._core.formats import Layout
from .._model.layouts import warn_of_refusals
from .._model.selection import Patterns, Weights
from .adapters import base_and_adapter
from .companions import note_origin, origin_of
from .configs import build_empty, default_dtype, one_dtype, record_source, remote_code
from .device_map import DeviceMap, MaxMemory, choose_placement
from .library_options import drop_library_options
from .load import load_tensors
from .location import PathLike, locate
from .maps import is_quantized, require_quanto
from .pipelines import load_pipeline, one_device
from .tensors import StoredTensors
from .wanted import Wanted

_DType = torch.dtype | str | None


def from_pretrained(
    model_class: type,
    source: PathLike,
    *,
    weights: Weights | Mapping[str, Weights] | None = None,
    include: Patterns | Mapping[str, Patterns] = None,
    exclude: Patterns | Mapping[str, Patterns] = None,
    dtype: _DType | Mapping[str, _DType] = None,
    torch_dtype: _DType | Mapping[str, _DType] = None,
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
    trust_remote_code: bool | None = None,
    **overrides: Any,
) -> Any:
    """Build a transformers or diffusers model from the checkpoint's config, `load` it, and return it in eval mode.

    The arguments that are not listed here are those of `load`.

    Args:
        model_class: A model class, an Auto class or a diffusers pipeline's class. For a pipeline, `weights` is a dict
            by component, and `include`, `exclude` and `dtype` may be.
        torch_dtype: The libraries' older name for `dtype`.
        trust_remote_code: Whether the Python files that come with the checkpoint may run.
        overrides: Fields of the config, arguments of the constructor, and transformers' `attn_implementation`,
            `config` and `generation_config`. For a pipeline, components to use in place of the saved ones.
    """
    hub: dict[str, Any] = {"revision": revision, "token": token, "cache_dir": cache_dir}
    hub["local_files_only"] = local_files_only
    if _libraries.diffusers_pipelines.is_pipeline_class(model_class):
        spread = {"max_memory": max_memory, "offload_folder": offload_folder, "quantization_map": quantization_map}
        settings: dict[str, Any] = {"weights": weights, "include": include, "exclude": exclude}
        return load_pipeline(
            model_class,
            source,
            partial(from_pretrained, layout=layout, strict=strict, mmap=mmap),
            device=one_device(device, device_map, spread),
            subfolder=subfolder,
            variant=variant,
            hub=hub,
            settings=settings | {"dtype": dtype, "torch_dtype": torch_dtype},
            arguments=overrides | ({} if trust_remote_code is None else {"trust_remote_code": trust_remote_code}),
        )
    if isinstance(include, Mapping) or isinstance(exclude, Mapping):
        raise TypeError("include and exclude are dicts only for a pipeline. For one model, pass a list of patterns.")
    drop_library_options(overrides, source)
    adapter = None
    if _libraries.transformers.is_model_class(model_class) and not os.path.isfile(os.path.expanduser(source)):
        source, adapter = base_and_adapter(source, subfolder or "", hub)
    wanted = Wanted.of(quantization_map, weights, include, exclude, one_dtype(dtype, torch_dtype), layout)
    tensors = StoredTensors(locate(source, subfolder, variant, **hub), mmap)
    with tensors.location.blaming_changes():
        require_quanto(tensors, or_floats=wanted.takes_floats)
        if wanted.dtype is None and not is_quantized(tensors):  # The libraries give a float model one dtype.
            wanted = replace(wanted, dtype=default_dtype(tensors))
        remote = remote_code(source, tensors, subfolder, hub) if trust_remote_code else None
        model: Any = build_empty(model_class, tensors, wanted.dtype, overrides, remote)
        placement = choose_placement(model, device, device_map, max_memory, offload_folder)
        report = load_tensors(model, tensors, wanted, placement, strict, time.perf_counter(), adapter is not None)
    note_origin(model, origin_of(source, tensors, subfolder, hub))
    if adapter is not None:
        _libraries.peft.load_adapter(model, adapter)
    if layout is not None:
        warn_of_refusals(report.layout_refusals, layout)
    record_source(model, os.fspath(source))
    return model.eval()
