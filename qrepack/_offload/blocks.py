"""Where an offloaded model's bytes are on the host, and how they come to lie in a device's buffer.

Note [Pinned and loose blocks]
In a device's buffer, a block is the tensors of its pieces one after another, in the device's layout.
- A pinned block has exactly those bytes in one stretch of host memory, and is uploaded with one copy.
- A loose block is not copied on the host: its pieces stay where the model had them, in a mapped file or in pageable
  memory, and in the layout that they had. Each is uploaded into its place in the buffer, and repacked there.
An offloaded tensor cannot tell the two apart. Its host bytes are worked out when someone asks, and a piece gets memory
of its own before the first write, since a state dict may share what the model had.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

import torch
from torch import Tensor

from .._files.file_access import is_mapped
from .._matmul.layout_choice import packing_for, placed
from .._runtime import memory, native
from .._runtime.devices import CPU, META
from .._runtime.torch_private import inference
from .._weight.capabilities import describe
from .._weight.weight import Stored, Weight, parts_of, with_parts
from .host_memory import in_whole_vectors, place


def bytes_of(part: Tensor) -> Tensor:
    """View a tensor that has no gaps as its bytes, in the order of memory."""
    return part.as_strided([part.numel()], [1]).view(torch.uint8)


def _offsets(parts: Sequence[Tensor]) -> list[int]:
    """Return where each part starts if they follow one another, and then where they end."""
    return [0, *accumulate(in_whole_vectors(part.nbytes) for part in parts)]


def _has_gaps(part: Tensor) -> bool:
    return not part.is_contiguous() and part.stride() != torch.empty_like(part, device=META).stride()


class Piece:
    """One parameter of a block: a quantized weight or a dense tensor."""

    def __init__(self, stored: Stored, device: torch.device) -> None:
        self._stored, self._device = stored, device
        self._is_own = False  # Whether a write may change `_stored` in place.
        self._original: Stored | None = stored  # `release` hands this back, as long as it has the right values.
        outline = with_parts(stored, [torch.empty_like(part, device=META) for part in parts_of(stored)])
        if isinstance(outline, Weight):  # The plain shifts make room for all that a later write may put into it.
            outline = outline.converted(packing_for(outline, device), META).with_plain_shift()
        self.outline: Stored = outline  # This has the shapes that it has on the device.
        *self.offsets, self.nbytes = _offsets(parts_of(outline))
        self.start = 0  # This is its offset in the block.

    @property
    def needs_repack(self) -> bool:
        stored, outline = self._stored, self.outline
        if not (isinstance(stored, Weight) and isinstance(outline, Weight)):
            return False
        return stored.packing is not outline.packing or len(stored.tensors()) != len(outline.tensors())

    def stored_parts(self) -> Iterator[tuple[int, Tensor]]:
        """Yield each tensor as the host has it, with the offset in the block to which it is uploaded."""
        parts = parts_of(self._stored)
        return zip((self.start + offset for offset in _offsets(parts)), parts, strict=False)

    def host_part(self, index: int) -> Tensor:
        """Return one of its tensors in the device's layout. If it has to be repacked for that, this is a copy."""
        with inference(False):
            return parts_of(self._converted(self._stored, CPU))[index]

    def address_of(self, index: int) -> int:
        """Return an address that stands for one of its tensors, and for no other, without repacking it."""
        parts = parts_of(self._stored)
        return parts[index].data_ptr() if index < len(parts) else parts[-1].data_ptr() + 1

    def pin(self, block: Tensor) -> None:
        """Move it into its block's host memory."""
        parts = parts_of(converted := self._converted(self._stored, CPU))
        places = [place(block, self.start + at, part).copy_(part) for at, part in zip(self.offsets, parts, strict=True)]
        if not all(part.is_cpu and is_mapped(part) for part in parts_of(self._stored)):
            self._original = None  # Keeping it would keep its memory.
        self._stored, self._is_own = with_parts(converted, places), True

    def leave_loose(self) -> None:
        """Leave it where it is, unless it cannot be uploaded from there."""
        parts = parts_of(self._stored)
        can_repack = describe(self._device).has_qrepack_kernels and _offsets(parts)[-1] <= self.nbytes
        if any(not part.is_cpu or _has_gaps(part) for part in parts) or (self.needs_repack and not can_repack):
            self.prepare_write()

    def prepare_write(self) -> None:
        self._original = None
        if not self._is_own:
            with inference(False):
                self._stored, self._is_own = self._converted(self._stored, CPU, copy=True), True

    def release(self) -> Stored:
        """Return it as an ordinary CPU model has it, and let go of its pinned memory, whatever aliases remain."""
        if self._original is None:
            stored = self._stored
            self._original = (
                placed(stored, CPU, copy=True) if isinstance(stored, Weight) else memory.copy_to(stored, CPU)
            )
        self._stored, self._is_own = self._original, False
        return self._stored

    def repack_in(self, buffer: Tensor) -> None:
        """Turn its uploaded bytes into the device's layout, on the current stream."""
        arrived = [
            buffer[offset : offset + part.nbytes].view(part.dtype).as_strided(part.shape, part.stride())
            for offset, part in self.stored_parts()
        ]
        repacked = self._converted(with_parts(self._stored, arrived), buffer.device, copy=True)
        for offset, part in zip(self.offsets, parts_of(repacked), strict=True):
            buffer[self.start + offset :][: part.nbytes].copy_(bytes_of(part))

    def _converted(self, stored: Stored, device: torch.device, copy: bool = False) -> Stored:
        if isinstance(stored, Weight) and isinstance(self.outline, Weight):
            return stored.converted(self.outline.packing, device, copy).with_plain_shift()
        assert isinstance(stored, Tensor)
        return memory.copy_to(stored, device) if copy else stored


@dataclass(eq=False)
class Block:
    """The weights of some layers, which are uploaded together."""

    pieces: list[Piece]
    uses: int = 1  # This is how often it runs in a step. A block with a tied tensor runs twice.
    is_expert: bool = False  # It is one expert of a mixture, and so runs only for the tokens that are sent to it.
    host: Tensor | None = None  # Only a pinned block has it.
    nbytes: int = field(init=False)

    def __post_init__(self) -> None:
        self.nbytes = 0
        for piece in self.pieces:
            piece.start, self.nbytes = self.nbytes, self.nbytes + piece.nbytes

    def pin(self, host: Tensor) -> None:
        for piece in self.pieces:
            piece.pin(host)
        self.host = host

    def stored_parts(self) -> list[tuple[int, Tensor]]:
        return [found for piece in self.pieces for found in piece.stored_parts()]

    def read_ahead(self) -> None:
        """Have the system bring in those of its pages that are on the disk."""
        parts = [part for _, part in self.stored_parts() if part.is_cpu and not _has_gaps(part)]
        native.lib.read_ahead([native.buffer(part) for part in parts if part.nbytes])

    def upload(self, buffer: Tensor, non_blocking: bool = False) -> None:
        """Copy it to the start of a device's buffer. A loose block goes straight from where it is."""
        if self.host is not None:
            buffer[: self.nbytes].copy_(self.host, non_blocking=non_blocking)
            return
        for offset, part in self.stored_parts():
            buffer[offset : offset + part.nbytes].copy_(bytes_of(part))
        self.repack_in(buffer)

    def repack_in(self, buffer: Tensor) -> None:
        for piece in self.pieces:
            if piece.needs_repack:
                piece.repack_in(buffer)
