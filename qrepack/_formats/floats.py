"""The formats without scales: plain floats, and floats that were merely cast to float8."""

import re
from collections.abc import Container

import torch
from torch import Tensor

from .._entries.lazy import Entries, Lazy, LazyTensor, LazyWeight
from .._entries.state import State, stored_state
from .._weight.scheme import Scheme
from .checkpoint import Checkpoint
from .interface import BYTE_QTYPES, ForeignFormat, Format, StoredWeight, foreign_mark_in, is_float8
from .writer import Export, without_adapters

# Scaling stretches the codes to the end of their range, which the true values of a layer never come near.
# The end is 448, or 240 for AMD's float8, and some writers keep a margin.
_SCALED_CODE = 224
# Among some thousands of scaled codes, one is at least this large even if the scale was chosen for an outlier.
_SUSPICIOUS_CODE = 4
_SAMPLE_BYTES = 8192
_EMBEDDING = re.compile(r"(^|\.)(shared|w[tp]e|relative_attention_bias|\w*embed(?!der)\w*|\w*emb)\.weight$")


class FloatFormat(Format):
    name = "float"

    @staticmethod
    def claims(checkpoint: Checkpoint) -> bool:
        return foreign_mark_in(checkpoint) is None

    def weights(self) -> dict[str, StoredWeight]:
        return {}

    def read(self, key: str, stored: StoredWeight, dtype: torch.dtype) -> Lazy:
        return self.tensor(key)

    def state(self, dtype: torch.dtype) -> State:
        return stored_state(self.checkpoint)

    @classmethod
    def entries_for(cls, export: Export) -> Entries:
        return without_adapters(export)


class UnscaledFloat8Format(ForeignFormat):
    """Its weights are float8 codes with a scale of 1."""

    name = "unscaled float8"

    @staticmethod
    def claims(checkpoint: Checkpoint) -> bool:
        return bool(unscaled_weights(checkpoint)) and foreign_mark_in(checkpoint) is None

    def weights(self) -> dict[str, StoredWeight]:
        found = unscaled_weights(self.checkpoint)
        layers = [key for key in found if not is_likely_embedding(key, self.checkpoint)]
        if layers and all(_has_scaled_codes(self.tensor(key)) for key in layers):
            raise self.inconsistent("its weights hold scaled codes, and have no scales")
        for key in found:
            refuse_lost_scale(self, key)
        return found

    def read(self, key: str, stored: StoredWeight, dtype: torch.dtype) -> Lazy:
        return with_scale_of_one(self.tensor(key), dtype)


def unscaled_weights(checkpoint: Checkpoint) -> dict[str, StoredWeight]:
    """Describe each float8 matrix or kernel as if it had no scale."""
    return {
        key: StoredWeight((key,), Scheme(BYTE_QTYPES[dtype]), shape, dtype)
        for key, (shape, dtype) in checkpoint.headers.items()
        if is_float8(dtype) and dtype in BYTE_QTYPES and key.endswith(".weight") and len(shape) > 1 and all(shape)
    }


def is_likely_embedding(key: str, keys: Container[str]) -> bool:
    return bool(_EMBEDDING.search(key)) and f"{key.removesuffix('weight')}bias" not in keys


def refuse_lost_scale(format: Format, key: str) -> None:
    """Refuse float8 that has lost its scale. An embedding cannot be judged, since T5's true values are as large."""
    if not is_likely_embedding(key, format.checkpoint) and _has_scaled_codes(format.tensor(key)):
        raise format.inconsistent(f"{key} holds scaled codes, and has no scale")


def _has_scaled_codes(codes: LazyTensor) -> bool:
    """Three samples clear nearly every sound weight, so that a load does not read its file twice."""
    read = codes.byte_reader()
    length = min(_SAMPLE_BYTES, codes.nbytes)
    starts = (0, (codes.nbytes - length) // 2, codes.nbytes - length)
    sample = torch.cat([read(start, start + length) for start in starts])
    if _largest_magnitude(sample, codes.dtype) < _SUSPICIOUS_CODE:
        return False
    return _largest_magnitude(codes.read(), codes.dtype) >= _SCALED_CODE


def _largest_magnitude(codes: Tensor, dtype: torch.dtype) -> float:
    """Without their sign bits, the bytes of float8 have the order of their values."""
    magnitudes = codes.view(torch.uint8).bitwise_and_(0x7F)
    return float(magnitudes.max().view(dtype))


def with_scale_of_one(codes: LazyTensor, dtype: torch.dtype) -> LazyWeight:
    return LazyWeight.of_bytes(BYTE_QTYPES[codes.dtype], codes, LazyTensor.full(codes.shape[:1], 1, dtype))
