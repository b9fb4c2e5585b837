"""The source of one conversion: its model, if it has one, and its tensors as they are to be written."""

import math
import re
import warnings
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import nn

from .. import _libraries
from .._errors import CheckpointError, QRepackWarning, abridged
from .._files.file_names import OWN_MAP, is_library_checkpoint
from .._files.sources import Source
from .._formats.checkpoint import Checkpoint
from .._formats.comfy import PREFIX
from .._formats.detection import format_of
from .._formats.floats import FloatFormat, UnscaledFloat8Format
from .._formats.gguf import GgufFormat
from .._formats.interface import ForeignFormat, Format
from .._formats.lazy import Entries, Lazy, LazyTensor, LazyWeight
from .._formats.quanto import QuantoFormat
from .._formats.quanto_faults import module_faults
from .._formats.quanto_maps import find_map
from .._formats.writer import Export, is_matrix
from .._imports.changes import Changes
from .._imports.folding import folded
from .._imports.importing import Request, dtype_of, fitted, is_quantized_entry, layers_by_key, note_activations
from .._imports.single_files import under_model_names
from .._imports.view import View
from .._libraries.classes import tensors_in
from .._libraries.configs import CONFIG, Json, class_named_by
from .._libraries.transformers_layers import is_conv1d
from .._load.empty_models import build_empty, checkpoint_dtype
from .._load.load import load_checkpoint
from .._load.options import LoadOptions
from .._load.plans import Placement
from .._load.requantize import LoadReport
from .._model.conversion import Conversion
from .._model.inventory import modules_in
from .._model.names import Names
from .._weight.scheme import group_size_for
from .stand_in import Layer, stand_in

# Without a model, these weights are taken for layers: the matrices of numbered blocks, except tables and norms.
_IN_A_BLOCK, _NO_LAYER = re.compile(r"(^|\.)\d+\."), re.compile(r"emb|norm|relative_attention_bias|codebook")


class Converting:
    """One conversion's source. `needs_class` says that a config without an installed class is an error."""

    def __init__(self, checkpoint: Checkpoint, origin: Source, options: LoadOptions, needs_class: bool) -> None:
        self.checkpoint, self.origin, self.options, self._needs_class = checkpoint, origin, options, needs_class
        self.format, self.changes = format_of(checkpoint), Changes()
        self.quantized_share, self.unexpected_keys = 0.0, list[str]()
        self.config: Json = checkpoint.read_config() if checkpoint.has_config else {}
        self._is_quantos = isinstance(self.format, QuantoFormat)
        if checkpoint.given_map is not None and not self._is_quantos:
            raise CheckpointError(
                f"{checkpoint.location.path} is not quanto's, and has no map. Pass `weights` instead."
            )
        self.dtype = options.dtype or (checkpoint_dtype(checkpoint) if self._is_quantos else dtype_of(self.format))
        # A map of this name marks a checkpoint that may have transposed or split a layer. See Note [Unfolded layers].
        self.has_own_layers = (
            self._is_quantos and (found := find_map(checkpoint)) is not None and (found.origin.endswith(OWN_MAP))
        )

    @cached_property
    def model_class(self) -> Any:
        """The class that the config names, if an installed library has it."""
        try:
            return class_named_by(self.config) if self.config or self._needs_class else None
        except CheckpointError:
            if self._needs_class:
                raise
            self.changes.remarks.append("No installed library has the class in the source's config.")
            return None

    def empty_model(self) -> nn.Module:
        return build_empty(self.model_class, self.checkpoint, self.dtype)

    @cached_property
    def model(self) -> nn.Module:
        """The float model, without values."""
        return self.empty_model()

    @property
    def model_explains_layers(self) -> bool:
        """Whether the model can give the shapes and the kinds of quanto's layers, and keep the source's names."""
        checkpoint = self.checkpoint
        # A folder of single files may hold the config of any one of them.
        owns_config = checkpoint.embedded_config is not None or is_library_checkpoint(checkpoint.location.entry)
        if self.has_own_layers:
            return self.model_class is not None
        is_transformers = self._is_quantos and owns_config and "architectures" in self.config
        return is_transformers and _libraries.transformers.is_model_class(self.model_class)

    def has_original_names(self) -> bool:
        """Tell whether the source has to be renamed to fit the model that its config names."""
        describe = partial(self.format.entries, self.dtype)
        return self.model_class is not None and bool(under_model_names(self.model, self.checkpoint, describe, False))

    @cached_property
    def ties(self) -> list[tuple[str, str]]:
        """The pairs of keys that the model declares tied, the leader first."""
        return list(_libraries.transformers.declared_ties({"": self.model}))

    @property
    def keeps_tie_flag(self) -> bool:
        """Whether `tie_word_embeddings` must stay as it is. T5 also reads that flag to scale its outputs."""
        return bool(self.config.get("is_encoder_decoder"))

    def export(self, entries: Entries, with_model: bool) -> Export:
        """Describe the conversion to its target format."""
        # A folder of single files may hold a config that says nothing about this one's names.
        is_foreign = not with_model and "_class_name" in self.config and self.has_original_names()
        config = {} if is_foreign else self.config
        return Export(
            source=self.checkpoint,
            entries=entries,
            config=config,
            model=self.model if with_model else None,
            model_key=Names(self.model).of_keys(entries) if with_model else str,
            has_include=self.options.include is not None,
            note=self.changes.remarks.append,
        )

    def entries(self, with_model: bool, target: type[Format]) -> Entries:
        """Describe the tensors to write in a format. Without the model, they keep their names."""
        entries = target.entries_for(self.export(self._stored_entries(with_model, target), with_model))
        layers = layers_by_key(self.model, entries) if with_model else self._guessed_layers(entries)
        if target is QuantoFormat and self._is_quantos:
            layers = {
                key: key.rpartition(".")[0] for key, value in entries.items() if isinstance(value, LazyWeight)
            } | layers
        elif target is FloatFormat:
            layers = {}
        kept = Conversion.of(modules_in(self.model), self.dtype, frozenset()).kept_dtypes if with_model else {}
        translate = Names(self.model).of_keys(entries) if kept else str

        def dtype_for(key: str) -> torch.dtype:
            value, has_wide_scales = entries[key], target.has_wide_scales and key in layers
            if isinstance(value, LazyWeight) and self.options.dtype is None and (self._is_quantos or has_wide_scales):
                return value.dtype
            return kept.get(translate(key), self.dtype)

        chosen, has_zero_points = self._chosen(entries, layers, with_model), target.needs_zero_points
        wanted = [
            k for k, name in layers.items() if (is_quantized_entry(entries[k]) if chosen is None else name in chosen)
        ]
        reasons = target.why_not_quantized(self.export(entries, with_model), wanted)
        layers = {key: name for key, name in layers.items() if key not in reasons}
        for reason in dict.fromkeys(reasons.values()):
            floats = [key for key in reasons if reasons[key] == reason and not is_quantized_entry(entries[key])]
            if floats:
                self.changes.remarks.append(f"These stay floats, because {reason}: {abridged(floats)}.")
        request = Request(self.options.weights, None if chosen is None else chosen.copy, self.dtype, has_zero_points)
        result = fitted(self.checkpoint, entries, layers, request, self.changes, dtype_for)
        for key, value in result.items() if self.options.dtype else ():
            if isinstance(value, LazyTensor) and value.dtype.is_floating_point:
                result[key] = value.values(dtype_for(key))
        if with_model and self._is_quantos:
            result = folded(self.model, result, self.changes.widened, target)
        elif not with_model and not self._is_quantos:
            self._check_guesses(result, target)
        sizes = [(math.prod(v.shape), isinstance(v, LazyWeight)) for v in result.values()]
        self.quantized_share = sum(size * is_weight for size, is_weight in sizes) / max(sum(s for s, _ in sizes), 1)
        if target is not FloatFormat and not self.quantized_share:
            remedy = "Name the layers with `include`, or convert it to 'float'"
            if with_model and any(map(is_conv1d, self.model.modules())):
                remedy = "Its layers are Conv1D, which only quanto's format holds. Convert it to 'quanto' or 'float'"
            raise CheckpointError(
                f"{self.checkpoint.location.path} has no Linear layer that is quantized, or found to quantize. "
                f"{remedy}."
            )
        return result

    def _stored_entries(self, with_model: bool, target: type[Format]) -> Entries:
        entries, path = self.format.entries(self.dtype), self.checkpoint.location.path
        if self.has_own_layers and not with_model:
            raise CheckpointError(
                f"{path} has layers that only its model explains, and no {CONFIG} that names an installed class. Load "
                "it into the model, and save that."
            )
        if with_model:
            entries = under_model_names(self.model, self.checkpoint, entries.copy, strict=True) or entries
        if isinstance(self.format, ForeignFormat) or self.options.weights is not None:
            note_activations(self.format, self.changes)
        elif reason := self.format.why_not_weights_alone():
            raise CheckpointError(
                f"{path} cannot be converted exactly, because {reason}. Pass `weights` to quantize its weights alone."
            )
        return self._checked_quanto(entries, with_model, target) if self._is_quantos else entries

    def _checked_quanto(self, entries: Entries, with_model: bool, target: type[Format]) -> Entries:
        """Make the checks of a load, and find the length of the rows whose codes are in groups."""
        checkpoint, shapes = self.checkpoint, dict[str, tuple[int, ...]]()
        if fault := next(module_faults(checkpoint), None):
            raise CheckpointError(fault)
        if with_model:
            tensors = tensors_in(loaded := self._loaded_without_values(checkpoint, LoadOptions())[0])
            translate = Names(loaded).of_keys(entries)
            shapes = {key: tuple(tensors[translate(key)].shape) for key in entries if translate(key) in tensors}
        result = dict(entries)
        for key, value in entries.items():
            if not isinstance(value, LazyWeight) or not value.scheme.codes.has_groups:
                continue
            if key in shapes:
                size = group_size_for(math.prod(shapes[key][1:]))
                result[key] = replace(value, scheme=value.scheme._replace(group_size=size), shape=shapes[key])
            elif (stored := self.format.stored_weights.get(key)) and not stored.is_shape_known:
                remedy = f"Put the model's {CONFIG} beside {checkpoint.location.path}, or pass `config`"
                if target.is_one_file:  # It takes no config.
                    remedy = "Convert the model's float or 8-bit file instead"
                raise CheckpointError(f"The codes of {key} are in groups, which do not show its shape. {remedy}.")
        return result

    def _loaded_without_values(self, checkpoint: Checkpoint, options: LoadOptions) -> tuple[nn.Module, LoadReport]:
        """Load onto `meta`, which makes every check of a real load."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", QRepackWarning)
            model = self.empty_model()
            return model, load_checkpoint(model, checkpoint, options, Placement(model, "meta"), 0, True)

    def check_fit(self, entries: Entries) -> None:
        """Raise unless the entries make the whole model, and note those that it has no place for."""
        # quanto's layers choose their own groups, so such a weight is checked by its shape.
        entries = {key: value.values() if _has_other_groups(value) else value for key, value in entries.items()}
        view = View(self.checkpoint, entries, Changes(), given_map={})
        self.unexpected_keys = self._loaded_without_values(view, LoadOptions(quantization_map={}))[1].unexpected_keys
        if self.unexpected_keys:
            self.changes.remarks.append(
                f"The config's model has no place for these keys, which were written all the same: "
                f"{abridged(self.unexpected_keys)}."
            )

    def _guessed_layers(self, entries: Entries) -> dict[str, str]:
        """Without a model, take each matrix or kernel for a layer's. `_chosen` narrows down the float ones."""
        # These two formats store embeddings just as they store layers.
        is_blind = isinstance(self.format, UnscaledFloat8Format | GgufFormat) and self.options.include is None
        return {
            key: key.rpartition(".")[0]
            for key, value in entries.items()
            if key.endswith(".weight") and len(value.shape) in (2, 4) and value.dtype.is_floating_point
            if not is_blind or _is_likely_linear(key, value)
        }

    def _check_guesses(self, entries: Entries, target: type[Format]) -> None:
        """Refuse what was taken for a Linear or for floats, if the tensors show that it is not."""
        path = self.checkpoint.location.path
        for key, value in entries.items():
            if not key.endswith(".weight") or not is_matrix(value):
                continue
            if isinstance(value, LazyTensor) and value.dtype in (torch.int8, torch.uint8):
                raise CheckpointError(
                    f"{path} holds {key} as integers without a scale, so its values are unknown. Download or write it "
                    "again, or start from the float checkpoint."
                )
            bias = entries.get(f"{key.removesuffix('weight')}bias")
            if isinstance(value, LazyWeight) and bias is not None and value.shape[:1] != bias.shape == value.shape[1:]:
                remedy = "Pass the model's `config`" if target is QuantoFormat else "Convert it to 'quanto' instead"
                raise CheckpointError(
                    f"{key} in {path} has a row for each input, as GPT-2's Conv1D has, and so is no Linear's. {remedy}."
                )

    def _chosen(self, entries: Entries, layers: dict[str, str], with_model: bool) -> set[str] | None:
        """Name the layers for `weights`, or return None if those are the ones that the source has quantized."""
        options, is_float = self.options, isinstance(self.format, FloatFormat)
        if options.weights is None or not (is_float or options.include is not None or options.exclude is not None):
            return None
        if with_model and not self._is_quantos:
            return set(options.layers_of(self.model))
        chosen = set(options.layers_of(stand_in(dict.fromkeys(layers.values(), Layer((1, 1), False)), {})))
        if options.include is not None:
            return chosen
        if not is_float:
            return chosen & {name for key, name in layers.items() if is_quantized_entry(entries[key])}
        prefix = PREFIX if any(name.startswith(PREFIX) for name in chosen) else ""
        likely = {
            name for key, name in layers.items() if key.startswith(prefix) and _is_likely_linear(key, entries[key])
        }
        if others := sorted(chosen - likely):
            self.changes.remarks.append(f"These may be no Linear layers, and stay floats: {abridged(others)}.")
        return chosen & likely

    def stand_in_for(self, entries: Entries) -> nn.Module:
        """Build a model that has exactly these tensors."""
        layers = {
            key.removesuffix(".weight"): Layer(value.shape, f"{key[:-6]}bias" in entries, dtype=value.dtype)
            for key, value in entries.items()
            if isinstance(value, LazyWeight)
        }
        return stand_in(layers, {key: value.header for key, value in entries.items() if isinstance(value, LazyTensor)})


def _has_other_groups(value: Lazy) -> bool:
    size = value.scheme.group_size if isinstance(value, LazyWeight) else None
    return size is not None and size != group_size_for(math.prod(value.shape[1:]))


def _is_likely_linear(key: str, value: Lazy) -> bool:
    return is_matrix(value) and bool(_IN_A_BLOCK.search(key)) and not _NO_LAYER.search(key)
