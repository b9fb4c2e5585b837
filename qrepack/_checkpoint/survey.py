"""What a checkpoint's headers, map and config say about its weights. No tensor is read."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import nn

from .._core.choice import DeviceTraits, WeightTraits, format_or_reason
from .._core.devices import CPU, describe, expected_of_nvidia
from .._errors import CheckpointError
from .._model.names import Names
from .._model.wrappers import bare_name
from .._tensor.stored import BYTE_CODES, PACKED_CODES, SCALE, StoredParts, tensor_key
from .configs import build_empty, class_named_by, has_config, read_config
from .file_names import CONFIG
from .location import Location, PathLike
from .maps import find_map, is_quantized, require_quanto
from .tensors import StoredTensors

_EASY_SHAPE = (1024, 1024)  # Every layout runs it.


@dataclass(frozen=True)
class StoredWeight:
    module: str
    qtype: str
    activations: str | None
    dtype: torch.dtype
    group_size: int | None
    zero_points: bool
    count: int
    nbytes: int
    # Grouped codes do not show the shape. A bias gives that of a Linear, and only the model is certain.
    shape: tuple[int, ...] | None
    is_certain: bool

    def layout_on(self, device: DeviceTraits) -> dict[str, str | None]:
        traits = WeightTraits(
            self.qtype, self.shape or _EASY_SHAPE, self.group_size, self.dtype, self.zero_points, bool(self.activations)
        )
        choice = format_or_reason(traits, device)
        if isinstance(choice, str):
            return {"layout": "plain", "reason": choice}
        condition = "if it is a Linear" if self.shape else "if it is a Linear whose shape, which is not stored, fits"
        return {"layout": choice.layout, "reason": None if self.is_certain else condition}


class Survey:
    def __init__(self, location: Location, quantization_map: PathLike | None) -> None:
        self.tensors = StoredTensors(location)
        require_quanto(self.tensors, or_floats=True)
        if not is_quantized(self.tensors):
            raise CheckpointError(f"{location.path} holds no quantized weights. Run `qrepack quantize` on it first.")
        self.map = find_map(self.tensors, quantization_map)
        self.entries = {bare_name(name): entry for name, entry in (self.map.quantizations if self.map else {}).items()}
        self.weight_keys = list(dict.fromkeys(tensor_key(key) for key in self.tensors if tensor_key(key) != key))

    @cached_property
    def model(self) -> nn.Module | str:
        """The empty model that the config describes, or why there is none."""
        if not has_config(self.tensors):
            return f"there is no {CONFIG}"
        config = read_config(self.tensors)
        try:
            return build_empty(class_named_by(config), self.tensors)
        except (CheckpointError, TypeError) as error:
            return str(error).partition(". ")[0]

    def weights(self) -> list[StoredWeight]:
        weights = {key: self._weight(key) for key in self.weight_keys if self._is_stored(key)}
        if any(weight.group_size for weight in weights.values()) and not isinstance(self.model, str):
            translate, parameters = (
                Names(self.model).of_keys(weights),
                dict(self.model.named_parameters(remove_duplicate=False)),
            )
            for key, weight in weights.items():
                if (parameter := parameters.get(translate(key))) is not None and parameter.numel() == weight.count:
                    group_size = weight.group_size if parameter[0].numel() != weight.group_size else None
                    weights[key] = replace(weight, shape=tuple(parameter.shape), group_size=group_size, is_certain=True)
        return list(weights.values())

    def _is_stored(self, key: str) -> bool:
        """Tell whether the weight has tensors of its own, and is not only another name of a tied one."""
        return any(key + suffix in self.tensors.headers for suffix in (PACKED_CODES, BYTE_CODES, SCALE))

    def _weight(self, key: str) -> StoredWeight:
        module, stored = key.rpartition(".")[0], StoredParts(key, self.tensors.header_of)
        if not stored.qtypes:
            raise CheckpointError(f"The tensors of {key} fit no qtype. Run `qrepack verify` on the checkpoint.")
        entry, (_, scale, *shifts) = self.entries.get(bare_name(module)), stored.parts.values()
        qtype = entry.weights if entry and entry.weights and entry.weights in stored.qtypes else stored.qtypes[0]
        (rows, *rest), bias = stored.grouped_shape, self.tensors.header_of(key.removesuffix("weight") + "bias")
        shape: tuple[int, ...] | None = stored.grouped_shape
        count, group_size, outputs = math.prod(stored.grouped_shape), None, bias and math.prod(bias.shape)
        if stored.is_packed and rest in ([32], [64], [96], [128]) and outputs != rows:
            group_size, shape = rest[0], (outputs, count // outputs) if outputs else None
        zero_points = any(not shift.dtype.is_floating_point for shift in shifts)
        nbytes = sum(map(self.tensors.size_of, stored.parts))
        activations = entry.activations if entry else None
        return StoredWeight(
            module, qtype, activations, scale.dtype, group_size, zero_points, count, nbytes, shape, not group_size
        )


def inspect(location: Location, quantization_map: PathLike | None) -> dict[str, Any]:
    survey = Survey(location, quantization_map)
    tensors, weights = survey.tensors, survey.weights()
    devices = {
        "cpu": describe(CPU),
        "cuda": expected_of_nvidia((8, 0), "12.1", "linux"),
        "other": DeviceTraits("other"),
    }
    qtypes: dict[str, dict[str, int]] = {}
    for weight in weights:
        totals = qtypes.setdefault(weight.qtype, {"layers": 0, "weights": 0, "bytes": 0})
        totals.update(
            layers=totals["layers"] + 1, weights=totals["weights"] + weight.count, bytes=totals["bytes"] + weight.nbytes
        )
    return {
        "source": str(location.folder.path / location.entry),
        "files": list(tensors.files),
        "quantization_map": survey.map and survey.map.origin,
        "bytes": tensors.nbytes,
        "unquantized_bytes": tensors.nbytes - sum(weight.nbytes for weight in weights),
        "qtypes": qtypes,
        "layers": [
            {
                "name": weight.module,
                "qtype": weight.qtype,
                "activations": weight.activations,
                "dtype": str(weight.dtype).removeprefix("torch."),
                "shape": weight.shape,
                "group_size": weight.group_size if weight.shape else None,
                "bytes": weight.nbytes,
                "layouts": {name: weight.layout_on(device) for name, device in devices.items()},
            }
            for weight in weights
        ],
    }
