"""Which files of a folder a save replaces. It refuses to spoil any other checkpoint there."""

from typing import Any

from .._errors import CheckpointError
from .._model.quantization_map import parse_map
from .._model.wrappers import bare_name
from .file_names import QUANTO_MAP, choose_entry, is_index, is_weights, is_written_by_save, map_names
from .folder import Folder
from .index import read_index
from .json_files import read_json
from .location import Location
from .maps import Quantizations, first_difference
from .tensors import StoredTensors

_REMEDY = "Move it away, or save into another folder."


def superseded_files(folder: Folder, stem: str, entries: dict[str, Any]) -> set[str]:
    """The checkpoint that has the new one's name, with its shards and with any map of its that would now be wrong."""
    new_entry, new_map = f"{stem}.safetensors", parse_map(entries)
    old = {name for name in folder.files if is_written_by_save(name, stem)}
    old_modules = set().union(*(_quantized_modules(folder, name) for name in old))
    for index in list(filter(is_index, old)):
        try:
            old |= set(filter(is_weights, read_index(folder.files[index]).values()))
        except CheckpointError:
            continue  # Its shards are then known by their names alone.
    others = [name for name in sorted(folder.files.keys() - old) if is_weights(name)]
    try:
        choose_entry([*(folder.files.keys() - old), new_entry], None, folder.path)
    except CheckpointError:
        raise CheckpointError(
            f"{folder.path} holds another library's checkpoint, and only one can be loaded. {_REMEDY}"
        ) from None
    contradicting = {}
    for name in {name for entry in (new_entry, *others) for name in map_names(folder.files, entry)}:
        found = _read_map(folder, name)
        if found is None or first_difference(found, new_map) is not None:
            contradicting[name] = found
    for other in others:
        own_maps = set(map_names(folder.files, other))
        # With no map so far, it would take the new one for its own.
        is_at_risk = not own_maps or not own_maps.isdisjoint(contradicting)
        if is_at_risk and _quantized_modules(folder, other):
            raise CheckpointError(
                f"{folder.files[other]} is another quantized checkpoint, and the new map "
                f"would be taken for its own. {_REMEDY}"
            )
    for name in contradicting.keys() & set(map_names(folder.files, new_entry)) - {QUANTO_MAP}:
        found = contradicting[name]
        if not found or set(map(bare_name, found)) != old_modules:
            raise CheckpointError(f"{folder.files[name]} would be taken for the new checkpoint's map. {_REMEDY}")
        old.add(name)
    return old


def _read_map(folder: Folder, name: str) -> Quantizations | None:
    try:
        return parse_map(read_json(folder.files[name]))
    except CheckpointError:
        return None


def _quantized_modules(folder: Folder, name: str) -> set[str]:
    try:
        keys = StoredTensors(Location(folder, name))
    except CheckpointError:
        return set()
    return {bare_name(key).rpartition(".")[0] for key in keys if key.endswith("output_scale")}
