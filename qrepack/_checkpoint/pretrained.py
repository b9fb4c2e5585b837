import os
import time
from collections.abc import Mapping
from typing import Any

from .._core.devices import DeviceLike
from .._model.wrappers import is_instance_of
from .device_map import DeviceMap, MaxMemory, choose_placement
from .libraries import build_empty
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
    subfolder: str | None = None,
    variant: str | None = None,
    revision: str | None = None,
    token: str | bool | None = None,
    cache_dir: PathLike | None = None,
) -> Any:
    """Build a transformers or diffusers model from the checkpoint's config, `load` it, and return it in eval mode."""
    tensors = StoredTensors(locate(source, subfolder, variant, revision, token, cache_dir))
    require_quanto(tensors)
    model: Any = build_empty(model_class, tensors)
    placement = choose_placement(model, device, device_map, max_memory, offload_folder)
    load_tensors(model, tensors, quantization_map, placement, strict, time.perf_counter())
    if is_instance_of(model, "transformers", "PreTrainedModel"):  # PEFT records it as an adapter's base.
        model.name_or_path = model.config.name_or_path = os.fspath(source)
    return model.eval()
