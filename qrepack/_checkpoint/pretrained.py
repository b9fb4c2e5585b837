import os
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from .. import _libraries
from .._core.devices import DeviceLike
from .._model.selection import Patterns, Weights
from .configs import build_empty, default_dtype
from .device_map import DeviceMap, MaxMemory, choose_placement
from .load import load_tensors
from .location import PathLike, locate
from .maps import is_quantos, require_quanto
from .tensors import StoredTensors
from .wanted import Wanted


def from_pretrained(
    model_class: type,
    source: PathLike,
    *,
    weights: Weights | None = None,
    include: Patterns = None,
    exclude: Patterns = None,
    dtype: torch.dtype | str | None = None,
    device: DeviceLike | None = None,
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
) -> Any:
    """Build a transformers or diffusers model from the checkpoint's config, `load` it, and return it in eval mode.

    Args:
        model_class: A model class or an Auto class. The other arguments are those of `load`.
    """
    wanted = Wanted.of(quantization_map, weights, include, exclude, dtype)
    tensors = StoredTensors(locate(source, subfolder, variant, revision, token, cache_dir, local_files_only), mmap)
    with tensors.location.blaming_changes():
        require_quanto(tensors, or_floats=wanted.takes_floats)
        if wanted.dtype is None and not is_quantos(tensors):  # The libraries give a float model one dtype.
            wanted = replace(wanted, dtype=default_dtype(tensors))
        model: Any = build_empty(model_class, tensors, wanted.dtype)
        placement = choose_placement(model, device, device_map, max_memory, offload_folder)
        load_tensors(model, tensors, wanted, placement, strict, time.perf_counter())
    _libraries.transformers.record_source(model, os.fspath(source))
    return model.eval()
