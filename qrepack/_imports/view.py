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
        self._tensors, self._direct = tensors, set[str]()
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
        """Read codes natively too. The loader's own batch skips a weight whose scales have to be made."""
        self._direct = {key for key, use in uses.items() if use == "keep" and self.home_for_batch(key)}
        with super().reading({key: "batch" if key in self._direct else use for key, use in uses.items()}) as batch:
            yield batch

    def read(self, key: str) -> Any:
        lazy = self._tensors[key]
        if lazy.place is not None and key not in self._direct:
            return super().read(key)
        if self._uses.get(key) == "leave" and not self._keeps_meta_values:
            return lazy.outline()
        tensor = lazy.read()
        self._claimable[id(tensor)] = tensor
        if self._bar is not None:
            self._bar.update(lazy.nbytes)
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
