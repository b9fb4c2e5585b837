"""The table of layouts. A format is a layout with its parameters; docs/layouts.md gives the bytes."""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, Literal

import torch

from .._errors import LayoutError
from .native import lib

Layout = Literal["plain", "tinygemm_cpu", "tinygemm_cuda", "awq", "marlin", "marlin8"]

_CODE_DTYPES = {
    "qint8": torch.int8,
    "qfloat8_e4m3fn": torch.float8_e4m3fn,
    "qfloat8_e4m3fnuz": torch.float8_e4m3fnuz,
    "qfloat8_e5m2": torch.float8_e5m2,
}
_BITS = {"qint2": 2, "qint4": 4, **dict.fromkeys(_CODE_DTYPES, 8)}


@dataclass(frozen=True, eq=False)
class Format:
    """A layout together with its qtype and parameters. Each exists once, in FORMATS, so `is` compares them."""

    layout: Layout
    qtype: str
    multiples: tuple[int, int] = (1, 1)  # Of the output and input features.
    variant: str | None = None
    block_rows: int = 0
    pairs_halves: bool = False
    inner_k_tiles: int | None = None

    @cached_property
    def key(self) -> str:
        """The format's name in `torch.ops.qrepack` calls."""
        return "/".join(str(part) for part in (self.layout, self.qtype, self.variant, self.inner_k_tiles) if part)

    @cached_property
    def bits(self) -> int:
        return _BITS[self.qtype]

    @cached_property
    def plain(self) -> "Format":
        return PLAIN[self.qtype]

    @cached_property
    def code_dtype(self) -> torch.dtype:
        """The dtype of the plain layout's codes."""
        return _CODE_DTYPES.get(self.qtype, torch.uint8)

    @cached_property
    def is_unpacked(self) -> bool:
        """Whether the codes are an ordinary tensor of the weight's shape, as in the plain layout of 8 bits."""
        return self.bits == 8 and self.layout == "plain"

    @cached_property
    def interleaves_scales(self) -> bool:
        """Whether one tensor of (scale, mid) pairs stands for both the scales and the shifts."""
        return self.layout in ("tinygemm_cpu", "tinygemm_cuda")

    @cached_property
    def native(self) -> lib.Format:
        layout = lib.Layout.__members__[self.layout]
        codes = lib.CodeType.__members__[str(self.code_dtype).removeprefix("torch.")]
        return lib.Format(layout, self.bits, codes, self.block_rows, self.pairs_halves, self.inner_k_tiles or 0)

    def storage(self, n: int, k: int) -> tuple[tuple[int, ...], torch.dtype]:
        """The shape and dtype of the codes of an [n, k] weight."""
        if self.layout == "plain":
            return ((n * self.bits + 7) // 8, k), self.code_dtype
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

    def __reduce__(self) -> Any:
        return format_named, (self.key,)


def format_named(key: str) -> Format:
    return FORMATS[key]


PLAIN = {qtype: Format("plain", qtype) for qtype in _BITS}
TINYGEMM_CPU = {
    variant: Format("tinygemm_cpu", "qint4", (16, 2), variant, block_rows, pairs_halves)
    for variant, block_rows, pairs_halves in [
        ("avx512", 64, True),
        ("avx2", 32, True),
        ("default", 32, False),
        ("neon", 16, False),
        ("sve256", 32, False),
        ("avx512_msvc", 64, False),
    ]
}
TINYGEMM_CUDA = {tiles: Format("tinygemm_cuda", "qint4", (8, 16 * tiles), inner_k_tiles=tiles) for tiles in (2, 4, 8)}
AWQ = Format("awq", "qint4", (4, 64))
MARLIN = Format("marlin", "qint4", (64, 16))
MARLIN8 = {qtype: Format("marlin8", qtype, (64, 16)) for qtype in ("qint8", "qfloat8_e4m3fn")}

# A layout's first format is its default.
FORMATS = {
    format.key: format
    for format in (*PLAIN.values(), *TINYGEMM_CPU.values(), *TINYGEMM_CUDA.values(), AWQ, MARLIN, *MARLIN8.values())
}
LAYOUTS = tuple(dict.fromkeys(format.layout for format in FORMATS.values()))


@cache
def find_format(layout: str, qtype: str, variant: str | None, inner_k_tiles: int | None) -> Format:
    formats = [format for format in FORMATS.values() if format.layout == layout]
    if not formats:
        raise LayoutError(f"There is no layout {layout!r}. Use one of {list(LAYOUTS)}.")
    for field, value in (("qtype", qtype), ("variant", variant), ("inner_k_tiles", inner_k_tiles)):
        accepted = list(dict.fromkeys(getattr(format, field) for format in formats))
        if value is not None and value not in accepted:
            remedy = "It has none: leave the argument out" if accepted == [None] else f"It takes {accepted}"
            raise LayoutError(f"The {layout} layout does not take the {field} {value!r}. {remedy}.")
        formats = [format for format in formats if value in (None, getattr(format, field))]
    return formats[0]
