"""quanto's format: the state dict of a frozen model, with a quantization map beside it or inside the file."""

import math
from collections.abc import Collection

import torch
from torch import Tensor

from .._errors import CheckpointError
from .._files.file_names import map_names
from .._libraries.wrappers import bare_name
from .._weight.scheme import Quantization, Scheme
from .._weight.weight import Weight
from .checkpoint import Checkpoint
from .interface import Format, StoredWeight, foreign_mark_in
from .lazy import LazyWeight
from .quanto_keys import (
    ACTIVATION_SCALES,
    StoredParts,
    frozen_weights_in,
    is_part,
    part_keys,
    quantized_modules_in,
    scale_key,
)
from .quanto_maps import bare_entries, derive_map, find_map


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
        has_groups = stored.is_packed and shape[1:] in ((32,), (64,), (96,), (128,)) and outputs != shape[0]
        activations = entry.activations if entry else None
        scheme = Scheme(qtype, shape[1] if has_groups else None, activations, stored.has_zero_points)
        if has_groups and outputs:
            shape = outputs, math.prod(shape) // outputs
        dtype = stored.parts[scale_key(key)].dtype
        return StoredWeight(tuple(stored.parts), scheme, shape, dtype, bool(outputs) or not has_groups)

    def read(self, key: str, stored: StoredWeight, dtype: torch.dtype) -> LazyWeight:
        assert isinstance(stored.scheme, Scheme)
        return LazyWeight(stored.scheme, stored.shape, tuple(map(self.tensor, stored.keys)))

    def other_keys(self) -> set[str]:
        """List the activation scales, which entries have no place for."""
        modules = quantized_modules_in(self.checkpoint)
        return {f"{name}.{scale}" for name in modules for scale in ACTIVATION_SCALES}

    def why_not_weights_alone(self) -> str | None:
        frozen = {bare_name(key) for key in frozen_weights_in(self.checkpoint)}
        if (found := find_map(self.checkpoint)) is None:  # This raises if the tensors leave any doubt.
            derive_map(self.checkpoint, {key: key for key in self.checkpoint}, {})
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


def has_quanto_keys(keys: Collection[str], has_map: bool) -> bool:
    """Tell from its keys whether a checkpoint is quanto's."""
    if any(map(is_part, keys)):
        return True
    # Other formats have activation scales too, but no map, and a scale for the weight beside them.
    has_scales = any(f"{name}.input_scale" in keys for name in quantized_modules_in(keys))
    return has_scales and (has_map or foreign_mark_in(keys) is None)
