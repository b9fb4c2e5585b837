import time
from collections.abc import Mapping
from typing import Any

from torch import nn

from .._core.devices import DeviceLike
from .._model.move import module_inside
from .._model.names import Names
from .._model.placement import Placement
from .._model.qmodules import is_qmodule
from .._model.report import LoadReport
from .._model.requantize import fill_model
from .._model.source import Source
from .device_map import DeviceMap, MaxMemory, choose_placement
from .location import PathLike, locate
from .maps import derive_map, find_map, require_quanto
from .tensors import StoredTensors


def load(
    model: nn.Module,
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
) -> LoadReport:
    """Load a quanto checkpoint from a file, a folder, an index or the Hugging Face hub into `model`.

    It is `requantize`, tensor by tensor. The quantization map is found beside the weights, or derived from them. Any
    error leaves the model as it was.
    """
    started = time.perf_counter()
    model = module_inside(model, "load takes a torch.nn.Module")
    placement = choose_placement(model, device, device_map, max_memory, offload_folder)
    tensors = StoredTensors(locate(source, subfolder, variant, revision, token, cache_dir))
    return load_tensors(model, tensors, quantization_map, placement, strict, started)


def load_tensors(
    model: nn.Module,
    tensors: StoredTensors,
    quantization_map: Mapping[str, Any] | PathLike | None,
    placement: Placement,
    strict: bool,
    started: float,
) -> LoadReport:
    if strict or not any(map(is_qmodule, model.modules())):
        require_quanto(tensors)
    names = Names(model)
    source = Source(tensors, names)
    if found := find_map(tensors, quantization_map):
        quantizations = names.of_map(found.quantizations)
    else:
        quantizations = derive_map(tensors, source.origins, dict(model.named_modules(remove_duplicate=False)))
    return fill_model(model, source, quantizations, placement, strict, started)
