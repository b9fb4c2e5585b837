"""Finds the weights that calibration chooses schemes for, and reads their values wherever they are."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn

from .. import _libraries
from .._entries.forms import part_headers
from .._errors import QRepackError
from .._formats.quanto_keys import ACTIVATION_SCALES
from .._libraries.transformers_layers import is_conv1d
from .._model.inventory import Slot, modules_in, restorer_of, slots_in, tied_groups
from .._model.qmodules import is_qmodule
from .._model.recipe import fingerprint_of
from .._model.selection import layer_shapes
from .._model.unfolding import Expert, stacks_in, unfold_stack
from .._tensor.cell import weight_of, why_unreadable
from .._weight.guide import Guide, guided_weight
from .._weight.scheme import SCALE_DTYPES, Quantization, Scheme
from .._weight.weight import Weight, on_host

_ROUNDING = 0.2  # Even 4-bit codes stay this close to their floats.


@dataclass(eq=False)
class Matrix:
    """One weight, with the layers that share it. Its shape and its values are those that a Linear would have."""

    layers: dict[str, nn.Module]
    has_zero_points: bool = False
    is_symmetric: bool = False

    @cached_property
    def name(self) -> str:
        return next(iter(self.layers))

    @cached_property
    def _holder(self) -> nn.Module:
        """A quantized model may have a float embedding beside a rounded head, and the floats are the better source."""
        return min(self.layers.values(), key=is_qmodule)

    @cached_property
    def shape(self) -> tuple[int, ...]:
        shape = tuple(self._holder.weight.shape)  # type: ignore[arg-type]
        return shape[::-1] if is_conv1d(self._holder) else shape

    @cached_property
    def dtype(self) -> torch.dtype:
        return self._holder.weight.dtype  # type: ignore[return-value]

    @cached_property
    def has_own_bias(self) -> bool:
        bias = self._holder._parameters.get("bias")
        return len(self.layers) == 1 and bias is not None and bias.shape == self.shape[:1]

    def values(self) -> Tensor:
        values = float_values(self.name, self._holder)
        return values.T if is_conv1d(self._holder) else values

    def scheme(self, quantization: Quantization) -> Scheme:
        assert quantization.weights is not None
        scheme = Scheme(quantization.weights, quantization.group_size_in(self.shape))
        return scheme._replace(has_zero_points=self.has_zero_points and scheme.codes.has_offsets)

    def quantized(self, rows: Tensor, quantization: Quantization, guide: Guide | None = None) -> Weight:
        """Quantize some of this weight's rows, or all."""
        return guided_weight(rows, self.scheme(quantization), guide, self.name, is_symmetric=self.is_symmetric)

    def nbytes(self, quantization: Quantization | None) -> int:
        """Count the bytes that a checkpoint has for this weight. None stands for floats."""
        if quantization is None:
            return math.prod(self.shape) * self.dtype.itemsize
        headers = part_headers(self.scheme(quantization), self.shape, self.dtype)
        activation_scales = len(ACTIVATION_SCALES) * len(self.layers) * self.dtype.itemsize
        return sum(header.nbytes for header in headers) + activation_scales


def float_values(name: str, layer: nn.Module) -> Tensor:
    """Return a layer's weight as floats, also if it is quantized or offloaded."""
    weight = layer._parameters["weight"]
    assert weight is not None
    fetch = _libraries.accelerate.offloaded_tensors(layer).get("weight") if weight.is_meta else None
    tensor = weight if fetch is None else fetch()
    if tensor.is_meta:
        raise QRepackError(f"{name} has no values, since it is on the meta device. Load the model first.")
    if not why_unreadable(tensor):
        return weight_of(tensor).dequantize()
    values = on_host(tensor).detach()
    if type(values) is not Tensor or values.dtype not in SCALE_DTYPES:
        raise QRepackError(
            f"The weight of {name} is a {type(tensor).__name__} of {tensor.dtype}. Pass a float model or a qint8 one."
        )
    return values


@contextmanager
def experts_as_layers(model: nn.Module) -> Iterator[None]:
    """Give each expert of a float stack a layer for the time being, whose weight is a view of the stack."""
    restore = restorer_of(model)
    try:
        layers = layer_shapes(model)
        for key, stack in stacks_in(modules_in(model)).items():
            if stack.is_unfolded or f"{key}.0" not in layers:
                continue
            matrices = getattr(stack.module, stack.name).detach()
            if matrices.is_meta:
                raise QRepackError(
                    f"The float experts {key} are on the meta device, where they cannot be watched. Load the model "
                    "with weights='qint8', and calibrate that."
                )
            weights = (matrix.T if stack.is_transposed else matrix for matrix in matrices)
            experts = [Expert(nn.Parameter(weight, requires_grad=False)) for weight in weights]
            unfold_stack(stack.module, stack.name, experts)
        yield
    finally:
        restore()


def weight_groups(modules: Mapping[str, nn.Module]) -> list[list[Slot]]:
    """Group a model's saved tensors as its float checkpoint ties them, without those that quantized layers add."""
    slots = [slot for slot in slots_in(modules) if slot.is_persistent]
    slots = [slot for slot in slots if not (is_qmodule(slot.module) and slot.name in ACTIVATION_SCALES)]
    by_key = {slot.key: slot for slot in slots}
    declared = [tie for tie in _libraries.transformers.declared_ties(modules) if by_key.keys() >= set(tie)]
    return tied_groups(slots, [tie for tie in declared if _were_tied(by_key[tie[0]], by_key[tie[1]])])


def _were_tied(first: Slot, second: Slot) -> bool:
    """Quantizing and accelerate's offloading part tied weights. But a config may declare a tie that never was."""
    slots = first, second
    if first.tensor.shape != second.tensor.shape or any(slot.name != "weight" for slot in slots):
        return False
    if not any(slot.tensor.is_meta or is_qmodule(slot.module) for slot in slots):
        return False
    ours, theirs = (fingerprint_of(float_values(slot.key, slot.module)) for slot in slots)
    return bool((ours - theirs).norm() <= _ROUNDING * theirs.norm())


def shared_biases(groups: list[list[Slot]]) -> set[nn.Module]:
    """Find the modules whose bias some other module has too."""
    shared = (group for group in groups if len({slot.module for slot in group}) > 1)
    return {slot.module for group in shared for slot in group if slot.name == "bias"}
