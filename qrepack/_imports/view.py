"""Entries as a checkpoint in quanto's format, or as a float one. See Note [Lazy values]."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from .._files.file_contents import Contents, Extent
from .._files.reading import Batch, Use
from .._files.weight_files import WeightFile
from .._formats.checkpoint import Checkpoint, GivenMap
from .._formats.lazy import Entries, LazyTensor, LazyWeight
from .._formats.quanto_keys import ACTIVATION_SCALES, part_keys
from .changes import Changes

_AHEAD_BYTES = 256 << 20


class View(Checkpoint):
    """What still lies in a file is read or mapped like any checkpoint's tensor, and the rest is made when it is read.

    Without `keeps_meta_values`, nothing is made for a tensor that goes to the meta device. `given_map` says what to
    quantize of entries that are all floats.
    """

    def __init__(
        self,
        base: Checkpoint,
        entries: Entries,
        changes: Changes,
        keeps_meta_values: bool = False,
        given_map: GivenMap = None,
    ) -> None:
        vars(self).update(vars(base))
        self.changes, self._keeps_meta_values = changes, keeps_meta_values
        tensors, layers = _in_quantos_keys(entries)
        self._made = {key: tensor for key, tensor in tensors.items() if tensor.place is None}
        self._waiting: dict[str, tuple[WeightFile, str]] = {}
        self._ready: dict[str, torch.Tensor] = {}
        self._batch: Batch | None = None
        contents: dict[WeightFile, Contents] = {}
        for key, tensor in tensors.items():
            file, offset = tensor.place or (next(iter(base.files.values())), None)
            contents.setdefault(file, Contents()).headers[key] = tensor.header
            if offset is not None:
                contents[file].extents[key] = Extent(offset, tensor.nbytes)
        self.index, self.files = None, {file.path.name: file.holding(found) for file, found in contents.items()}
        self._gather_keys()
        self._start_reading()
        self._objects = {key: value for key, value in base._objects.items() if key.endswith("_extra_state")}
        self._metadata, self.aliases = base._metadata, base.aliases & self.headers.keys()
        self.ties = {key: kept for key, kept in base.ties.items() if key in entries and kept in entries}
        self.embedded_maps, self.given_map = {}, layers or given_map

    @contextmanager
    def reading(self, uses: Mapping[str, Use]) -> Iterator[Batch]:
        """Read codes in batches too. The loader's own batch skips a weight whose scales have to be made."""
        self._waiting = {key: home for key, use in uses.items() if use == "keep" and (home := self.home_for_batch(key))}
        try:
            with super().reading({key: "batch" if key in self._waiting else use for key, use in uses.items()}) as batch:
                self._batch = batch
                yield batch
        finally:
            self._waiting, self._ready, self._batch = {}, {}, None

    def _read_with_followers(self, key: str, batch: Batch) -> None:
        """The model keeps them all, so reading ahead costs no memory."""
        nbytes = 0
        for name in dict.fromkeys([key, *self._waiting]):
            file, stored_key = self._waiting.pop(name)
            self._ready[name] = file.allocate(stored_key)
            batch.add_tensor(batch.place_of(file, stored_key), self._ready[name])
            if (nbytes := nbytes + self._ready[name].nbytes) >= _AHEAD_BYTES:
                break
        batch.flush()

    def read(self, key: str) -> Any:
        if key in self._waiting and self._batch is not None:
            self._read_with_followers(key, self._batch)
        if key in self._ready:
            tensor = self._ready.pop(key)
        elif key not in self._made:
            return super().read(key)
        elif self._uses.get(key) == "leave" and not self._keeps_meta_values:
            return self._made[key].outline()
        else:
            tensor = self._made[key].read()
            if self._bar is not None:
                self._bar.update(tensor.nbytes)
        self._claimable[id(tensor)] = tensor
        return tensor


def _in_quantos_keys(entries: Entries) -> tuple[dict[str, LazyTensor], dict[str, dict[str, str]]]:
    """Return the tensors and the quantization map."""
    tensors, layers = dict[str, LazyTensor](), {}
    ones: dict[torch.dtype, LazyTensor] = {}
    for key, value in entries.items():
        if isinstance(value, LazyWeight) and key.rpartition(".")[2] == "weight":
            tensors.update(zip(part_keys(key, value.scheme.qtype), value.parts, strict=True))
            one = ones.setdefault(value.dtype, LazyTensor.full((), 1, value.dtype))
            tensors |= {key.removesuffix("weight") + name: one for name in ACTIVATION_SCALES}
            layers[key.rpartition(".")[0]] = {"weights": value.scheme.qtype, "activations": "none"}
        else:
            tensors[key] = value.values()
    return tensors, layers
