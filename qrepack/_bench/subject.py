"""A checkpoint to be timed, and a stand-in model with its shapes, so that no model class is needed."""

import math
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
from torch import nn

from .._checkpoint.location import Location, PathLike
from .._checkpoint.survey import StoredWeight, Survey
from .._checkpoint.weight_files import Header
from .._errors import CheckpointError
from .._model.qmodules import group_size_for
from .._model.selection import Weights
from .._tensor.stored import ACTIVATION_SCALES, tensor_key


class Layer(NamedTuple):
    shape: tuple[int, ...]
    has_bias: bool
    qtype: str = "qint4"
    dtype: torch.dtype = torch.bfloat16


@dataclass(frozen=True)
class Subject:
    name: str
    entry: Path  # The weights file or the index.
    files: list[Path]
    nbytes: int
    layers: dict[str, Layer]
    tensors: dict[str, Header]  # Whatever is not part of a quantized layer.
    guessed_shapes: int = 0
    floats: "Subject | None" = None  # The float checkpoint that this one was quantized from.

    def quantization_map(self) -> dict[str, dict[str, str]]:
        return {name: {"weights": layer.qtype, "activations": "none"} for name, layer in self.layers.items()}

    def qtypes(self) -> set[str]:
        return {layer.qtype for layer in self.layers.values()}

    def weights(self) -> Weights:
        """Returns the qtype that a float checkpoint is to get."""
        (qtype,) = self.qtypes()
        return cast(Weights, qtype)

    def skeleton(self) -> nn.Module:
        return stand_in(self.layers, self.tensors)


def stand_in(layers: dict[str, Layer], tensors: dict[str, Header]) -> nn.Module:
    """Builds a model with these layers and tensors, on the meta device and with nothing that requires grad."""
    root = nn.Module()

    def parent_of(name: str) -> tuple[Any, str]:
        module: Any = root
        parts = name.split(".")
        for part, following in pairwise(parts):
            if part not in module._modules:
                module._modules[part] = nn.ModuleList() if following.isdigit() else nn.Module()
            module = module._modules[part]
        return module, parts[-1]

    for name, ((outputs, inputs, *kernel), has_bias, _, dtype) in layers.items():
        parent, last = parent_of(name)
        kind: Any = partial(nn.Conv2d, kernel_size=(kernel[0], kernel[1])) if kernel else nn.Linear
        parent._modules[last] = kind(inputs, outputs, bias=has_bias, device="meta", dtype=dtype)
    for key, header in tensors.items():
        parent, last = parent_of(key)
        parent._parameters[last] = nn.Parameter(torch.empty(header.shape, dtype=header.dtype, device="meta"), False)
    return root.requires_grad_(False)


def from_checkpoint(location: Location, quantization_map: PathLike | None = None) -> Subject:
    survey = Survey(location, quantization_map)
    headers, weights = survey.tensors.headers, survey.weights()
    if not weights:
        raise CheckpointError(f"{location.path} has no frozen weight to time. Apply quanto's `freeze`, then save.")
    layers = {
        w.module: Layer(w.shape or _likely_shape(w), f"{w.module}.bias" in headers, w.qtype, w.dtype) for w in weights
    }
    own = {f"{name}.{part}" for name in layers for part in ("weight", "bias", *ACTIVATION_SCALES)}
    others = {key: header for key, header in headers.items() if tensor_key(key) not in own}
    files = [file.path for file in survey.tensors.files.values()]
    entry, guessed = location.folder.path / location.entry, sum(weight.shape is None for weight in weights)
    return Subject(str(entry), entry, files, survey.tensors.nbytes, layers, others, guessed)


def _likely_shape(weight: StoredWeight) -> tuple[int, int]:
    """Guesses a grouped layer's shape: of those that are stored alike, the squarest that a kernel takes."""
    assert weight.group_size is not None
    rows, size = weight.count // weight.group_size, weight.group_size
    divisors = {d for low in range(1, math.isqrt(rows) + 1) if rows % low == 0 for d in (low, rows // low)}
    shapes = [(rows // count, size * count) for count in divisors if count == 1 or group_size_for(size * count) == size]
    return min(shapes, key=lambda shape: (shape[0] % 16 != 0, max(shape), shape))
