import os
import time
from collections.abc import Mapping
from typing import Any

from .. import _libraries
from .._core.devices import DeviceLike
from .configs import build_empty
from .device_map import DeviceMap, MaxMemory, choose_placement
from .load import load_tensors
from .location import PathLike, locate
from .maps import require_quanto
from .tensors import StoredTensors


def from_pretrained(
    model_class: type,
    source: PathLike,
    *,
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
    tensors = StoredTensors(locate(source, subfolder, variant, revision, token, cache_dir, local_files_only), mmap)
    with tensors.location.blaming_changes():
        require_quanto(tensors)
        model: Any = build_empty(model_class, tensors)
        placement = choose_placement(model, device, device_map, max_memory, offload_folder)
        load_tensors(model, tensors, quantization_map, placement, strict, time.perf_counter())
    _libraries.transformers.record_source(model, os.fspath(source))
    return model.eval()
