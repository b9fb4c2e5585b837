"""One quantized weight, in any layout, on any device."""

import json
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._errors import LayoutError
from .._runtime import memory, native
from .._runtime.devices import CPU, META
from .._runtime.transfer import Transfer
from . import ops
from .capabilities import describe
from .packings import PACKINGS, Packing, find_packing, why_not_held
from .scheme import Scheme, WeightTraits

TENSOR_FIELDS = ("data", "scale", "shift", "original_shift")
_BLOCKING = Transfer()
_NO_TENSOR = torch.empty(0, device="meta")
_Result = TypeVar("_Result")
_parsed = lru_cache(maxsize=1024)(json.loads)


class RemoteTensor(Tensor):
    """A tensor that counts as being on a device while its bytes are on the host.

    The folders that `_offload` builds on know offloading only through this class.
    """

    @property
    def host(self) -> Tensor:
        """The tensor on the host. It is no copy, so a later write to this tensor changes it."""
        raise NotImplementedError

    def borrow(self, tensors: Sequence[object], use: Callable[[list[Any]], _Result]) -> _Result:
        """Call `use` with device copies in place of the remote ones among `tensors`, valid until it returns."""
        raise NotImplementedError

    def replaced_by(self, values: Tensor) -> "RemoteTensor":
        """Return a tensor with new values in this one's place. This one and its views keep the old values."""
        raise NotImplementedError


def on_host(tensor: Tensor) -> Tensor:
    return tensor.host if isinstance(tensor, RemoteTensor) else tensor


def same_bytes(first: Tensor | None, second: Tensor | None) -> bool:
    """Compare two tensors bit by bit. Unlike `torch.equal`, this takes float8, and a NaN equals itself."""
    if first is None or second is None:
        return first is second
    if (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    if first.is_meta or second.is_meta:
        return True
    return torch.equal(native.as_bytes(first), native.as_bytes(second).to(first.device))


@dataclass(frozen=True, eq=False, repr=False)
class Weight:
    """The whole state of a quantized weight. It knows nothing of quanto, and never changes."""

    data: Tensor
    scale: Tensor
    shift: Tensor | None
    shape: torch.Size
    group_size: int | None
    packing: Packing
    stride: tuple[int, ...]
    activation_qtype: str | None = None
    # These are the plain layout's shifts. They are kept if the layout stores its shifts in a rounded form, from which
    # they could not be recovered exactly.
    original_shift: Tensor | None = None

    @property
    def layout(self) -> str:
        return self.packing.layout

    @property
    def qtype(self) -> str:
        return self.packing.qtype

    @property
    def dtype(self) -> torch.dtype:
        return self.scale.dtype

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors())

    def describe(self, class_name: str = "Weight") -> str:
        return f"{class_name}({self.packing.key}, {list(self.shape)}, {self.dtype}, {self.device})"

    __repr__ = describe

    def tensors(self) -> list[Tensor]:
        return [tensor for tensor in (self.data, self.scale, self.shift, self.original_shift) if tensor is not None]

    def with_tensors(self, tensors: Iterable[Tensor]) -> "Weight":
        """Return the same weight over replacements for its `tensors()`."""
        data, scale, *shifts = tensors
        shift = None if self.shift is None else shifts[0]
        return self._with(self.packing, data, scale, shift, None if self.original_shift is None else shifts[-1])

    def rebuilder(self) -> Callable[[Iterable[Tensor]], "Weight"]:
        """Return `with_tensors` in a form that keeps none of this weight's tensors alive."""
        return self.with_tensors([_NO_TENSOR] * len(self.tensors())).with_tensors

    @cached_property
    def signature(self) -> str:
        """Every field but the tensors, as text, which is the only form in which a compiled graph can hold them."""
        fields = [field for field in TENSOR_FIELDS if getattr(self, field) is not None]
        shape, stride = (list(map(int, sizes)) for sizes in (self.shape, self.stride))
        return json.dumps([fields, self.packing.key, shape, stride, self.group_size, self.activation_qtype])

    @staticmethod
    def fields_in(signature: str) -> list[str]:
        """Name the fields that the `tensors()` of a weight with this signature fill."""
        fields: list[str] = _parsed(signature)[0]
        return fields

    @staticmethod
    def from_signature(signature: str, tensors: Sequence[Tensor]) -> "Weight":
        fields, key, shape, stride, group_size, activations = _parsed(signature)
        found = dict(zip(fields, tensors, strict=True))
        data, scale = tensors[:2]
        shift, original, size = found.get("shift"), found.get("original_shift"), torch.Size(shape)
        return Weight(data, scale, shift, size, group_size, PACKINGS[key], tuple(stride), activations, original)

    def equals(self, other: "Weight") -> bool:
        """Tell whether two weights would be saved with the same bits, whatever their layouts."""
        if self.traits() != other.traits():
            return False
        if self.packing is other.packing and (self.plain_shift() is None or other.plain_shift() is None):
            # A stock tensor has lost its exact shifts, so only what the matmul reads can be compared.
            return all(map(same_bytes, (self.data, self.scale, self.shift), (other.data, other.scale, other.shift)))
        if all(map(same_bytes, self.repack("plain").tensors(), other.repack("plain").tensors())):
            return True
        for stock, exact in ((self, other), (other, self)):
            if stock.has_lost_shifts() and not exact.has_lost_shifts():
                return stock.equals(exact.converted(stock.packing, exact.device))
        return False

    def has_lost_shifts(self) -> bool:
        """Tell whether the weight has only TinyGemm's rounded form of its shifts, as those have that quanto built."""
        return self.packing.interleaves_scales and self.original_shift is None

    def with_plain_shift(self) -> "Weight":
        """Fill in `original_shift` for a TinyGemm weight that lacks it."""
        if not self.has_lost_shifts():
            return self
        return replace(self, original_shift=self.scales_in(self.packing.plain)[1])

    def plain_shift(self) -> Tensor | None:
        """Return the shifts as the plain layout has them, or None if they would have to be computed."""
        return self.shift if self.packing is self.packing.plain else self.original_shift

    @cached_property
    def scheme(self) -> Scheme:
        shift = self.plain_shift()
        has_zero_points = shift is not None and not shift.is_floating_point()
        return Scheme(self.qtype, self.group_size, self.activation_qtype, has_zero_points)

    def traits(self) -> WeightTraits:
        return WeightTraits(self.scheme, self.shape, self.dtype)

    def groups(self) -> int:
        """Count the groups in a row."""
        return 1 if self.group_size is None else max(1, math.prod(self.shape[1:]) // self.group_size)

    def repack(self, layout: str, *, variant: str | None = None, inner_k_tiles: int | None = None) -> "Weight":
        return self.converted(self.packing_in(layout, variant, inner_k_tiles), self.device)

    def plain_on(self, device: torch.device) -> "Weight":
        return self.converted(self.packing.plain, device)

    def cast(self, dtype: torch.dtype | None) -> "Weight":
        """Convert the scales and shifts to a dtype. If that changes them, the result is in the plain layout."""
        if dtype in (None, self.dtype):
            return self
        plain = self.repack("plain")
        data, *sides = plain.tensors()
        return plain.with_tensors([data, *(side.to(dtype) if side.is_floating_point() else side for side in sides)])

    def dequantize(self) -> Tensor:
        if isinstance(self.data, RemoteTensor):
            return self.data.borrow(self.tensors(), lambda lent: self.with_tensors(lent).dequantize())
        packing = self.packing
        if not (self.suits_kernels() and describe(self.device).has_qrepack_kernels):
            plain = self.converted(packing.plain, self.device)
            if plain.shift is None:
                return ops.dequantize_bytes(plain.data, plain.scale)
            rows = self.shape[0] * self.groups()
            return ops.dequantize_bits(plain.data, packing.bits, rows, plain.scale, plain.shift).reshape(self.shape)
        return ops.dequantize(self.data, packing.key, *self.scales_in(packing.plain), *self.sizes_for_kernels()).view(
            self.shape
        )

    def sizes_for_kernels(self) -> tuple[int, int, int]:
        """Return the rows, the columns and the groups in a row, as the kernels that dequantize need to see them."""
        n, k, groups = self.shape[0], math.prod(self.shape[1:]), self.groups()
        # If the rows do not fill whole bytes, the codes are packed by groups. Each group then counts as a row.
        if self.packing is self.packing.plain and n * self.packing.bits % 8:
            return n * groups, k // groups, 1
        return n, k, groups

    def converted(
        self, packing: Packing, device: torch.device, copy: bool = False, transfer: Transfer = _BLOCKING
    ) -> "Weight":
        """Bring the weight into a packing and onto a device.

        Its bytes are copied between the devices once, and are repacked on the GPU if one side is a GPU with qrepack's
        kernels.
        """
        if isinstance(self.data, RemoteTensor) and device.type in ("cpu", "meta"):
            # It is copied, because a write to an offloaded weight reuses its place on the host.
            return self.with_tensors(map(on_host, self.tensors())).converted(packing, device, True, transfer)
        home = self.device
        if packing is self.packing:
            return self if device == home and not copy else self._sent(device, transfer)
        workplace = _workplace(home, device)
        arrived = self if workplace == home else self._sent(workplace, transfer, to_repack=True)
        repacked = arrived._repacked(packing)
        if device != workplace:
            return repacked._sent(device, transfer)
        if home == CPU:
            transfer.settle(device)
        may_share = not copy if arrived is self else transfer.is_keepable
        if may_share:
            return repacked
        shared = set(map(id, arrived.tensors()))
        return repacked.with_tensors(memory.copy_to(t, device) if id(t) in shared else t for t in repacked.tensors())

    def scales_in(self, packing: Packing) -> tuple[Tensor, Tensor | None]:
        """Return the scales and the shifts as another packing stores them."""
        own = self.packing
        if packing is own or (packing.interleaves_scales and own.interleaves_scales):
            return self.scale, self.shift
        shift, shift_packing = self.plain_shift(), own.plain
        is_ready = shift is not None and packing is own.plain
        if shift is None:
            shift, shift_packing = self.scale if own.interleaves_scales else self.shift, own
        shift_source = (None if is_ready else shift), shift_packing.key
        scale, *shifts = ops.convert_scales(
            self.scale, own.key, *shift_source, packing.key, self.shape[0], self.groups()
        )
        return scale, shift if is_ready else next(iter(shifts), None)

    def _with(
        self, packing: Packing, data: Tensor, scale: Tensor, shift: Tensor | None, original: Tensor | None
    ) -> "Weight":
        return Weight(
            data, scale, shift, self.shape, self.group_size, packing, self.stride, self.activation_qtype, original
        )

    def suits_kernels(self) -> bool:
        """Tell whether the native kernels can read the codes and the scales as they are."""
        if self.packing is not self.packing.plain:
            return True
        # quanto gives a weight of one row a scale per column, or a single one.
        if self.scale.numel() != self.shape[0] * self.groups() or self.dtype not in native.FLOAT_TYPES:
            return False
        # The values of 8-bit codes must get the codes' memory format, and the kernels write only contiguous ones.
        if self.shift is None:
            return self.data.is_contiguous()
        return self.shift.numel() == self.scale.numel() and self.shift.dtype in (self.dtype, torch.uint8)

    def packing_in(self, layout: str, variant: str | None = None, inner_k_tiles: int | None = None) -> Packing:
        if layout == "tinygemm_cpu" and variant is None:
            if (local := describe(CPU).tinygemm) is None:
                raise LayoutError("No variant of tinygemm_cpu matches this torch. Keep the weight plain, or name one.")
            variant = local.variant
        packing = find_packing(layout, self.qtype, variant, inner_k_tiles)
        if packing is not packing.plain and (reason := why_not_held(packing, self.traits())):
            raise LayoutError(f"The {layout} layout cannot hold this weight: {reason}. Keep it plain.")
        return packing

    def _sent(self, device: torch.device, transfer: Transfer, to_repack: bool = False) -> "Weight":
        # A copy to the CPU must block if a CPU kernel will read it, since that waits for no stream. A repack reads it
        # next, and any later `state_dict()` reads a weight that is not plain.
        if device.type == "cpu" and (to_repack or self.packing is not self.packing.plain):
            transfer = _BLOCKING
        return self.with_tensors(transfer.send(self.tensors(), device, to_repack=to_repack))

    def _repacked(self, packing: Packing) -> "Weight":
        """Repack on this device. Scales and shifts that keep their form are shared with this weight."""
        n, k = self.shape
        data = ops.repack(self.data, self.packing.key, packing.key, n, k)
        scale, shift = self.scales_in(packing)
        if packing is packing.plain:
            return self._with(packing, data.view(-1, self.group_size) if self.group_size else data, scale, shift, None)
        original = self.plain_shift()
        if packing.interleaves_scales:
            if original is None and self.shift is not None:
                _, original = self.scales_in(packing.plain)
        elif original is not None and original.is_floating_point():
            original = None  # These layouts store the negated shifts, from which the plain ones follow exactly.
        return self._with(packing, data, scale, shift, original)


Stored = Weight | Tensor


def parts_of(stored: Stored) -> list[Tensor]:
    return stored.tensors() if isinstance(stored, Weight) else [stored]


def with_parts(stored: Stored, parts: Sequence[Tensor]) -> Stored:
    return stored.with_tensors(parts) if isinstance(stored, Weight) else parts[0]


def _workplace(source: torch.device, target: torch.device) -> torch.device:
    """Choose where to repack: on a GPU with kernels if either side is one, and otherwise on the CPU."""
    describe(CPU)
    if META in (source, target):
        return META
    return next((side for side in (target, source) if side != CPU and describe(side).has_qrepack_kernels), CPU)
