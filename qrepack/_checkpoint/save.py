import os
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn

from .._core.devices import CPU
from .._errors import CheckpointError, warn
from .._model.adapters import has_adapters
from .._model.move import module_inside
from .._model.qmodules import is_qmodule, quantization_of
from .._model.slots import declared_ties, identity
from .._model.wrappers import bare_name, unwrapped
from .._sizes import parse_size
from .._tensor.deferred import deferred_state_dict
from .._tensor.stored import tensor_key
from .file_names import QUANTO_MAP
from .folder import replace_files
from .json_files import write_json
from .libraries import weights_stem, write_config
from .location import PathLike
from .superseded import superseded_files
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
    entries = {
        bare_name(model, name): {field: qtype or "none" for field, qtype in quantization_of(module)._asdict().items()}
        for name, module in model.named_modules()
        if is_qmodule(module)
    }
    if not entries:
        raise CheckpointError("The model has no quantized module. Apply quanto's `quantize` and `freeze` first.")
    contents = _Contents(model)
    if has_adapters(model):
        warn(
            "The model has adapters. Their tensors are saved, but load only into a model that has the same adapters "
            "already. For a model of its own, merge them first."
        )
    stem = weights_stem(unwrapped(model))

    def write(target: Path) -> list[str]:
        write_json(target / QUANTO_MAP, entries)
        configs = write_config(unwrapped(model), target, contents.is_untied)
        return [*configs, QUANTO_MAP, *contents.write(target, stem, shard_bytes)]

    try:
        replace_files(path, write, partial(superseded_files, stem=stem, entries=entries))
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
        ties = list(declared_ties({"": unwrapped(model)}))
        followers = {follower for _, follower in ties}
        owners: dict[Hashable, str] = {}
        for key in sorted(tensors, key=lambda key: tensor_key(key) in followers):
            owners.setdefault(self._identity(tensors[key]), key)
        # Quantizing a head unties it. The config must then say so, and thereby gives up the model's other ties too.
        self.is_untied = any(
            tie[0] not in tensors
            or tie[1] not in tensors
            or self._identity(tensors[tie[0]]) != self._identity(tensors[tie[1]])
            for tie in ties
        )
        self._aliases: dict[str, str] = {}
        self._units: dict[str, _Unit] = {}
        for key, tensor in tensors.items():
            if (owner := owners[self._identity(tensor)]) != key and not (self.is_untied and key in followers):
                self._aliases[key] = owner
            else:
                self._units.setdefault(tensor_key(key), _Unit()).tensors[key] = tensor

    def _identity(self, tensor: Tensor) -> Hashable:
        part = self._deferred.get(id(tensor))
        return identity(tensor) if part is None else (part.owner, part.position)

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
            notes = {alias: key for alias, key in self._aliases.items() if key in tensors} | {"format": "pt"}
            save_file(self._values(tensors), folder / name, notes | ({} if weight_map else self._notes))
            weight_map |= dict.fromkeys(tensors, name)
        if not split.is_sharded:
            return list(split.filename_to_tensors)
        index = f"{stem}.safetensors.index.json"
        write_json(folder / index, {"metadata": split.metadata, "weight_map": weight_map})
        return [*split.filename_to_tensors, index]

    def _values(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        values, storages = {}, set()
        converted: dict[Hashable, list[Tensor]] = {}
        for key, tensor in tensors.items():
            part = self._deferred.get(id(tensor))
            value = (tensor.to(CPU) if part is None else part.value(converted)).contiguous()
            # safetensors refuses views of one storage.
            values[key] = value.clone() if value.untyped_storage().data_ptr() in storages else value
            storages.add(value.untyped_storage().data_ptr())
        return values
