"""What a checkpoint's headers, map and config say about its weights. No tensor is read."""

import math
from collections import Counter
from collections.abc import Iterable
from functools import cached_property

import torch
from torch import nn

from .._entries.forms import Changes
from .._errors import CheckpointError, abridged
from .._formats.checkpoint import Checkpoint
from .._formats.detection import format_of
from .._formats.floats import FloatFormat
from .._formats.interface import ForeignFormat, StoredWeight
from .._formats.quanto import QuantoFormat
from .._formats.quanto_maps import find_map
from .._libraries.classes import tensors_in
from .._libraries.configs import CONFIG, Json, class_named_by
from .._load.empty_models import build_empty
from .._load.state_of_checkpoint import note_activations
from .._matmul.layout_choice import packing_or_reason
from .._model.names import Names
from .._model.unfolding import unfolded_shapes
from .._runtime.devices import CPU
from .._weight.capabilities import describe, expected_of_nvidia
from .._weight.first_use import DeviceTraits
from .._weight.scheme import Scheme, WeightTraits

_EASY_SHAPE = (1024, 1024)  # Every layout runs it.


class Survey:
    """`has_config` says whether the folder's config, if there is one, describes this model."""

    def __init__(self, checkpoint: Checkpoint, *, has_config: bool = True) -> None:
        if not checkpoint.headers:
            raise CheckpointError(f"{checkpoint.location.path} holds no tensors. Download or save it again.")
        self.checkpoint = checkpoint
        self.format = format_of(checkpoint)
        self._has_config = has_config and checkpoint.has_config
        self.is_float = isinstance(self.format, FloatFormat)
        self.is_quantos = isinstance(self.format, QuantoFormat)
        self.is_foreign = isinstance(self.format, ForeignFormat)
        self.map = find_map(checkpoint) if self.is_quantos else None
        if isinstance(self.format, ForeignFormat):
            self.format.refuse_strays()

    def notes(self) -> list[str]:
        """Say how a load of another format's checkpoint will differ from it."""
        if not self.is_foreign:
            return []
        note_activations(self.format, changes := Changes())
        if kinds := sorted({w.scheme for w in self.format.stored_weights.values() if isinstance(w.scheme, str)}):
            changes.remarks.append(f"quanto cannot hold {abridged(kinds)} exactly, so a load needs `weights`.")
        return changes.notes()

    @cached_property
    def model(self) -> nn.Module | str:
        """The empty model that the config describes, or why there is none."""
        if not self._has_config:
            return f"there is no {CONFIG}"
        config = self.checkpoint.read_config()
        try:
            return build_empty(class_named_by(config), self.checkpoint)
        except (CheckpointError, TypeError) as error:
            return str(error).partition(". ")[0]

    @cached_property
    def _weights_and_layers(self) -> tuple[dict[str, StoredWeight], set[str]]:
        """The weights, without those that are only another name of a tied one, and the keys that the model confirms."""
        weights = {
            key: w for key, w in self.format.stored_weights.items() if not self.checkpoint.aliases.issuperset(w.keys)
        }
        confirmed = {key for key, weight in weights.items() if self.is_foreign or not _has_groups(weight)}
        if len(confirmed) < len(weights) and not isinstance(self.model, str):
            translate = Names(self.model).of_keys(weights)
            shapes = {key: tensor.shape for key, tensor in tensors_in(self.model).items()} | unfolded_shapes(self.model)
            for key, weight in weights.items():
                if (shape := shapes.get(translate(key))) is not None and shape.numel() == math.prod(weight.shape):
                    assert isinstance(weight.scheme, Scheme)
                    is_one_group = shape[1:].numel() == weight.scheme.group_size
                    scheme = weight.scheme._replace(group_size=None) if is_one_group else weight.scheme
                    weights[key] = weight._replace(scheme=scheme, shape=tuple(shape), is_shape_known=True)
                    confirmed.add(key)
        return weights, confirmed

    def weights(self) -> dict[str, StoredWeight]:
        return self._weights_and_layers[0]

    @cached_property
    def _imported_dtype(self) -> torch.dtype | None:
        return self.format.dtype() if self.is_foreign else None

    def layout_of(self, key: str, device: DeviceTraits) -> dict[str, str | None]:
        """Say which layout a weight would get. Grouped codes do not show whether it is a Linear's."""
        (weights, confirmed), condition = self._weights_and_layers, "if it is a Linear"
        _, scheme, shape, dtype, is_shape_known = weights[key]
        if isinstance(scheme, str):
            return {"layout": "none", "reason": "it must be quantized again"}
        dtype = self._imported_dtype or dtype
        if not is_shape_known:
            shape, condition = _EASY_SHAPE, f"{condition} whose shape, which is not stored, fits"
        if isinstance(choice := packing_or_reason(WeightTraits(scheme, shape, dtype), device), str):
            return {"layout": "plain", "reason": choice}
        return {"layout": choice.layout, "reason": None if key in confirmed else condition}


def _has_groups(weight: StoredWeight) -> bool:
    return isinstance(weight.scheme, Scheme) and weight.scheme.group_size is not None


def totals_by_dtype(checkpoint: Checkpoint, keys: Iterable[str]) -> dict[str, Counter[str]]:
    totals: dict[str, Counter[str]] = {}
    for key in keys:
        header = checkpoint.headers.get(key)
        if header is not None:
            name = str(header.dtype).removeprefix("torch.")
            totals.setdefault(name, Counter()).update(tensors=1, values=math.prod(header.shape), bytes=header.nbytes)
    return dict(sorted(totals.items(), key=lambda item: -item[1]["bytes"]))


def inspect(checkpoint: Checkpoint, *, has_config: bool = True) -> Json:
    survey = Survey(checkpoint, has_config=has_config)
    layers = []
    qtypes: dict[str, Counter[str]] = {}
    devices = {
        "cpu": describe(CPU),
        "cuda": expected_of_nvidia((8, 0), "12.1", "linux"),
        "other": DeviceTraits("other"),
    }
    for key, (keys, found, shape, dtype, is_shape_known) in survey.weights().items():
        scheme = Scheme(found) if isinstance(found, str) else found
        nbytes = sum(header.nbytes for header in map(checkpoint.header_of, keys) if header)
        qtypes.setdefault(scheme.qtype, Counter()).update(layers=1, weights=math.prod(shape), bytes=nbytes)
        layers.append(
            {
                "name": key.rpartition(".")[0],
                "qtype": scheme.qtype,
                "activations": scheme.activation_qtype,
                "dtype": str(dtype).removeprefix("torch."),
                "shape": shape if is_shape_known else None,
                "group_size": scheme.group_size if is_shape_known else None,
                "bytes": nbytes,
                "layouts": {name: survey.layout_of(key, device) for name, device in devices.items()},
            }
        )
    return {
        "source": str(checkpoint.location.folder.path / checkpoint.location.entry),
        "format": survey.format.name,
        "notes": survey.notes(),
        "files": list(checkpoint.files),
        "quantization_map": survey.map and survey.map.origin,
        "bytes": checkpoint.nbytes,
        "unquantized_bytes": checkpoint.nbytes - sum(totals["bytes"] for totals in qtypes.values()),
        "qtypes": qtypes,
        "dtypes": totals_by_dtype(checkpoint, survey.format.dense_keys),
        "layers": layers,
    }
