"""Foresees what a load does with each stored tensor, so that it is read into the right memory."""

from collections.abc import Iterator

import torch

from .._core.choice import wanted_format
from .._core.devices import CPU, describe
from .._tensor.stored import SCALE, SHIFT
from .conversion import Conversion
from .inventory import Slot
from .plans import GroupPlan, Placement
from .source import Source, Use


def uses_of(
    plans: list[GroupPlan], placement: Placement, source: Source, conversion: Conversion
) -> Iterator[tuple[str, Use]]:
    """List the keys in the order in which they are taken. See Note [Reading a checkpoint]."""
    for plan in plans:
        for slot, keys in plan.stored.items():
            use = _use_of(slot, placement.device_of(slot.key), source)
            if use == "keep" and conversion.changes_anything:
                dtype = source.dtype_of(slot.key) or source.dtype_of(slot.key + SCALE)
                use = "convert" if dtype is not None and conversion.changes(slot, dtype) else use
            yield from ((key, use) for key in keys)


def _use_of(slot: Slot, device: torch.device, source: Source) -> Use:
    if device != CPU:
        return "leave" if device.type == "meta" else "convert"
    if slot.spec is None or (scale := source.dtype_of(slot.key + SCALE)) is None:
        return "keep"
    shift = source.dtype_of(slot.key + SHIFT)
    traits = slot.spec.traits(slot.tensor.shape, scale, shift is not None and not shift.is_floating_point)
    format = wanted_format(traits, describe(device))
    return "keep" if format is format.plain else "convert"
