import os
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from optimum.quanto import quantization_map
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn

from .._core.devices import CPU
from .._errors import CheckpointError
from .._loading.quantization_map import parse_map
from .._loading.slots import declared_ties, identity
from .._loading.wrappers import bare_name, unwrapped
from .._quanto.deferred import Deferred, deferred_state_dict
from .._quanto.moves import module_inside
from .._quanto.stored_weights import tensor_key
from .._sizes import parse_size
from .file_names import QUANTO_MAP, is_index, is_weights, is_written_by_save, map_names
from .folder import Folder, replace_files
from .index import read_index
from .json_files import read_json, write_json
from .libraries import weights_stem, write_config
from .location import PathLike
from .maps import first_difference
from .weight_files import notes_for


@dataclass
class _Unit:
    """What stays together in a shard: one tensor, or the parts of one quantized weight."""

    tensors: dict[str, Tensor] = field(default_factory=dict)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())


def save(model: nn.Module, folder: PathLike, *, max_shard_size: int | str = "5GB") -> None:
    """Save a quantized model, with its quantization map and its config, so that quanto loads it too.

    Whatever interrupts it, `load` finds the folder's old checkpoint or the new one, whole.
    """
    model, path = module_inside(model, "save takes a torch.nn.Module"), Path(os.path.expanduser(folder))
    shard_bytes = parse_size(max_shard_size, "max_shard_size")
    entries = {bare_name(model, name): entry for name, entry in quantization_map(model).items()}
    if not entries:
        raise CheckpointError("The model has no quantized module. Apply quanto's `quantize` and `freeze` first.")
    contents = _Contents(model)
    stem = weights_stem(unwrapped(model))

    def write(target: Path) -> list[str]:
        write_json(target / QUANTO_MAP, entries)
        configs = write_config(unwrapped(model), target, contents.aliases)
        return [*configs, QUANTO_MAP, *contents.write(target, stem, shard_bytes)]

    try:
        replace_files(path, write, partial(_superseded, stem=stem, entries=entries))
    except (OSError, SafetensorError) as error:
        raise CheckpointError(
            f"Cannot save into {path}: {error}. The folder still holds a whole checkpoint, if it held one. Check the "
            "free space and the permissions, and save again."
        ) from error


class _Contents:
    """A model's state dict under its bare names, with no weight converted before its shard is written."""

    def __init__(self, model: nn.Module) -> None:
        state, self._deferred = deferred_state_dict(model)
        tensors = {bare_name(model, key): value for key, value in state.items() if isinstance(value, Tensor)}
        objects = {bare_name(model, key): value for key, value in state.items() if not isinstance(value, Tensor)}
        metadata = getattr(state, "_metadata", {})  # A wrapper comes before the module inside, which then wins.
        self._notes = notes_for(
            {bare_name(model, name): entry for name, entry in metadata.items()},
            {key: value for key, value in objects.items() if value is not None or key.endswith("_extra_state")},
        )
        for key, tensor in tensors.items():
            if tensor.is_meta and id(tensor) not in self._deferred:
                raise CheckpointError(f"{key} is on the meta device, and has no values to save. Load the model first.")
        # Of two tied keys, transformers expects the one that it ties the other to.
        followers = {follower for _, follower in declared_ties({"": unwrapped(model)})}
        owners: dict[Hashable, str] = {}
        for key in sorted(tensors, key=lambda key: tensor_key(key) in followers):
            owners.setdefault(self._identity(tensors[key]), key)
        self.aliases: dict[str, str] = {}
        self._units: dict[str, _Unit] = {}
        for key, tensor in tensors.items():
            if (owner := owners[self._identity(tensor)]) != key:
                self.aliases[key] = owner
            else:
                self._units.setdefault(tensor_key(key), _Unit()).tensors[key] = tensor

    def _identity(self, tensor: Tensor) -> Hashable:
        part = self._deferred.get(id(tensor))
        return identity(tensor) if part is None else part.identity

    def write(self, folder: Path, stem: str, shard_bytes: int) -> list[str]:
        from huggingface_hub import split_state_dict_into_shards_factory

        split = split_state_dict_into_shards_factory(
            self._units,
            get_storage_size=lambda unit: unit.nbytes,
            filename_pattern=f"{stem}{{suffix}}.safetensors",
            max_shard_size=shard_bytes,
        )
        weight_map: dict[str, str] = {}
        for name, members in split.filename_to_tensors.items():
            tensors = {key: tensor for member in members for key, tensor in self._units[member].tensors.items()}
            notes = {alias: key for alias, key in self.aliases.items() if key in tensors} | {"format": "pt"}
            save_file(self._values(tensors), folder / name, notes | ({} if weight_map else self._notes))
            weight_map |= dict.fromkeys(tensors, name)
        if not split.is_sharded:
            return list(split.filename_to_tensors)
        index = f"{stem}.safetensors.index.json"
        write_json(folder / index, {"metadata": split.metadata, "weight_map": weight_map})
        return [*split.filename_to_tensors, index]

    def _values(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        values, storages = {}, set()
        converted: Deferred.Cache = {}
        for key, tensor in tensors.items():
            part = self._deferred.get(id(tensor))
            value = (tensor.to(CPU) if part is None else part.value(converted)).contiguous()
            # safetensors refuses views of one storage.
            values[key] = value.clone() if value.untyped_storage().data_ptr() in storages else value
            storages.add(value.untyped_storage().data_ptr())
        return values


def _superseded(folder: Folder, stem: str, entries: dict[str, Any]) -> Iterable[str]:
    """The files of the checkpoint that the folder holds under the libraries' names."""
    old = set(filter(is_written_by_save, folder.files))
    for index in list(filter(is_index, old)):
        try:
            old |= set(filter(is_weights, read_index(folder.files[index]).values()))
        except CheckpointError:
            continue  # Its shards are then known by their names alone.
    others = sorted(name for name in folder.files.keys() - old if is_weights(name))
    for name in set(map_names(folder.files, f"{stem}.safetensors")) - {QUANTO_MAP}:
        try:
            if first_difference(parse_map(read_json(folder.files[name])), parse_map(entries)) is None:
                continue
        except CheckpointError:
            pass
        if others or not old:
            raise CheckpointError(
                f"{folder.files[name]} would contradict the new quantization map, and may belong to another "
                "checkpoint. Move it away, or save into another folder."
            )
        old.add(name)
    return old
