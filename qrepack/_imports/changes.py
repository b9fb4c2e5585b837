"""The steps of an import or a conversion that change values, and the record of how much they did."""

import math
from dataclasses import dataclass, field, replace
from functools import lru_cache

import torch
from torch import Tensor

from .._errors import CheckpointError, abridged, warn
from .._files.file_contents import Header
from .._formats.lazy import Lazy, LazyWeight, together
from .._runtime.devices import META
from .._weight.quantizing import quantized
from .._weight.scheme import CODE_TYPES, Scheme, group_size_for

_CHUNK = 1 << 20
_COARSE = 2**-7  # Rounding to bfloat16 stays below it. Only a scale that is too small for float16 moves further.


def relative_error(found: Tensor, wanted: Tensor) -> float:
    """Return the norm of the difference over that of `wanted`, widening only a few values at a time."""
    error = total = 0.0
    for ours, theirs in zip(found.flatten().split(_CHUNK), wanted.flatten().split(_CHUNK), strict=True):
        wide = theirs.float()
        error, total = error + float((wide - ours).norm()) ** 2, total + float(wide.norm()) ** 2
    return float((error / total) ** 0.5) if total else 0.0


@dataclass
class Changes:
    """It is complete only once the values have been read."""

    remarks: list[str] = field(default_factory=list)
    widened: list[str] = field(default_factory=list)  # These keys were quantized, and become floats.
    errors: dict[str, float] = field(default_factory=dict)  # These are the errors of quantizing, by key.
    roundings: dict[str, float] = field(default_factory=dict)  # This is how far the scales moved, by key.

    @property
    def largest_error(self) -> float | None:
        return max(self.errors.values(), default=None)

    def notes(self) -> list[str]:
        notes = list(self.remarks)
        if self.widened:
            notes.append(f"These are quantized in the source, and now floats: {abridged(self.widened)}.")
        if self.roundings:
            notes.append(
                f"The scales of {len(self.roundings)} layers were rounded to the model's dtype, by up to "
                f"{max(self.roundings.values()):.2%}. In float32 they stay as they are."
            )
        if self.errors:
            worst = max(self.errors, key=self.errors.__getitem__)
            notes.append(
                f"Quantizing {len(self.errors)} layers added an error of up to {self.errors[worst]:.2%}, in {worst}."
            )
        return notes

    def with_scales_in(self, key: str, weight: LazyWeight, dtype: torch.dtype) -> LazyWeight:
        def cast(stored: Tensor) -> Tensor:
            found, largest = stored.to(dtype), float(stored.abs().amax())
            if not math.isfinite(moved := float((found - stored).abs().amax())):
                raise CheckpointError(
                    f"The scales of {key} are not finite as {dtype}. Pass a wider dtype, or download the file again."
                )
            if moved > _COARSE * largest and max(self.roundings.values(), default=0) <= _COARSE:
                warn(f"The scales of {key} are too small for {dtype}, and lose precision. Use bfloat16 or float32.")
            if moved:
                self.roundings[key] = max(moved / largest, self.roundings.get(key, 0))
            return found

        if weight.dtype == dtype:
            return weight
        data, *sides = weight.parts
        return replace(
            weight, parts=(data, *(s.then(cast, dtype=dtype) if s.dtype.is_floating_point else s for s in sides))
        )

    def quantized(self, key: str, value: Lazy, qtype: str, dtype: torch.dtype, zero_points: bool = False) -> LazyWeight:
        """Describe a value that is decoded, and quantized as quanto's layers would, when its first part is read."""
        codes = CODE_TYPES[qtype]
        size = group_size_for(math.prod(value.shape[1:])) if codes.has_groups else None
        if zero_points and size == 96:  # These codes are meant for vLLM, whose kernels have no such groups.
            size = math.gcd(math.prod(value.shape[1:]), 64)
        scheme, values = Scheme(qtype, size, None, zero_points and codes.has_offsets), value.values(dtype)

        def make() -> list[Tensor]:
            weight = quantized(found := values.read(), qtype, size, scheme.has_zero_points, name=key)
            self.errors[key] = relative_error(weight.dequantize(), found)
            return weight.tensors()

        return LazyWeight(scheme, value.shape, tuple(together(make, _headers(scheme, value.shape, dtype))))


@lru_cache(maxsize=256)
def _headers(scheme: Scheme, shape: tuple[int, ...], dtype: torch.dtype) -> list[Header]:
    outline = torch.empty(shape, dtype=dtype, device=META)
    weight = quantized(outline, scheme.qtype, scheme.group_size, scheme.has_zero_points)
    return [Header(tuple(part.shape), part.dtype) for part in weight.tensors()]
