"""Reads entries for a model, each tensor in the way that suits its use. See Note [Reading a checkpoint]."""

from collections.abc import Iterator

from torch import Tensor

from .._entries.lazy import Lazy, LazyTensor, LazyWeight, refuse_broken_scales
from .._files.places import Place
from .._files.reading import Use
from .._files.stored_tensors import StoredTensors
from .._model.inventory import Slot
from .._runtime import memory
from .._weight.parts import plain_weight
from .._weight.weight import Weight


class EntryReader:
    def __init__(self, files: StoredTensors | None) -> None:
        self._files = files

    def tensor(self, entry: LazyTensor, use: Use) -> Tensor:
        if entry.uncast is not None:
            return memory.cast(self.tensor(entry.uncast, "convert"), entry.dtype)
        if entry.place is not None and self._files is not None:
            return self._files.take(entry.place, use)
        return entry.read()

    def weight(self, slot: Slot, entry: LazyWeight, use: Use) -> Weight:
        """Read a plain weight. It gets the skeleton's strides, as in quanto."""
        parts = [self.tensor(part, use) for part in entry.parts]
        weight = plain_weight(entry.scheme, parts, slot.tensor)
        refuse_broken_scales(slot.key, weight)
        return weight


def places_read(entry: Lazy, use: Use) -> Iterator[tuple[Place, Use]]:
    """List what an `EntryReader` takes from the files for an entry, in order."""
    if isinstance(entry, LazyWeight):
        for part in entry.parts if entry.floats is None else (entry.floats,):
            yield from places_read(part, use)
    elif entry.uncast is not None:
        yield from places_read(entry.uncast, "convert")
    elif entry.place is not None:
        yield entry.place, use


def source_of(entry: Lazy) -> Lazy:
    """Return the entry as it was before it was cast or quantized."""
    earlier = entry.floats if isinstance(entry, LazyWeight) else entry.uncast
    return entry if earlier is None else source_of(earlier)
