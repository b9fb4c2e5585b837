"""Quantizes a layer's floats on their way to a device, and says which floats keep their precision."""

from collections.abc import Mapping
from contextlib import nullcontext, suppress

import torch
from torch import Tensor, nn

from .. import _libraries
from .._matmul.layout_choice import wanted_packing
from .._runtime import memory
from .._runtime.devices import META
from .._runtime.transfer import Transfer
from .._weight.capabilities import describe
from .._weight.guide import Guide, guided_weight
from .._weight.quantizing import quantized
from .._weight.scheme import Scheme, WeightTraits
from .._weight.weight import Weight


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


def quantize_guided(name: str, values: Tensor, scheme: Scheme, guide: Guide, device: torch.device) -> Weight:
    """Do as `quantize_onto`, on fitted grids if the guide has any. They are fitted where the values are."""
    weight = guided_weight(values, scheme, guide, name)
    return weight.converted(wanted_packing(weight.traits(), describe(device)), device)


def float32_keys(modules: Mapping[str, nn.Module], dtype: torch.dtype) -> set[str]:
    """List the tensors that the models' libraries keep in float32 when they are asked for a dtype."""
    keys = set()
    for path, module in modules.items():
        prefix = path and f"{path}."
        for library in (_libraries.transformers, _libraries.diffusers):
            if library.is_model(module):
                keys |= {prefix + key for key in library.float32_keys(module, dtype)}
    return keys
