"""The files of one model's save: its weights, its map, its configs and their companions."""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import NamedTuple

from torch import nn

from .. import _libraries
from .._adapters.outline import as_notes, outline_of
from .._destination.new_model import NewModel, Staging
from .._entries.lazy import Entries, LazyTensor
from .._entries.state import EXTRA_STATE, State
from .._errors import warn
from .._files.file_names import OWN_MAP, QUANTO_MAP
from .._files.safetensors_files import notes_for
from .._files.sources import Source
from .._formats.quanto import QuantoFormat
from .._formats.quanto_keys import tensor_key
from .._formats.quanto_maps import has_own_groups, write_map
from .._libraries.wrappers import bare_name, unwrapped
from .._load.mapped import check_mapped
from .._model.fused_projections import fused_copies
from .._model.qmodules import is_known_to_quanto, is_qmodule, quantization_of
from .library_files import weights_stem, write_adapter, write_config
from .shards import Contents, is_untied, stored_once


class SaveOptions(NamedTuple):
    shard_bytes: int
    overwrite: bool = False
    variant: str | None = None
    source: Source | None = None  # These three are those of `NewModel`.
    converted_files: Collection[Path] = ()
    takes_adapter: bool = False
    is_component: bool = False  # Whether the model is saved as a part of a pipeline.

    def new_model(self, write: Callable[[Staging], object], stem: str, *, is_quantized: bool) -> NewModel:
        return NewModel(
            write,
            stem,
            is_quantized=is_quantized,
            source=self.source,
            converted_files=self.converted_files,
            takes_adapter=self.takes_adapter,
        )


class ModelSave:
    """The writer of a model with this state. With a `title`, it shows a progress bar."""

    def __init__(self, model: nn.Module, state: State, options: SaveOptions, title: str | None = None) -> None:
        check_mapped(model)
        self._model = model
        self._inner = unwrapped(model)
        self._options = options
        self._adapters = outline_of(model, is_component=options.is_component)
        copies = fused_copies(model)
        qmodules = {name: layer for name, layer in model.named_modules() if is_qmodule(layer) and name not in copies}
        self._quantizations = {bare_name(name, model): quantization_of(module) for name, module in qmodules.items()}
        self._stem = ".".join(filter(None, [weights_stem(self._inner), options.variant]))
        self._has_adapters = _libraries.peft.has_adapters(model)
        has_known_layers = all(map(is_known_to_quanto, qmodules.values())) and not self._has_adapters
        self._is_known_to_quanto = has_known_layers and not has_own_groups(self._quantizations)
        self._notes = _notes_of(model, state)

        skipped = tuple(f"{name}." for name in copies)
        entries = {bare_name(key, model): entry for key, entry in state.entries.items() if not key.startswith(skipped)}
        ties = list(_libraries.transformers.declared_ties({"": self._inner}))
        # Quantizing a head unties it. The config must then say so, and thereby gives up the model's other ties too.
        self._is_untied = is_untied(entries, ties)
        # An encoder-decoder's config keeps them, and so gets the map that only qrepack reads.
        keeps_other_ties = bool(qmodules) and _is_encoder_decoder(self._inner)
        kept_ties = ties if keeps_other_ties or not self._is_untied else []
        entries, aliases = stored_once(entries, _filled_in_by_readers(model, kept_ties))
        if not qmodules and not self._adapters and _libraries.transformers_keys.saves_other_keys(self._inner):
            entries = _as_the_library_saves(self._inner, entries)
            aliases = {}
        self._contents = Contents(entries, QuantoFormat, aliases, title)

    @property
    def new_model(self) -> NewModel:
        return self._options.new_model(self._write, self._stem, is_quantized=bool(self._quantizations))

    def _write(self, staging: Staging) -> None:
        # The other checkpoints that share the config may need its ties.
        has_ties = write_config(self._inner, staging.path, self._is_untied and not staging.shares_config)
        if self._quantizations:
            # quanto's wrapper would tie the weights as the config says, and so replace a head that is not tied.
            name = QUANTO_MAP if self._is_known_to_quanto and not (self._is_untied and has_ties) else OWN_MAP
            write_map(staging.path / (f"{self._stem}_map.json" if self._options.variant else name), self._quantizations)
        if self._adapters is not None and "configs" not in self._adapters:
            write_adapter(self._model, staging.path)
        elif self._adapters is None and self._has_adapters:
            warn(
                "The model has adapters. Their tensors are saved, but load only into a model that has the same "
                "adapters already. For a model of its own, merge them first."
            )
        notes = {**self._notes, **staging.notes, **as_notes(self._adapters)}
        self._contents.write_shards(staging.path, self._stem, self._options.shard_bytes, {"format": "pt"}, notes)


def _notes_of(model: nn.Module, state: State) -> dict[str, str]:
    # A wrapper comes before the module inside, which then wins.
    metadata = {bare_name(name, model): entry for name, entry in state.metadata.items()}
    objects = {key: value for key, value in state.objects.items() if value is not None or key.endswith(EXTRA_STATE)}
    return notes_for(metadata, {bare_name(key, model): value for key, value in objects.items()})


def _is_encoder_decoder(model: nn.Module) -> bool:
    return _libraries.transformers.is_model(model) and getattr(model.config, "is_encoder_decoder", False)


def _filled_in_by_readers(model: nn.Module, ties: list[tuple[str, str]]) -> Callable[[str], bool]:
    """Every reader fills in a tensor after a tie that the config declares, and under a module's second name."""
    followers = {follower for _, follower in ties}
    first_names = {bare_name(name, model) for name, _ in model.named_modules()}
    return lambda key: key in followers or tensor_key(key).rpartition(".")[0] not in first_names


def _as_the_library_saves(model: nn.Module, entries: Entries) -> Entries:
    floats = {key: entry.values().read() for key, entry in entries.items()}
    saved = _libraries.transformers_keys.as_saved(model, floats)
    return {key: LazyTensor.holding(tensor) for key, tensor in saved.items()}
