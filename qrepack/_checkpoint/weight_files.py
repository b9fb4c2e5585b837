"""One file of tensors: safetensors, or what `torch.save` writes. Opening one maps it, and reads no tensor."""

import base64
import io
import json
import math
import pickle
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from .._errors import CheckpointError
from .file_names import PICKLE_SUFFIXES, SAFETENSORS_SUFFIXES
from .json_files import parse_json, read_bytes, refuse_lfs_pointer

# Entries of a safetensors header. Saved checkpoints depend on these names: see docs/checkpoints.md.
_EMBEDDED_MAP, _MODULE_METADATA, _OBJECTS = "quantization_map_base64", "qrepack.module_metadata", "qrepack.objects"
_DTYPES = {
    **{
        f"{kind}{bits}": getattr(torch, f"{name}{bits}")
        for kind, name in (("I", "int"), ("U", "uint"))
        for bits in (8, 16, 32, 64)
    },
    **{"F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32, "F64": torch.float64},
    **{"F8_E4M3": torch.float8_e4m3fn, "F8_E4M3FNUZ": torch.float8_e4m3fnuz, "F8_E5M2": torch.float8_e5m2},
    **{"F8_E5M2FNUZ": torch.float8_e5m2fnuz, "BOOL": torch.bool, "C64": torch.complex64},
}
Reader = Callable[[str], Tensor]


class Header(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class WeightFile:
    def __init__(self, path: Path) -> None:
        self.path, self._identity = path, _identity(path)
        self.headers: dict[str, Header] = {}
        self.objects: dict[str, Any] = {}  # Values that are not tensors.
        self.aliases: dict[str, str] = {}  # Tied keys that were left out, and the key that holds each.
        self.module_metadata: Mapping[str, Any] = {}
        self.embedded_map: Any = None

    def open(self) -> Reader:
        """A new mapping of the file, which lasts as long as the reader or a tensor from it."""
        try:
            return self._open()
        finally:
            if _identity(self.path) != self._identity:
                raise CheckpointError(f"{self.path} changed while it was read. Try again once it is written.")

    def _open(self) -> Reader:
        raise NotImplementedError


def open_weight_file(path: Path) -> WeightFile:
    start = read_bytes(path, 64)
    refuse_lfs_pointer(start, path)
    suffix = path.suffix[1:].lower()
    if start[8:9] == b"{" or suffix in SAFETENSORS_SUFFIXES:
        return _SafetensorsFile(path)
    if start.startswith((b"PK", b"\x80")) or suffix in PICKLE_SUFFIXES:
        return _PickleFile(path, is_mappable=start.startswith(b"PK"))
    raise CheckpointError(f"{path} is no safetensors, .pt or .bin file, nor an index. Pass one, or its folder.")


def _identity(path: Path) -> tuple[int, int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


class _SafetensorsFile(WeightFile):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        file = self._safe_open()
        for key in file.keys():  # noqa: SIM118
            tensor = file.get_slice(key)
            if (dtype := _DTYPES.get(tensor.get_dtype())) is None:
                raise CheckpointError(
                    f"{path}: {key} is {tensor.get_dtype()}, which quanto never saves. Is it quanto's?"
                )
            self.headers[key] = Header(tuple(tensor.get_shape()), dtype)
        notes = file.metadata() or {}
        # As safetensors' own `save_model` records them.
        self.aliases = {key: kept for key, kept in notes.items() if kept in self.headers and key != "format"}
        if _EMBEDDED_MAP in notes:
            self.embedded_map = parse_json(self._decoded(notes, _EMBEDDED_MAP), f"{_EMBEDDED_MAP} in {path}")
        if _MODULE_METADATA in notes:
            self.module_metadata = parse_json(notes[_MODULE_METADATA].encode(), f"{_MODULE_METADATA} in {path}")
        if _OBJECTS in notes:
            self.objects = _unpickle(io.BytesIO(self._decoded(notes, _OBJECTS)), f"{_OBJECTS} in {path}")

    def _decoded(self, notes: Mapping[str, str], name: str) -> bytes:
        try:
            return base64.b64decode(notes[name])
        except ValueError as error:
            raise CheckpointError(f"{name} in {self.path} is not base64 ({error}). Download the file again.") from None

    def _safe_open(self) -> Any:
        try:
            return safe_open(self.path, framework="pt")
        except (SafetensorError, OSError) as error:
            raise CheckpointError(
                f"{self.path} is truncated, damaged or not safetensors ({error}). Download or copy it again."
            ) from error

    def _open(self) -> Reader:
        reader: Reader = self._safe_open().get_tensor
        return reader


class _PickleFile(WeightFile):
    def __init__(self, path: Path, is_mappable: bool) -> None:
        super().__init__(path)
        content = _unpickle(path, str(path), is_mappable)
        state = _state_inside(content)
        self._unmappable = None if is_mappable else state
        self.embedded_map = None if state is content else content.get("quantization_map")
        self.module_metadata = getattr(state, "_metadata", {})
        for key, value in state.items():
            if isinstance(value, Tensor):
                self.headers[key] = Header(tuple(value.shape), value.dtype)
            else:
                self.objects[key] = value

    def _open(self) -> Reader:
        return (self._unmappable or _state_inside(_unpickle(self.path, str(self.path), True))).__getitem__


def _state_inside(content: dict[str, Any]) -> dict[str, Any]:
    """Training scripts save it beside other things."""
    nested = (content.get(key) for key in ("state_dict", "model_state_dict", "model"))
    return next((state for state in nested if isinstance(state, dict)), content)


def _unpickle(file: Path | io.BytesIO, name: str, mmap: bool = False) -> dict[str, Any]:
    try:
        content = torch.load(file, map_location="cpu", weights_only=True, mmap=mmap)
    except pickle.UnpicklingError as error:
        raise CheckpointError(
            f"{name} is damaged, or in a form whose loading could run code. If you trust it, read it with "
            "torch.load(weights_only=False) and pass its state dict to qrepack.requantize."
        ) from error
    except Exception as error:  # A damaged pickle raises almost anything.
        reason = str(error).partition("\n")[0]
        raise CheckpointError(f"{name} is truncated or damaged ({reason:.150}). Download or copy it again.") from error
    if not isinstance(content, dict) or not all(isinstance(key, str) for key in _state_inside(content)):
        raise CheckpointError(f"{name}: expected a state dict, found a {type(content).__name__}. Save `state_dict()`.")
    return content


def notes_for(module_metadata: Mapping[str, Any], objects: Mapping[str, Any]) -> dict[str, str]:
    """The header entries that carry what safetensors has no place for. Raises if they would not load."""
    try:
        notes = {_MODULE_METADATA: json.dumps(module_metadata, separators=(",", ":"))}
    except (TypeError, ValueError) as error:
        raise CheckpointError(f"The state dict's _metadata is not JSON ({error}). Keep it to plain values.") from error
    for key, value in objects.items():
        try:
            torch.load(io.BytesIO(_pickled(value)), map_location="cpu", weights_only=True)
        except (pickle.PickleError, AttributeError, TypeError) as error:
            raise CheckpointError(
                f"{key} cannot be saved, since loading it would have to run code. Make it of tensors, numbers, "
                "strings, lists and dicts."
            ) from error
    return notes | ({_OBJECTS: base64.b64encode(_pickled(dict(objects))).decode()} if objects else {})


def _pickled(value: Any) -> bytes:
    torch.save(value, buffer := io.BytesIO())
    return buffer.getvalue()
