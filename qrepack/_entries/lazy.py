"""Tensors and quantized weights that are described now and read later.

Note [Entries]
Every load, save and conversion handles one mapping from names to entries. A producer makes it from a file, a state dict
or a model. Passes rename, cut, join, cast and quantize, by making new entries from old ones. Only the consumer, which
fills a model or writes a file, reads values, one entry at a time. No entry is ever changed.

An entry remembers what lets a consumer take a faster way than `read`: the `place` of its bytes in a file, the `uncast`
tensor behind a cast, and the `floats` behind a quantized weight. Tied tensors are the same entry under several names.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._errors import CheckpointError
from .._files.file_access import FileReader
from .._files.file_contents import Header
from .._files.places import Place
from .._runtime import memory
from .._runtime.devices import CPU, META
from .._weight.parts import plain_weight
from .._weight.scheme import Scheme
from .._weight.weight import Weight

_SLAB_VALUES = 1 << 20


@dataclass(eq=False, slots=True)
class LazyTensor:
    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[], Tensor]  # Unless it `is_borrowed`, each call gives contiguous memory that nobody else holds.
    place: Place | None = None  # This is where the bytes lie, if a file has them as they are.
    encoding: str | None = None  # If the values are decoded from a quantized weight, this names its scheme.
    uncast: "LazyTensor | None" = None  # This is the tensor whose values these are, in another dtype.
    is_borrowed: bool = False  # Whether `read` gives another's tensor, with any strides and on any device.
    key: str | None = None  # This is the name that the source has for it, for messages.

    @staticmethod
    def at(place: Place, key: str | None = None) -> "LazyTensor":
        shape, dtype = place.header
        return LazyTensor(shape, dtype, place.read, place, key=key)

    @staticmethod
    def holding(tensor: Tensor, key: str | None = None, *, is_borrowed: bool = True) -> "LazyTensor":
        """Describe a tensor that is in memory. One that is not borrowed is handed over, and may be read only once."""
        return LazyTensor(tuple(tensor.shape), tensor.dtype, lambda: tensor, is_borrowed=is_borrowed, key=key)

    @staticmethod
    def full(shape: tuple[int, ...], value: int, dtype: torch.dtype) -> "LazyTensor":
        return LazyTensor(shape, dtype, lambda: torch.full(shape, value, dtype=dtype, device=CPU))

    @property
    def header(self) -> Header:
        return Header(self.shape, self.dtype)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def is_alias(self) -> bool:
        """Whether only a note in the file has its key, as another name for a stored tensor."""
        return self.place is not None and self.key not in (None, self.place.key)

    def outline(self) -> Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device=META)

    def peek(self) -> Tensor:
        """Look at the values, ahead of the consumer's `read`."""
        return self.read()

    def byte_reader(self) -> Callable[[int, int], Tensor]:
        """Return a function that reads the bytes between two positions. Several threads may call it."""
        place = self.place
        if place is None:
            whole = self.read().flatten().view(torch.uint8)
            return lambda start, end: whole[start:end]
        place.check()

        def read(start: int, end: int) -> Tensor:
            with FileReader() as reader:
                return place.part(start, Header((end - start,), torch.uint8)).read_with(reader)

        return read

    def then(
        self, step: Callable[[Tensor], Tensor], shape: Sequence[int] | None = None, dtype: torch.dtype | None = None
    ) -> "LazyTensor":
        """Describe the result of a step, which may reuse its input's memory."""
        return LazyTensor(
            self.shape if shape is None else tuple(shape),
            dtype or self.dtype,
            lambda: step(self.read()).contiguous(),
            encoding=self.encoding,
            is_borrowed=self.is_borrowed,
            key=self.key,
        )

    def reshaped(self, shape: Sequence[int]) -> "LazyTensor":
        if self.place is not None:
            return LazyTensor.at(self.place.part(0, Header(tuple(shape), self.dtype)), self.key)
        return self.then(lambda tensor: tensor.reshape(shape), shape)

    def transposed(self) -> "LazyTensor":
        return self.then(_transposed, self.shape[::-1])

    def values(self, dtype: torch.dtype | None = None) -> "LazyTensor":
        if dtype is None or dtype == self.dtype:
            return self
        return LazyTensor(
            self.shape,
            dtype,
            lambda: memory.cast(self.read(), dtype),
            encoding=self.encoding,
            uncast=self,
            is_borrowed=self.is_borrowed,
            key=self.key,
        )


def _transposed(matrix: Tensor) -> Tensor:
    return memory.empty(matrix.shape[::-1], matrix.dtype, matrix.device).copy_(matrix.T)


@dataclass(eq=False, slots=True)
class LazyWeight:
    scheme: Scheme
    shape: tuple[int, ...]  # This is empty while only the model can tell it, as for quanto's codes in groups.
    parts: tuple[LazyTensor, ...]  # These are the plain layout's, in the order of `Weight.tensors()`.
    floats: LazyTensor | None = None  # These give the weight by quanto's arithmetic, wherever that is done.
    is_fitted: bool = False  # Whether reading it takes long, since its grids are fitted then.

    @staticmethod
    def of_bytes(qtype: str, codes: LazyTensor, scale: LazyTensor) -> "LazyWeight":
        """Describe 8-bit codes that have one scale for each row, or a single one, which is repeated."""
        shape = (codes.shape[0], *[1] * (len(codes.shape) - 1))
        if math.prod(scale.shape) == shape[0]:
            return LazyWeight(Scheme(qtype), codes.shape, (codes, scale.reshaped(shape)))
        return LazyWeight(Scheme(qtype), codes.shape, (codes, scale.then(lambda s: s.reshape(()).expand(shape), shape)))

    @property
    def dtype(self) -> torch.dtype:
        return self.parts[1].dtype

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)

    @property
    def is_alias(self) -> bool:
        return all(part.is_alias for part in self.parts)

    @property
    def is_borrowed(self) -> bool:
        return any(part.is_borrowed for part in self.parts)

    def outline(self) -> Weight:
        return self._over([part.outline() for part in self.parts])

    def read(self) -> Weight:
        weight = self._over([part.read() for part in self.parts])
        if self.floats is None:
            refuse_broken_scales(self.parts[1].key or "A quantized weight", weight)
        return weight

    def values(self, dtype: torch.dtype | None = None) -> LazyTensor:
        """Describe the dequantized weight."""
        wanted = dtype or self.dtype

        def read() -> Tensor:
            return memory.cast(self.read().dequantize().contiguous(), wanted)

        return LazyTensor(self.shape, wanted, read, encoding=self.scheme.qtype, key=self.parts[0].key)

    def _over(self, parts: list[Tensor]) -> Weight:
        return plain_weight(self.scheme, parts, torch.empty(self.shape, device=META))


Lazy = LazyTensor | LazyWeight
Entries = dict[str, Lazy]


def is_quantized_entry(entry: Lazy) -> bool:
    return isinstance(entry, LazyWeight) or entry.encoding is not None


def is_finite(tensor: Tensor) -> bool:
    if tensor.is_meta or tensor.numel() == 0 or not tensor.is_floating_point():
        return True
    low, high = tensor.aminmax()
    # On a GPU, `item` alone needs pinned memory, which may have run out.
    return math.isfinite(low.cpu().item()) and math.isfinite(high.cpu().item())


def refuse_broken_scales(name: str, weight: Weight) -> None:
    """Every reader calls this, since one such scale turns all of a model's outputs into NaN."""
    if not all(map(is_finite, weight.tensors()[1:])):
        raise _not_finite(name)


class NotFiniteError(CheckpointError):
    pass


def _not_finite(name: str) -> CheckpointError:
    return NotFiniteError(
        f"{name} has scales or shifts that are not finite. Download the checkpoint again, or quantize the model again "
        "from finite weights, in a dtype that is wide enough for them."
    )


def together(make: Callable[[], Sequence[Tensor]], headers: Sequence[Header], **fields: Any) -> list[LazyTensor]:
    """Describe tensors that one step makes. All are made when the first is read, and each is kept until its turn."""
    waiting: dict[int, Tensor] = {}

    def take(index: int) -> Tensor:
        if index not in waiting:
            waiting.update(enumerate(make()))
        return waiting.pop(index)

    return [LazyTensor(*header, partial(take, index), **fields) for index, header in enumerate(headers)]


def decoded(
    encoding: str, shape: Sequence[int], dtype: torch.dtype, start: Callable[[], Callable[[slice], Tensor]]
) -> LazyTensor:
    """Describe a matrix that is decoded a few rows at a time, since decoders make several wide temporaries.

    `start` reads the stored tensors, and returns the function that decodes a slice of the rows.
    """

    def read() -> Tensor:
        decode = start()
        values = memory.empty(shape, dtype, CPU)
        step = max(1, _SLAB_VALUES // max(1, shape[1]))
        for first in range(0, shape[0], step):
            rows = slice(first, first + step)
            values[rows] = decode(rows)
            if not is_finite(values[rows]):
                raise _not_finite(f"As {dtype}, a weight of shape {list(shape)} in {encoding}")
        return values

    return LazyTensor(tuple(shape), dtype, read, encoding=encoding)
