"""The caller's state dict, as a load sees it."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any, Literal

import torch
from torch import Tensor

from .._errors import CheckpointError
from .names import Names, renamed, renamed_metadata

# What becomes of a stored tensor: the model keeps it as it is, something else is made from it, or it stays on disk.
Use = Literal["keep", "convert", "leave"]


class FileBacked(Mapping[str, Any]):
    """A state dict in files, which gains from knowing what will be read."""

    ties: Mapping[str, str]
    """The weights that a file ties to another, each with the key of that one."""

    def size_of(self, key: str) -> int:
        raise NotImplementedError

    def dtype_of(self, key: str) -> torch.dtype | None:
        raise NotImplementedError

    def reading(self, uses: Mapping[str, Use]) -> AbstractContextManager[None]:
        raise NotImplementedError

    def claim(self, tensor: Tensor) -> bool:
        raise NotImplementedError


class Source:
    """A state dict under the model's names. It is never changed, and each value is read once at most."""

    def __init__(self, state_dict: Any, names: Names) -> None:
        if not isinstance(state_dict, Mapping):
            raise CheckpointError(
                f"The state dict: expected a mapping from keys to tensors, found {type(state_dict).__name__}. "
                "To load a file, use `qrepack.load`."
            )
        self._mapping = state_dict
        self._files = state_dict if isinstance(state_dict, FileBacked) else None
        keys = list(state_dict)
        if strangers := [key for key in keys if not isinstance(key, str)]:
            raise CheckpointError(f"The state dict: expected names as keys, found {strangers[0]!r}. Remove that entry.")
        translate = names.of_keys(keys)
        self.origins = renamed(keys, translate)
        self._unread = dict.fromkeys(self.origins)
        self._rewritten: dict[str, Any] = {}
        ties = {} if self._files is None else self._files.ties
        self.ties = {translate(key): translate(kept) for key, kept in ties.items()}
        self.metadata = renamed_metadata(getattr(state_dict, "_metadata", None) or {}, translate)

    def __contains__(self, key: str) -> bool:
        return key in self._unread

    def unread_keys(self) -> list[str]:
        """List the keys that nothing has taken, as the checkpoint spells them."""
        return [self.origins.get(key, key) for key in self._unread]

    def take(self, key: str) -> Any:
        del self._unread[key]
        value = self._rewritten.pop(key) if key in self._rewritten else self._mapping[self.origins[key]]
        return (
            value.detach()
            if isinstance(value, Tensor) and (value.requires_grad or type(value) is not Tensor)
            else value
        )

    def size_of(self, key: str) -> int:
        if key not in self._rewritten and self._files is not None:
            return self._files.size_of(self.origins[key])
        return getattr(
            self._rewritten[key] if key in self._rewritten else self._mapping[self.origins[key]], "nbytes", 0
        )

    def dtype_in_file(self, key: str) -> torch.dtype | None:
        """Return a tensor's dtype without reading it, or None for a value that is in memory."""
        if key in self._rewritten or key not in self.origins or self._files is None:
            return None
        return self._files.dtype_of(self.origins[key])

    def dtype_of(self, key: str) -> torch.dtype | None:
        """Return the dtype of a tensor that is in a file, or that the load has made."""
        return self.dtype_in_file(key) or getattr(self._rewritten.get(key), "dtype", None)

    def reader(self, key: str) -> Callable[[], Any]:
        """Return a function that gives a key's value at any later time, whether or not it has been taken."""
        value = self._rewritten.get(key)
        return lambda: self._mapping[self.origins[key]] if value is None else value

    def reading(self, uses: Iterable[tuple[str, Use]]) -> AbstractContextManager[None]:
        """Announce the keys that the `with` block will take, in order. A wrong use costs time, and changes no value."""
        if self._files is None:
            return nullcontext()
        return self._files.reading({self.origins[key]: use for key, use in uses if key not in self._rewritten})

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

    def put(self, entries: Mapping[str, Any]) -> None:
        self._rewritten.update(entries)
        self._unread.update(dict.fromkeys(entries))

    @cached_property
    def _sorted_keys(self) -> list[str]:
        return sorted(self.origins)
