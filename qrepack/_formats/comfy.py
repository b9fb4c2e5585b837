"""ComfyUI's formats: int8, with or without a rotation, and scaled float8 under its old and its new keys.

A layer `L` has `L.weight` and `L.weight_scale`, and is declared by JSON in the tensor `L.comfy_quant` or in the file's
notes. The old float8 files have `L.scale_weight` instead, and no declarations. Float8 that nothing declares, as Black
Forest Labs publishes it, has the same meaning.
"""

import json
import math
import re
from collections.abc import Callable, Collection
from functools import cache, cached_property

import torch
from torch import Tensor

from .._errors import CheckpointError
from .._files.json_files import MAX_BYTES, parse_json
from .._libraries.configs import Json
from .._runtime.devices import CPU
from .._weight.scheme import SCALE_DTYPES, Scheme
from .._weight.weight import Weight
from .checkpoint import Checkpoint
from .floats import has_scaled_codes, is_likely_embedding, unscaled_weights, with_scale_of_one
from .interface import BYTE_QTYPES, ForeignFormat, StoredWeight, foreign_mark_in, is_float8, not_read
from .lazy import Entries, Lazy, LazyTensor, LazyWeight, decoded
from .writer import Export, is_matrix

PREFIX = "model.diffusion_model."  # ComfyUI puts it before the keys of a denoiser.
_DECLARATION, _NOTE, _OLD_MARKER = "comfy_quant", "_quantization_metadata", "scaled_fp8"
_SCALES, _INPUT_SCALES = ("weight_scale", "scale_weight"), ("input_scale", "scale_input")
_INT8, _FULL_PRECISION = "int8_tensorwise", "full_precision_matrix_mult"
_CODES = {_INT8: torch.int8, "float8_e4m3fn": torch.float8_e4m3fn, "float8_e5m2": torch.float8_e5m2}
_ROTATED = "ComfyUI's rotated int8"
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
        if any(_NOTE in file.notes for file in checkpoint.files.values()):
            return True
        if any(key.endswith(f".{_DECLARATION}") for key in checkpoint):
            return True
        mark = foreign_mark_in(checkpoint)
        return mark is not None and mark[1].endswith(_SCALES)

    @cached_property
    def _declarations(self) -> dict[str, Json]:
        found: dict[str, object] = {}
        for key, header in self.checkpoint.headers.items():
            if key.endswith(f".{_DECLARATION}"):
                if header.dtype != torch.uint8 or header.nbytes > MAX_BYTES:
                    raise self.inconsistent(f"{key} is not the bytes of a JSON text")
                text = self.tensor(key).read().numpy().tobytes()
                found[key.rpartition(".")[0]] = parse_json(text, f"{key} in {self.checkpoint.location.path}")
        for file in self.checkpoint.files.values():
            if _NOTE in file.notes:
                layers = parse_json(file.notes[_NOTE].encode(errors="replace"), f"{_NOTE} in {file.path}").get("layers")
                if not isinstance(layers, dict):
                    raise self.inconsistent(f"its {_NOTE} lists no layers")
                for name, entry in layers.items():  # Some writers leave the prefix out here.
                    found[PREFIX + name if f"{PREFIX}{name}.weight" in self.checkpoint else name] = entry
        return {name: self._checked(name, entry) for name, entry in found.items()}

    def _checked(self, layer: str, entry: object) -> Json:
        entry = {"format": entry} if isinstance(entry, str) else entry
        if not isinstance(entry, dict) or not isinstance(kind := entry.get("format"), str):
            raise self.inconsistent(f"the declaration of {layer} names no format")
        if kind not in _CODES:
            raise not_read(self.checkpoint, f"ComfyUI {kind.upper():.40}", f"{layer} is declared as {kind!r:.40}")
        return (entry["params"] if isinstance(entry.get("params"), dict) else {}) | entry

    def weights(self) -> dict[str, StoredWeight]:
        scales: dict[str, str] = {}
        for key in self.checkpoint.headers:
            layer, _, name = key.rpartition(".")
            if name in _SCALES and scales.setdefault(layer, key) != key:
                raise self.inconsistent(f"{layer} has two scales")
        found = {f"{layer}.weight": self._describe(layer, scales.get(layer)) for layer in scales | self._declarations}
        for key, stored in unscaled_weights(self.checkpoint).items():
            if (
                key not in found
                and not is_likely_embedding(key, self.checkpoint)
                and has_scaled_codes(self.tensor(key))
            ):
                raise self.inconsistent(f"{key} holds scaled codes, and has no scale")
            found.setdefault(key, stored)
        return found

    def _describe(self, layer: str, scale_key: str | None) -> StoredWeight:
        key, declared = f"{layer}.weight", self._declarations.get(layer)
        codes, scale = self.checkpoint.header_of(key), self.checkpoint.header_of(scale_key or "")
        if codes is None or scale is None or scale_key is None:
            raise self.inconsistent(f"{layer} lacks its {'weight' if codes is None else 'scale'}")
        if declared is None and not is_float8(codes.dtype):
            # Integers may have been rotated or packed, and only a declaration or a config would tell.
            raise not_read(
                self.checkpoint, "scaled float8 or int8", f"{key} is {codes.dtype}, and nothing declares its format"
            )
        if codes.dtype not in BYTE_QTYPES or (declared is not None and codes.dtype != _CODES[declared["format"]]):
            raise self.inconsistent(f"{key} is {codes.dtype}, which is not the type that it is declared as")
        is_per_row = scale.shape[:1] == codes.shape[:1] and math.prod(scale.shape[1:]) == 1
        if len(codes.shape) < 2 or not all(codes.shape) or not (is_per_row or math.prod(scale.shape) == 1):
            raise self.inconsistent(f"{scale_key} has the shape {list(scale.shape)}, and {key} {list(codes.shape)}")
        if scale.dtype not in SCALE_DTYPES:
            raise self.inconsistent(f"{scale_key} is {scale.dtype}")
        scheme = _ROTATED if self._rotation_size(layer, codes.shape) else Scheme(BYTE_QTYPES[codes.dtype])
        return StoredWeight((key, scale_key), scheme, codes.shape, scale.dtype)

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
        weight = LazyWeight.of_bytes(BYTE_QTYPES[codes.dtype], codes, self.tensor(stored.keys[1]))
        size = self._rotation_size(key.removesuffix(".weight"), stored.shape)
        return weight if size is None else _rotated_back(weight, size, dtype)

    def other_keys(self) -> set[str]:
        layers = (key.removesuffix("weight") for key in self.stored_weights)
        markers = {key for key in self.checkpoint if key.rpartition(".")[2] == _OLD_MARKER}
        return markers | {layer + name for layer in layers for name in (_DECLARATION, *_INPUT_SCALES)}

    def why_not_weights_alone(self) -> str | None:
        # An old file asks for the full-precision matmul with a marker of two elements.
        if any(key.endswith(_OLD_MARKER) and header.shape == (2,) for key, header in self.checkpoint.headers.items()):
            return None
        for key, stored in self.stored_weights.items():
            if len(stored.keys) > 1 and not self._declarations.get(key[: -len(".weight")], {}).get(_FULL_PRECISION):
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
        if reason := _why_names_are_unread(export.entries, export.config):
            raise CheckpointError(
                f"ComfyUI would not read {export.source.location.path}, because {reason}. Convert the model's original "
                "single file instead."
            )
        return export.entries

    @classmethod
    def why_not_quantized(cls, export: Export, keys: Collection[str]) -> dict[str, str]:
        reasons = {key: "ComfyUI quantizes only matrices" for key in keys if not is_matrix(export.entries[key])}
        if export.model is None and not export.has_include:
            # mmgp quantizes embeddings too, and stores them as it stores a Linear without a bias.
            embeddings = [key for key in keys if is_likely_embedding(key, export.entries)]
            reasons |= dict.fromkeys(embeddings, "ComfyUI's embeddings take no int8")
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
        return kept | super().notes_for(source)


def _why_names_are_unread(keys: Collection[str], config: Json) -> str | None:
    """Tell a checkpoint that has diffusers' names where ComfyUI wants the original model's."""
    if key := next((key for key in keys if _DIFFUSERS_KEY.match(key.removeprefix(PREFIX))), None):
        return f"it has diffusers' names, such as {key}"
    name = str(config.get("_class_name", ""))
    if _DIFFUSERS_CLASS.search(name) and name not in _CLASSES_WITH_ORIGINAL_NAMES:
        return f"it has the names of diffusers' {name}"
    return None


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
