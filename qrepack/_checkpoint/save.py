import os
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from torch import nn

from .. import _libraries
from .._errors import CheckpointError, warn
from .._libraries import Pipeline
from .._model.qmodules import is_qmodule, quantization_of
from .._model.state import Entry, Fetchers, state_of
from .._model.wrappers import bare_name, module_inside, unwrapped
from .._sizes import parse_size
from .._tensor.stored import tensor_key
from .configs import weights_stem, write_config
from .file_names import QUANTO_MAP, is_weights
from .folder import Folder
from .json_files import write_json
from .location import PathLike
from .pipeline_saving import SavePlan, save_pipeline
from .replacing import replace_files
from .safetensors_files import notes_for
from .superseded import superseded_files
from .writing import Batch, save_file


def save(model: nn.Module | Pipeline, folder: PathLike, *, max_shard_size: int | str = "5GB") -> None:
    """Save a quantized model, with its quantization map and its config, so that quanto loads it too.

    Whatever interrupts it, `load` finds the folder's old checkpoint or the new one, whole.

    Args:
        model: It may be on any device, wrapped or offloaded. A diffusers pipeline is saved with all its components.
        folder: It is created if need be. A checkpoint of the same name in it is replaced.
        max_shard_size: The bytes in one file, or a size such as "2GB".
    """
    if _libraries.diffusers_pipelines.is_pipeline_class(type(model)):
        plan_save = partial(_plan_save, shard_bytes=parse_size(max_shard_size, "max_shard_size"))
        with _saving_into(folder) as path:
            save_pipeline(model, path, plan_save)
    else:
        save_model(module_inside(model, "save takes a torch.nn.Module or a pipeline"), folder, max_shard_size)


def save_model(model: nn.Module, folder: PathLike, max_shard_size: int | str, fetchers: Fetchers | None = None) -> None:
    shard_bytes = parse_size(max_shard_size, "max_shard_size")
    if not any(map(is_qmodule, model.modules())):
        raise CheckpointError("The model has no quantized module. Call `qrepack.quantize` on it first.")
    plan = _plan_save(model, shard_bytes, fetchers)
    with _saving_into(folder) as path:
        replace_files(path, *plan)


@contextmanager
def _saving_into(folder: PathLike) -> Iterator[Path]:
    try:
        yield (path := Path(os.path.expanduser(folder)))
    except OSError as error:
        raise CheckpointError(
            f"Cannot save into {path}: {error}. The folder still holds a whole checkpoint, if it held one. Check the "
            "free space and the permissions, and save again."
        ) from error


def map_entries(model: nn.Module) -> dict[str, dict[str, str]]:
    """Return the model's quantization map, under its bare names."""
    return {
        bare_name(name, model): {field: qtype or "none" for field, qtype in quantization_of(module)._asdict().items()}
        for name, module in model.named_modules()
        if is_qmodule(module)
    }


def _plan_save(model: nn.Module, shard_bytes: int, fetchers: Fetchers | None = None) -> SavePlan:
    """Prepare one model's save. A pipeline's float models get no map, and lose that of an earlier save."""
    entries, contents, stem = map_entries(model), _Contents(model, fetchers), weights_stem(unwrapped(model))
    if _libraries.peft.has_adapters(model):
        warn(
            "The model has adapters. Their tensors are saved, but load only into a model that has the same adapters "
            "already. For a model of its own, merge them first."
        )
    variants: list[str] = []  # The folder's other checkpoints of this model, which share its config.

    def write(target: Path) -> list[str]:
        if entries:
            write_json(target / QUANTO_MAP, entries)
        configs = write_config(unwrapped(model), target, contents.is_untied, bool(variants))
        return [*configs, *([QUANTO_MAP] if entries else []), *contents.write(target, stem, shard_bytes)]

    def superseded(folder: Folder) -> set[str]:
        old = superseded_files(folder, stem, entries) | (set() if entries else folder.files.keys() & {QUANTO_MAP})
        variants[:] = [name for name in folder.files.keys() - old if is_weights(name) and name.startswith(f"{stem}.")]
        return old

    return SavePlan(write, superseded)


class _Contents:
    """A model's state under its bare names, with no weight converted before it is written."""

    def __init__(self, model: nn.Module, fetchers: Fetchers | None) -> None:
        state, metadata = state_of(model, fetchers)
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
        # Of two tied keys, transformers expects the one that it ties the other to.
        ties = list(_libraries.transformers.declared_ties({"": unwrapped(model)}))
        followers = {follower for _, follower in ties}
        identities = {key: entry.identity for key, entry in entries.items()}
        owners: dict[Hashable, str] = {}
        for key in sorted(entries, key=lambda key: tensor_key(key) in followers):
            owners.setdefault(identities[key], key)
        # Quantizing a head unties it. The config must then say so, and thereby gives up the model's other ties too.
        self.is_untied = any(identities.get(first, first) != identities.get(second, second) for first, second in ties)
        self._aliases: dict[str, str] = {}
        self._units: dict[str, dict[str, Entry]] = {}  # The parts of one weight stay together in a shard.
        for key, entry in entries.items():
            if (owner := owners[identities[key]]) != key and not (self.is_untied and key in followers):
                self._aliases.update(zip(entry.keys(key), entry.keys(owner), strict=True))
            else:
                self._units.setdefault(tensor_key(key), {})[key] = entry

    def write(self, folder: Path, stem: str, shard_bytes: int) -> list[str]:
        from huggingface_hub import split_state_dict_into_shards_factory

        split = split_state_dict_into_shards_factory(
            self._units,
            get_storage_size=lambda unit: sum(entry.nbytes for entry in unit.values()),
            filename_pattern=f"{stem}{{suffix}}.safetensors",
            max_shard_size=shard_bytes,
        )
        weight_map: dict[str, str] = {}
        for name, members in split.filename_to_tensors.items():
            entries = [item for member in members for item in self._units[member].items()]
            batches = [Batch.like(entry.outlines(key), partial(entry.parts, key)) for key, entry in entries]
            keys = dict.fromkeys((key for batch in batches for key in batch.headers), name)
            notes = {alias: key for alias, key in self._aliases.items() if key in keys} | {"format": "pt"}
            save_file(batches, folder / name, notes | ({} if weight_map else self._notes))
            weight_map |= keys
        if not split.is_sharded:
            return list(split.filename_to_tensors)
        index = f"{stem}.safetensors.index.json"
        write_json(folder / index, {"metadata": split.metadata, "weight_map": weight_map})
        return [*split.filename_to_tensors, index]
