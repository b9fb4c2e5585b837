"""`PackedWeight`, the public face of a `Weight`."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor
from typing_extensions import Self

from .._matmul.layout_choice import placed
from .._runtime.devices import DeviceLike
from .._runtime.torch_private import inference
from .._weight.packings import PACKINGS, Layout
from .._weight.weight import Weight
from .cell import weight_of
from .foreign import weight_over
from .tensor import wrap

# These are the keys of a pickled `PackedWeight`, so they must not change. Each maps to a field of `Weight`.
_PICKLED = {
    name: name.lstrip("_")
    for name in ("data", "scale", "shift", "shape", "group_size", "_stride", "_activation_qtype", "_original_shift")
}


class PackedWeight:
    """One quantized weight, in any layout, on any device. It is immutable: every method returns a weight.

    `data`, `scale` and `shift` are its tensors, as docs/layouts.md gives them. Get one with `from_quanto`
    or `from_tensors`.
    """

    __module__, __slots__ = "qrepack", ("_weight", "__weakref__")

    def __init__(self, weight: Weight) -> None:
        self._weight = weight

    def __getstate__(self) -> dict[str, object]:
        return {name: getattr(self._weight, field) for name, field in _PICKLED.items()} | {
            "_format": self._weight.packing.key
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._weight = Weight(
            **{field: state[name] for name, field in _PICKLED.items()}, packing=PACKINGS[state["_format"]]
        )

    @property
    def data(self) -> Tensor:
        return self._weight.data

    @property
    def scale(self) -> Tensor:
        return self._weight.scale

    @property
    def shift(self) -> Tensor | None:
        return self._weight.shift

    @property
    def shape(self) -> torch.Size:
        return self._weight.shape

    @property
    def group_size(self) -> int | None:
        return self._weight.group_size

    @property
    def layout(self) -> Layout:
        return self._weight.packing.layout

    @property
    def variant(self) -> str | None:
        """The parameter of tinygemm_cpu. Other layouts have None."""
        return self._weight.packing.variant

    @property
    def inner_k_tiles(self) -> int | None:
        """The parameter of tinygemm_cuda. Other layouts have None."""
        return self._weight.packing.inner_k_tiles

    @property
    def qtype(self) -> str:
        return self._weight.packing.qtype

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the scales, and of the dequantized weight."""
        return self.scale.dtype

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def nbytes(self) -> int:
        return self._weight.nbytes

    def __repr__(self) -> str:
        return self._weight.describe(type(self).__name__)

    @classmethod
    def from_quanto(cls, qtensor: Tensor) -> Self:
        """Return the weight inside `qtensor`, the `weight` of a frozen module. Nothing is copied."""
        return cls(weight_of(qtensor))

    @classmethod
    def from_tensors(
        cls,
        data: Tensor,
        scale: Tensor,
        shift: Tensor | None = None,
        *,
        layout: Layout,
        qtype: str,
        shape: Sequence[int],
        group_size: int | None = None,
        variant: str | None = None,
        inner_k_tiles: Literal[2, 4, 8] | None = None,
    ) -> Self:
        """Return a weight over existing tensors, once they are found to fit. Contiguous ones are not copied.

        Args:
            data: The codes, as docs/layouts.md gives them for the layout.
            scale: The scales. The TinyGemm layouts keep the shifts in them too.
            shift: The shifts, in the layouts that have a tensor for them.
            layout: The layout of all three.
            qtype: A name such as "qint4".
            shape: That of the dequantized weight.
            group_size: The values that share a scale. By default the number of scales says it.
            variant: For tinygemm_cpu, the instruction set that packed the codes. By default the one that torch runs.
            inner_k_tiles: For tinygemm_cuda, torch's parameter of that name. By default the codes' shape says it.
        """
        tensors = [tensor for tensor in (data, scale, shift) if tensor is not None]
        return cls(weight_over(tensors, layout, qtype, torch.Size(shape), group_size, variant, inner_k_tiles))

    def to_quanto(self) -> Tensor:
        """Return a quanto tensor over this weight's memory. Another CPU's variant of tinygemm_cpu is repacked."""
        with inference(False):
            return wrap(self._weight)

    def repack(
        self, layout: Layout, *, variant: str | None = None, inner_k_tiles: Literal[2, 4, 8] | None = None
    ) -> Self:
        """Return this weight in another layout, on the same device.

        Args:
            layout: The new layout.
            variant: For tinygemm_cpu, the instruction set whose bytes to write. By default the one that torch runs.
            inner_k_tiles: For tinygemm_cuda, torch's parameter of that name. By default 2.
        """
        return self._changed(lambda weight: weight.repack(layout, variant=variant, inner_k_tiles=inner_k_tiles))

    def to(
        self, device: DeviceLike, layout: Layout | None = None, *, non_blocking: bool = False, copy: bool = False
    ) -> Self:
        """Return this weight on a device.

        Args:
            device: Where it goes.
            layout: By default the layout that the device wants.
            non_blocking: As in `Tensor.to`.
            copy: Whether the result must share no memory with this weight.
        """
        return self._changed(lambda weight: placed(weight, device, layout, non_blocking=non_blocking, copy=copy))

    def dequantize(self) -> Tensor:
        """Return the weight's values. Every layout gives the same bits."""
        return self._weight.dequantize()

    def _changed(self, change: Callable[[Weight], Weight]) -> Self:
        result = change(weight := self._weight)
        return self if result is weight else type(self)(result)
