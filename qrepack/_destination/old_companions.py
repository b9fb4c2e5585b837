"""Which of the files beside the weights stay, so that all that a loader reads belongs to the new model.

A file is a copy that an earlier save made (see Note [The record]), or else the user's. A copy is replaced or removed.
The user's file stays if there is evidence that it is meant for the new model, and otherwise stops the save.
"""

from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from .. import _libraries
from .._errors import abridged
from .._files.file_names import ADAPTER_CONFIG, is_file_name, is_index, is_weights, map_names
from .._files.sources import Source
from .._libraries.configs import CONFIG, GENERATION_CONFIG, is_marked
from .._load.adapters import ADAPTER_FILES
from .companions import Companions, companions_in, is_tokenizer_file, is_whole_tokenizer, json_or_none
from .comparing import adds_nothing, chat_templates, says_the_same, vocabulary_relation
from .record import digest_of
from .refusals import needs_overwrite
from .scene import Scene
from .weight_sets import WeightSet

_SAME_BUT_FOR_ROUNDING = 0.9999


class Changes(NamedTuple):
    copied: Companions  # These files of the source join the staged ones.
    removed: set[str]


def changed_companions(scene: Scene, *, overwrite: bool) -> Changes:
    offer = {name: file for name, file in scene.offer.items() if name not in scene.staged_files}
    present = _present_companions(scene)
    copied = {name: file for name, file in offer.items() if name in ADAPTER_FILES}
    removed = _replaced_configs(scene, overwrite=overwrite) | replaced_adapter(scene, overwrite=overwrite)
    names = (offer.keys() | present.keys()) - set(ADAPTER_FILES)
    tokenizer = set(filter(is_tokenizer_file, names))
    for group in (tokenizer, *({name} for name in sorted(names - tokenizer))):
        changes = _changed_group(scene, _among(present, group), _among(offer, group), overwrite=overwrite)
        copied |= changes.copied
        removed |= changes.removed
    return Changes(copied, removed)


def _among(files: Companions, names: Collection[str]) -> Companions:
    return {name: file for name, file in files.items() if name in names}


def _present_companions(scene: Scene) -> Companions:
    """List those that a loader would read, that an earlier save may have copied, or that a new copy would replace."""
    if scene.folder is None or not scene.has_companions:
        return {}
    names = [name for name in (*scene.recorded_digests, *scene.offer) if all(map(is_file_name, name.split("/")))]
    present = {name: scene.path / name for name in names if (scene.path / name).is_file()}
    present |= companions_in(Source(scene.path))
    return {name: file for name, file in present.items() if name not in scene.staged_files}


def _changed_group(scene: Scene, present: Companions, offer: Companions, *, overwrite: bool) -> Changes:
    """Decide for files that only work together, such as those of a tokenizer."""
    if not present:
        return Changes(offer, set())
    digests = {name: digest_of(file) for name, file in present.items()}
    differing = {name for name in present if digests[name] != scene.offered_digests.get(name)}
    if not differing:
        return Changes(offer, set())
    if scene.is_in_place or (not offer and scene.earlier and scene.follows_earlier()):
        return Changes({}, set())
    recorded = scene.recorded_digests
    copies = {name for name in differing if digests[name] == recorded.get(name)}
    users = differing - copies
    if copies and scene.config_sharers and not overwrite:
        raise needs_overwrite(
            f"{scene.path / min(copies)} is not this model's, and {scene.config_sharers[0].entry} beside it needs it"
        )
    kept = {name: file for name, file in present.items() if name not in copies}
    if users and _is_meant_for_new_model(scene, kept, offer):
        # Further files of the source's tokenizer would change one that was saved with new tokens.
        wanted = copies if is_whole_tokenizer(kept) else offer.keys() - users
        return Changes(_among(offer, wanted), copies)
    if users and not overwrite:
        raise needs_overwrite(
            f"{scene.path} has {abridged(sorted(users))}, which may belong to another model, and would be loaded with "
            "this one",
            "Move that away (if it is this model's, put it back afterwards), save into another folder",
        )
    return Changes(offer, set(present))


def _is_meant_for_new_model(scene: Scene, kept: Companions, offer: Companions) -> bool:
    vocabulary = vocabulary_relation(kept, offer)
    if not scene.earlier and not _has_config_of_another_model(scene):
        return vocabulary != "different"  # It was saved first, and the model follows.
    if not offer:
        return False
    has_same_offer = all(scene.recorded_digests.get(name) == scene.offered_digests[name] for name in offer)
    if has_same_offer and scene.follows_earlier():
        return True  # The user changed what came with this model, and now saves the model again.
    if not any(map(is_tokenizer_file, offer)):
        is_alike = all(says_the_same(file, offer[name]) for name, file in kept.items())
    else:
        # New tokens may have been added for the earlier model, if that came with the same tokenizer.
        is_alike = vocabulary == "same" or (vocabulary == "extended" and not has_same_offer)
        is_alike = is_alike and chat_templates(kept) in ({}, chat_templates(offer))
    has_no_record = all(old.record is None for old in scene.earlier)
    return is_alike or (has_no_record and vocabulary != "different" and scene.follows_earlier(_SAME_BUT_FOR_ROUNDING))


def _has_config_of_another_model(scene: Scene) -> bool:
    old, new = scene.files.get(CONFIG), scene.staged_files.get(CONFIG)
    return old is not None and new is not None and not says_the_same(old, new)


def _replaced_configs(scene: Scene, *, overwrite: bool) -> set[str]:
    """Decide for the files that a writer makes itself: the configs, and a model's own code."""
    if scene.new_weights is None:
        return set()
    has_owner = bool(scene.replaced) or _is_saved_config(scene.files.get(CONFIG))
    maps = map_names(scene.staged_files, scene.new_weights.entry)
    for name in sorted(scene.staged_files.keys() & scene.files.keys()):
        if overwrite or is_weights(name) or is_index(name) or name in (*maps, *ADAPTER_FILES):
            continue
        old, new = scene.files[name], scene.staged_files[name]
        if scene.holds_source(name):
            raise needs_overwrite(f"{old} belongs to the source, and this save would replace it")
        if scene.config_sharers and not says_the_same(old, new):
            raise needs_overwrite(f"{old} is not this model's, and {scene.config_sharers[0].entry} beside it needs it")
        if not (has_owner or scene.config_sharers or adds_nothing(old, new)):
            raise needs_overwrite(f"{old} did not come with a checkpoint that this save replaces, and would be lost")
    leftovers = scene.files.keys() & {CONFIG, GENERATION_CONFIG} - scene.staged_files.keys()
    if not leftovers or not has_owner or scene.is_in_place or scene.config_sharers or scene.follows_earlier():
        return set()
    # A config that no save wrote is the user's description of a model class of their own.
    return leftovers if CONFIG in scene.staged_files or _is_saved_config(scene.files.get(CONFIG)) else set()


def _is_saved_config(file: Path | None) -> bool:
    """Tell whether a config is one that was written with a model, by qrepack or by a library."""
    return is_marked(json_or_none(file))


def replaced_adapter(scene: Scene, *, overwrite: bool) -> set[str]:
    """Decide for PEFT's files, which `from_pretrained` applies to whatever weights lie beside them."""
    names = scene.files.keys() & set(ADAPTER_FILES)
    adapters = [old for old in scene.checkpoints if old.entry in names]
    new_files = _among(scene.offer, ADAPTER_FILES) or _among(scene.staged_files, ADAPTER_FILES)
    if scene.staged is None or (ADAPTER_CONFIG not in names and not new_files):
        return set()  # Without its config, no loader reads it.
    if overwrite:
        return names
    if all(name in new_files and digest_of(scene.files[name]) == digest_of(new_files[name]) for name in names):
        return names
    if scene.config_sharers or not adapters or not all(_may_go(scene, old, bool(new_files)) for old in adapters):
        file = adapters[0].path if adapters else scene.path / ADAPTER_CONFIG
        effect = "be lost" if new_files else "be applied to this model"
        raise needs_overwrite(
            f"{file} is an adapter that did not come with the checkpoint that this save replaces, and would {effect}",
            "Move it away, save into another folder",
        )
    return names


def _may_go(scene: Scene, adapter: WeightSet, has_successor: bool) -> bool:
    return came_with_weights(scene, adapter, scene.replaced) or (has_successor and adapter.is_own)


def came_with_weights(scene: Scene, adapter: WeightSet, checkpoints: list[WeightSet]) -> bool:
    """Tell whether an adapter is still the one that was copied with a checkpoint, or that was saved inside it."""
    digest = digest_of(scene.files[adapter.entry])
    if any(old.record and old.record.companions.get(adapter.entry) == digest for old in checkpoints):
        return True
    tensors = adapter.digests(_libraries.peft.is_adapter_key).keys()
    return bool(tensors) and any(tensors <= old.digests(_libraries.peft.is_adapter_key).keys() for old in checkpoints)
