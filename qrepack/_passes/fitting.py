"""Checks each entry against the slot that it is for, and says what form the slot wants."""

import math
from collections.abc import Collection, Container, Mapping, Sequence
from functools import lru_cache

import torch
from torch import nn

from .._entries.forms import Form
from .._entries.lazy import Entries, Lazy, LazyTensor, LazyWeight
from .._entries.state import State, is_deferred
from .._errors import CheckpointError
from .._files.file_contents import Header
from .._formats.quanto_keys import MISFIT_REMEDY, part_keys
from .._model.inventory import Slot
from .._weight.guide import Guide
from .._weight.parts import why_not_parts_of, with_stored_groups
from .._weight.scheme import CODE_TYPES, Scheme


def fitted(state: State, slots: Sequence[Slot]) -> Entries:
    """Fit the entries to their slots. Those of the caller's own mapping are fitted only when their turn comes."""
    entries = dict(state.entries)
    for slot in slots:
        entry = entries.get(slot.key)
        if entry is None:
            continue
        if state.kind == "quanto":
            _refuse_other_qtype(slot, entry)
        if not is_deferred(entry):
            entries[slot.key] = fitted_to(slot, entry, is_quantos=state.kind == "quanto")
    return entries


def fitted_to(slot: Slot, entry: Lazy, *, is_quantos: bool = True) -> Lazy:
    shape = tuple(slot.tensor.shape)
    if isinstance(entry, LazyTensor):
        return _fitted_tensor(slot, entry, shape)
    if is_quantos:
        assert slot.scheme is not None
        return _with_scheme(slot.key, entry, slot.scheme, shape)
    if entry.shape != shape:
        raise wrong_shape(slot.key, shape, entry.shape)
    return entry


def wrong_shape(key: str, expected: Sequence[int], found: Sequence[int]) -> CheckpointError:
    return CheckpointError(f"{key}: expected shape {list(expected)}, found {list(found)}. {MISFIT_REMEDY}")


def _fitted_tensor(slot: Slot, tensor: LazyTensor, shape: tuple[int, ...]) -> LazyTensor:
    if tensor.shape != shape:
        if (tensor.shape, shape) != ((1,), ()):  # torch allows that one.
            raise wrong_shape(slot.key, shape, tensor.shape)
        tensor = tensor.reshaped(shape)
    dtype = slot.tensor.dtype
    if tensor.dtype == dtype:
        return tensor
    if _kind(tensor.dtype) != _kind(dtype):
        raise CheckpointError(
            f"{slot.key}: expected {dtype} or another {_kind(dtype)} dtype, found {tensor.dtype}. {MISFIT_REMEDY}"
        )
    is_mask = torch.bool in (tensor.dtype, dtype)  # Masks were once saved as uint8.
    return tensor.then(lambda mask: mask.to(dtype), dtype=dtype) if is_mask else tensor


def _kind(dtype: torch.dtype) -> str:
    if dtype.is_complex:
        return "complex"
    return "floating-point" if dtype.is_floating_point else "integer"


def _refuse_other_qtype(slot: Slot, entry: Lazy) -> None:
    if not isinstance(entry, LazyWeight):
        return
    is_packed = entry.scheme.codes.is_packed
    if slot.scheme is None or slot.scheme.codes.is_packed != is_packed:
        wanted = f"a {slot.scheme.qtype} weight" if slot.scheme else "an unquantized tensor"
        found = "a qint2 or qint4 weight" if is_packed else "an 8-bit weight"
        codes = part_keys(slot.key, entry.scheme.qtype)[0]
        raise CheckpointError(
            f"{slot.key}: expected {wanted}, as the quantization map says, found {found} ({codes}). {MISFIT_REMEDY}"
        )


def _with_scheme(key: str, weight: LazyWeight, scheme: Scheme, shape: tuple[int, ...]) -> LazyWeight:
    headers = tuple(part.header for part in weight.parts)
    found = _scheme_of_parts(scheme, shape, headers)
    if found is None:
        parts = dict(zip(part_keys(key, scheme.qtype), headers, strict=True))
        raise CheckpointError(f"{why_not_parts_of(scheme, shape, parts)}. {MISFIT_REMEDY}")
    return LazyWeight(found, shape, weight.parts)


@lru_cache(maxsize=256)  # A model has few kinds of layer.
def _scheme_of_parts(scheme: Scheme, shape: tuple[int, ...], headers: tuple[Header, ...]) -> Scheme | None:
    """Complete a layer's scheme from its parts, or return None if they do not fit it."""
    scheme = with_stored_groups(scheme, shape, headers[1])
    if why_not_parts_of(scheme, shape, {str(number): header for number, header in enumerate(headers)}):
        return None
    return scheme._replace(has_zero_points=not headers[-1].dtype.is_floating_point)


def in_shape(key: str, weight: LazyWeight, shape: tuple[int, ...]) -> LazyWeight:
    """Fit a weight of quanto's to a shape alone, for a layer that the model does not have."""
    is_packed = weight.scheme.codes.is_packed
    headers = tuple(part.header for part in weight.parts)
    for qtype in reversed(CODE_TYPES):
        scheme = _scheme_of_parts(Scheme(qtype), shape, headers)
        if scheme is not None and scheme.codes.is_packed == is_packed:
            return LazyWeight(scheme, shape, weight.parts)
    raise CheckpointError(f"{key}: expected a quantized weight of shape {list(shape)}. {MISFIT_REMEDY}")


def with_lost_dimensions(entries: Entries, slots: Sequence[Slot]) -> Entries:
    """Undo what GGUF does to shapes. It drops leading ones, and its writers merge the first of over four dimensions."""
    result = dict(entries)
    for slot in slots:
        entry = entries.get(slot.key)
        shape = tuple(slot.tensor.shape)
        if isinstance(entry, LazyTensor) and 0 < len(entry.shape) < len(shape):
            merged = len(shape) - len(entry.shape) + 1
            if entry.shape == (math.prod(shape[:merged]), *shape[merged:]):
                result[slot.key] = entry.reshaped(shape)
    return result


def forms_for(
    state: State,
    slots: Sequence[Slot],
    frozen_layers: Container[nn.Module],
    dtype: torch.dtype | None,
    float32_keys: Collection[str],
    guides: Mapping[nn.Module, Guide],
) -> dict[str, Form]:
    """Say what becomes of the entries that may change. The weights of `frozen_layers` get their layer's scheme."""
    forms = {}
    for slot in slots:
        entry = state.entries.get(slot.key)
        scheme = slot.scheme if slot.module in frozen_layers else None
        if entry is None or (scheme is None and dtype is None):
            continue
        if scheme is None and isinstance(entry, LazyWeight) and state.kind == "quanto":
            scheme = entry.scheme
        guide = None if scheme is None else guides.get(slot.module)
        if dtype is None or not (entry.dtype.is_floating_point and slot.tensor.is_floating_point()):
            forms[slot.key] = Form(scheme, entry.dtype, guide)
        else:
            forms[slot.key] = Form(scheme, torch.float32 if slot.key in float32_keys else dtype, guide)
    return forms
