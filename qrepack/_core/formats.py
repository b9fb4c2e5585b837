"""The table of layouts. A format is a layout with its parameters; docs/layouts.md gives the bytes."""

from dataclasses import dataclass
from functools import cached_property

import torch

from .._errors import LayoutError
from .native import lib


@dataclass(frozen=True)
class Format:
    layout: str
    bits: int
    variant: str | None = None
    block_rows: int = 0
    pairs_halves: bool = False

    @cached_property
    def key(self) -> str:
        """The format's name in `torch.ops.qrepack` calls."""
        return f"{self.layout}/{self.variant or self.bits}"

    @cached_property
    def native(self) -> lib.Format:
        return lib.Format(lib.Layout.__members__[self.layout], self.bits, self.block_rows, self.pairs_halves)

    def storage(self, n: int, k: int) -> tuple[tuple[int, ...], torch.dtype]:
        """The shape and dtype of the codes of an [n, k] weight."""
        if self.layout == "plain":
            return ((n * self.bits + 7) // 8, k), torch.uint8
        return (n, k // 2), torch.uint8

    @property
    def interleaves_scales(self) -> bool:
        """Whether one tensor of (scale, mid) pairs stands for both the scales and the shifts."""
        return self.layout.startswith("tinygemm")

    def scale_shape(self, n: int, groups: int) -> tuple[int, ...]:
        return (groups, n, 2) if self.interleaves_scales else (n * groups, 1)


PLAIN = {bits: Format("plain", bits) for bits in (2, 4, 8)}

TINYGEMM_CPU = {
    variant: Format("tinygemm_cpu", 4, variant, block_rows, pairs_halves)
    for variant, block_rows, pairs_halves in [
        ("avx512", 64, True),
        ("avx2", 32, True),
        ("default", 32, False),
        ("neon", 16, False),
        ("sve256", 32, False),
        ("avx512_msvc", 64, False),
    ]
}

FORMATS = {format.key: format for format in (*PLAIN.values(), *TINYGEMM_CPU.values())}
LAYOUTS = tuple(dict.fromkeys(format.layout for format in FORMATS.values()))


def find_variant(layout: str, variant: str) -> Format:
    variants = {format.variant: format for format in FORMATS.values() if format.layout == layout and format.variant}
    if variant not in variants:
        accepted = f"Use one of {list(variants)}" if variants else "It has none: leave the argument out"
        raise LayoutError(f"The {layout} layout has no variant {variant!r}. {accepted}.")
    return variants[variant]
