"""The four questions that every format answers. docs/architecture.md shows how to add a format."""

import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection
from functools import cached_property, lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from .._entries.lazy import Entries, Lazy, LazyTensor, LazyWeight, together
from .._entries.state import EXTRA_STATE, State, stored_objects, stored_tensor
from .._errors import CheckpointError
from .._files.file_contents import Header
from .._runtime.devices import META
from .._weight.parts import plain_weight
from .._weight.scheme import CODE_TYPES, SCALE_DTYPES, Scheme
from .._weight.weight import Weight
from .checkpoint import Checkpoint
from .writer import Writer

BYTE_QTYPES = {codes.dtype: name for name, codes in CODE_TYPES.items() if not codes.is_packed}
SCALED = "scaled float8 or int8"
# Each of these shows that a checkpoint is not plain floats. The first that matches names its format.
_MARKS = {
    "NVFP4": r"[._](weight_scale_2|weight_global_scale)$",
    "MXFP4": r"experts\.\w+_proj_blocks$",
    "SVDQuant": r"\.wscales$",
    "GPTQ or AWQ": r"\.(qweight|qzeros|g_idx)$",
    "bitsandbytes": r"\.(absmax|SCB|quant_state\.bitsandbytes__\w+)$",
    "torchao": r"(\._weight_|\.weight:)(qdata|scale|data)$",
    "HQQ": r"\.W_q$",
    "block-scaled float8": r"\.weight_scale_inv$|experts\.\w+_proj_(weight_)?scale_inv$",
    "FBGEMM float8": r"experts\.\w+_proj_scale$",
    "compressed-tensors": r"\.weight_packed$",
    SCALED: r"\.(weight_scale|scale_weight|comfy_quant)$|experts\.\w+_weight_scale$",
}
_ANY_MARK = re.compile("|".join(_MARKS.values()))
# A tensor of such a name beside a quantized weight changes what the codes mean.
_MODIFIER = re.compile(r"scale|zero|smooth|quant|absmax|svd|^weight[._]")


def foreign_mark_in(keys: Collection[str]) -> tuple[str, str] | None:
    """Return the name of another library's format and a key that shows it, if there is such a key."""
    marked = list(filter(_ANY_MARK.search, keys))
    return next(((name, key) for name, mark in _MARKS.items() for key in marked if re.search(mark, key)), None)


class NotReadError(CheckpointError):
    """A checkpoint may be sound, but qrepack does not read its format."""


def not_read(checkpoint: Checkpoint, name: str, evidence: str) -> CheckpointError:
    return NotReadError(
        f"{checkpoint.location.path} is a {name} checkpoint ({evidence}), which qrepack does not read. Load it with "
        "the library that wrote it, or start from the float checkpoint."
    )


def is_float8(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize == 1


class StoredWeight(NamedTuple):
    """What a checkpoint's headers say of one quantized weight."""

    keys: tuple[str, ...]  # These are the tensors that hold it.
    scheme: Scheme | str  # A scheme that quanto cannot hold exactly is only named.
    shape: tuple[int, ...]
    dtype: torch.dtype
    # Codes in groups may not show the length of a row. The shape then has one group in each row.
    is_shape_known: bool = True


class Format(Writer, ABC):
    """One way to store quantized weights. An instance reads one checkpoint."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint

    @staticmethod
    @abstractmethod
    def claims(checkpoint: Checkpoint) -> bool:
        """Tell whether a checkpoint is in this format, without reading a weight."""

    @abstractmethod
    def weights(self) -> dict[str, StoredWeight]:
        """List the quantized weights, each by the key that a float checkpoint has for it."""

    @abstractmethod
    def read(self, key: str, stored: StoredWeight, dtype: torch.dtype) -> Lazy:
        """Describe one weight in the plain layout, or else its values in `dtype`. See Note [Entries]."""

    @classmethod
    def write(cls, key: str, weight: Weight) -> dict[str, Tensor]:
        """Return the tensors that stand for a plain weight in a file. A `ForeignFormat` may use up its memory."""
        raise CheckpointError(f"qrepack reads {cls.name} checkpoints, and does not write them.")

    @classmethod
    def spelled(cls, key: str, weight: LazyWeight) -> dict[str, LazyTensor]:
        """Describe what `write` returns."""
        parts = tuple(part.header for part in weight.parts)
        headers = _written_headers(cls, weight.scheme, weight.shape, parts)
        tensors = together(lambda: list(cls.write(key, weight.read()).values()), list(headers.values()))
        prefix = key.removesuffix("weight")
        return {prefix + name: tensor for name, tensor in zip(headers, tensors, strict=True)}

    def other_keys(self) -> Collection[str]:
        """List the format's own tensors that belong to no weight."""
        return ()

    def why_not_weights_alone(self) -> str | None:
        """Say what the checkpoint quantizes beyond its `entries`, if it does."""
        return None

    def tensor(self, key: str) -> LazyTensor:
        """Describe a stored tensor, whose reader gets contiguous memory of its own."""
        stored = stored_tensor(self.checkpoint, key)
        if not stored.is_borrowed:
            return stored
        return LazyTensor(*stored.header, lambda: stored.read().clone(memory_format=torch.contiguous_format), key=key)

    def inconsistent(self, reason: str) -> CheckpointError:
        return CheckpointError(
            f"{self.checkpoint.location.path} is a damaged or inconsistent {self.name} checkpoint: {reason}. Download "
            "or write it again."
        )

    @cached_property
    def stored_weights(self) -> dict[str, StoredWeight]:
        return self.weights()

    @cached_property
    def dense_keys(self) -> list[str]:
        """The keys of the model's tensors that are not quantized."""
        taken = {key for stored in self.stored_weights.values() for key in stored.keys}.union(self.other_keys())
        return [key for key in self.checkpoint if key not in taken and self.checkpoint.header_of(key) is not None]

    def entries(self, dtype: torch.dtype) -> Entries:
        """Describe the model's tensors. Those that must be decoded, or are bare float8, get `dtype`."""
        entries: Entries = {key: self.read(key, stored, dtype) for key, stored in self.stored_weights.items()}
        for key in self.dense_keys:
            tensor = self.tensor(key)
            entries[key] = tensor.values(dtype) if is_float8(tensor.dtype) else tensor
        return entries

    @abstractmethod
    def state(self, dtype: torch.dtype) -> State:
        """Describe all that a load takes from the checkpoint. `dtype` is that of `entries`."""

    def stored_dtype(self) -> torch.dtype | None:
        """Find the dtype that most of the bytes have which are not quantized."""
        sizes = Counter[torch.dtype]()
        for header in map(self.checkpoint.header_of, self.dense_keys):
            if header is not None and header.dtype in SCALE_DTYPES:
                sizes[header.dtype] += header.nbytes
        return max(sizes, key=sizes.__getitem__, default=None)

    def dtype(self, default: torch.dtype = torch.bfloat16) -> torch.dtype:
        """Find the model's dtype: the one that its config names, as in transformers, or else its tensors'."""
        config = self.checkpoint.read_config() if self.checkpoint.has_config else {}
        named = getattr(torch, str(config.get("dtype") or config.get("torch_dtype")), None)
        if isinstance(named, torch.dtype) and named in SCALE_DTYPES:
            return named
        return self.stored_dtype() or default


@lru_cache(maxsize=256)  # A model has few kinds of layer, and operators on `meta` are slow.
def _written_headers(
    format: type[Format], scheme: Scheme, shape: tuple[int, ...], parts: tuple[Header, ...]
) -> dict[str, Header]:
    outlines = [torch.empty(part.shape, dtype=part.dtype, device=META) for part in parts]
    written = format.write("weight", plain_weight(scheme, outlines, torch.empty(shape, device=META)))
    return {name: Header(tuple(tensor.shape), tensor.dtype) for name, tensor in written.items()}


class ForeignFormat(Format):
    """A quantized format other than quanto's. It is loaded through its `entries`."""

    def entries(self, dtype: torch.dtype) -> Entries:
        self.refuse_strays()
        return super().entries(dtype)

    def state(self, dtype: torch.dtype) -> State:
        files = self.checkpoint
        objects = {key: value for key, value in stored_objects(files).items() if key.endswith(EXTRA_STATE)}
        entries = self.entries(dtype)
        return State(entries, "foreign", objects=objects, metadata=files.module_metadata, ties=files.ties, files=files)

    def refuse_strays(self) -> None:
        """Refuse tensors that may change what the codes mean. A load would only warn that it skips them."""
        if mark := foreign_mark_in(self.dense_keys):
            raise not_read(self.checkpoint, mark[0], f"it has {mark[1]}")
        # A stack of experts is no `weight`, and may be in float8 though this format does not list it.
        coded = {key for key in self.dense_keys if self.checkpoint.headers[key].dtype in BYTE_QTYPES}
        coded.update(self.stored_weights)
        for key in self.dense_keys:
            layer, _, name = key.replace(".weight.", ".weight_").rpartition(".")
            is_beside_codes = f"{layer}.weight" in self.stored_weights and _MODIFIER.search(name)
            if is_beside_codes or _modifies_one_of(key, coded):
                raise not_read(self.checkpoint, f"{self.name}-like", f"it has {key}, whose meaning is unknown")
            if name == "weight" and not self.checkpoint.headers[key].dtype.is_floating_point:
                raise self.inconsistent(f"{key} holds integers, and has no scale")


def _modifies_one_of(key: str, coded: Collection[str]) -> bool:
    """Tell whether a key is that of some codes with a word such as "scale" after it."""
    cuts = (separator.start() for separator in re.finditer("[._]", key))
    return any(key[:cut] in coded and _MODIFIER.search(key[cut + 1 :]) for cut in cuts)
