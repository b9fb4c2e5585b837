"""One quantized weight, in any layout, on any device."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from typing_extensions import Self

from .._errors import LayoutError
from . import native, ops
from .choice import WeightTraits, preferred_format, why_not
from .devices import CPU, DeviceLike, resolve_device
from .formats import LAYOUTS, PLAIN, Format, find_variant
from .torch_dequantize import dequantize_bits, dequantize_bytes
from .verification import local_tinygemm_cpu


@dataclass(frozen=True, eq=False, repr=False)
class Weight:
    """The part of `PackedWeight` that knows nothing of quanto."""

    data: Tensor
    scale: Tensor
    shift: Tensor | None
    shape: torch.Size
    qtype: str
    group_size: int | None
    _format: Format
    _stride: tuple[int, ...]
    _activation_qtype: str | None = None
    # The plain layout's shifts, kept while the layout's own form of them cannot be inverted.
    _original_shift: Tensor | None = None

    @property
    def layout(self) -> str:
        return self._format.layout

    @property
    def variant(self) -> str | None:
        return self._format.variant

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the scales, and of the dequantized weight."""
        return self.scale.dtype

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._tensors() if tensor is not None)

    def __repr__(self) -> str:
        layout = f"{self.layout}/{self.variant}" if self.variant else self.layout
        return f"{type(self).__name__}({self.qtype}, {list(self.shape)}, {self.dtype}, {layout}, {self.device})"

    def repack(self, layout: str, *, variant: str | None = None) -> Self:
        """This weight in another layout, on the same device. By default, the variant is the one that torch runs."""
        return self._converted(self._find_format(layout, variant), self.device)

    def to(
        self, device: DeviceLike, layout: str | None = None, *, non_blocking: bool = False, copy: bool = False
    ) -> Self:
        """This weight on a device, in `layout` or else in the one that the device wants.

        With `copy`, the result never shares memory with this weight.
        """
        device = resolve_device(device)
        format = preferred_format(self._traits(), device) if layout is None else self._find_format(layout, None)
        if copy and (format, device) == (self._format, self.device):
            return self._sent(device, non_blocking)
        return self._converted(format, device, non_blocking)

    def dequantize(self) -> Tensor:
        """The weight's values. Every layout gives the same bits."""
        if self._format.bits == 8:
            return dequantize_bytes(self.data, self.scale)
        if not (self.data.is_cpu and self._has_kernel_scales()):
            plain = self._converted(PLAIN[self._format.bits], self.device)
            assert plain.shift is not None
            values = dequantize_bits(plain.data, self._format.bits, self._plain_rows(), plain.scale, plain.shift)
            return values.reshape(self.shape)
        local_tinygemm_cpu()
        if self.layout == "plain":
            rows = self._plain_rows()
            scale, shift, counts = self.scale, self.shift, (rows, math.prod(self.shape) // max(rows, 1), 1)
        else:
            (scale, shift), counts = self._scales_in(PLAIN[4]), (self.shape[0], self.shape[1], self._groups())
        return ops.dequantize(self.data, self._format.key, scale, shift, *counts).view(self.shape)

    def _tensors(self) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
        return self.data, self.scale, self.shift, self._original_shift

    def _map(self, function: Callable[[Tensor], Tensor]) -> Self:
        data, scale, shift, original = (None if tensor is None else function(tensor) for tensor in self._tensors())
        assert data is not None
        assert scale is not None
        return replace(self, data=data, scale=scale, shift=shift, _original_shift=original)

    def _plain_shift(self) -> Tensor | None:
        """The shifts as the plain layout has them, if they are at hand."""
        return self.shift if self.layout == "plain" else self._original_shift

    def _traits(self) -> WeightTraits:
        shift = self._plain_shift()
        zero_points = shift is not None and not shift.is_floating_point()
        return WeightTraits(self.qtype, self._format.bits, self.shape, self.group_size, self.dtype, zero_points)

    def _groups(self) -> int:
        return 1 if self.group_size is None else math.prod(self.shape[1:]) // self.group_size

    def _plain_rows(self) -> int:
        return self.shape[0] * self._groups()

    def _has_kernel_scales(self) -> bool:
        """Whether the scales are as the kernels take them. quanto gives a weight of one row a scale per column."""
        shift, rows = self._plain_shift(), self._plain_rows()
        if shift is None:
            return True
        per_group = shift.numel() == rows and (self.layout != "plain" or self.scale.numel() == rows)
        return per_group and self.dtype in native.FLOAT_TYPES and shift.dtype in (self.dtype, torch.uint8)

    def _find_format(self, layout: str, variant: str | None) -> Format:
        if layout not in LAYOUTS:
            raise LayoutError(f"There is no layout {layout!r}. Use one of {list(LAYOUTS)}.")
        if reason := why_not(layout, self._traits()):
            raise LayoutError(f"The {layout} layout cannot hold this weight: {reason}. Keep it plain.")
        if variant is not None:
            return find_variant(layout, variant)
        if layout == "plain":
            return PLAIN[self._format.bits]
        if format := local_tinygemm_cpu():
            return format
        raise LayoutError("No variant of tinygemm_cpu matches this torch. Keep the weight plain, or name a variant.")

    def _converted(self, format: Format, device: torch.device, non_blocking: bool = False) -> Self:
        """Crosses to another device once, and repacks on whichever side can."""
        if format == self._format:
            return self if device == self.device else self._sent(device, non_blocking)
        workplace = device if device.type == "meta" else self.device if self.data.is_meta else CPU
        # The kernels read the bytes at once, so that copy has to block.
        arrived = self if workplace == self.device else self._sent(workplace, non_blocking=False)
        repacked = arrived._repacked(format)
        return repacked if device == workplace else repacked._sent(device, non_blocking)

    def _sent(self, device: torch.device, non_blocking: bool) -> Self:
        return self._map(lambda tensor: native.copy_to(tensor, device, non_blocking))

    def _repacked(self, format: Format) -> Self:
        """Shares no memory with this weight."""
        local_tinygemm_cpu()
        n, k = self.shape
        data = ops.repack(self.data, self._format.key, format.key, n, k)
        scale, shift = self._scales_in(format)
        original = self._plain_shift()
        original = None if original is None else original.clone()
        if format.layout == "plain":
            data = data.view(self._plain_rows() // 2, self.group_size or k)
            shift, original = shift if original is None else original, None
        return replace(self, data=data, scale=scale, shift=shift, _format=format, _original_shift=original)

    def _scales_in(self, format: Format) -> tuple[Tensor, Tensor | None]:
        if format.layout == self.layout:
            return self.scale.clone(), None if self.shift is None else self.shift.clone()
        counts, source = (self.shape[0], self._groups()), self._format.key
        shift = self._plain_shift()
        if shift is None:
            stored = self.scale if self._format.interleaves_scales else self.shift
            converted = ops.convert_scales(self.scale, source, stored, source, format.key, *counts)
        elif format.layout == "plain":
            converted = [*ops.convert_scales(self.scale, source, None, source, format.key, *counts), shift]
        else:
            converted = ops.convert_scales(self.scale, source, shift, PLAIN[4].key, format.key, *counts)
        return converted[0], converted[1] if len(converted) == 2 else None
