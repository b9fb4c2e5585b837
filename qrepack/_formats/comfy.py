"""ComfyUI's formats: int8, with or without a rotation, and scaled float8 under its old and its new keys.

A layer `L` has `L.weight` and `L.weight_scale`, and is declared by JSON in the tensor `L.comfy_quant` or in the file's
notes. The old float8 files have `L.scale_weight` instead, and no declarations. Float8 that nothing declares, as Black
Forest Labs and NVIDIA's ModelOpt publish it, has the same meaning. ModelOpt gives a stack of experts `S` the scale
`S_weight_scale`.
"""

import json
import math
import re
from collections.abc import Callable, Collection, Iterator
from functools import cache, cached_property
from itertools import chain

import torch
from torch import Tensor

from .._entries.lazy import Entries, Lazy, LazyTensor, LazyWeight, decoded
from .._errors import CheckpointError
from .._files.file_contents import Header
from .._files.json_files import MAX_BYTES, parse_json
from .._libraries.configs import Json
from .._runtime.devices import CPU
from .._weight.scheme import SCALE_DTYPES, Scheme
from .._weight.weight import Weight
from .bundles import DENOISER as PREFIX
from .checkpoint import Checkpoint
from .comfy_families import model_in
from .floats import is_likely_embedding, refuse_lost_scale, unscaled_weights, with_scale_of_one
from .interface import BYTE_QTYPES, SCALED, ForeignFormat, StoredWeight, foreign_mark_in, is_float8, not_read
from .writer import Export, is_matrix, without_adapters

_DECLARATION = "comfy_quant"
_NOTE = "_quantization_metadata"
_OLD_MARKER = "scaled_fp8"
_SCALES = ("weight_scale", "scale_weight")
_STACK_SCALE = "_weight_scale"
_ACTIVATION_SCALES = ("input_scale", "scale_input", "k_scale", "v_scale")
_INT8 = "int8_tensorwise"
_FULL_PRECISION = "full_precision_matrix_mult"
# With other fields than these, a declaration that names no format may mean anything.
_PLAIN_FIELDS = {"convrot", "convrot_groupsize", "per_row", _FULL_PRECISION}
_CODES = {_INT8: torch.int8, "float8_e4m3fn": torch.float8_e4m3fn, "float8_e5m2": torch.float8_e5m2}
_ROTATED = "ComfyUI's rotated int8"
_IN_BLOCKS = "float8 with a scale for each part of a row"
_NO_MATRIX = "scaled float8 that is no matrix"
# These entries of a header describe how the source stores its tensors, or hash them, so they are false of another file.
_STORAGE_NOTE = re.compile(r"^(qrepack\.|tied_weights_map|_?quantization_)|hash")

# diffusers has these names where the original models, whose names ComfyUI reads, have others.
_DIFFUSERS_KEY = re.compile(
    r"^(condition_embedder|single_transformer_blocks|joint_transformer_blocks|time_text_embed\.text_embedder"
    r"|time_embed\.(emb|timestep_embedder)|time_caption_embed|all_x_embedder|(\w+\.)?down_blocks\.0\.resnets)\."
)
_DIFFUSERS_CLASS = re.compile(r"(Transformer|UNet|ControlNet)\w*Model$|^Autoencoder")
_CLASSES_WITH_ORIGINAL_NAMES = ("QwenImageTransformer2DModel",)


class ComfyFormat(ForeignFormat):
    name = "ComfyUI"
    is_one_file = True
    has_wide_scales = True

    @staticmethod
    def claims(checkpoint: Checkpoint) -> bool:
        if any(key.endswith(f".{_DECLARATION}") for key in checkpoint):
            return True
        # A tool that turns a file back into floats may keep its notes.
        has_codes = any(header.dtype in BYTE_QTYPES for header in checkpoint.headers.values())
        if has_codes and any(_NOTE in file.notes for file in checkpoint.files.values()):
            return True
        mark = foreign_mark_in(checkpoint)
        return mark is not None and mark[0] == SCALED

    def _declared_by_tensors(self) -> Iterator[tuple[str, object]]:
        for key, header in self.checkpoint.headers.items():
            layer, _, name = key.rpartition(".")
            if name != _DECLARATION:
                continue
            if header.dtype != torch.uint8 or header.nbytes > MAX_BYTES:
                raise self.inconsistent(f"{key} is not the bytes of a JSON text")
            text = self.tensor(key).read().numpy().tobytes()
            yield layer, parse_json(text, f"{key} in {self.checkpoint.location.path}")

    def _declared_by_notes(self) -> Iterator[tuple[str, object]]:
        for file in self.checkpoint.files.values():
            if _NOTE not in file.notes:
                continue
            text = file.notes[_NOTE].encode(errors="replace")
            layers = parse_json(text, f"{_NOTE} in {file.path}").get("layers")
            if not isinstance(layers, dict):
                raise self.inconsistent(f"its {_NOTE} lists no layers")
            for name, entry in layers.items():
                # Tools add the prefix to the keys or remove it, or drop a whole model, and leave the notes as they are.
                spellings = (name, PREFIX + name, name.removeprefix(PREFIX))
                yield from ((layer, entry) for layer in spellings if f"{layer}.weight" in self.checkpoint)

    @cached_property
    def _declarations(self) -> dict[str, Json]:
        found: dict[str, Json] = {}
        for layer, entry in chain(self._declared_by_tensors(), self._declared_by_notes()):
            known = found.setdefault(layer, {})
            for name, value in self._fields_of(layer, entry).items():
                if known.setdefault(name, value) != value and name != _FULL_PRECISION:
                    raise self.inconsistent(f"the two declarations of {layer} differ in {name!r:.40}")
        for layer, fields in found.items():
            self._check_format(layer, fields)
        return found

    def _fields_of(self, layer: str, entry: object) -> Json:
        if isinstance(entry, str):
            return {"format": entry}
        if not isinstance(entry, dict):
            raise self.inconsistent(f"the declaration of {layer} is {entry!r:.40}")
        fields = dict(entry)
        params = fields.pop("params", None)
        return params | fields if isinstance(params, dict) else fields

    def _check_format(self, layer: str, fields: Json) -> None:
        if "format" not in fields:  # The dtype of the codes then tells it.
            if unknown := sorted(fields.keys() - _PLAIN_FIELDS):
                evidence = f"{layer} is declared without a format, and with the unknown field {unknown[0]!r:.40}"
                raise not_read(self.checkpoint, f"{self.name}-like", evidence)
            return
        kind = fields["format"]
        if not isinstance(kind, str):
            raise self.inconsistent(f"the declaration of {layer} names no format")
        if kind not in _CODES:
            raise not_read(self.checkpoint, f"ComfyUI {kind.upper():.40}", f"{layer} is declared as {kind!r:.40}")

    @cached_property
    def _scale_keys(self) -> dict[str, str]:
        """The key of each scale, by the key of the tensor that it scales."""
        found: dict[str, str] = {}
        for key in self.checkpoint.headers:
            layer, _, name = key.rpartition(".")
            if name in _SCALES:
                owner = f"{layer}.weight"
            elif key.endswith(_STACK_SCALE) and key.removesuffix(_STACK_SCALE) in self.checkpoint:
                owner = key.removesuffix(_STACK_SCALE)
            else:
                continue
            if found.setdefault(owner, key) != key:
                raise self.inconsistent(f"{owner.removesuffix('.weight')} has two scales")
        return found

    @cached_property
    def _marked_keys(self) -> list[str]:
        """The keys of the tensors that have a scale or a declaration."""
        declared = [f"{layer}.weight" for layer in self._declarations]
        return list(dict.fromkeys([*self._scale_keys, *declared]))

    def weights(self) -> dict[str, StoredWeight]:
        keys = self._marked_keys
        if (mark := foreign_mark_in(self.checkpoint)) and mark[0] != SCALED:
            raise not_read(self.checkpoint, mark[0], f"it has {mark[1]}")
        found = {key: self._describe(key) for key in keys if not self._is_left_float(key)}
        for key, stored in unscaled_weights(self.checkpoint).items():
            if key not in found:
                refuse_lost_scale(self, key)
                found[key] = stored
        return found

    def _is_left_float(self, key: str) -> bool:
        """Some converters write a scale of 1, or a declaration, beside a weight that they have not quantized."""
        header = self.checkpoint.header_of(key)
        declared = self._declarations.get(key.removesuffix(".weight"), {})
        if header is None or header.dtype not in SCALE_DTYPES or declared.get("convrot"):
            return False
        if key not in self._scale_keys:
            return True
        scale = self.tensor(self._scale_keys[key])
        return scale.dtype in SCALE_DTYPES and bool(scale.read().eq(1).all())

    def _describe(self, key: str) -> StoredWeight:
        layer = key.removesuffix(".weight")
        codes = self.checkpoint.header_of(key)
        if codes is None or key not in self._scale_keys:
            raise self.inconsistent(f"{layer} lacks its {'weight' if codes is None else 'scale'}")
        scale_key = self._scale_keys[key]
        scale = self.checkpoint.headers[scale_key]
        self._check_codes(key, codes.dtype)
        scheme = _scheme_of(key, codes, scale)
        if scheme is None:
            evidence = (
                f"{scale_key} is {scale.dtype} of the shape {list(scale.shape)}, and {key} has {list(codes.shape)}"
            )
            if layer in self._declarations:
                raise self.inconsistent(evidence)
            raise not_read(self.checkpoint, "block-scaled float8", evidence)
        if self._rotation_size(layer, codes.shape):
            if not isinstance(scheme, Scheme):
                raise not_read(self.checkpoint, f"{self.name}-like", f"{key} is both rotated and {scheme}")
            scheme = _ROTATED
        return StoredWeight((key, scale_key), scheme, codes.shape, scale.dtype)

    def _check_codes(self, key: str, dtype: torch.dtype) -> None:
        declared = self._declarations.get(key.removesuffix(".weight"))
        if declared is None and not is_float8(dtype):
            # Integers may have been rotated or packed, and only a declaration or a config would tell.
            raise not_read(self.checkpoint, SCALED, f"{key} is {dtype}, and nothing declares its format")
        named = _CODES.get((declared or {}).get("format", ""))
        if named is None and dtype not in BYTE_QTYPES:
            raise not_read(self.checkpoint, SCALED, f"{key} is {dtype}")
        # ComfyUI itself declares every float8 of an old file as e4m3.
        if named is not None and (dtype not in BYTE_QTYPES or is_float8(dtype) != is_float8(named)):
            raise self.inconsistent(f"{key} is {dtype}, which is not the type that it is declared as")

    def _rotation_size(self, layer: str, shape: tuple[int, ...]) -> int | None:
        if not (declared := self._declarations.get(layer, {})).get("convrot"):
            return None
        size = declared.get("convrot_groupsize", 256)
        if type(size) is not int or size not in (4, 16, 64, 256, 1024, 4096) or len(shape) != 2 or shape[1] % size:
            raise self.inconsistent(f"{layer} of shape {list(shape)} cannot be rotated in groups of {size!r:.40}")
        return size

    def read(self, key: str, stored: StoredWeight, dtype: torch.dtype) -> Lazy:
        codes = self.tensor(key)
        if len(stored.keys) == 1:
            return with_scale_of_one(codes, dtype)
        scale = self.tensor(stored.keys[1])
        if stored.scheme in (_IN_BLOCKS, _NO_MATRIX):
            return _scaled(str(stored.scheme), codes, scale, dtype)
        weight = LazyWeight.of_bytes(BYTE_QTYPES[codes.dtype], codes, scale)
        size = self._rotation_size(key.removesuffix(".weight"), stored.shape)
        return weight if size is None else _rotated_back(weight, size, dtype)

    def other_keys(self) -> set[str]:
        keys = {key for key in self.checkpoint if key.rpartition(".")[2] == _OLD_MARKER}
        keys.update(scale for key, scale in self._scale_keys.items() if key not in self.stored_weights)
        for key in {*self._marked_keys, *self.stored_weights}:
            stem = key.removesuffix("weight") if key.endswith(".weight") else f"{key}_"
            keys.update(stem + name for name in (_DECLARATION, *_ACTIVATION_SCALES))
        return keys

    def why_not_weights_alone(self) -> str | None:
        # An old file asks for the full-precision matmul with a marker of two elements.
        if any(key.endswith(_OLD_MARKER) and header.shape == (2,) for key, header in self.checkpoint.headers.items()):
            return None
        for key, stored in self.stored_weights.items():
            if len(stored.keys) > 1 and not self._declarations.get(key.removesuffix(".weight"), {}).get(
                _FULL_PRECISION
            ):
                return "ComfyUI may also quantize the activations of its layers"
        return None

    @classmethod
    def write(cls, key: str, weight: Weight) -> dict[str, Tensor]:
        # Without the second field ComfyUI would quantize the activations too, and so change the outputs.
        text, layer = json.dumps({"format": _INT8, _FULL_PRECISION: True}).encode(), key.removesuffix("weight")
        return {
            key: weight.data,
            layer + _SCALES[0]: weight.scale.float().reshape(-1, 1),
            layer + _DECLARATION: torch.frombuffer(bytearray(text), dtype=torch.uint8),
        }

    @staticmethod
    def why_not_written(scheme: Scheme) -> str | None:
        if scheme.qtype == "qint8":
            return None
        if is_float8(scheme.codes.dtype):
            return "ComfyUI's CUDA code takes one scale for a whole float8 weight, not one for each row"
        return f"ComfyUI has no format for {scheme.qtype}"

    @classmethod
    def entries_for(cls, export: Export) -> Entries:
        path = export.source.location.path
        model = model_in(export.entries)
        if model.family is not None and not model.takes_int8:
            raise CheckpointError(
                f"ComfyUI would not read {path} in int8: it is {model.family.name}, whose loader takes the codes for "
                "the values. Use the float file there."
            )
        if reason := _why_names_are_unread(export.entries, export.config):
            raise CheckpointError(
                f"ComfyUI would not read {path}, because {reason}. Convert the model's original single file instead."
            )
        return without_adapters(export)

    @classmethod
    def why_not_quantized(cls, export: Export, keys: Collection[str]) -> dict[str, str]:
        """See Note [ComfyUI's layers]."""
        model = model_in(export.entries)
        reasons = {key: reason for key in keys if (reason := model.why_float(key))}
        reasons |= {key: "ComfyUI quantizes only matrices" for key in keys if not is_matrix(export.entries[key])}
        if export.has_include:
            return reasons
        if export.model is None:
            # mmgp quantizes embeddings too, and stores them as it stores a Linear without a bias.
            embeddings = [key for key in keys if is_likely_embedding(key, export.entries)]
            reasons |= dict.fromkeys(embeddings, "only the newest ComfyUI has embeddings in int8")
        if model.family is None:
            _check_unknown_family(export, [key for key in keys if key not in reasons])
        return reasons

    @classmethod
    def notes_for(cls, source: Checkpoint) -> dict[str, str]:
        """Keep what the source's headers say of the model. ComfyUI takes a model's sizes from `config` there."""
        kept = {
            name: note
            for file in source.files.values()
            for name, note in file.notes.items()
            if not _STORAGE_NOTE.search(name) and name not in source.aliases
        }
        # The other models of the file are written as they are, and need their declarations.
        for file in (file for file in source.files.values() if source.left_out and _NOTE in file.notes):
            note = parse_json(file.notes[_NOTE].encode(errors="replace"), f"{_NOTE} in {file.path}")
            layers = {
                name: entry for name, entry in note.get("layers", {}).items() if f"{name}.weight" in source.left_out
            }
            if layers:
                kept[_NOTE] = json.dumps(note | {"layers": layers})
        return kept | super().notes_for(source)


def _check_unknown_family(export: Export, keys: Collection[str]) -> None:
    """Without the caller's word, only the source's own choice shows that a matrix is a Linear's."""
    values = [export.entries[key] for key in keys]
    if any(isinstance(value, LazyTensor) and value.encoding is None for value in values):
        raise CheckpointError(
            f"{export.source.location.path} is of no family of models that qrepack has checked in ComfyUI, which loads "
            "int8 wrongly into anything but its Linear layers. Name those layers with `include` (--include on the "
            "command line), such as '*.attn.*'."
        )
    export.note("This model is of no family that qrepack has checked in ComfyUI. Compare its outputs there.")


def _why_names_are_unread(keys: Collection[str], config: Json) -> str | None:
    """Tell a checkpoint that has diffusers' names where ComfyUI wants the original model's."""
    if key := next((key for key in keys if _DIFFUSERS_KEY.match(key.removeprefix(PREFIX))), None):
        return f"it has diffusers' names, such as {key}"
    name = str(config.get("_class_name", ""))
    if _DIFFUSERS_CLASS.search(name) and name not in _CLASSES_WITH_ORIGINAL_NAMES:
        return f"it has the names of diffusers' {name}"
    return None


def _scheme_of(key: str, codes: Header, scale: Header) -> Scheme | str | None:
    """Tell from the shapes what a scale applies to. Return None if they do not show it."""
    if scale.dtype not in SCALE_DTYPES or not codes.shape or not all(codes.shape) or not all(scale.shape):
        return None
    is_single = math.prod(scale.shape) == 1
    is_per_row = scale.shape[:1] == codes.shape[:1] and math.prod(scale.shape[1:]) == 1
    if key.endswith(".weight") and len(codes.shape) > 1 and (is_single or is_per_row):
        return Scheme(BYTE_QTYPES[codes.dtype])
    if not is_float8(codes.dtype):
        return None
    if len(codes.shape) == 2 and len(scale.shape) == 3:  # musubi-tuner writes these.
        rows, parts, last = scale.shape
        return _IN_BLOCKS if (rows, last) == (codes.shape[0], 1) and codes.shape[1] % parts == 0 else None
    has_same_rank = len(scale.shape) == len(codes.shape)
    broadcasts = has_same_rank and all(n in (1, length) for n, length in zip(scale.shape, codes.shape, strict=True))
    return _NO_MATRIX if len(codes.shape) != 2 and (is_single or is_per_row or broadcasts) else None


def _scaled(encoding: str, codes: LazyTensor, scale: LazyTensor, dtype: torch.dtype) -> LazyTensor:
    """Describe the product of codes and scales that no quantized layer can hold."""
    rows = codes.shape[0]
    shape = (rows, scale.shape[1], -1) if encoding == _IN_BLOCKS else codes.shape

    def start() -> Callable[[slice], Tensor]:
        stored = codes.read().view(shape)
        factors = scale.read().float()
        if factors.ndim != stored.ndim:
            factors = factors.view(-1, *[1] * (stored.ndim - 1))
        factors = factors.expand(stored.shape)

        def decode(part: slice) -> Tensor:
            values = stored[part].float() * factors[part]
            return values.view(len(values), -1)

        return decode

    return decoded(encoding, (rows, math.prod(codes.shape[1:])), dtype, start).reshaped(codes.shape)


@cache
def _hadamard(size: int) -> Tensor:
    """Build ComfyUI's rotation, which is symmetric and its own inverse."""
    matrix = base = 1 - 2 * torch.eye(4, dtype=torch.float32, device=CPU).flip(0)
    while len(matrix) < size:
        matrix = torch.kron(matrix, base)
    return matrix / math.sqrt(size)


def _rotated_back(weight: LazyWeight, size: int, dtype: torch.dtype) -> LazyTensor:
    def start() -> Callable[[slice], Tensor]:
        codes, scale = (part.read() for part in weight.parts)

        def decode(rows: slice) -> Tensor:
            return (codes[rows].float().view(-1, size) @ _hadamard(size)).view(-1, weight.shape[1]) * scale[rows]

        return decode

    return decoded(_ROTATED, weight.shape, dtype, start)
