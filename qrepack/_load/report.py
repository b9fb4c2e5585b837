"""`LoadReport`."""

from collections import Counter
from dataclasses import dataclass, field

from .._model.selection import FloatTensor


@dataclass(frozen=True, repr=False)
class LoadReport:
    """What a load did."""

    missing_keys: list[str]
    """Keys that the model needs and the checkpoint lacks. A key that a tied tensor stands in for is not missing."""
    unexpected_keys: list[str]
    """Keys of the checkpoint that the model has no place for."""
    missing_modules: list[str]
    """Entries of the quantization map that name no quantizable module."""
    layouts: dict[str, str]
    """The layout of each frozen weight that was loaded, by its module's name."""
    bytes: int
    """The size of the checkpoint's tensors that were loaded."""
    seconds: float
    layout_refusals: dict[str, str] = field(default_factory=dict)
    """For each weight that could not get the `layout` that was asked for, the reason, by its module's name."""
    notes: list[str] = field(default_factory=list)
    """How the model differs from another format's file, such as by scales that were rounded to its dtype."""
    largest_added_error: float | None = None
    """If weights were quantized again, the largest error that this added to one of them, relative to its norm."""
    quantized_share: float = 0.0
    """The share of the model's parameters that is quantized, by the bytes that they would take as floats."""
    largest_floats: list[FloatTensor] = field(default_factory=list)
    """The five largest parameters that stayed float, each with its `key`, its `bytes` and the `reason`."""
    written_bytes: int = 0
    """For a conversion, the size of the weights files that it wrote."""

    def __repr__(self) -> str:
        layouts = ", ".join(f"{count} {layout}" for layout, count in Counter(self.layouts.values()).items())
        return (
            f"LoadReport({self.bytes / 1e6:,.1f} MB in {self.seconds:.3f} s; quantized weights: {layouts or 'none'}; "
            f"{self.quantized_share:.1%} of the parameters' bytes; "
            f"{len(self.missing_keys)} missing and {len(self.unexpected_keys)} unexpected keys)"
        ) + "".join(f"\n{note}" for note in (*self.notes, *self.largest_floats[:3]))
