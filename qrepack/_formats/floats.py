"""The format of a checkpoint without quantized weights, and the marks of the formats that qrepack does not read."""

import re
from collections.abc import Collection

from torch import Tensor

from .._weight.weight import Weight
from .checkpoint import Checkpoint
from .interface import Format, StoredWeight

_FOREIGN_KEYS = {
    "GPTQ or AWQ": re.compile(r"\.(qweight|qzeros|g_idx)$"),
    "bitsandbytes": re.compile(r"\.(absmax|SCB|quant_state\.bitsandbytes__\w+)$"),
    "compressed-tensors": re.compile(r"\.weight_packed$"),
    "scaled float8 or int8": re.compile(r"\.(weight_scale(_inv)?|scale_weight)$"),
}


def foreign_mark_in(keys: Collection[str]) -> tuple[str, str] | None:
    """Return the name of another library's format and a key that shows it, if there is such a key."""
    marks = ((name, key) for name, pattern in _FOREIGN_KEYS.items() for key in filter(pattern.search, keys))
    return next(marks, None)


class FloatFormat(Format):
    name = "float"

    @staticmethod
    def claims(checkpoint: Checkpoint) -> bool:
        return foreign_mark_in(checkpoint) is None

    def weights(self) -> dict[str, StoredWeight]:
        return {}

    def read(self, key: str, stored: StoredWeight) -> Tensor:
        values: Tensor = self.checkpoint[key]
        return values

    @staticmethod
    def write(key: str, weight: Weight) -> dict[str, Tensor]:
        return {key: weight.dequantize()}
