"""How a frozen weight appears in a state dict or a file: its keys, and the shapes and dtypes behind them."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from .._core.choice import WeightTraits
from .._core.formats import PLAIN
from .._core.weight import Weight
from .._errors import CheckpointError

PACKED_CODES, BYTE_CODES, SCALE, SHIFT = "._data._data", "._data", "._scale", "._shift"
ACTIVATION_SCALES = ("input_scale", "output_scale")
SCALE_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


class Part(Protocol):
    """One of a weight's tensors, or its header in a file."""

    @property
    def shape(self) -> Sequence[int]: ...

    @property
    def dtype(self) -> torch.dtype: ...


def part_keys(key: str, bits: int) -> tuple[str, ...]:
    """Name the tensors that stand for the weight `key`, in the order of `Weight.tensors()`."""
    return tuple(key + suffix for suffix in ((BYTE_CODES, SCALE) if bits == 8 else (PACKED_CODES, SCALE, SHIFT)))


def tensor_key(key: str) -> str:
    """Return the key of the parameter that a stored tensor is, or is a part of."""
    head, weight, part = key.rpartition("weight._")
    return head + "weight" if weight and "._" + part in (PACKED_CODES, BYTE_CODES, SCALE, SHIFT) else key


def _misfit(qtype: str, grouped: Sequence[int], parts: Mapping[str, Part]) -> tuple[Part, str] | None:
    """Find the first part that does not suit codes of the shape `grouped`, which has a row for each scale."""
    format, (rows, *rest), scale = PLAIN[qtype], grouped, list(parts.values())[1]
    scale_shapes = [(rows, *[1] * len(rest))]
    if rows == 1:  # quanto has no axis to keep here, and reduces over others.
        scale_shapes.append(() if format.bits == 8 else (*[1] * len(rest), grouped[-1]))
    expected = [
        ([((rows * format.bits + 7) // 8, *rest)], [format.storage(0, 0)[1]]),
        (scale_shapes, list(SCALE_DTYPES)),
        ([tuple(scale.shape)], [scale.dtype, torch.uint8]),
    ]
    for (name, part), (shapes, dtypes) in zip(parts.items(), expected, strict=False):
        if part.shape not in shapes or part.dtype not in dtypes:
            return part, f"{name}: expected shape {list(shapes[0])} and dtype {' or '.join(map(str, dtypes))}"
    return None


class StoredParts:
    """What the headers alone say of the weight `key`."""

    def __init__(self, key: str, header_of: Callable[[str], Part | None]) -> None:
        self.is_packed = header_of(key + BYTE_CODES) is None
        found = {name: header_of(name) for name in part_keys(key, 4 if self.is_packed else 8)}
        self.parts = {name: part for name, part in found.items() if part is not None}
        self.absent = [name for name in found if name not in self.parts]
        self.grouped_shape: tuple[int, ...] = ()
        self.qtypes: list[str] = []  # Those that the parts fit. A few rows of packed codes fit two.
        if not self.absent:
            codes, scale, *_ = self.parts.values()
            self.grouped_shape = (*(scale if self.is_packed else codes).shape[:1], *codes.shape[1:])
        if self.grouped_shape and all(self.grouped_shape):
            candidates = [qtype for qtype in reversed(PLAIN) if (PLAIN[qtype].bits < 8) == self.is_packed]
            self.qtypes = [qtype for qtype in candidates if not _misfit(qtype, self.grouped_shape, self.parts)]


@dataclass(frozen=True)
class WeightSpec:
    """What a quantized module expects of its weight."""

    qtype: str
    group_size: int | None
    activation_qtype: str | None

    @classmethod
    def of(cls, weight: Weight) -> "WeightSpec":
        return cls(weight.qtype, weight.group_size, weight.activation_qtype)

    def keys(self, key: str) -> tuple[str, ...]:
        return part_keys(key, PLAIN[self.qtype].bits)

    def traits(self, shape: torch.Size, dtype: torch.dtype, zero_points: bool = False) -> WeightTraits:
        return WeightTraits(self.qtype, shape, self.group_size, dtype, zero_points, self.activation_qtype is not None)

    def assemble(self, key: str, tensors: Mapping[str, Tensor], skeleton: Tensor) -> Weight:
        """Build a plain weight over the checkpoint's own tensors, once they are found to fit the skeleton."""
        shape, parts = skeleton.shape, {name: tensors[name] for name in self.keys(key)}
        grouped = shape if self.group_size is None else (math.prod(shape) // self.group_size, self.group_size)
        if misfit := _misfit(self.qtype, grouped, parts):
            (part, expectation), groups = misfit, f" in groups of {self.group_size}" if self.group_size else ""
            raise CheckpointError(
                f"{expectation} for a {self.qtype} weight of shape {list(shape)}{groups}, found shape "
                f"{list(part.shape)} and dtype {part.dtype}. Use the model configuration and the quantization map that "
                "the checkpoint was saved with."
            )
        data, scale, *shifts = parts.values()
        shift, format = next(iter(shifts), None), PLAIN[self.qtype]
        return Weight(data, scale, shift, shape, self.group_size, format, skeleton.stride(), self.activation_qtype)
