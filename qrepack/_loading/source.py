"""The caller's state dict, as a load sees it."""

from bisect import bisect_left
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

from torch import Tensor

from .._errors import CheckpointError


class Source:
    """Never changes the mapping, and reads each of its values at most once, since reading may mean a disk."""

    def __init__(self, state_dict: Any) -> None:
        if not isinstance(state_dict, Mapping):
            raise CheckpointError(
                f"The state dict: expected a mapping from keys to tensors, found {type(state_dict).__name__}. "
                "Read a file with `safetensors.torch.load_file` first."
            )
        self._mapping = state_dict
        self._unread = dict.fromkeys(state_dict)
        self._rewritten: dict[str, Any] = {}
        self.metadata: Mapping[str, Any] = getattr(state_dict, "_metadata", None) or {}

    def __contains__(self, key: str) -> bool:
        return key in self._unread

    def unread_keys(self) -> list[str]:
        return list(self._unread)

    def take(self, key: str) -> Any:
        del self._unread[key]
        value = self._rewritten.pop(key) if key in self._rewritten else self._mapping[key]
        return (
            value.detach()
            if isinstance(value, Tensor) and (value.requires_grad or type(value) is not Tensor)
            else value
        )

    def skip(self, keys: Iterable[str]) -> None:
        for key in keys:
            self._unread.pop(key, None)

    def take_under(self, prefix: str) -> dict[str, Any]:
        """Every entry of the mapping itself whose key starts with `prefix`."""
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
        return sorted(self._mapping)
