"""Takes each slot's values out of a checkpoint, checks them, and foresees what will become of them."""

from collections.abc import Container, Iterator

import torch
from torch import Tensor

from .._errors import CheckpointError
from .._files.reading import Use
from .._formats.quanto_keys import MISFIT_REMEDY, StoredParts, assembled, scale_key
from .._matmul.layout_choice import wanted_packing
from .._model.conversion import Conversion
from .._model.inventory import Slot
from .._model.state_reader import StateReader
from .._runtime.devices import CPU
from .._tensor.cell import weight_of, why_unreadable
from .._weight.capabilities import describe
from .._weight.scheme import WeightTraits
from .._weight.weight import Weight
from .plans import GroupPlan, Placement


def uses_of(
    plans: list[GroupPlan], placement: Placement, reader: StateReader, conversion: Conversion, batched: Container[Slot]
) -> Iterator[tuple[str, Use]]:
    """List the keys in the order in which they are taken. See Note [Reading a checkpoint]."""
    for plan in plans:
        for slot, keys in plan.stored.items():
            use = "batch" if slot in batched else _use_of(slot, placement.device_of(slot.key), reader)
            if use == "keep" and (conversion.dtype or conversion.frozen_layers):
                dtype = reader.dtype_of(slot.key) or reader.dtype_of(scale_key(slot.key))
                use = "convert" if dtype is not None and conversion.changes(slot, dtype) else use
            yield from ((key, use) for key in keys)


def _use_of(slot: Slot, device: torch.device, reader: StateReader) -> Use:
    if device != CPU:
        return "leave" if device.type == "meta" else "convert"
    if slot.scheme is None or (scale := reader.dtype_of(scale_key(slot.key))) is None:
        return "keep"
    scheme = slot.scheme._replace(has_zero_points=StoredParts(slot.key, reader.header_of).has_zero_points)
    packing = wanted_packing(WeightTraits(scheme, slot.tensor.shape, scale), describe(device))
    return "keep" if packing is packing.plain else "convert"


def take_stored(slot: Slot, reader: StateReader, device: torch.device) -> Weight | Tensor:
    """Return the checkpoint's own memory, for a slot with no absent keys."""
    if slot.key in reader:
        return _checked_whole(slot, _take_tensor(slot.key, reader, device))
    assert slot.scheme is not None
    tensors = {key: _take_tensor(key, reader, device) for key in slot.frozen_keys()}
    return assembled(slot.key, tensors, slot.scheme, slot.tensor)


def check_frozen(slot: Slot, weight: Weight) -> Weight:
    if slot.scheme is not None and not slot.scheme.admits(weight.scheme):
        raise CheckpointError(f"{slot.key}: expected a weight of {slot.scheme}, found {weight}. {MISFIT_REMEDY}")
    return weight


def _take_tensor(key: str, reader: StateReader, device: torch.device) -> Tensor:
    value = reader.take(key)
    if not isinstance(value, Tensor):
        raise CheckpointError(f"{key}: expected a torch.Tensor, found {type(value).__name__}. Convert it first.")
    if value.is_meta and device.type != "meta":
        raise CheckpointError(
            f"{key}: expected values, found a tensor on the meta device. Take the state dict from a loaded model."
        )
    return value


def _kind(dtype: torch.dtype) -> str:
    if dtype.is_floating_point or dtype.is_complex:
        return "complex" if dtype.is_complex else "floating-point"
    return "integer"


def _checked_whole(slot: Slot, tensor: Tensor) -> Weight | Tensor:
    shape, dtype = slot.tensor.shape, slot.tensor.dtype
    if shape == () and tensor.shape == (1,):  # As torch allows.
        tensor = tensor[0]
    if tensor.shape != shape:
        raise CheckpointError(f"{slot.key}: expected shape {list(shape)}, found {list(tensor.shape)}. {MISFIT_REMEDY}")
    if tensor.dtype != dtype and _kind(tensor.dtype) != _kind(dtype):
        raise CheckpointError(
            f"{slot.key}: expected {dtype} or another {_kind(dtype)} dtype, found {tensor.dtype}. {MISFIT_REMEDY}"
        )
    if tensor.dtype != dtype and torch.bool in (tensor.dtype, dtype):  # Masks were once saved as uint8.
        tensor = tensor.to(dtype)
    return tensor if why_unreadable(tensor) else check_frozen(slot, weight_of(tensor))
