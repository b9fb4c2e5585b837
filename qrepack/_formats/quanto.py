"""quanto's format: the state dict of a frozen model, with a quantization map beside it or inside the file."""

import math
from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor

from .._entries.lazy import Entries, LazyTensor, LazyWeight, together
from .._entries.state import State, stored_state, stored_tensors
from .._errors import CheckpointError
from .._files.file_names import map_names
from .._libraries.wrappers import bare_name
from .._weight.scheme import SCALE_DTYPES, STORED_GROUP_SIZES, Quantization, Scheme
from .._weight.weight import Weight
from .checkpoint import Checkpoint
from .interface import Format, StoredWeight, foreign_mark_in
from .quanto_keys import (
    ACTIVATION_SCALES,
    StoredParts,
    frozen_weights_in,
    is_part,
    part_keys,
    quantized_modules_in,
    scale_key,
)
from .quanto_maps import Quantizations, bare_entries, derive_map, find_map


class QuantoFormat(Format):
    name = "quanto"

    @staticmethod
    def claims(checkpoint: Checkpoint) -> bool:
        return has_quanto_keys(checkpoint, bool(map_names(checkpoint.location.folder.files, checkpoint.location.entry)))

    def weights(self) -> dict[str, StoredWeight]:
        keys, entries = frozen_weights_in(self.checkpoint), bare_entries(find_map(self.checkpoint))
        return {key: self._describe(key, entries.get(bare_name(key.rpartition(".")[0]))) for key in keys}

    def _describe(self, key: str, entry: Quantization | None) -> StoredWeight:
        stored, bias = StoredParts(key, self.checkpoint.header_of), self.checkpoint.header_of(key[:-6] + "bias")
        if not stored.qtypes:
            raise CheckpointError(f"The tensors of {key} fit no qtype. Run `qrepack verify` on the checkpoint.")
        qtype = entry.weights if entry and entry.weights and entry.weights in stored.qtypes else stored.qtypes[0]
        shape, outputs = stored.grouped_shape, bias and math.prod(bias.shape)
        is_group_wide = len(shape) == 2 and shape[1] in STORED_GROUP_SIZES
        has_groups = stored.is_packed and is_group_wide and outputs != shape[0]
        activations = entry.activations if entry else None
        scheme = Scheme(qtype, shape[1] if has_groups else None, activations, stored.has_zero_points)
        if has_groups and outputs:
            shape = outputs, math.prod(shape) // outputs
        dtype = stored.parts[scale_key(key)].dtype
        return StoredWeight(tuple(stored.parts), scheme, shape, dtype, bool(outputs) or not has_groups)

    def read(self, key: str, stored: StoredWeight, dtype: torch.dtype) -> LazyWeight:
        assert isinstance(stored.scheme, Scheme)
        return LazyWeight(stored.scheme, stored.shape, tuple(map(self.tensor, stored.keys)))

    def state(self, dtype: torch.dtype) -> State:
        found = find_map(self.checkpoint)
        return as_quantos(stored_state(self.checkpoint), None if found is None else found.quantizations)

    def stored_dtype(self) -> torch.dtype | None:
        """Find the dtype of the quantized modules. Other tensors may have been kept in float32."""
        for ending in (scale_key("weight"), ACTIVATION_SCALES):
            headers = (header for key, header in self.checkpoint.headers.items() if key.endswith(ending))
            dtypes = Counter(header.dtype for header in headers if header.dtype in SCALE_DTYPES)
            if dtypes:
                return dtypes.most_common(1)[0][0]
        return None

    def dtype(self, default: torch.dtype = torch.bfloat16) -> torch.dtype:
        """The config is not asked, because a load keeps the dtype of each scale."""
        return self.stored_dtype() or default

    def other_keys(self) -> set[str]:
        """List the activation scales, which entries have no place for."""
        modules = quantized_modules_in(self.checkpoint)
        return {f"{name}.{scale}" for name in modules for scale in ACTIVATION_SCALES}

    def why_not_weights_alone(self) -> str | None:
        frozen = {bare_name(key) for key in frozen_weights_in(self.checkpoint)}
        if (found := find_map(self.checkpoint)) is None:  # This raises if the tensors leave any doubt.
            derive_map(spelled(stored_tensors(self.checkpoint)), {}, self.checkpoint.location.path)
        for name, entry in bare_entries(found).items():
            if entry.activations:
                return f"{name} quantizes its activations"
            if entry.weights and f"{name}.weight" not in frozen and f"{name}.weight" in self.checkpoint:
                header = self.checkpoint.header_of(f"{name}.weight")
                if header is not None and len(header.shape) > 1:
                    return f"{name} is not frozen"
        return None

    @staticmethod
    def write(key: str, weight: Weight) -> dict[str, Tensor]:
        return dict(zip(part_keys(key, weight.qtype), weight.tensors(), strict=True))

    @classmethod
    def spelled(cls, key: str, weight: LazyWeight) -> dict[str, LazyTensor]:
        parts = together(lambda: weight.read().tensors(), [part.header for part in weight.parts])
        return dict(zip(part_keys(key, weight.scheme.qtype), parts, strict=True))


def with_weights(tensors: Entries) -> Entries:
    """Put the parts of each weight together, by their keys alone. Those of an incomplete weight stay as they are.

    Only the model can tell such a weight's shape and its exact qtype, so its scheme says just whether it is packed.
    """
    weights = {}
    for key in frozen_weights_in(tensors):
        for qtype in ("qint8", "qint4"):
            parts = [tensors.get(name) for name in part_keys(key, qtype)]
            if key not in tensors and all(parts):
                weights[key] = LazyWeight(Scheme(qtype), (), tuple(cast(list[LazyTensor], parts)))
                break
    owners = {name: key for key, weight in weights.items() for name in part_keys(key, weight.scheme.qtype)}
    return {owners.get(key, key): weights[owners[key]] if key in owners else tensors[key] for key in tensors}


def spelled(entries: Entries) -> dict[str, LazyTensor]:
    """Undo `with_weights`."""
    tensors: dict[str, LazyTensor] = {}
    for key, entry in entries.items():
        if isinstance(entry, LazyWeight):
            tensors.update(zip(part_keys(key, entry.scheme.qtype), entry.parts, strict=True))
        else:
            tensors[key] = entry
    return tensors


def as_quantos(state: State, quantizations: Quantizations | None) -> State:
    """Read a state of single tensors as the state dict of a quantized model."""
    return replace(state, entries=with_weights(state.entries), kind="quanto", quantizations=quantizations)


def quanto_state(entries: Entries) -> State:
    """Add what a quantized model has beside its weights: the map, and scales of 1 for its activations."""
    layers = {key.rpartition(".")[0]: entry for key, entry in entries.items() if isinstance(entry, LazyWeight)}
    result = dict(entries)
    for name, weight in layers.items():
        result |= unit_scales(name, weight.dtype)
    quantizations = {name: Quantization.of(weight.scheme, weight.shape) for name, weight in layers.items()}
    return State(result, "quanto" if layers else "float", quantizations)


def unit_scales(layer: str, dtype: torch.dtype) -> Entries:
    """Describe the activation scales that quanto gives a new layer."""
    return {f"{layer}.{name}": LazyTensor.full((), 1, dtype) for name in ACTIVATION_SCALES}


def has_quanto_keys(keys: Collection[str], has_map: bool) -> bool:
    """Tell from its keys whether a checkpoint is quanto's."""
    if any(map(is_part, keys)):
        return True
    # Other formats have activation scales too, but no map, and a scale for the weight beside them.
    has_scales = any(f"{name}.input_scale" in keys for name in quantized_modules_in(keys))
    return has_scales and (has_map or foreign_mark_in(keys) is None)
