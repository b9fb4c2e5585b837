"""Which files of a folder a save replaces. It refuses to lose a float checkpoint, or to spoil any other."""

from typing import NamedTuple

from .. import _libraries
from .._errors import CheckpointError
from .._files.file_names import (
    OWN_MAP,
    PICKLE_SUFFIXES,
    QUANTO_MAP,
    choose_entry,
    is_index,
    is_library_checkpoint,
    is_weights,
    is_written_by_save,
    map_names,
    stem_of,
)
from .._files.folder import Folder
from .._files.json_files import read_index, read_json
from .._files.sources import Location
from .._formats.checkpoint import Checkpoint
from .._formats.quanto import QuantoFormat
from .._formats.quanto_keys import is_part, quantized_modules_in
from .._formats.quanto_maps import Quantizations, first_difference, parse_map
from .._libraries.configs import CONFIG
from .._libraries.wrappers import bare_name
from .._load.adapters import ADAPTER_FILES

_REMEDY = "Move it away, or save into another folder."


class NewCheckpoint(NamedTuple):
    """What a save is about to write into one folder."""

    stem: str  # It includes any variant, as in "model.fp16".
    quantizations: Quantizations  # A float model has none.
    has_config: bool
    is_frozen: bool = False
    spares_floats: bool = False  # Whether a float model that qrepack did not write is safe from this float model too.
    overwrite: bool = False

    @property
    def entry(self) -> str:
        return f"{self.stem}.safetensors"


def config_sharers(folder: Folder, new: NewCheckpoint) -> list[str]:
    """List the weights files of the folder's other checkpoints that are loaded with the same config as the new one."""
    if not (new.has_config or CONFIG in folder.files):
        return []
    others = [name for name in sorted(folder.files) if is_weights(name) and not is_written_by_save(name, new.stem)]
    if any(map(is_library_checkpoint, folder.files)) or CONFIG not in folder.files:
        return list(filter(is_library_checkpoint, others))
    # A config without the libraries' file names belongs to the weights that are there.
    return [name for name in others if name.lower().endswith(".safetensors") and not name.startswith("adapter_")]


def _refuse_to_lose_floats(folder: Folder, new: NewCheckpoint) -> None:
    """Judge the old checkpoints by their tensors. One shard of a quantized checkpoint may hold only floats."""
    names = [name for name in folder.files if is_weights(name) and is_written_by_save(name, new.stem)]
    checkpoints: dict[tuple[str, bool], list[str]] = {}
    for name in [*sorted(names), *(config_sharers(folder, new) if new.quantizations else ())]:
        checkpoints.setdefault((stem_of(name), name.lower().endswith(PICKLE_SUFFIXES)), []).append(name)
    for (_, is_pickled), files in checkpoints.items():
        readable = list(filter(None, (_opened(folder, name) for name in files)))
        if not readable and not is_pickled:  # A pickle that qrepack will not open may still be a sound model.
            continue
        is_frozen = any(is_part(key) for tensors in readable for key in tensors)
        is_alike = not new.is_frozen and any(map(QuantoFormat.claims if new.quantizations else _is_own, readable))
        if not (is_frozen or is_alike):
            raise CheckpointError(
                f"{folder.files[files[0]]} is a float checkpoint or another library's, which this save would "
                f"{'replace' if files[0] in names else 'spoil, since they share a config'}. Save into another folder, "
                "or pass overwrite=True (--overwrite on the command line)."
            )


def superseded_files(folder: Folder, new: NewCheckpoint) -> set[str]:
    """The checkpoint that has the new one's name, with its shards and with any map of its that would now be wrong."""
    if not new.overwrite and (new.quantizations or new.spares_floats):
        _refuse_to_lose_floats(folder, new)
    for name in config_sharers(folder, new) if new.has_config and not new.quantizations else ():
        if _quantized_modules(folder, name):
            raise CheckpointError(
                f"{folder.files[name]} is quantized, and the libraries would load it wrongly with the config of a "
                f"float model. {_REMEDY}"
            )
    stem, new_entry, new_map = new.stem, new.entry, new.quantizations
    old = {name for name in folder.files if is_written_by_save(name, stem)}
    old_keys = [key for name in filter(is_weights, old) for key in _opened(folder, name) or ()]
    old_modules = set(quantized_modules_in(map(bare_name, old_keys)))
    if any(map(_libraries.peft.is_adapter_key, old_keys)):
        old |= folder.files.keys() & set(ADAPTER_FILES)  # They were saved with it, and would be applied to the new one.
    for index in list(filter(is_index, old)):
        try:
            old |= set(filter(is_weights, read_index(folder.files[index]).values()))
        except CheckpointError:
            continue  # Its shards are then known by their names alone.
    if "." in stem:  # A variant has a map of its own, which no other checkpoint takes.
        return old | folder.files.keys() & {f"{stem}_map.json"}
    others = [name for name in sorted(folder.files.keys() - old) if is_weights(name)]
    try:
        choose_entry([*(folder.files.keys() - old), new_entry], None, folder.path)
    except CheckpointError:
        raise CheckpointError(
            f"{folder.path} holds another library's checkpoint, and only one can be loaded. {_REMEDY}"
        ) from None
    # The shards of a checkpoint have the same maps, and finding those looks at every file.
    maps = {stem: map_names(folder.files, name) for stem, name in {stem_of(n): n for n in (*others, new_entry)}.items()}
    contradicting = {}
    for name in {name for names in maps.values() for name in names}:
        found = _read_map(folder, name)
        if found is None or first_difference(found, new_map) is not None:
            contradicting[name] = found
    shared_maps = {name for name in contradicting if not name.startswith(f"{stem}.")}
    for other in others:
        own_maps = set(maps[stem_of(other)])
        # With no map so far, it would take the new one for its own.
        is_at_risk = not own_maps or not own_maps.isdisjoint(shared_maps)
        if is_at_risk and _quantized_modules(folder, other):
            raise CheckpointError(
                f"{folder.files[other]} is another quantized checkpoint, and the new map "
                f"would be taken for its own. {_REMEDY}"
            )
    for name in contradicting.keys() & set(map_names(folder.files, new_entry)) - {QUANTO_MAP, OWN_MAP}:
        found = contradicting[name]
        if not found or set(map(bare_name, found)) != old_modules:
            raise CheckpointError(f"{folder.files[name]} would be taken for the new checkpoint's map. {_REMEDY}")
        old.add(name)
    return old | folder.files.keys() & {QUANTO_MAP, OWN_MAP}


def _read_map(folder: Folder, name: str) -> Quantizations | None:
    try:
        return parse_map(read_json(folder.files[name]))
    except CheckpointError:
        return None


def _opened(folder: Folder, name: str) -> Checkpoint | None:
    try:
        return Checkpoint(Location(folder, name))
    except CheckpointError:
        return None


def _is_own(tensors: Checkpoint) -> bool:
    return any(file.checksums is not None for file in tensors.files.values())


def _quantized_modules(folder: Folder, name: str) -> set[str]:
    return set(quantized_modules_in(map(bare_name, _opened(folder, name) or ())))
