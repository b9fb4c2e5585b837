"""The table of layouts. A packing is a layout with its parameters; docs/layouts.md gives the bytes."""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import Literal

import torch

from .._errors import LayoutError
from .._runtime.native import lib
from .scheme import CODE_TYPES, CodeType, WeightTraits

_HALF_DTYPES = (torch.bfloat16, torch.float16)

Layout = Literal["plain", "tinygemm_cpu", "tinygemm_cuda", "awq", "marlin", "marlin8"]


@dataclass(frozen=True, eq=False)
class Packing:
    """A layout together with its qtype and parameters. Each exists once, in PACKINGS, so `is` compares them."""

    layout: Layout
    qtype: str
    multiples: tuple[int, int] = (1, 1)  # The numbers of output and input features must be multiples of these.
    variant: str | None = None
    block_rows: int = 0
    pairs_halves: bool = False
    inner_k_tiles: int | None = None

    @cached_property
    def key(self) -> str:
        """The packing's name in `torch.ops.qrepack` calls."""
        return "/".join(str(part) for part in (self.layout, self.qtype, self.variant, self.inner_k_tiles) if part)

    @cached_property
    def codes(self) -> CodeType:
        return CODE_TYPES[self.qtype]

    @cached_property
    def bits(self) -> int:
        return self.codes.bits

    @cached_property
    def plain(self) -> "Packing":
        return PLAIN[self.qtype]

    @cached_property
    def is_unpacked(self) -> bool:
        """Whether the codes are an ordinary tensor of the weight's shape, as in the plain layout of 8 bits."""
        return not self.codes.is_packed and self.layout == "plain"

    @cached_property
    def interleaves_scales(self) -> bool:
        """Whether one tensor holds pairs of a scale and a mid, which is the value of code 8 and replaces the shift."""
        return self.layout in ("tinygemm_cpu", "tinygemm_cuda")

    @cached_property
    def native(self) -> lib.Packing:
        layout = lib.Layout.__members__[self.layout]
        codes = lib.CodeType.__members__[str(self.codes.dtype).removeprefix("torch.")]
        return lib.Packing(layout, self.bits, codes, self.block_rows, self.pairs_halves, self.inner_k_tiles or 0)

    def storage(self, n: int, k: int) -> tuple[tuple[int, ...], torch.dtype]:
        """The shape and dtype of the codes of an [n, k] weight."""
        if self.layout == "plain":
            return ((n * self.bits + 7) // 8, k), self.codes.dtype
        if self.layout == "tinygemm_cpu":
            return (n, k // 2), torch.uint8
        if self.inner_k_tiles:
            return (n // 8, k // (16 * self.inner_k_tiles), 32, self.inner_k_tiles // 2), torch.int32
        if self.layout == "awq":
            return (n // 4, k), torch.int16
        return (k // 16, n * self.bits // 2), torch.int32

    def scale_shape(self, n: int, groups: int) -> tuple[int, ...]:
        if self.layout == "plain":
            return n * groups, 1
        return (groups, n, 2) if self.interleaves_scales else (groups, n)

    def __reduce__(self) -> tuple[object, ...]:
        return packing_named, (self.key,)


def packing_named(key: str) -> Packing:
    return PACKINGS[key]


PLAIN = {qtype: Packing("plain", qtype) for qtype in CODE_TYPES}
TINYGEMM_CPU = {
    variant: Packing("tinygemm_cpu", "qint4", (16, 2), variant, block_rows, pairs_halves)
    for variant, block_rows, pairs_halves in [
        ("avx512", 64, True),
        ("avx2", 32, True),
        ("default", 32, False),
        ("neon", 16, False),
        ("sve256", 32, False),
        ("avx512_msvc", 64, False),
    ]
}
TINYGEMM_CUDA = {tiles: Packing("tinygemm_cuda", "qint4", (8, 16 * tiles), inner_k_tiles=tiles) for tiles in (2, 4, 8)}
AWQ = Packing("awq", "qint4", (4, 64))
MARLIN = Packing("marlin", "qint4", (64, 16))
MARLIN8 = {qtype: Packing("marlin8", qtype, (64, 16)) for qtype in ("qint8", "qfloat8_e4m3fn")}

# The first packing of each layout is the one that `find_packing` gives when no parameter is named.
PACKINGS = {
    packing.key: packing
    for packing in (*PLAIN.values(), *TINYGEMM_CPU.values(), *TINYGEMM_CUDA.values(), AWQ, MARLIN, *MARLIN8.values())
}
LAYOUTS = tuple(dict.fromkeys(packing.layout for packing in PACKINGS.values()))


@cache
def find_packing(layout: str, qtype: str, variant: str | None, inner_k_tiles: int | None) -> Packing:
    packings = [packing for packing in PACKINGS.values() if packing.layout == layout]
    if not packings:
        raise LayoutError(f"There is no layout {layout!r}. Use one of {list(LAYOUTS)}.")
    for field, value in (("qtype", qtype), ("variant", variant), ("inner_k_tiles", inner_k_tiles)):
        accepted = list(dict.fromkeys(getattr(packing, field) for packing in packings))
        if value is not None and value not in accepted:
            remedy = "It has none: leave the argument out" if accepted == [None] else f"It takes {accepted}"
            raise LayoutError(f"The {layout} layout does not take the {field} {value!r}. {remedy}.")
        packings = [packing for packing in packings if value in (None, getattr(packing, field))]
    return packings[0]


def why_not_held(packing: Packing, weight: WeightTraits) -> str | None:
    """Name the rule that keeps a weight out of a packing, with the offending value, or return None."""
    if packing.layout == "plain":
        return None
    if len(weight.shape) != 2:
        return f"it holds matrices, and the weight's shape is {list(weight.shape)}"
    if weight.dtype not in _HALF_DTYPES:
        return f"it holds bfloat16 or float16 scales, and the weight's are {weight.dtype}"
    return why_not_multiples(weight, *packing.multiples)


def why_not_multiples(weight: WeightTraits, outputs: int, inputs: int) -> str | None:
    for count, multiple, side in zip(weight.shape, (outputs, inputs), ("output", "input"), strict=True):
        if count % multiple:
            return f"it needs a multiple of {multiple} {side} features, and the weight has {count}"
    return None
