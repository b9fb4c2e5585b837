"""A checkpoint to be timed, and a stand-in model with its shapes, so that no model class is needed."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from torch import nn

from .._errors import CheckpointError
from .._files.file_contents import Header
from .._files.sources import Location, PathLike
from .._formats.checkpoint import Checkpoint
from .._inspect.survey import Survey
from .._weight.scheme import Weights, group_size_for
from .stand_in import Layer, stand_in


@dataclass(frozen=True)
class Subject:
    name: str
    entry: Path  # The weights file or the index.
    files: list[Path]
    nbytes: int
    layers: dict[str, Layer]
    tensors: dict[str, Header]  # These include all that is not part of a quantized layer.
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


def from_checkpoint(location: Location, quantization_map: PathLike | None = None) -> Subject:
    checkpoint = Checkpoint(location, given_map=quantization_map)
    if (survey := Survey(checkpoint)).is_foreign:
        raise CheckpointError(f"{location.path} is not in quanto's format. Run `qrepack convert` on it first.")
    headers, weights = checkpoint.headers, survey.weights()
    if not weights:
        raise CheckpointError(f"{location.path} has no frozen weight to time. Apply quanto's `freeze`, then save.")
    layers = {
        key[:-7]: Layer(
            w.shape if w.is_shape_known else _likely_shape(*w.shape),
            f"{key[:-6]}bias" in headers,
            w.scheme if isinstance(w.scheme, str) else w.scheme.qtype,
            w.dtype,
        )
        for key, w in weights.items()
    }
    files = [file.path for file in checkpoint.files.values()]
    entry, guessed = location.folder.path / location.entry, sum(not w.is_shape_known for w in weights.values())
    return Subject(str(entry), entry, files, checkpoint.nbytes, layers, headers, guessed)


def _likely_shape(rows: int, size: int) -> tuple[int, int]:
    """Guesses a grouped layer's shape: of those that are stored alike, the squarest that a kernel takes."""
    divisors = {d for low in range(1, math.isqrt(rows) + 1) if rows % low == 0 for d in (low, rows // low)}
    shapes = [(rows // count, size * count) for count in divisors if count == 1 or group_size_for(size * count) == size]
    return min(shapes, key=lambda shape: (shape[0] % 16 != 0, max(shape), shape))
