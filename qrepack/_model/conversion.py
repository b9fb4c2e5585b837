"""Casts and quantizes float tensors on their way into a model."""

from collections.abc import Mapping, Set
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from .. import _libraries
from .._matmul.layout_choice import requested_layout, wanted_packing
from .._runtime import memory
from .._runtime.devices import CPU, META
from .._runtime.transfer import Transfer
from .._weight.capabilities import describe
from .._weight.quantizing import quantized
from .._weight.scheme import Scheme, WeightTraits
from .._weight.weight import Weight
from .inventory import Slot


def quantize_onto(name: str, values: Tensor, scheme: Scheme, device: torch.device, transfer: Transfer) -> Weight:
    """Quantize the values of the layer `name`, and bring them to a device, in the layout that it wants.

    A device with qrepack's kernels gets the floats and quantizes them itself, so the bits are those of `freeze` there.
    """
    if values.device != device and (device == META or describe(device).has_qrepack_kernels):
        with suppress(torch.OutOfMemoryError):  # The codes may still fit, if they are made where the floats are.
            return quantize_onto(name, transfer.send([values], device, to_repack=True)[0], scheme, device, transfer)
    packing = wanted_packing(WeightTraits(scheme, values.shape, values.dtype), describe(device))
    is_repacked = packing is not packing.plain
    with nullcontext() if is_repacked else memory.taken_from(None):  # Only what will not last takes scratch memory.
        weight = quantized(values, scheme.qtype, scheme.group_size, activations=scheme.activation_qtype, name=name)
    # A shift that the new layout keeps is copied, or it would keep all of the scratch memory alive.
    with memory.taken_from(None):
        return weight.converted(packing, device, copy=is_repacked and device.type == "cpu", transfer=transfer)


@dataclass(frozen=True)
class Conversion:
    """What a load does to the checkpoint's floats. By default they stay as they are."""

    dtype: torch.dtype | None = None
    frozen_layers: Set[nn.Module] = frozenset()  # Their float weights are quantized.
    kept_dtypes: Mapping[str, torch.dtype] = field(default_factory=dict)  # A library casts these keys otherwise.

    @classmethod
    def of(cls, modules: Mapping[str, nn.Module], dtype: torch.dtype | None, frozen: Set[nn.Module]) -> "Conversion":
        kept: dict[str, torch.dtype] = {}
        for path, module in modules.items() if dtype else ():
            for library in (_libraries.transformers, _libraries.diffusers):
                keys = library.float32_keys(module, dtype) if library.is_model(module) else ()
                kept |= {f"{path}.{key}" if path else key: torch.float32 for key in keys}
        return cls(dtype, frozen, kept)

    def dtype_for(self, slot: Slot, stored: torch.dtype) -> torch.dtype:
        """Return the dtype that the slot gets from a tensor which is stored in `stored`."""
        if self.dtype is None or not (stored.is_floating_point and slot.tensor.is_floating_point()):
            return stored
        return self.kept_dtypes.get(slot.key, self.dtype)

    def scheme_for(self, slot: Slot) -> Scheme | None:
        """Return how the slot's values are quantized, or None if they are not."""
        return slot.scheme if slot.module in self.frozen_layers else None

    def outline(self, slot: Slot, stored: torch.dtype) -> Weight | Tensor:
        """Return the slot's converted value on `meta`, for its size."""
        values = torch.empty(slot.tensor.shape, dtype=self.dtype_for(slot, stored), device=META)
        scheme = self.scheme_for(slot)
        return values if scheme is None else quantize_onto(slot.key, values, scheme, META, Transfer())

    def changes(self, slot: Slot, stored: torch.dtype) -> bool:
        return self.scheme_for(slot) is not None or self.dtype_for(slot, stored) != stored

    def is_alike(self, first: Slot, second: Slot, stored: torch.dtype) -> bool:
        """Tell whether two tied slots get the same result, and so stay tied."""
        forms = [(self.scheme_for(slot), self.dtype_for(slot, stored)) for slot in (first, second)]
        return forms[0] == forms[1]

    def cast(self, slot: Slot, stored: Weight | Tensor) -> Weight | Tensor:
        dtype = self.dtype_for(slot, stored.dtype)
        if dtype == stored.dtype:
            return stored
        return stored.cast(dtype) if isinstance(stored, Weight) else memory.cast(stored, dtype)

    def applied(self, slot: Slot, stored: Weight | Tensor) -> Weight | Tensor:
        """Convert on the CPU, for a tensor that is written to disk next."""
        value, scheme = self.cast(slot, stored), self.scheme_for(slot)
        if scheme is None or isinstance(value, Weight):
            return value
        with requested_layout("plain"):
            return quantize_onto(slot.key, value, scheme, CPU, Transfer())
