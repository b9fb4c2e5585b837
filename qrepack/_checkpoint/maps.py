"""Finds a checkpoint's quantization map, or derives it from the tensors."""

import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from .._errors import CheckpointError
from .._model.qmodules import Quantization, is_qmodule, quantization_of
from .._model.quantization_map import parse_map
from .._model.wrappers import bare_name
from .._tensor.stored import ACTIVATION_SCALES, SCALE, StoredParts, tensor_key
from .file_contents import refuse_oversized
from .file_names import map_names
from .json_files import read_json
from .location import PathLike
from .tensors import StoredTensors

Quantizations = dict[str, Quantization]
_FOREIGN_KEYS = {
    "GPTQ or AWQ": re.compile(r"\.(qweight|qzeros|g_idx)$"),
    "bitsandbytes": re.compile(r"\.(absmax|SCB|quant_state\.bitsandbytes__\w+)$"),
    "compressed-tensors": re.compile(r"\.weight_packed$"),
    "scaled float8 or int8": re.compile(r"\.(weight_scale(_inv)?|scale_weight)$"),
}


class FoundMap(NamedTuple):
    quantizations: Quantizations
    origin: str


def is_quantized(tensors: StoredTensors) -> bool:
    return has_quanto_keys(tensors, bool(map_names(tensors.location.folder.files, tensors.location.entry)))


def has_quanto_keys(keys: Collection[str], has_map: bool) -> bool:
    """Tell whether a checkpoint is quanto's. One whose layers are not frozen shows that only by their two scales."""
    if any(tensor_key(key) != key for key in keys):
        return True
    # Other formats have such scales too, but no map, and a scale for the weight beside them.
    has_scales = any(key.removesuffix("output_scale") + "input_scale" in keys for key in _scale_keys(keys))
    return has_scales and (has_map or not any(pattern.search(k) for pattern in _FOREIGN_KEYS.values() for k in keys))


def require_quanto(tensors: StoredTensors, or_floats: bool = False) -> None:
    """Refuse a checkpoint that another library quantized, and unless `or_floats`, a float one."""
    if is_quantized(tensors):
        return
    path = tensors.location.path
    for library, pattern in _FOREIGN_KEYS.items():
        if key := next(filter(pattern.search, tensors), None):
            raise CheckpointError(
                f"{path} is a {library} checkpoint (it has {key}), not quanto's. Load it with that library."
            )
    if not or_floats:
        raise CheckpointError(
            f"{path} holds no quantized weights. Pass `weights`, such as weights='qint8', to quantize and freeze it "
            "while it loads, or run `qrepack quantize`. `load` takes adapters for a quantized model with strict=False."
        )


def parse_from(content: Any, origin: object) -> FoundMap:
    try:
        quantizations = parse_map(content)
        for name in quantizations:
            refuse_oversized("The map", str(name))
        return FoundMap(quantizations, str(origin))
    except CheckpointError as error:
        raise CheckpointError(f"{origin}: {error}") from None


def find_map(tensors: StoredTensors, given: Mapping[str, Any] | PathLike | None) -> FoundMap | None:
    """Find the map, and add the modules that share a quantized weight, which mmgp leaves out of it."""
    if found := _written_map(tensors, given):
        for key, kept in tensors.ties.items():
            if key + SCALE in tensors and (entry := found.quantizations.get(kept.rpartition(".")[0])):
                found.quantizations.setdefault(key.rpartition(".")[0], entry)
    return found


def _written_map(tensors: StoredTensors, given: Mapping[str, Any] | PathLike | None) -> FoundMap | None:
    if isinstance(given, str | os.PathLike):
        return parse_from(read_json(Path(os.path.expanduser(given))), given)
    if given is not None:
        return FoundMap(parse_map(given), "the argument")
    files = tensors.location.folder.files
    found = [parse_from(read_json(files[name]), files[name]) for name in map_names(files, tensors.location.entry)]
    found += [
        parse_from(file.embedded_map, f"the map inside {file.path}")
        for file in tensors.files.values()
        if file.embedded_map is not None
    ]
    for other in found[1:]:
        if (name := first_difference(found[0].quantizations, other.quantizations)) is not None:
            raise CheckpointError(
                f"Two quantization maps disagree on {name!r}: {found[0].origin} and {other.origin}. Remove the wrong "
                "one, or name the right one as the quantization map."
            )
    return next(iter(found), None)


def first_difference(*maps: Quantizations) -> str | None:
    first, second = ({bare_name(name): entry for name, entry in entries.items()} for entries in maps)
    return next((name for name in first | second if first.get(name) != second.get(name)), None)


def derive_map(tensors: StoredTensors, origins: Mapping[str, str], modules: Mapping[str, nn.Module]) -> Quantizations:
    """Derive a map from the tensors, whose keys `origins` has by the model's names. Quantized modules settle doubts."""

    def doubt(name: str, reason: str) -> CheckpointError:
        return CheckpointError(
            f"{tensors.location.path} comes without a quantization map, and none can be derived for {name!r}: "
            f"{reason}. Pass the map that quanto's `quantization_map(model)` gave."
        )

    weights = {tensor_key(key): tensor_key(origin) for key, origin in origins.items() if tensor_key(key) != key}
    derived = {}
    for name in dict.fromkeys(key.rpartition(".")[0] for key in (*weights, *_scale_keys(origins))):
        module, prefix = modules.get(name), name and f"{name}."
        known = quantization_of(module) if module is not None and is_qmodule(module) else None
        if prefix + "weight" not in weights:
            if known is None and not (module is not None and hasattr(module, "output_scale")):
                raise doubt(name, "it was quantized, but has no frozen weight to show the qtype")
            continue
        qtypes = StoredParts(weights[prefix + "weight"], tensors.header_of).qtypes
        if known is not None and known.weights in qtypes:
            continue
        if len(qtypes) != 1:
            raise doubt(name, f"its tensors fit {' and '.join(qtypes) or 'no qtype'}")
        scales = [tensors[origins[prefix + scale]] for scale in ACTIVATION_SCALES if prefix + scale in origins]
        if any(bool(torch.as_tensor(scale != 1).any()) for scale in scales):
            raise doubt(name, "its activations are quantized, and nothing records their qtype")
        derived[name] = Quantization(qtypes[0], None)
    return derived


def _scale_keys(keys: Collection[str]) -> list[str]:
    return [key for key in keys if key.endswith(".output_scale")]
