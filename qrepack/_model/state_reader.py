"""The caller's state dict, as a load sees it."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._errors import CheckpointError
from .._files.reading import Batch, Use
from .._files.weight_files import WeightFile, read_joined
from .._formats.checkpoint import Checkpoint
from .._libraries.transformers_keys import Derivation
from .._weight.parts import Part
from .names import Names, renamed, renamed_metadata


class Derived(NamedTuple):
    """A tensor that the load makes from others when its turn comes."""

    outline: Tensor  # It is on `meta`.
    read: Callable[[], Tensor]


class _Results:
    """The tensors of a derivation. All are built when the first is asked for, and each is kept until its turn."""

    def __init__(self, derivation: Derivation, read: Callable[[str], Tensor]) -> None:
        self._derivation, self._read, self._waiting = derivation, read, dict[str, Tensor]()

    def take(self, key: str) -> Tensor:
        if key not in self._waiting:
            self._waiting = self._derivation.convert({name: self._read(name) for name in self._derivation.inputs})
        return self._waiting.pop(key)


class _Slices:
    """Cuts up a tensor that can only be had whole, and holds it until its last slice has been asked for."""

    def __init__(self, read: Callable[[], Tensor]) -> None:
        self._read, self._whole = read, list[Tensor]()

    def __call__(self, index: int) -> Tensor:
        whole = self._whole.pop() if self._whole else self._read()
        if index + 1 < len(whole):
            self._whole.append(whole)
        return whole[index]


class StateReader:
    """A state dict under the model's names. It is never changed, and each value is read once at most."""

    def __init__(self, state_dict: object, names: Names, is_float: bool = False) -> None:
        if not isinstance(state_dict, Mapping):
            raise CheckpointError(
                f"The state dict: expected a mapping from keys to tensors, found {type(state_dict).__name__}. "
                "To load a file, use `qrepack.load`."
            )
        self._mapping, self.names = state_dict, names
        self._files = state_dict if isinstance(state_dict, Checkpoint) else None
        self.has_files = self._files is not None
        keys = list(state_dict)
        if strangers := [key for key in keys if not isinstance(key, str)]:
            raise CheckpointError(f"The state dict: expected names as keys, found {strangers[0]!r}. Remove that entry.")
        self._aliases = set(() if self._files is None else self._files.aliases)
        renames, derivations = names.rearrangement(keys, is_float, self._outline)
        consumed = {key for derivation in derivations for key in derivation.inputs}
        keys = [key for key in keys if key not in consumed]
        by_name = names.of_keys([key for key in keys if key not in renames and key not in self._aliases])

        def translate(key: str) -> str:
            return names.inside_wrappers(renames[key]) if key in renames else by_name(key)

        self.origins = renamed(keys, translate)
        self._rewritten: dict[str, Any] = {}
        self._derived: dict[str, Derived] = {}
        self._derivations = {names.inside_wrappers(derivation.target): derivation for derivation in derivations}
        for derivation in derivations:
            results = _Results(derivation, state_dict.__getitem__)
            outlines = derivation.outlines or derivation.convert({key: self._outline(key) for key in derivation.inputs})
            for key, outline in outlines.items():
                self._derived[names.inside_wrappers(key)] = Derived(outline, partial(results.take, key))
        self._unread = dict.fromkeys([*self.origins, *self._derived])
        ties = {} if self._files is None else self._files.ties
        self.ties = {translate(key): translate(kept) for key, kept in ties.items()}
        self.metadata = renamed_metadata(getattr(state_dict, "_metadata", None) or {}, translate)

    def __contains__(self, key: str) -> bool:
        return key in self._unread

    def unread_keys(self) -> list[str]:
        """List the keys that nothing has taken, as the checkpoint spells them."""
        return [self.origins.get(key, key) for key in self._unread if self.origins.get(key) not in self._aliases]

    def take(self, key: str) -> Any:
        del self._unread[key]
        value = self._rewritten.pop(key) if key in self._rewritten else self._read(key)
        return (
            value.detach()
            if isinstance(value, Tensor) and (value.requires_grad or type(value) is not Tensor)
            else value
        )

    def _read(self, key: str) -> Any:
        return self._derived[key].read() if key in self._derived else self._mapping[self.origins[key]]

    def _outline(self, stored_key: str) -> Tensor:
        header: Any = self._mapping[stored_key] if self._files is None else self._files.header_of(stored_key)
        return torch.empty(header.shape, dtype=header.dtype, device="meta")

    def header_of(self, key: str) -> Part | None:
        """Return the shape and the dtype of a tensor that is in a file or that the load makes, without reading it."""
        if key in self._rewritten:
            return value if isinstance(value := self._rewritten[key], Tensor) else None
        if key in self._derived:
            return self._derived[key].outline
        return self._files.header_of(self.origins[key]) if self._files is not None and key in self.origins else None

    def home_for_batch(self, key: str) -> tuple[WeightFile, str] | None:
        """Return a key's file and its key there, if a `Batch` can read it."""
        if self._files is None or key in self._rewritten or key in self._derived:
            return None
        return self._files.home_for_batch(self.origins[key])

    def size_of(self, key: str) -> int:
        return 0 if (header := self.header_of(key)) is None else math.prod(header.shape) * header.dtype.itemsize

    def dtype_of(self, key: str) -> torch.dtype | None:
        return None if (header := self.header_of(key)) is None else header.dtype

    def reader(self, key: str) -> Callable[[], Any]:
        """Return a function that gives a key's value at any later time, whether or not it has been taken."""
        value, derived = self._rewritten.get(key), self._derived.get(key)
        if value is None and derived is not None:
            return derived.read
        return lambda: self._mapping[self.origins[key]] if value is None else value

    def outline_of(self, key: str) -> Tensor | None:
        """Return a tensor on `meta` like the key's, or None if its value is no plain tensor."""
        header = self.header_of(key)
        if header is None or key in self._rewritten:
            value = self.reader(key)()
            header = value if type(value) in (Tensor, nn.Parameter) else None
        return None if header is None else torch.empty(header.shape, dtype=header.dtype, device="meta")

    def slice_reader(self, key: str) -> Callable[[int], Tensor]:
        """Return a function that gives one matrix of a stack. Where it can, it reads no more than that matrix."""
        derivation = None if key in self._rewritten else self._derivations.get(key)
        if derivation is not None and (rows_by_expert := derivation.rows_by_expert):
            return lambda index: self._joined(rows_by_expert[index])
        if derivation is not None and derivation.works_on_slices:
            inputs, convert = {name: self._stored_slices(name) for name in derivation.inputs}, derivation.convert
            return lambda index: next(iter(convert({n: read(index)[None] for n, read in inputs.items()}).values()))[0]
        is_stored = key not in self._rewritten and key not in self._derived
        return self._stored_slices(self.origins[key]) if is_stored else _Slices(self.reader(key))

    def _joined(self, stored_keys: list[str]) -> Tensor:
        homes = [home for key in stored_keys if self._files is not None and (home := self._files.home_for_batch(key))]
        if len(homes) == len(stored_keys) and (joined := read_joined(homes)) is not None:
            return joined
        pieces = [self._mapping[key] for key in stored_keys]
        return torch.cat(pieces) if len(pieces) > 1 else pieces[0]

    def _stored_slices(self, stored_key: str) -> Callable[[int], Tensor]:
        if self._files is not None and (home := self._files.home_for_batch(stored_key)):
            return partial(home[0].read_slice, home[1])
        return _Slices(partial(self._mapping.__getitem__, stored_key))

    def replace(self, key: str, derived: Mapping[str, Derived]) -> None:
        """Offer tensors that are made from a key's value in place of that value."""
        self._rewritten.pop(key, None)
        del self._unread[key]
        self._derived |= derived
        self._unread |= dict.fromkeys(derived)

    def reading(self, uses: Iterable[tuple[str, Use]]) -> AbstractContextManager[Batch | None]:
        """Announce the keys that the `with` block will take, in order. A wrong use costs time, and changes no value."""
        if self._files is None:
            return nullcontext()
        stored = ((key, use) for key, use in uses if key not in self._rewritten and key not in self._derived)
        return self._files.reading({self.origins[key]: use for key, use in stored})

    def claim(self, tensors: Iterable[Tensor]) -> bool:
        """Tell whether the model may keep these tensors, which were taken, instead of copies. Only one claim holds."""
        return self._files is not None and all(map(self._files.claim, tensors))

    def duplicate(self, key: str, as_key: str) -> None:
        self.put(dict.fromkeys((key, as_key), self.take(key)))

    def skip(self, keys: Iterable[str]) -> None:
        for key in keys:
            self._unread.pop(key, None)

    def take_under(self, prefix: str) -> dict[str, Any]:
        """Take every entry of the mapping itself whose key starts with `prefix`."""
        keys, entries = self._sorted_keys, {}
        index = bisect_left(keys, prefix)
        while index < len(keys) and keys[index].startswith(prefix):
            if keys[index] in self:
                entries[keys[index]] = self.take(keys[index])
            index += 1
        return entries

    def put(self, entries: Mapping[str, object]) -> None:
        self._rewritten.update(entries)
        self._unread.update(dict.fromkeys(entries))

    @cached_property
    def _sorted_keys(self) -> list[str]:
        return sorted([*self.origins, *self._derived])
