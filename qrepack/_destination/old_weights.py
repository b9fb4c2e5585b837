"""Which checkpoints and maps a save replaces. It refuses to lose what cannot be made again, or to spoil what stays."""

from pathlib import Path

from .._errors import CheckpointError
from .._files.file_names import OWN_MAP, QUANTO_MAP, choose_entry, is_library_checkpoint, map_names
from .._files.json_files import read_json
from .._formats.quanto_maps import Quantizations, first_difference, parse_map
from .._libraries.configs import CONFIG
from .._libraries.wrappers import bare_name
from .comparing import says_the_same
from .refusals import needs_overwrite, never_allowed
from .scene import FLOAT, Scene, format_name
from .weight_sets import WeightSet

_FLOAT_OR_FOREIGN = "is a float checkpoint or another library's, which this save would"


def replaced_weights(scene: Scene, *, overwrite: bool) -> set[str]:
    """List the files of the checkpoints that give way to the new one, with any map that would now be wrong."""
    if not overwrite:
        for old in scene.replaced:
            _refuse_to_lose(scene, old)
    _refuse_to_spoil(scene, overwrite=overwrite)
    names = {name for old in scene.replaced for name in old.names}
    if scene.new_weights is None:
        return names
    if "." in scene.new.stem:  # A variant has a map of its own, which no other checkpoint takes.
        return names | scene.files.keys() & {f"{scene.new.stem}_map.json"}
    try:
        choose_entry([*(scene.files.keys() - names), scene.new_weights.entry], None, scene.path)
    except CheckpointError:
        raise never_allowed(f"{scene.path} holds another library's checkpoint, and only one can be loaded") from None
    return names | _replaced_maps(scene, scene.new_weights)


def replaced_file(scene: Scene, name: str, *, overwrite: bool) -> set[str]:
    """Decide for the save of one file, which takes the place of nothing but an earlier one of its kind."""
    file, new = scene.path / name, scene.new_weights
    if overwrite:
        return scene.files.keys() & {name}
    if scene.holds_source(name):
        raise needs_overwrite(f"{file} holds the source, which this save would replace", "Name another file")
    for old in scene.replaced:
        if old.names != [name] or not old.is_own or (new is not None and format_name(old) != format_name(new)):
            raise needs_overwrite(
                f"{file} exists, and is no file of this format that qrepack wrote", "Name another file"
            )
    others = sorted(other for other in scene.files if is_library_checkpoint(other) and other != name)
    if others and is_library_checkpoint(name):
        raise needs_overwrite(
            f"transformers or diffusers could load {file} in place of {others[0]} beside it, and would misread its "
            "codes",
            "Name another file",
        )
    return scene.files.keys() & {name}


def is_derived(old: WeightSet) -> bool:
    """Tell whether a checkpoint is a quantized one, which can be made again from its floats."""
    if old.is_frozen:
        return True
    if not old.is_readable or (old.is_own and old.entry.rpartition(".")[0] != old.stem and len(old.names) == 1):
        # Of a damaged checkpoint, or of a stray shard, only the map can tell. An index without shards has no value.
        has_only_index = old.names == [old.entry] and old.entry.lower().endswith(".json")
        return has_only_index or (old.has_map and not old.is_pickled)
    return old.is_own and not old.quanto_modules and format_name(old) not in (FLOAT, None)


def _refuse_to_lose(scene: Scene, old: WeightSet) -> None:
    new = scene.new_weights
    if any(map(scene.holds_source, old.names)):
        # A model may be saved back where it was loaded from, as long as it is stored there in the same way.
        is_same_kind = bool(old.codes or old.quanto_modules) and (new is None or old.codes == new.codes)
        may_be_replaced = not scene.new.is_conversion and is_same_kind and scene.new.is_quantized
        reason = "holds the model's source, which this save would replace"
        if not is_derived(old):
            reason = f"{_FLOAT_OR_FOREIGN} replace, and is the model's source"
    else:
        may_be_replaced = is_derived(old) or _is_earlier_output(scene, old)
        reason = f"{_FLOAT_OR_FOREIGN} replace"
    if not (may_be_replaced or _is_written_again(scene, old)):
        raise needs_overwrite(f"{old.path} {reason}")


def _is_earlier_output(scene: Scene, old: WeightSet) -> bool:
    """Tell whether floats are what the same kind of call left there before."""
    if scene.new.is_quantized:  # Until quanto's layers are frozen, they are saved as floats.
        return bool(old.quanto_modules) and (scene.new_weights is None or not scene.new_weights.is_frozen)
    if scene.new.is_conversion:  # Floats that were saved from memory may be the only copy of a trained model.
        return old.record is not None and old.record.is_conversion
    return old.is_own


def _is_written_again(scene: Scene, old: WeightSet) -> bool:
    """Tell whether the new files have the very same floats, as a pipeline's VAE has from save to save."""
    if scene.new.is_quantized or scene.new.is_conversion:
        return False
    if scene.new_weights is None:
        return True
    configs = scene.files.get(CONFIG), scene.staged_files.get(CONFIG)
    has_same_config = configs[0] is None or configs[1] is None or says_the_same(configs[0], configs[1])
    return has_same_config and old.has_same_tensors(scene.new_weights)


def _refuse_to_spoil(scene: Scene, *, overwrite: bool) -> None:
    """Refuse a config that is wrong for the checkpoints which stay."""
    old_config, new_config = scene.files.get(CONFIG), scene.staged_files.get(CONFIG)
    is_other_model = old_config is not None and new_config is not None and not says_the_same(old_config, new_config)
    for other in scene.config_sharers:
        if not other.is_readable and not other.is_pickled:  # A pickle that qrepack will not open may still be sound.
            continue
        if not (other.is_frozen or other.quanto_modules):
            if not overwrite and (scene.new.is_quantized or is_other_model or is_derived(other)):
                raise needs_overwrite(f"{other.path} {_FLOAT_OR_FOREIGN} spoil, since they share a config")
        elif new_config is not None and scene.new_weights is not None and not scene.new_weights.quanto_modules:
            raise never_allowed(
                f"{other.path} is quantized, and the libraries would load it wrongly with the config of a float model "
                "or of another format"
            )
        elif is_other_model:
            raise never_allowed(f"{other.path} is another quantized checkpoint, and would lose its config")


def _replaced_maps(scene: Scene, new: WeightSet) -> set[str]:
    staged_maps = map_names(scene.staged_files, new.entry)
    new_map = (_read_map(scene.staged_files[staged_maps[0]]) if staged_maps else None) or {}
    own_maps = map_names(scene.files, new.entry)
    maps_of_others = {other: map_names(scene.files, other.entry) for other in scene.staying}
    contradicting: dict[str, Quantizations | None] = {}
    for name in set(own_maps).union(*maps_of_others.values()):
        found = _read_map(scene.files[name])
        if found is None or first_difference(found, new_map) is not None:
            contradicting[name] = found
    shared_maps = {name for name in contradicting if not name.startswith(f"{scene.new.stem}.")}
    for other, names in maps_of_others.items():
        # With no map so far, it would take the new one for its own.
        if (not names or not shared_maps.isdisjoint(names)) and other.quanto_modules:
            raise never_allowed(
                f"{other.path} is another quantized checkpoint, and the new map would be taken for its own"
            )
    replaced = scene.files.keys() & {QUANTO_MAP, OWN_MAP}
    old_modules = {module for old in scene.replaced for module in old.quanto_modules}
    for name in sorted(contradicting.keys() & set(own_maps) - replaced):
        if not (found := contradicting[name]) or set(map(bare_name, found)) != old_modules:
            raise never_allowed(f"{scene.files[name]} would be taken for the new checkpoint's map")
        replaced.add(name)
    return replaced


def _read_map(file: Path) -> Quantizations | None:
    try:
        return parse_map(read_json(file))
    except CheckpointError:
        return None
