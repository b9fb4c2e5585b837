"""A model's state as a producer gives it: the entries, and what the source says about its modules."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from torch import Tensor

from .._errors import CheckpointError
from .._files.stored_tensors import StoredTensors
from .._weight.scheme import Quantization
from .lazy import Entries, Lazy, LazyTensor, LazyWeight

EXTRA_STATE = "_extra_state"
Quantizations = dict[str, Quantization]


@dataclass(frozen=True)
class State:
    """See Note [Entries]."""

    entries: Entries
    # "float" and "foreign" have the tensors of the float model, and in "foreign" some of them are quantized. "quanto"
    # is the state of a model with quantized layers, which have scales for their activations, and may be unfolded.
    kind: Literal["float", "foreign", "quanto"]
    quantizations: Quantizations | None = None  # This is the quantization map, if one comes with the source.
    objects: dict[str, Any] = field(default_factory=dict)  # These are the values that are no tensors.
    metadata: Mapping[str, Any] = field(default_factory=dict)  # This is torch's `_metadata`, by module.
    ties: Mapping[str, str] = field(default_factory=dict)  # For a tensor that the file ties to another, that one's key.
    files: StoredTensors | None = None
    may_lack_dimensions: bool = False  # Whether the file's format cannot hold every shape.

    @property
    def source(self) -> object:
        """What a message calls the source."""
        return "The state dict" if self.files is None else self.files.location.path


def stored_tensor(files: StoredTensors, key: str) -> LazyTensor:
    place = files.place_of(key)
    if place is not None and place.extent.stride is None:
        return LazyTensor.at(place, key)
    header = files.header_of(key)
    assert header is not None
    return LazyTensor(*header, lambda: files[key].detach(), is_borrowed=True, key=key)


def stored_tensors(files: StoredTensors) -> Entries:
    """Describe every tensor of the files as it is stored."""
    return {key: stored_tensor(files, key) for key in files if files.header_of(key) is not None}


def stored_state(files: StoredTensors) -> State:
    """Describe the files as a float model's state."""
    entries = stored_tensors(files)
    objects = stored_objects(files)
    return State(entries, "float", objects=objects, metadata=files.module_metadata, ties=files.ties, files=files)


def stored_objects(files: StoredTensors) -> dict[str, Any]:
    return {key: files[key] for key in files if files.header_of(key) is None}


class GivenTensor(LazyTensor):
    """A value of the caller's mapping, which may read a file each time that it is asked.

    So it is asked once, when the shape or the values are first needed, and the answer is kept only until it is read.
    """

    __slots__ = ("_fetched", "_mapping")

    def __init__(self, mapping: Mapping[str, Any], key: str) -> None:
        self._mapping = mapping
        self._fetched: list[Any] = []
        self.key = key
        self.place = self.encoding = self.uncast = None
        self.is_borrowed = True

    def __getattr__(self, name: str) -> Any:
        """Python asks here for the fields that have not been set yet."""
        if name not in ("shape", "dtype"):
            raise AttributeError(name)
        self.peek()
        return object.__getattribute__(self, name)

    def value(self) -> Any:
        """Return whatever the mapping has, be it a tensor or not."""
        if not self._fetched:
            self._fetched.append(self._mapping[str(self.key)])
        return self._fetched[0]

    def peek(self) -> Tensor:
        value = self.value()
        if not isinstance(value, Tensor):
            raise no_tensor(str(self.key), value)
        self.shape = tuple(value.shape)
        self.dtype = value.dtype
        return value.detach() if value.requires_grad or type(value) is not Tensor else value

    def read(self) -> Tensor:
        tensor = self.peek()
        self._fetched.clear()
        return tensor


def no_tensor(key: str, value: object) -> CheckpointError:
    return CheckpointError(f"{key}: expected a torch.Tensor, found {type(value).__name__}. Convert it first.")


def given_state(state_dict: object) -> State:
    """Describe the caller's state dict, tensor by tensor. It is never changed."""
    if not isinstance(state_dict, Mapping):
        raise CheckpointError(
            f"The state dict: expected a mapping from keys to tensors, found {type(state_dict).__name__}. "
            "To load a file, use `qrepack.load`."
        )
    entries: Entries = {}
    objects = {}
    for key in state_dict:
        if not isinstance(key, str):
            raise CheckpointError(f"The state dict: expected names as keys, found {key!r}. Remove that entry.")
        if key.endswith(EXTRA_STATE):
            objects[key] = state_dict[key]
        else:
            entries[key] = GivenTensor(state_dict, key)
    return State(entries, "float", objects=objects, metadata=getattr(state_dict, "_metadata", None) or {})


def is_deferred(entry: Lazy) -> bool:
    """Tell whether even an entry's shape must not be asked for before its turn."""
    return isinstance(entry.parts[0] if isinstance(entry, LazyWeight) else entry, GivenTensor)


def stored_keys(key: str, entry: Lazy) -> list[str]:
    """Name an entry as its source does."""
    parts = entry.parts if isinstance(entry, LazyWeight) else (entry,)
    return list(dict.fromkeys(part.key for part in parts if part.key is not None)) or [key]
