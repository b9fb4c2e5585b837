"""The result of a calibration, and its file. It holds no weights, so it is applied to floats as they are read."""

import json
import math
import os
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple
from uuid import uuid4

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor
from xxhash import xxh3_64

from .._errors import CheckpointError
from .._files.sources import PathLike
from .._sizes import format_size
from .._weight.guide import Guide
from .._weight.scheme import CODE_TYPES, SCALE_DTYPES, Quantization

FINGERPRINT_VALUES = 512
_LEAST_SIMILARITY = 0.7  # Rounding, a merged adapter or fine-tuning leave over 0.9, and another model has about 0.
_NOTE = "qrepack_recipe"
_VERSION = 1
_DTYPES = {str(dtype): dtype for dtype in SCALE_DTYPES}


class LayerRecipe(NamedTuple):
    shape: tuple[int, ...]  # For a `Conv1D` or an expert, this is the shape that its weight has as a Linear's.
    quantization: Quantization | None  # None leaves the layer float.
    guide: Guide | None = None  # Tied layers have the same one.


@dataclass(frozen=True, eq=False, repr=False)
class Recipe:
    """How to quantize one model. Pass it, or the path that it was saved to, as `weights`."""

    layers: Mapping[str, LayerRecipe]
    """Each layer's scheme and statistics, by its name without wrappers."""
    bytes: int
    """The size of the quantized model's tensors, with its floats in `dtype`."""
    dtype: torch.dtype
    max_size: int | None
    method: str
    """What measured best on the samples that were held back."""
    divergence: float
    """On those samples, the KL divergence of logits, or else the mean squared error."""
    plain_divergence: float
    """The same for plain rounding, whose size is `plain_bytes`."""
    plain_bytes: int
    fingerprints: Mapping[str, Tensor]
    """The first values of a few layers, by which another model of the same shapes is told."""

    def __repr__(self) -> str:
        counts = Counter(map(_scheme_name, self.layers.values()))
        schemes = ", ".join(f"{count} in {scheme}" for scheme, count in counts.most_common())
        return (
            f"Recipe for {format_size(self.bytes)} in {str(self.dtype).removeprefix('torch.')}, with {self.method}.\n"
            f"Layers: {schemes}.\nDivergence on the samples held back: {self.divergence:.3g}, where plain rounding has "
            f"{self.plain_divergence:.3g} at {format_size(self.plain_bytes)}."
        )

    @property
    def qtypes(self) -> dict[str, str | None]:
        """The qtype of each layer that is quantized."""
        return {name: layer.quantization.weights for name, layer in self.layers.items() if layer.quantization}

    @property
    def default_dtype(self) -> torch.dtype | None:
        """The dtype for a load that names none. In a float32 checkpoint's own, the model would not fit `max_size`."""
        return self.dtype if self.max_size is not None and self.dtype.itemsize == 2 else None

    def check_values(self, values_of: Callable[[str], Tensor | None]) -> None:
        """Raise if a model's weights are not those that were calibrated. `values_of` gives a layer's, if it can."""
        similarities = {}
        for name, expected in self.fingerprints.items():
            values = values_of(name)
            if values is not None and not values.is_meta and values.shape == self.layers[name].shape:
                similarities[name] = float(torch.cosine_similarity(fingerprint_of(values), expected, dim=0))
        strangers = [name for name, similarity in similarities.items() if similarity < _LEAST_SIMILARITY]
        if 2 * len(strangers) > len(similarities):
            raise made_for_another_model(f"{strangers[0]} had other weights")

    def save(self, path: PathLike) -> None:
        """Write the recipe as one safetensors file. It replaces an older recipe, and no other file."""
        file = Path(os.path.expanduser(path))
        if file.is_dir():
            raise CheckpointError(f"{file} is a folder. Name a file, such as {file / 'recipe.safetensors'}.")
        if file.exists() and file.stat().st_size and not _is_recipe(file):
            raise CheckpointError(f"{file} exists, and is no recipe. Choose another name, or remove it first.")
        description, tensors = _stored(self)
        note = json.dumps({"version": _VERSION, "checksum": _checksum(description, tensors), "recipe": description})
        file.parent.mkdir(parents=True, exist_ok=True)
        unfinished = file.with_name(f".{uuid4().hex}.partial")
        try:
            with unfinished.open("xb") as stream:
                stream.write(save(tensors, {_NOTE: note}))
                stream.flush()
                os.fsync(stream.fileno())
            unfinished.replace(file)
        finally:
            unfinished.unlink(missing_ok=True)


def fingerprint_of(values: Tensor) -> Tensor:
    rows = math.ceil(FINGERPRINT_VALUES / values[0].numel())
    return values[:rows].detach().flatten()[:FINGERPRINT_VALUES].to("cpu", torch.float32, copy=True)


def made_for_another_model(evidence: str) -> CheckpointError:
    return CheckpointError(
        f"The recipe was made for another model: {evidence}. Call qrepack.calibrate on this model, in this class."
    )


def names_recipe(weights: object) -> bool:
    """Tell whether `weights` is a recipe or a path, rather than the name of a qtype."""
    is_path = isinstance(weights, str) and any(mark in weights for mark in "./\\")
    return is_path or isinstance(weights, Recipe | os.PathLike)


def read_recipe(path: PathLike) -> Recipe:
    file = Path(os.path.expanduser(path))
    if not file.is_file():
        raise CheckpointError(f"There is no recipe at {file}. Pass the file that `recipe.save` wrote, or a qtype.")
    try:
        with safe_open(file, "pt") as opened:
            note = (opened.metadata() or {}).get(_NOTE)
            keys = [] if note is None else opened.keys()
            tensors = {key: opened.get_tensor(key).clone() for key in keys}
        stored = None if note is None else json.loads(note)
        if stored is not None and stored["version"] == _VERSION:
            if stored["checksum"] != _checksum(stored["recipe"], tensors):
                raise ValueError("it differs from its checksum")
            return _restored(stored["recipe"], tensors)
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise CheckpointError(
            f"{file} is damaged, or no recipe ({error!s:.100}). Copy it again, or call qrepack.calibrate."
        ) from error
    if stored is None:
        raise CheckpointError(f"{file} is no recipe. `weights` takes a qtype, or the file that `recipe.save` wrote.")
    raise CheckpointError(f"{file} is a recipe of a newer version. Upgrade qrepack.")


def _is_recipe(file: Path) -> bool:
    try:
        with safe_open(file, "pt") as opened:
            return _NOTE in (opened.metadata() or {})
    except SafetensorError:
        return False


def _scheme_name(layer: LayerRecipe) -> str:
    if layer.quantization is None:
        return "floats"
    size = layer.quantization.group_size_in(layer.shape)
    return f"{layer.quantization.weights}{'' if size is None else f' groups of {size}'}"


def _checksum(description: object, tensors: Mapping[str, Tensor]) -> str:
    checksum = xxh3_64(json.dumps(description).encode())
    for key in sorted(tensors):
        checksum.update(tensors[key].flatten().view(torch.uint8).numpy().tobytes())
    return checksum.hexdigest()


def _stored(recipe: Recipe) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """A guide's tensors are stored under the first layer that has it."""
    owners: dict[Guide, str] = {}
    layers = {}
    for name, (shape, quantization, guide) in recipe.layers.items():
        layers[name] = {
            "shape": shape,
            "qtype": quantization and quantization.weights,
            "group_size": quantization and quantization.group_size,
            "guide": guide and owners.setdefault(guide, name),
        }
    tensors = {f"{name}.fingerprint": values for name, values in recipe.fingerprints.items()}
    for guide, name in owners.items():
        tensors |= {f"{name}.{field}": values for field, values in vars(guide).items() if values is not None}
    description = vars(recipe) | {"layers": layers, "dtype": str(recipe.dtype), "fingerprints": [*recipe.fingerprints]}
    return description, {key: values.contiguous() for key, values in tensors.items()}


def _restored(description: dict[str, Any], tensors: Mapping[str, Tensor]) -> Recipe:
    guides: dict[str | None, Guide | None] = {None: None}
    layers = {}
    for name, layer in description["layers"].items():
        owner = layer["guide"]
        if owner not in guides:
            guides[owner] = Guide(tensors.get(f"{owner}.importance"), tensors.get(f"{owner}.input_means"))
        if layer["qtype"] not in (None, *CODE_TYPES):
            raise ValueError(f"{name} has the qtype {layer['qtype']}")
        quantization = layer["qtype"] and Quantization(layer["qtype"], None, layer["group_size"])
        layers[name] = LayerRecipe(tuple(layer["shape"]), quantization, guides[owner])
    fingerprints = {name: tensors[f"{name}.fingerprint"] for name in description["fingerprints"]}
    dtype = _DTYPES[description["dtype"]]
    fields: dict[str, Any] = description | {"layers": layers, "dtype": dtype, "fingerprints": fingerprints}
    return Recipe(**fields)
