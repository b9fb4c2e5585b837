"""What a writer tells about the model that it saves, and what it is given to write with."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from .._files.sources import Source

ADAPTER_STEM = "adapter_model"


@dataclass(frozen=True)
class Staging:
    """The empty folder that takes a model's new files."""

    path: Path
    notes: Mapping[str, str]  # The header of one safetensors file, at least, must get these entries.
    shares_config: bool  # Whether other checkpoints in the destination will be loaded with the new config.


@dataclass(frozen=True)
class NewModel:
    """One model that is about to be saved. All that is not said here is read from the files that `write` makes."""

    write: Callable[[Staging], object]  # It writes the weights, and any map, configs and adapter. It copies nothing.
    stem: str  # The weights' name with any variant, as in "model.fp16". `ADAPTER_STEM` stands for an adapter alone.
    is_quantized: bool
    source: Source | None = None  # The folder that the model comes from, with its tokenizer and the like.
    converted_files: Collection[Path] = ()  # The files that a conversion reads. A model in memory has none.
    takes_adapter: bool = False  # Whether an adapter beside the source is not in the weights, and must come along.

    @property
    def is_conversion(self) -> bool:
        return bool(self.converted_files)
