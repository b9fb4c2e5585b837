"""Says how a weight is quantized, as data: the type of its codes, its groups, and the kind of its offsets."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch

SCALE_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
GROUP_SIZES = (32, 64, 128)  # Users may ask for these.
STORED_GROUP_SIZES = (128, 96, 64, 32)  # A checkpoint may have these. quanto takes the first that divides a row.


class CodeType(NamedTuple):
    """What all weights of one qtype have in common."""

    bits: int
    dtype: torch.dtype  # This is the dtype of the tensor that holds the codes in the plain layout.
    is_packed: bool = False  # Whether several codes share a byte.
    has_groups: bool = False  # Whether a row may have several scales.
    has_offsets: bool = False  # Whether each scale comes with a shift or a zero-point.


CODE_TYPES = {
    "qint2": CodeType(2, torch.uint8, is_packed=True, has_groups=True, has_offsets=True),
    "qint4": CodeType(4, torch.uint8, is_packed=True, has_groups=True, has_offsets=True),
    "qint8": CodeType(8, torch.int8),
    "qfloat8_e4m3fn": CodeType(8, torch.float8_e4m3fn),
    "qfloat8_e4m3fnuz": CodeType(8, torch.float8_e4m3fnuz),
    "qfloat8_e5m2": CodeType(8, torch.float8_e5m2),
}
# This gives the full name for each name that a user or a map may use.
QTYPE_NAMES = {name: name for name in CODE_TYPES} | {"qfloat8": "qfloat8_e4m3fn"}
Weights = Literal["qint2", "qint4", "qint8", "qfloat8", "qfloat8_e4m3fn", "qfloat8_e4m3fnuz", "qfloat8_e5m2"]


class Scheme(NamedTuple):
    """How one weight is quantized, whatever its layout."""

    qtype: str
    group_size: int | None = None  # None means that each row is one group.
    activation_qtype: str | None = None
    has_zero_points: bool = False  # If this is False, any offsets are float shifts.

    @property
    def codes(self) -> CodeType:
        return CODE_TYPES[self.qtype]

    def admits(self, other: "Scheme") -> bool:
        """Tell whether a layer with this scheme can run a weight with the other. Groups and offsets may differ."""
        return (self.qtype, self.activation_qtype) == (other.qtype, other.activation_qtype)


class WeightTraits(NamedTuple):
    """All that the choice of a layout or a kernel needs to know of a weight."""

    scheme: Scheme
    shape: tuple[int, ...]
    dtype: torch.dtype


class Quantization(NamedTuple):
    """One entry of a quantization map: the qtypes of a layer's weight and of its activations."""

    weights: str | None
    activations: str | None
    group_size: int | None = None  # This is what `group_size_for` is asked for. None stands for quanto's choice.

    @staticmethod
    def of(scheme: Scheme, shape: Sequence[int], activations: str | None = None) -> "Quantization":
        """Return the entry that gives a weight of this shape this scheme. It leaves quanto's groups unnamed."""
        columns = math.prod(shape[1:])
        size = scheme.group_size or columns
        is_quantos = not scheme.codes.has_groups or size == (group_size_for(columns) or columns)
        return Quantization(scheme.qtype, activations, None if is_quantos else size)

    def group_size_in(self, shape: Sequence[int]) -> int | None:
        """Return the size of the groups that a weight of this shape gets, or None for one group in each row."""
        if self.weights is None or not CODE_TYPES[self.weights].has_groups:
            return None
        return group_size_for(math.prod(shape[1:]), self.group_size)


def group_size_for(in_features: int, asked: int | None = None) -> int | None:
    """Choose the group size, by default as quanto's layers do. None means that each row is one group.

    Rows that the `asked` size does not divide get the next smaller one that does.
    """
    if asked is None:
        return next((size for size in STORED_GROUP_SIZES if in_features > 128 and in_features % size == 0), None)
    if in_features <= asked:
        return None
    sizes = (size for size in STORED_GROUP_SIZES if size == asked or (size < asked and size in GROUP_SIZES))
    return next((size for size in sizes if in_features % size == 0), None)
