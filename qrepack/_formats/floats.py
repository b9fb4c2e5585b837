"""The formats without scales: plain floats, and floats that were merely cast to float8."""

import torch

from .._weight.scheme import Scheme
from .checkpoint import Checkpoint
from .interface import BYTE_QTYPES, ForeignFormat, Format, StoredWeight, foreign_mark_in, is_float8
from .lazy import Lazy, LazyTensor, LazyWeight


class FloatFormat(Format):
    name = "float"

    @staticmethod
    def claims(checkpoint: Checkpoint) -> bool:
        return foreign_mark_in(checkpoint) is None

    def weights(self) -> dict[str, StoredWeight]:
        return {}

    def read(self, key: str, stored: StoredWeight, dtype: torch.dtype) -> Lazy:
        return self.tensor(key)


class UnscaledFloat8Format(ForeignFormat):
    """Its weights are float8 codes with a scale of 1."""

    name = "unscaled float8"

    @staticmethod
    def claims(checkpoint: Checkpoint) -> bool:
        return bool(unscaled_weights(checkpoint)) and foreign_mark_in(checkpoint) is None

    def weights(self) -> dict[str, StoredWeight]:
        return unscaled_weights(self.checkpoint)

    def read(self, key: str, stored: StoredWeight, dtype: torch.dtype) -> Lazy:
        return with_scale_of_one(self.tensor(key), dtype)


def unscaled_weights(checkpoint: Checkpoint) -> dict[str, StoredWeight]:
    """Describe each float8 matrix or kernel as if it had no scale."""
    return {
        key: StoredWeight((key,), Scheme(BYTE_QTYPES[dtype]), shape, dtype)
        for key, (shape, dtype) in checkpoint.headers.items()
        if is_float8(dtype) and dtype in BYTE_QTYPES and key.endswith(".weight") and len(shape) > 1 and all(shape)
    }


def with_scale_of_one(codes: LazyTensor, dtype: torch.dtype) -> LazyWeight:
    return LazyWeight.of_bytes(BYTE_QTYPES[codes.dtype], codes, LazyTensor.full(codes.shape[:1], 1, dtype))
