from collections import Counter
from dataclasses import dataclass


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

    def __repr__(self) -> str:
        layouts = ", ".join(f"{count} {layout}" for layout, count in Counter(self.layouts.values()).items())
        return (
            f"LoadReport({self.bytes / 1e6:,.1f} MB in {self.seconds:.3f} s; quantized weights: {layouts or 'none'}; "
            f"{len(self.missing_keys)} missing and {len(self.unexpected_keys)} unexpected keys)"
        )
