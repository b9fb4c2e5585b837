"""One quantized weight, in any layout, on any device."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor
from typing_extensions import Self

from .._errors import LayoutError
from . import native, ops
from .choice import WeightTraits, choose_format, why_not_held
from .devices import CPU, META, DeviceLike, describe, resolve_device
from .formats import Format, find_format
from .streamed import Streamed, on_host
from .switch import optimizations_enabled
from .torch_dequantize import dequantize_bits, dequantize_bytes
from .transfer import Transfer

_BLOCKING = Transfer()


@dataclass(frozen=True, eq=False, repr=False)
class Weight:
    """The part of `PackedWeight` that knows nothing of quanto."""

    data: Tensor
    scale: Tensor
    shift: Tensor | None
    shape: torch.Size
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
        """Of tinygemm_cpu."""
        return self._format.variant

    @property
    def inner_k_tiles(self) -> int | None:
        """Of tinygemm_cuda."""
        return self._format.inner_k_tiles

    @property
    def qtype(self) -> str:
        return self._format.qtype

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the scales, and of the dequantized weight."""
        return self.scale.dtype

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._tensors())

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._format.key}, {list(self.shape)}, {self.dtype}, {self.device})"

    def repack(self, layout: str, *, variant: str | None = None, inner_k_tiles: int | None = None) -> Self:
        """This weight in another layout, on the same device.

        tinygemm_cpu takes `variant`, by default the one that torch runs. tinygemm_cuda takes `inner_k_tiles` (2).
        """
        return self._converted(self._find_format(layout, variant, inner_k_tiles), self.device)

    def to(
        self, device: DeviceLike, layout: str | None = None, *, non_blocking: bool = False, copy: bool = False
    ) -> Self:
        """This weight on a device, in `layout` or else in the one that the device wants.

        With `copy`, the result never shares memory with this weight.
        """
        device = resolve_device(device)
        format = self._wanted_by(device) if layout is None else self._find_format(layout)
        return self._converted(format, device, copy, Transfer(non_blocking))

    def dequantize(self) -> Tensor:
        """The weight's values. Every layout gives the same bits."""
        format = self._format
        if not (self._suits_kernels() and describe(self.device).has_qrepack_kernels):
            plain = self._converted(format.plain, self.device)
            if plain.shift is None:
                return dequantize_bytes(plain.data, plain.scale)
            rows = self.shape[0] * self._groups()
            return dequantize_bits(plain.data, format.bits, rows, plain.scale, plain.shift).reshape(self.shape)
        n, groups = self.shape[0], self._groups()
        k = math.prod(self.shape[1:])
        if format is format.plain and n * format.bits % 8:  # Its bytes pair groups, not whole rows.
            n, k, groups = n * groups, k // groups, 1
        scale, shift = self._scales_in(format.plain)
        return ops.dequantize(self.data, format.key, scale, shift, n, k, groups).view(self.shape)

    def _tensors(self) -> list[Tensor]:
        return [tensor for tensor in (self.data, self.scale, self.shift, self._original_shift) if tensor is not None]

    def _holding(self, tensors: Iterable[Tensor]) -> Self:
        """The same weight over replacements for `_tensors()`."""
        data, scale, *shifts = tensors
        shift = None if self.shift is None else shifts[0]
        return self._with(self._format, data, scale, shift, None if self._original_shift is None else shifts[-1])

    def _with(self, format: Format, data: Tensor, scale: Tensor, shift: Tensor | None, original: Tensor | None) -> Self:
        cls = type(self)
        return cls(
            data, scale, shift, self.shape, self.group_size, format, self._stride, self._activation_qtype, original
        )

    def _cast(self, dtype: torch.dtype | None) -> Self:
        """Plain, unless nothing changes."""
        if dtype in (None, self.dtype):
            return self
        data, *sides = self._converted(self._format.plain, self.device)._tensors()
        scale, *shifts = (side.to(dtype) if side.is_floating_point() else side for side in sides)
        return self._with(self._format.plain, data, scale, next(iter(shifts), None), None)

    def _empty(self, device: torch.device) -> Self:
        """A weight like this one, in the layout that the device wants, with arbitrary values."""
        shapes = self._converted(self._wanted_by(resolve_device(device)), META)
        return shapes._holding(torch.empty_like(tensor, device=device) for tensor in shapes._tensors())

    def _plain_shift(self) -> Tensor | None:
        """The shifts as the plain layout has them, if they are at hand."""
        return self.shift if self._format is self._format.plain else self._original_shift

    def _traits(self) -> WeightTraits:
        shift = self._plain_shift()
        zero_points = shift is not None and not shift.is_floating_point()
        has_activations = self._activation_qtype is not None
        return WeightTraits(self.qtype, self.shape, self.group_size, self.dtype, zero_points, has_activations)

    def _groups(self) -> int:
        return 1 if self.group_size is None else max(1, math.prod(self.shape[1:]) // self.group_size)

    def _suits_kernels(self) -> bool:
        if self._format is not self._format.plain:
            return True
        # quanto gives a weight of one row a scale per column, or a single one.
        if self.scale.numel() != self.shape[0] * self._groups() or self.dtype not in native.FLOAT_TYPES:
            return False
        if self.shift is None:  # Unpacked codes pass their memory format on to their values.
            return self._format.has_kernels and self.data.ndim == 2 and self.data.is_contiguous()
        return self.shift.numel() == self.scale.numel() and self.shift.dtype in (self.dtype, torch.uint8)

    def _wanted_by(self, device: torch.device) -> Format:
        return choose_format(self._traits(), describe(device)) if optimizations_enabled() else self._format.plain

    def _find_format(self, layout: str, variant: str | None = None, inner_k_tiles: int | None = None) -> Format:
        if layout == "tinygemm_cpu" and variant is None:
            if (local := describe(CPU).tinygemm) is None:
                raise LayoutError("No variant of tinygemm_cpu matches this torch. Keep the weight plain, or name one.")
            variant = local.variant
        format = find_format(layout, self.qtype, variant, inner_k_tiles)
        if format is not format.plain and (reason := why_not_held(format, self._traits())):
            raise LayoutError(f"The {layout} layout cannot hold this weight: {reason}. Keep it plain.")
        return format

    def _converted(
        self, format: Format, device: torch.device, copy: bool = False, transfer: Transfer = _BLOCKING
    ) -> Self:
        """Crosses to another device once, and repacks on the faster side."""
        if isinstance(self.data, Streamed) and device.type in ("cpu", "meta"):
            # A copy, because a write to an offloaded weight reuses its place on the host.
            return self._holding(map(on_host, self._tensors()))._converted(format, device, True, transfer)
        home = self.device
        if format is self._format:
            return self if device == home and not copy else self._sent(device, transfer)
        workplace = _workplace(home, device)
        arrived = self if workplace == home else self._sent(workplace, transfer, to_repack=True)
        repacked = arrived._repacked(format)
        if device != workplace:
            return repacked._sent(device, transfer)
        if home == CPU:
            transfer.settle(device)
        may_share = not copy if arrived is self else transfer.is_keepable
        if may_share:
            return repacked
        shared = set(map(id, arrived._tensors()))
        return repacked._holding(native.copy_to(t, device) if id(t) in shared else t for t in repacked._tensors())

    def _sent(self, device: torch.device, transfer: Transfer, to_repack: bool = False) -> Self:
        # A CPU kernel waits for no stream, and one reads these bytes next, or in any later `state_dict()`.
        if device.type == "cpu" and (to_repack or self._format is not self._format.plain):
            transfer = _BLOCKING
        return self._holding(transfer.send(self._tensors(), device, to_repack=to_repack))

    def _repacked(self, format: Format) -> Self:
        """Scales and shifts that keep their form are shared with this weight."""
        n, k = self.shape
        data = ops.repack(self.data, self._format.key, format.key, n, k)
        scale, shift = self._scales_in(format)
        if format is format.plain:
            return self._with(format, data.view(-1, self.group_size) if self.group_size else data, scale, shift, None)
        original = self._plain_shift()
        if format.interleaves_scales:
            if original is None and self.shift is not None:
                _, original = self._scales_in(format.plain)
        elif original is not None and original.is_floating_point():
            original = None  # Negation loses nothing.
        return self._with(format, data, scale, shift, original)

    def _scales_in(self, format: Format) -> tuple[Tensor, Tensor | None]:
        own = self._format
        if format is own or (format.interleaves_scales and own.interleaves_scales):
            return self.scale, self.shift
        shift, shift_format = self._plain_shift(), own.plain
        is_ready = shift is not None and format is own.plain
        if shift is None:
            shift, shift_format = self.scale if own.interleaves_scales else self.shift, own
        scale, *shifts = ops.convert_scales(
            self.scale,
            own.key,
            None if is_ready else shift,
            shift_format.key,
            format.key,
            self.shape[0],
            self._groups(),
        )
        return scale, shift if is_ready else next(iter(shifts), None)


def _workplace(source: torch.device, target: torch.device) -> torch.device:
    """A GPU with kernels if either side is one, and otherwise the CPU. On `meta` there is nothing to compute."""
    describe(CPU)
    for device in (target, source):
        if device.type == "meta":
            return device
    return next((side for side in (target, source) if side != CPU and describe(side).has_qrepack_kernels), CPU)
