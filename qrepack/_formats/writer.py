"""The writing side of a format: what the tool that reads it takes, and what that tool must be told.

A conversion asks in this order: `entries_for`, `why_not_quantized`, `finished`, `why_not_written`, and then
`config_for` or `notes_for`. `Format.write` gives the tensors that spell each weight.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import ClassVar

from torch import nn

from .._entries.lazy import Entries, Lazy
from .._errors import CheckpointError
from .._files.file_names import ADAPTER_CONFIG
from .._libraries.configs import Json
from .._libraries.peft import is_adapter_key
from .._weight.guide import Guide
from .._weight.scheme import Scheme
from .checkpoint import Checkpoint


@dataclass(frozen=True)
class Export:
    """What a format is told of the model that it is to write."""

    source: Checkpoint
    entries: Entries  # These are the tensors at the step that asks, under the names that the file will have.
    config: Json  # This is empty unless the source's config describes a model with those names.
    model: nn.Module | None  # This is that model, in floats and without values, if the conversion has built it.
    model_key: Callable[[str], str]  # This gives the name that the model has for a key of `entries`.
    has_include: bool  # Whether the caller has named the layers to quantize.
    has_weights: bool  # Whether the caller has allowed weights to be quantized again.
    errors: dict[str, float]  # The report has the relative error of quantizing each key from here.
    note: Callable[[str], None]  # This adds a sentence to the conversion's report.
    # For `why_not_quantized`, this has the qtype that the caller has asked for each key.
    qtypes: Mapping[str, str | None] = field(default_factory=dict)
    guides: Mapping[str, Guide] = field(default_factory=dict)  # For `finished`, these are a recipe's, by key.


class Writer:
    """The defaults are those of a format whose reader takes everything."""

    name: ClassVar[str]
    # One file keeps the source's names and has no config. Every other format is a folder with the model's names.
    is_one_file: ClassVar[bool] = False
    needs_zero_points: ClassVar[bool] = False  # Whether codes with offsets must have integer ones.
    has_wide_scales: ClassVar[bool] = False  # Whether scales are stored as float32, and so need no rounding.

    @classmethod
    def entries_for(cls, export: Export) -> Entries:
        """Arrange the source's tensors as the reader wants them. Raise if it would not read this model."""
        return export.entries

    @classmethod
    def why_not_quantized(cls, export: Export, keys: Collection[str]) -> dict[str, str]:
        """Among the weights that are to be written quantized, find those that must be floats, each with the reason."""
        return {}

    @classmethod
    def finished(cls, export: Export, stored: Entries) -> Entries:
        """Have the last word on the quantized entries. `stored` has each as it was in the source."""
        return export.entries

    @staticmethod
    def why_not_written(scheme: Scheme) -> str | None:
        return None

    @classmethod
    def config_for(cls, export: Export) -> Json:
        """Write a folder's config for the final entries. It says nothing of how the source stored its weights."""
        config = _without_quantization(export.config)
        # transformers and vLLM fall back on the settings of a multimodal model's language model.
        if isinstance(config.get("text_config"), dict):
            config["text_config"] = _without_quantization(config["text_config"])
        return config

    @classmethod
    def notes_for(cls, source: Checkpoint) -> dict[str, str]:
        """Write the entries of each file's header."""
        return {"format": "pt"}


def is_matrix(value: Lazy) -> bool:
    """Tell whether other formats can hold a weight quantized. quanto scales a single row in a way that they lack."""
    return len(value.shape) == 2 and value.shape[0] > 1


def without_adapters(export: Export) -> Entries:
    """Leave out the adapter that `save` puts among the weights too. Other tools read it only from its own files."""
    keys = list(filter(is_adapter_key, export.entries))
    if keys and ADAPTER_CONFIG not in export.source.location.folder.files:
        raise CheckpointError(
            f"{export.source.location.path} has adapters, such as {keys[0]}, which that format has no place for. Load "
            "it into a model with the same adapters, merge them or save them beside it, and convert that."
        )
    return {key: value for key, value in export.entries.items() if not is_adapter_key(key)}


def _without_quantization(config: Json) -> Json:
    return {name: value for name, value in config.items() if name not in ("quantization_config", "compression_config")}
