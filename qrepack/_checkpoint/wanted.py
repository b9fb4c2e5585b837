"""What the caller of a load wants quantized and cast, set against what the checkpoint holds."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from .._errors import CheckpointError, warn
from .._model.conversion import checked_dtype
from .._model.inventory import modules_in
from .._model.names import Names
from .._model.qmodules import Quantization
from .._model.selection import Patterns, chosen_layers, qtype_named
from .._model.source import Source
from .location import PathLike
from .maps import Quantizations, derive_map, find_map, is_quantized
from .tensors import StoredTensors


@dataclass(frozen=True)
class Wanted:
    """The arguments of `load` that say how the model is quantized, once they are checked."""

    quantization_map: Mapping[str, Any] | PathLike | None = None
    qtype: str | None = None
    include: Patterns = None
    exclude: Patterns = None
    dtype: torch.dtype | None = None
    layout: str | None = None

    @classmethod
    def of(
        cls,
        quantization_map: Mapping[str, Any] | PathLike | None,
        weights: object,
        include: Patterns,
        exclude: Patterns,
        dtype: object,
        layout: str | None = None,
    ) -> "Wanted":
        if weights is None and (include is not None or exclude is not None):
            raise CheckpointError(
                "include and exclude choose the layers for `weights`. Pass that too, such as 'qint8'."
            )
        if weights is not None and quantization_map is not None:
            raise CheckpointError("Both weights and a quantization_map say what to quantize. Pass one of them.")
        qtype = None if weights is None else qtype_named(weights)
        return cls(quantization_map, qtype, include, exclude, checked_dtype(dtype), layout)

    @property
    def takes_floats(self) -> bool:
        return self.qtype is not None or self.quantization_map is not None

    def quantizations(self, model: nn.Module, tensors: StoredTensors, names: Names, source: Source) -> Quantizations:
        """Return the map for the load, under the model's names."""
        asked = None
        if self.qtype is not None:
            asked = dict.fromkeys(chosen_layers(model, self.include, self.exclude), Quantization(self.qtype, None))
            if not is_quantized(tensors):
                return asked
        if found := find_map(tensors, self.quantization_map):
            stored = names.of_map(found.quantizations)
        else:
            stored = derive_map(tensors, source.origins, modules_in(model))
        if asked is not None:
            self._check_agreement(asked, stored, modules_in(model), tensors)
        elif not is_quantized(tensors) and any(entry.activations for entry in stored.values()):
            warn("A float checkpoint has no scales for the map's activations. Calibrate the model before you use it.")
        return stored

    def _check_agreement(
        self, asked: Quantizations, stored: Quantizations, modules: dict[str, nn.Module], tensors: StoredTensors
    ) -> None:
        """Refuse a checkpoint that is quantized otherwise. Without patterns, it decides which layers stay float."""
        found = {modules.get(name): entry.weights for name, entry in stored.items() if entry.weights}
        wanted: dict[nn.Module | None, str | None] = {modules[name]: entry.weights for name, entry in asked.items()}
        if found and self.include is None and self.exclude is None:
            wanted = dict.fromkeys(found, self.qtype)
        for name, module in modules.items():
            if found.get(module) != wanted.get(module):
                raise CheckpointError(
                    f"{tensors.location.path} is quantized already, and holds {name} as "
                    f"{found.get(module) or 'floats'}, not as {wanted.get(module) or 'floats'}. Leave out weights, "
                    "include and exclude to load it as it is, or name the float checkpoint."
                )
