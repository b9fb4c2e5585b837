"""The keys under which quanto stores a weight, in a state dict and in a file. No other module spells them."""

from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cached_property

from torch import Tensor

from .._errors import CheckpointError
from .._weight.parts import Part, plain_weight, why_not_parts_of, with_stored_groups
from .._weight.scheme import CODE_TYPES, Scheme
from .._weight.weight import Weight

_PACKED_CODES, _BYTE_CODES, _SCALE, _SHIFT = _SUFFIXES = "._data._data", "._data", "._scale", "._shift"
ACTIVATION_SCALES = ("input_scale", "output_scale")
MISFIT_REMEDY = "Use the model configuration and the quantization map that the checkpoint was saved with."


def part_keys(key: str, qtype: str) -> tuple[str, ...]:
    """Name the tensors that stand for the weight `key`, in the order of `Weight.tensors()`."""
    if CODE_TYPES[qtype].is_packed:
        return key + _PACKED_CODES, key + _SCALE, key + _SHIFT
    return key + _BYTE_CODES, key + _SCALE


def scale_key(key: str) -> str:
    """Name the one part that the weight `key` has in every qtype."""
    return key + _SCALE


def tensor_key(key: str) -> str:
    """Return the key of the parameter that a stored tensor is, or is a part of."""
    head, weight, part = key.rpartition("weight._")
    return head + "weight" if weight and "._" + part in _SUFFIXES else key


def is_part(key: str) -> bool:
    return tensor_key(key) != key


def is_codes(key: str) -> bool:
    return key.endswith(_BYTE_CODES)


def quantized_modules_in(keys: Iterable[str]) -> list[str]:
    """Name the modules that have quanto's activation scales. Those that are not frozen have no other mark."""
    return [key.rpartition(".")[0] for key in keys if key.endswith(".output_scale")]


def assembled(key: str, tensors: Mapping[str, Tensor], scheme: Scheme, skeleton: Tensor) -> Weight:
    """Build a plain weight over the stored tensors themselves, once they are found to fit the skeleton."""
    parts = {name: tensors[name] for name in part_keys(key, scheme.qtype)}
    scheme = with_stored_groups(scheme, skeleton.shape, parts[scale_key(key)])
    if misfit := why_not_parts_of(scheme, skeleton.shape, parts):
        raise CheckpointError(f"{misfit}. {MISFIT_REMEDY}")
    return plain_weight(scheme, parts.values(), skeleton)


class StoredParts:
    """What the headers alone say of the weight `key`."""

    def __init__(self, key: str, header_of: Callable[[str], Part | None]) -> None:
        self.is_packed = header_of(key + _BYTE_CODES) is None
        found = {name: header_of(name) for name in part_keys(key, "qint4" if self.is_packed else "qint8")}
        self.parts = {name: part for name, part in found.items() if part is not None}
        self.absent = [name for name in found if name not in self.parts]
        self.has_zero_points = key + _SHIFT in self.parts and not self.parts[key + _SHIFT].dtype.is_floating_point
        self.grouped_shape: tuple[int, ...] = ()  # This is the shape of the codes with one group in each row.
        if not self.absent:
            codes, scale, *_ = self.parts.values()
            self.grouped_shape = (*(scale if self.is_packed else codes).shape[:1], *codes.shape[1:])

    @cached_property
    def qtypes(self) -> list[str]:
        """The qtypes that the parts fit. A few rows of packed codes fit two."""
        is_sound = bool(self.grouped_shape) and all(self.grouped_shape)
        candidates = (name for name, codes in reversed(CODE_TYPES.items()) if codes.is_packed == self.is_packed)
        return [q for q in candidates if is_sound and not why_not_parts_of(Scheme(q), self.grouped_shape, self.parts)]


def frozen_weights_in(keys: Iterable[str]) -> Collection[str]:
    """List the keys of the weights that are stored in parts."""
    return dict.fromkeys(map(tensor_key, filter(is_part, keys)))
