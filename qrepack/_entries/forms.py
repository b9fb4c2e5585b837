"""The one pass that changes values: it casts, quantizes and dequantizes entries, and records how much that did."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from .._errors import CheckpointError, abridged, warn
from .._files.file_contents import Header
from .._weight.guide import Guide
from .._weight.quantizing import quantized
from .._weight.scheme import Scheme
from .guided import GuidedWeight
from .lazy import Entries, Lazy, LazyTensor, LazyWeight, is_finite, is_quantized_entry, together

_CHUNK = 1 << 16  # The wide temporaries of a chunk stay in the cache.
_COARSE = 2**-7  # Rounding to bfloat16 stays below it. Only a scale that is too small for float16 moves further.
_RUINED = 2**-4  # A scale that moves further than this adds more error than float8 codes have.


class Form(NamedTuple):
    """What an entry is to become."""

    scheme: Scheme | None  # None stands for floats.
    dtype: torch.dtype
    guide: Guide | None = None


def relative_error(found: Tensor, wanted: Tensor) -> float:
    """Return the norm of the difference over that of `wanted`, widening only a few values at a time."""
    error = total = 0.0
    for ours, theirs in zip(found.flatten().split(_CHUNK), wanted.flatten().split(_CHUNK), strict=True):
        wide = theirs.float()
        difference = wide - ours
        error += float(difference.dot(difference))
        total += float(wide.dot(wide))
    return math.sqrt(error / total) if total else 0.0


@dataclass
class Changes:
    """How the result differs from its source. It is complete only once the values have been read."""

    measures_floats: bool = False  # Whether quantizing floats has its error measured too, which takes time.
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
                f"Quantizing {len(self.errors)} layers added an error to each. The largest relative error is "
                f"{self.errors[worst]:.2%}, in {worst}."
            )
        return notes


def in_forms(entries: Entries, forms: Mapping[str, Form], changes: Changes) -> Entries:
    """Give entries their forms. Codes that have the wanted scheme are kept, and tied entries of one form stay tied."""
    made: dict[tuple[Lazy, Form], Lazy] = {}
    guided: dict[Lazy, GuidedWeight] = {}
    result = dict(entries)
    for key, form in forms.items():
        entry = entries[key]
        if (entry, form) not in made and _is_guided(entry, form):
            made[entry, form], maker = _guided(key, entry, form, changes)
            guided[made[entry, form]] = maker
        elif (entry, form) not in made:
            made[entry, form] = _in_form(key, entry, form, changes)
        result[key] = made[entry, form]
    return result | _corrected_biases(result, forms, guided)


def _is_guided(entry: Lazy, form: Form) -> bool:
    if form.guide is None or form.scheme is None:
        return False
    is_kept = isinstance(entry, LazyWeight) and _holds(entry.scheme, form.scheme)
    return not is_kept and (form.guide.fits(form.scheme, entry.shape) or form.guide.input_means is not None)


def _guided(key: str, entry: Lazy, form: Form, changes: Changes) -> tuple[LazyWeight, GuidedWeight]:
    scheme, dtype, guide = form
    assert scheme is not None
    assert guide is not None
    floats = entry.values(dtype)
    maker = GuidedWeight(key.removesuffix(".weight"), floats, scheme, guide)

    def make() -> list[Tensor]:
        if not changes.measures_floats and not is_quantized_entry(entry):
            return maker.read().tensors()
        values = floats.read()
        weight = maker.of_values(values)
        changes.errors[key] = relative_error(weight.dequantize(), values)
        return weight.tensors()

    parts = tuple(together(make, part_headers(scheme, entry.shape, dtype)))
    return LazyWeight(scheme, entry.shape, parts, is_fitted=guide.fits(scheme, entry.shape)), maker


def _corrected_biases(entries: Entries, forms: Mapping[str, Form], guided: Mapping[Lazy, GuidedWeight]) -> Entries:
    """A layer that has two names gets one bias under both."""
    made: dict[Lazy, LazyTensor] = {}
    biases: Entries = {}
    for key, (_, _, guide) in forms.items() if guided else ():
        weight = entries[key]
        bias_key = key.removesuffix("weight") + "bias"
        if weight in guided and guide is not None and guide.input_means is not None and bias_key in entries:
            biases[bias_key] = made.setdefault(weight, guided[weight].corrected(entries[bias_key].values()))
    return biases


def _in_form(key: str, entry: Lazy, form: Form, changes: Changes) -> Lazy:
    if form.scheme is None:
        if is_quantized_entry(entry):
            changes.widened.append(key)
        return entry.values(form.dtype)
    if isinstance(entry, LazyWeight) and _holds(entry.scheme, form.scheme):
        return _with_scales_in(key, entry, form.dtype, changes)
    return _quantized(key, entry, form.scheme, form.dtype, changes)


def _holds(stored: Scheme, wanted: Scheme) -> bool:
    """Zero-points serve wherever shifts do."""
    is_alike = (stored.qtype, stored.group_size) == (wanted.qtype, wanted.group_size)
    return is_alike and (stored.has_zero_points or not wanted.has_zero_points)


def _quantized(key: str, entry: Lazy, scheme: Scheme, dtype: torch.dtype, changes: Changes) -> LazyWeight:
    floats = entry.values(dtype)
    is_measured = changes.measures_floats or is_quantized_entry(entry)

    def make() -> list[Tensor]:
        values = floats.read()
        name = key.removesuffix(".weight")
        weight = quantized(values, scheme.qtype, scheme.group_size, zero_points=scheme.has_zero_points, name=name)
        if is_measured:
            changes.errors[key] = relative_error(weight.dequantize(), values)
        return weight.tensors()

    parts = tuple(together(make, part_headers(scheme, entry.shape, dtype)))
    return LazyWeight(scheme, entry.shape, parts, None if is_measured or scheme.has_zero_points else floats)


def part_headers(scheme: Scheme, shape: tuple[int, ...], dtype: torch.dtype) -> list[Header]:
    """Foresee the tensors of a plain weight that is quantized from floats."""
    codes = scheme.codes
    rows, *rest = shape if scheme.group_size is None else (math.prod(shape) // scheme.group_size, scheme.group_size)
    side = (rows, *[1] * len(rest))
    if rows == 1:  # quanto gives a lone row one scale for each column, or a single number.
        side = (*[1] * len(rest), rest[-1]) if codes.has_groups else ()
    headers = [Header(((rows * codes.bits + 7) // 8, *rest), codes.dtype), Header(side, dtype)]
    if codes.has_offsets:
        headers.append(Header(side, torch.uint8 if scheme.has_zero_points else dtype))
    return headers


def _with_scales_in(key: str, weight: LazyWeight, dtype: torch.dtype, changes: Changes) -> LazyWeight:
    if weight.dtype == dtype:
        return weight
    codes = weight.scheme.codes
    limits = torch.finfo(codes.dtype) if codes.dtype.is_floating_point else torch.iinfo(codes.dtype)
    largest_code = min(limits.max, 2**codes.bits - 1) if codes.is_packed else limits.max

    def cast(side: LazyTensor, factor: float) -> LazyTensor:
        if not side.dtype.is_floating_point:
            return side
        return side.then(lambda stored: _cast_scales(key, stored, dtype, factor, changes), dtype=dtype)

    data, scale, *shifts = weight.parts
    parts = data, cast(scale, largest_code), *(cast(shift, 1) for shift in shifts)
    return LazyWeight(weight.scheme, weight.shape, parts)


def _cast_scales(key: str, stored: Tensor, dtype: torch.dtype, largest_code: float, changes: Changes) -> Tensor:
    found = stored.to(dtype)
    if stored.is_meta or not stored.numel() or not is_finite(stored):  # The weight's reader refuses the last kind.
        return found
    largest = float(stored.abs().amax())
    if largest * largest_code > torch.finfo(dtype).max:
        raise CheckpointError(f"The values of {key} are not finite as {dtype}. Pass a wider dtype, such as bfloat16.")
    moved = float((found - stored).abs().amax()) / largest if largest else 0.0
    if moved > _RUINED:
        raise CheckpointError(
            f"The scales of {key} are too small for {dtype}, which would change the weight by {moved:.0%}. Pass "
            "dtype='bfloat16' or 'float32'."
        )
    if moved > _COARSE and max(changes.roundings.values(), default=0) <= _COARSE:
        warn(f"The scales of {key} are too small for {dtype}, and lose precision. Use bfloat16 or float32.")
    if moved:
        changes.roundings[key] = max(moved, changes.roundings.get(key, 0))
    return found
