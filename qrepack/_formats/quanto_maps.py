"""Finds a checkpoint's quantization map, or derives it from the tensors."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from .._entries.lazy import Lazy, LazyTensor
from .._entries.state import Quantizations
from .._errors import CheckpointError
from .._files.file_contents import refuse_oversized
from .._files.file_names import map_names
from .._files.json_files import read_json, write_json
from .._libraries.wrappers import bare_name
from .._weight.scheme import CODE_TYPES, GROUP_SIZES, QTYPE_NAMES, Quantization
from .checkpoint import Checkpoint
from .quanto_keys import (
    ACTIVATION_SCALES,
    StoredParts,
    frozen_weights_in,
    is_part,
    quantized_modules_in,
    scale_key,
    tensor_key,
)


class FoundMap(NamedTuple):
    quantizations: Quantizations
    origin: str


def parse_from(content: object, origin: object) -> FoundMap:
    try:
        quantizations = parse_map(content)
        for name in quantizations:
            refuse_oversized("The map", str(name))
        return FoundMap(quantizations, str(origin))
    except CheckpointError as error:
        raise CheckpointError(f"{origin}: {error}") from None


def find_map(checkpoint: Checkpoint) -> FoundMap | None:
    """Find the map, and add the modules that share a quantized weight, which mmgp leaves out of it.

    So does a save for a module's second name, which may be a module of its own in another version of transformers.
    """
    if found := _written_map(checkpoint):
        aliases = {key: kept for file in checkpoint.files.values() for key, kept in file.aliases.items()}
        second_names = {tensor_key(key): tensor_key(kept) for key, kept in aliases.items() if is_part(key)}
        for key, kept in (second_names | checkpoint.ties).items():
            if scale_key(key) in checkpoint and (entry := found.quantizations.get(kept.rpartition(".")[0])):
                found.quantizations.setdefault(key.rpartition(".")[0], entry)
    return found


def _written_map(checkpoint: Checkpoint) -> FoundMap | None:
    if isinstance(given := checkpoint.given_map, str | os.PathLike):
        return parse_from(read_json(Path(os.path.expanduser(given))), given)
    if given is not None:
        return FoundMap(parse_map(given), "the argument")
    files = checkpoint.location.folder.files
    found = [parse_from(read_json(files[name]), files[name]) for name in map_names(files, checkpoint.location.entry)]
    found += [parse_from(content, f"the map inside {path}") for path, content in checkpoint.embedded_maps.items()]
    for other in found[1:]:
        if (name := first_difference(found[0].quantizations, other.quantizations)) is not None:
            raise CheckpointError(
                f"Two quantization maps disagree on {name!r}: {found[0].origin} and {other.origin}. Remove the wrong "
                "one, or name the right one as the quantization map."
            )
    return next(iter(found), None)


def first_difference(*maps: Quantizations) -> str | None:
    """Compare the qtypes alone, since a weight's scales show its groups."""
    first, second = ({bare_name(name): entry[:2] for name, entry in entries.items()} for entries in maps)
    return next((name for name in first | second if first.get(name) != second.get(name)), None)


def derive_map(tensors: Mapping[str, LazyTensor], known: Mapping[str, str | None], source: object) -> Quantizations:
    """Derive a map from the tensors under quanto's keys.

    `known` settles doubts. It has the weight's qtype, or None, for each module that has activation scales already.
    """

    def doubt(name: str, reason: str) -> CheckpointError:
        return CheckpointError(
            f"{source} comes without a quantization map, and none can be derived for {name!r}: {reason}. Pass the map "
            "that quanto's `quantization_map(model)` gave."
        )

    weights = frozen_weights_in(tensors)
    derived = {}
    for name in dict.fromkeys([*(key.rpartition(".")[0] for key in weights), *quantized_modules_in(tensors)]):
        prefix = name and f"{name}."
        if prefix + "weight" not in weights:
            if name not in known:
                raise doubt(name, "it was quantized, but has no frozen weight to show the qtype")
            continue
        qtypes = StoredParts(prefix + "weight", tensors.get).qtypes
        if known.get(name) in qtypes:
            continue
        if len(qtypes) != 1:
            raise doubt(name, f"its tensors fit {' and '.join(qtypes) or 'no qtype'}")
        if is_calibrated(prefix, tensors):
            raise doubt(name, "its activations are quantized, and nothing records their qtype")
        derived[name] = Quantization(qtypes[0], None)
    return derived


def is_calibrated(prefix: str, entries: Mapping[str, Lazy]) -> bool:
    """Tell whether the layer with this prefix has a scale for its activations that is not 1."""
    found = (entries.get(prefix + name) for name in ACTIVATION_SCALES)
    scales = [scale.peek() for scale in found if isinstance(scale, LazyTensor)]
    return any(not scale.is_meta and bool((scale != 1).any()) for scale in scales)


def parse_map(quantization_map: object) -> dict[str, Quantization]:
    if not isinstance(quantization_map, Mapping):
        raise CheckpointError(
            f"The quantization map: expected a dict, found {type(quantization_map).__name__}. Pass the result of "
            "quanto's `quantization_map(model)`, or `json.load` its file."
        )
    return {name: _parse_entry(name, entry) for name, entry in quantization_map.items() if entry is not None}


def _parse_entry(name: str, entry: object) -> Quantization:
    if not isinstance(entry, Mapping) or "weights" not in entry or "activations" not in entry:
        raise CheckpointError(
            f"The quantization map's entry {name!r}: expected the fields 'weights' and 'activations', found "
            f"{entry!r:.100}. Pass the map that quanto's `quantization_map(model)` gave."
        )

    def qtype(field: str, accepted: tuple[str, ...]) -> str | None:
        found = getattr(entry[field], "name", entry[field])  # quanto also takes its qtype objects.
        if found is not None and found not in (*accepted, "none"):
            raise CheckpointError(
                f"The quantization map's entry {name!r}: expected {field} of one of {[*accepted, 'none']}, found "
                f"{found!r}. Correct the map."
            )
        return None if found in (None, "none") else QTYPE_NAMES[str(found)]

    byte_qtypes = tuple(alias for alias, full in QTYPE_NAMES.items() if not CODE_TYPES[full].is_packed)
    group_size = entry.get("group_size")
    if group_size is not None and not _is_group_size(group_size):
        raise CheckpointError(
            f"The quantization map's entry {name!r}: expected a group_size of one of {list(GROUP_SIZES)}, found "
            f"{group_size!r:.40}. Correct the map."
        )
    return Quantization(qtype("weights", tuple(QTYPE_NAMES)), qtype("activations", byte_qtypes), group_size)


def _is_group_size(size: object) -> bool:
    """A weight that was stored with one group in each row has the length of its rows here."""
    return type(size) is int and size >= min(GROUP_SIZES)


def write_map(path: Path, quantizations: Quantizations) -> None:
    write_json(path, {name: map_entry(quantization) for name, quantization in quantizations.items()})


def map_entry(quantization: Quantization) -> dict[str, object]:
    """Spell an entry as quanto does. Only groups that quanto would not choose add a field."""
    entry: dict[str, object] = {"weights": quantization.weights or "none"}
    entry["activations"] = quantization.activations or "none"
    if quantization.group_size is not None:
        entry["group_size"] = quantization.group_size
    return entry


def has_own_groups(quantizations: Quantizations) -> bool:
    """quanto's layers choose their group size themselves, so it must not find a map with other groups."""
    return any(entry.group_size is not None for entry in quantizations.values())


def bare_entries(found: FoundMap | None) -> Quantizations:
    """Return a map's entries under the names that the modules have without wrappers."""
    return {bare_name(name): entry for name, entry in (found.quantizations if found else {}).items()}
