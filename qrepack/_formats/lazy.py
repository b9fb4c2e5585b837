"""Tensors and quantized weights of a checkpoint that are described now and read later.

Note [Lazy values]
Another format's file is first described as entries: one lazy value for each key of the float model. Renaming, splitting
and converting then make new entries from old ones, and read nothing. A tensor that is still a run of a file's bytes
remembers where, so that a load can read it straight into its final memory, or map it.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from .._files.file_contents import Header
from .._files.reading import read_at
from .._files.stored_tensors import StoredTensors
from .._files.weight_files import WeightFile
from .._runtime.devices import CPU, META
from .._weight.parts import plain_weight
from .._weight.scheme import Scheme
from .._weight.weight import Weight

_SLAB_VALUES = 1 << 20


@dataclass(frozen=True)
class LazyTensor:
    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[], Tensor]  # Each call gives contiguous memory that nobody else holds.
    place: tuple[WeightFile, int] | None = None  # This is the file and the offset, if the bytes lie there as they are.
    encoding: str | None = None  # If the values are decoded from a quantized weight, this names its scheme.

    @staticmethod
    def at(file: WeightFile, offset: int, header: Header) -> "LazyTensor":
        return LazyTensor(*header, partial(read_at, file, offset, header), (file, offset))

    @staticmethod
    def of(checkpoint: StoredTensors, key: str) -> "LazyTensor":
        file, stored_key = checkpoint.home_of(key)
        header, extent = file.headers[stored_key], file.extents.get(stored_key)
        if extent is not None and extent.stride is None:
            return LazyTensor.at(file, extent.offset, header)
        return LazyTensor(*header, lambda: checkpoint[key].detach().clone(memory_format=torch.contiguous_format))

    @staticmethod
    def full(shape: tuple[int, ...], value: int, dtype: torch.dtype) -> "LazyTensor":
        return LazyTensor(shape, dtype, lambda: torch.full(shape, value, dtype=dtype, device=CPU))

    @property
    def header(self) -> Header:
        return Header(self.shape, self.dtype)

    @property
    def nbytes(self) -> int:
        return self.header.nbytes

    def outline(self) -> Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device=META)

    def byte_reader(self) -> Callable[[int, int], Tensor]:
        """Return a function that reads the bytes between two positions, for a caller that asks for each byte once."""
        if (place := self.place) is not None:
            return lambda start, end: read_at(place[0], place[1] + start, Header((end - start,), torch.uint8))
        whole = self.read().flatten().view(torch.uint8)
        return lambda start, end: whole[start:end]

    def then(
        self, step: Callable[[Tensor], Tensor], shape: Sequence[int] | None = None, dtype: torch.dtype | None = None
    ) -> "LazyTensor":
        """Describe the result of a step, which may reuse its input's memory."""
        found = self.shape if shape is None else tuple(shape)
        return LazyTensor(found, dtype or self.dtype, lambda: step(self.read()).contiguous(), None, self.encoding)

    def reshaped(self, shape: Sequence[int]) -> "LazyTensor":
        if self.place is not None:
            return LazyTensor.at(*self.place, Header(tuple(shape), self.dtype))
        return self.then(lambda tensor: tensor.reshape(shape), shape)

    def values(self, dtype: torch.dtype | None = None) -> "LazyTensor":
        return self if dtype in (None, self.dtype) else self.then(lambda tensor: tensor.to(dtype), dtype=dtype)


@dataclass(frozen=True)
class LazyWeight:
    scheme: Scheme
    shape: tuple[int, ...]
    parts: tuple[LazyTensor, ...]  # These are the plain layout's, in the order of `Weight.tensors()`.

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

    def read(self) -> Weight:
        return plain_weight(self.scheme, [part.read() for part in self.parts], torch.empty(self.shape, device=META))

    def values(self, dtype: torch.dtype | None = None) -> LazyTensor:
        """Describe the dequantized weight."""
        wanted = dtype or self.dtype
        return LazyTensor(self.shape, wanted, lambda: self.read().dequantize().to(wanted), None, self.scheme.qtype)


Lazy = LazyTensor | LazyWeight
Entries = dict[str, Lazy]


def together(make: Callable[[], Sequence[Tensor]], headers: Sequence[Header]) -> list[LazyTensor]:
    """Describe tensors that one step makes. All are made when the first is read, and each is kept until its turn."""
    waiting: dict[int, Tensor] = {}

    def take(index: int) -> Tensor:
        if index not in waiting:
            waiting.update(enumerate(make()))
        return waiting.pop(index)

    return [LazyTensor(*header, partial(take, index)) for index, header in enumerate(headers)]


def decoded(
    encoding: str, shape: Sequence[int], dtype: torch.dtype, start: Callable[[], Callable[[slice], Tensor]]
) -> LazyTensor:
    """Describe a matrix that is decoded a few rows at a time, since decoders make several wide temporaries.

    `start` reads the stored tensors, and returns the function that decodes a slice of the rows.
    """

    def read() -> Tensor:
        decode, values = start(), torch.empty(shape, dtype=dtype, device=CPU)
        step = max(1, _SLAB_VALUES // max(1, shape[1]))
        for first in range(0, shape[0], step):
            values[first : first + step] = decode(slice(first, first + step))
        return values

    return LazyTensor(tuple(shape), dtype, read, None, encoding)
