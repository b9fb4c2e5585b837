"""The formats without scales: plain floats, and floats that were merely cast to float8."""

import math
import re
from collections.abc import Container

import torch

from .._weight.scheme import Scheme
from .checkpoint import Checkpoint
from .interface import BYTE_QTYPES, ForeignFormat, Format, StoredWeight, foreign_mark_in, is_float8
from .lazy import Lazy, LazyTensor, LazyWeight

# Scaling stretches the codes to the end of their range, which the true values of a layer never come near.
_SCALED_CODE = 128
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


class UnscaledFloat8Format(ForeignFormat):
    """Its weights are float8 codes with a scale of 1."""

    name = "unscaled float8"

    @staticmethod
    def claims(checkpoint: Checkpoint) -> bool:
        return bool(unscaled_weights(checkpoint)) and foreign_mark_in(checkpoint) is None

    def weights(self) -> dict[str, StoredWeight]:
        found = unscaled_weights(self.checkpoint)
        # One weight with true values clears the file, so a sound file costs the reading of its smallest.
        keys = [key for key in found if not is_likely_embedding(key, self.checkpoint)]
        keys.sort(key=lambda key: math.prod(found[key].shape))
        if keys and all(has_scaled_codes(self.tensor(key)) for key in keys):
            raise self.inconsistent("its weights hold scaled codes, and have no scales")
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


def has_scaled_codes(codes: LazyTensor) -> bool:
    """Tell a layer that has lost its scale. It does not hold for embeddings, since T5's true values are as large."""
    return bool(codes.read().to(torch.bfloat16).abs().amax() >= _SCALED_CODE)


def with_scale_of_one(codes: LazyTensor, dtype: torch.dtype) -> LazyWeight:
    return LazyWeight.of_bytes(BYTE_QTYPES[codes.dtype], codes, LazyTensor.full(codes.shape[:1], 1, dtype))
