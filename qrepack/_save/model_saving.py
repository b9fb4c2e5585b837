"""The files of one model's save: its weights, its map, its configs and their companions."""

from collections.abc import Collection, Hashable, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

from torch import Tensor, nn

from .. import _libraries
from .._adapters.outline import as_notes, outline_of
from .._destination.new_model import NewModel, Staging
from .._errors import CheckpointError, warn
from .._files.file_names import OWN_MAP, QUANTO_MAP, index_name
from .._files.json_files import write_json
from .._files.safetensors_files import notes_for
from .._files.sources import Source
from .._formats.quanto_keys import tensor_key
from .._formats.quanto_maps import write_map
from .._libraries.wrappers import bare_name, unwrapped
from .._model.fused_projections import fused_copies
from .._model.qmodules import is_known_to_quanto, is_qmodule, quantization_of
from .library_files import weights_stem, write_adapter, write_config
from .state import Entry, Fetchers, state_of
from .writing import TensorsToWrite, save_file


class SaveOptions(NamedTuple):
    shard_bytes: int
    overwrite: bool = False
    variant: str | None = None
    source: Source | None = None  # These three are those of `NewModel`.
    converted_files: Collection[Path] = ()
    takes_adapter: bool = False


class ModelSave:
    """The writer of a model in memory. `state` stands in for the model's own state dict."""

    def __init__(
        self,
        model: nn.Module,
        options: SaveOptions,
        fetchers: Fetchers | None = None,
        state: Mapping[str, object] | None = None,
    ) -> None:
        self._model, self._inner, self._options = model, unwrapped(model), options
        self._adapters = outline_of(model)
        copies = fused_copies(model)
        qmodules = {name: layer for name, layer in model.named_modules() if is_qmodule(layer) and name not in copies}
        self._quantizations = {bare_name(name, model): quantization_of(module) for name, module in qmodules.items()}
        self._contents = _Contents(model, fetchers, state, is_float=not (qmodules or self._adapters), left_out=copies)
        self._stem = ".".join(filter(None, [weights_stem(self._inner), options.variant]))
        self._has_adapters = _libraries.peft.has_adapters(model)
        self._is_known_to_quanto = all(map(is_known_to_quanto, qmodules.values())) and not self._has_adapters

    @property
    def new_model(self) -> NewModel:
        return NewModel(
            self._write,
            self._stem,
            is_quantized=bool(self._quantizations),
            source=self._options.source,
            converted_files=self._options.converted_files,
            takes_adapter=self._options.takes_adapter,
        )

    def _write(self, staging: Staging) -> None:
        is_untied = self._contents.is_untied
        # The other checkpoints that share the config may need its ties.
        has_ties = write_config(self._inner, staging.path, is_untied and not staging.shares_config)
        if self._quantizations:
            # quanto's wrapper would tie the weights as the config says, and so replace a head that is not tied.
            name = QUANTO_MAP if self._is_known_to_quanto and not (is_untied and has_ties) else OWN_MAP
            write_map(staging.path / (f"{self._stem}_map.json" if self._options.variant else name), self._quantizations)
        if self._adapters is not None and "configs" not in self._adapters:
            write_adapter(self._model, staging.path)
        elif self._adapters is None and self._has_adapters:
            warn(
                "The model has adapters. Their tensors are saved, but load only into a model that has the same "
                "adapters already. For a model of its own, merge them first."
            )
        self._contents.write(
            staging.path, self._stem, self._options.shard_bytes, {**staging.notes, **as_notes(self._adapters)}
        )


class _Contents:
    """A model's state under its bare names, with no weight converted before it is written."""

    def __init__(
        self,
        model: nn.Module,
        fetchers: Fetchers | None,
        given: Mapping[str, object] | None,
        is_float: bool,
        left_out: list[str],
    ) -> None:
        state, metadata = state_of(model, fetchers)
        if given is not None:
            state = {key: Entry(value) if isinstance(value, Tensor) else value for key, value in given.items()}
        skipped = tuple(f"{name}." for name in left_out)
        state = {key: value for key, value in state.items() if not key.startswith(skipped)}
        entries = {bare_name(key, model): value for key, value in state.items() if isinstance(value, Entry)}
        objects = {bare_name(key, model): value for key, value in state.items() if not isinstance(value, Entry)}
        self._notes = notes_for(
            # A wrapper comes before the module inside, which then wins.
            {bare_name(name, model): entry for name, entry in metadata.items()},
            {key: value for key, value in objects.items() if value is not None or key.endswith("_extra_state")},
        )
        for key, entry in entries.items():
            if entry.tensor.is_meta and entry.fetch is None:
                raise CheckpointError(f"{key} is on the meta device, and has no values to save. Load the model first.")
        inner = unwrapped(model)
        ties = list(_libraries.transformers.declared_ties({"": inner}))
        identities = {key: entry.identity for key, entry in entries.items()}
        # Quantizing a head unties it. The config must then say so, and thereby gives up the model's other ties too.
        self.is_untied = any(identities.get(first, first) != identities.get(second, second) for first, second in ties)
        # A tensor is left out only where every reader fills it in: after a tie that the config declares, and under a
        # module's second name.
        followers = set() if self.is_untied else {follower for _, follower in ties}
        first_names = {bare_name(name, model) for name, _ in model.named_modules()}
        owners: dict[Hashable, str] = {}
        for key in sorted(entries, key=lambda key: key in followers):
            owners.setdefault(identities[key], key)
        self._aliases: dict[str, str] = {}
        for key, entry in list(entries.items()):
            is_filled_in = key in followers or tensor_key(key).rpartition(".")[0] not in first_names
            if (owner := owners[identities[key]]) != key and is_filled_in:
                self._aliases.update(zip(entry.keys(key), entries.pop(key).keys(owner), strict=True))
        if is_float and _libraries.transformers_keys.saves_other_keys(inner):
            floats = {key: entry.parts(key)[key] if entry.fetch else entry.tensor for key, entry in entries.items()}
            entries = {key: Entry(value) for key, value in _libraries.transformers_keys.as_saved(inner, floats).items()}
            self._aliases = {}
        self._units: dict[str, dict[str, Entry]] = {}  # The parts of one weight stay together in a shard.
        for key, entry in entries.items():
            self._units.setdefault(tensor_key(key), {})[key] = entry

    def write(self, folder: Path, stem: str, shard_bytes: int, record: Mapping[str, str]) -> None:
        from huggingface_hub import split_state_dict_into_shards_factory

        split = split_state_dict_into_shards_factory(
            self._units,
            get_storage_size=lambda unit: sum(entry.nbytes for entry in unit.values()),
            filename_pattern=f"{stem}{{suffix}}.safetensors",
            max_shard_size=shard_bytes,
        )
        aliases_of: dict[str, list[str]] = {}
        for alias, key in self._aliases.items():
            aliases_of.setdefault(key, []).append(alias)
        weight_map: dict[str, str] = {}
        for name, members in split.filename_to_tensors.items():
            entries = [item for member in members for item in self._units[member].items()]
            groups = [TensorsToWrite.like(entry.outlines(key), partial(entry.parts, key)) for key, entry in entries]
            keys = dict.fromkeys((key for group in groups for key in group.headers), name)
            notes = {alias: key for key in keys for alias in aliases_of.get(key, ())} | {"format": "pt"}
            save_file(groups, folder / name, notes | ({} if weight_map else {**self._notes, **record}))
            weight_map |= keys
        if split.is_sharded:
            write_json(folder / index_name(stem), {"metadata": split.metadata, "weight_map": weight_map})
