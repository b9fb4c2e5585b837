"""Finds what a checkpoint holds for a slot, and checks it against the slot."""

from typing import Any

import torch
from torch import Tensor

from .._core.weight import Weight
from .._errors import CheckpointError
from .._tensor.cell import read, why_unreadable
from .._tensor.stored import BYTE_CODES, PACKED_CODES, WeightSpec
from .inventory import Slot
from .source import Source

_REMEDY = "Use the model configuration and the quantization map that the checkpoint was saved with."


def absent_keys(slot: Slot, source: Source) -> list[str]:
    """List the slot's keys that the checkpoint lacks. Raise if it has the slot in another qtype."""
    if slot.key in source:
        return []
    expected = slot.frozen_keys() or (slot.key,)
    if expected[0] not in source:
        for suffix, found in ((PACKED_CODES, "a qint2 or qint4 weight"), (BYTE_CODES, "an 8-bit weight")):
            if slot.key + suffix in source:
                wanted = f"a {slot.spec.qtype} weight" if slot.spec else "an unquantized tensor"
                raise CheckpointError(
                    f"{slot.key}: expected {wanted}, as the quantization map says, found {found} "
                    f"({slot.key + suffix}). {_REMEDY}"
                )
    return [key for key in expected if key not in source]


def take_stored(slot: Slot, source: Source, device: torch.device) -> Weight | Tensor:
    """Return the checkpoint's own memory, for a slot with no absent keys."""
    if slot.key in source:
        return _checked_whole(slot, _take_tensor(slot.key, source, device))
    assert slot.spec is not None
    tensors = {key: _take_tensor(key, source, device) for key in slot.frozen_keys()}
    return slot.spec.assemble(slot.key, tensors, slot.tensor)


def check_frozen(slot: Slot, weight: Weight) -> Weight:
    if slot.spec is not None and slot.spec != WeightSpec.of(weight):
        raise CheckpointError(f"{slot.key}: expected a weight of {slot.spec}, found {weight}. {_REMEDY}")
    return weight


def _take_tensor(key: str, source: Source, device: torch.device) -> Tensor:
    value: Any = source.take(key)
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
        raise CheckpointError(f"{slot.key}: expected shape {list(shape)}, found {list(tensor.shape)}. {_REMEDY}")
    if tensor.dtype != dtype and _kind(tensor.dtype) != _kind(dtype):
        raise CheckpointError(
            f"{slot.key}: expected {dtype} or another {_kind(dtype)} dtype, found {tensor.dtype}. {_REMEDY}"
        )
    if tensor.dtype != dtype and torch.bool in (tensor.dtype, dtype):  # Masks were once saved as uint8.
        tensor = tensor.to(dtype)
    return tensor if why_unreadable(tensor) else check_frozen(slot, read(tensor))
