"""Looks for every fault in a checkpoint that can be found without running its model."""

import math
import time
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from .._errors import CheckpointError, QRepackWarning
from .._model.complaints import some
from .._model.names import Names
from .._model.placement import Placement
from .._model.requantize import fill_model
from .._model.source import Source
from .._tensor.stored import ACTIVATION_SCALES, BYTE_CODES, PACKED_CODES, SCALE, SCALE_DTYPES, SHIFT
from .location import Location, PathLike
from .maps import derive_map, stored_qtypes, without_wrappers
from .survey import Survey
from .tensors import StoredTensors

_AGAIN = "Download or save the checkpoint again."
_CHUNK = 1 << 22


def verify(location: Location, quantization_map: PathLike | None) -> dict[str, Any]:
    survey = Survey(location, quantization_map)
    tensors = survey.tensors
    faults = [*_index_faults(tensors), *_weight_faults(survey), *_value_faults(tensors)]
    notes = [] if survey.map else ["There is no quantization map, so a load derives it."]
    try:
        if isinstance(survey.model, str):
            notes.append(f"Shapes were not compared with the model's, because {survey.model}.")
            faults += _map_faults(survey)
        elif not faults and (spare := _load_without_values(survey)):
            notes.append(f"The model has no place for {some(spare)}.")
    except CheckpointError as error:
        faults.append(str(error))
    source = str(location.folder.path / location.entry)
    return {"source": source, "ok": not faults, "layers": len(survey.weight_keys), "faults": faults, "notes": notes}


def _index_faults(tensors: StoredTensors) -> Iterator[str]:
    for name, file in tensors.files.items() if tensors.index else ():
        if strays := [key for key in file.headers if tensors.index and tensors.index.get(key) != name]:
            yield f"{file.path} holds keys that the index does not put there: {some(strays)}. {_AGAIN}"


def _weight_faults(survey: Survey) -> Iterator[str]:
    tensors = survey.tensors
    for key in survey.weight_keys:
        is_packed = key + BYTE_CODES not in tensors
        suffixes = (PACKED_CODES, SCALE, SHIFT) if is_packed else (BYTE_CODES, SCALE)
        parts = [part for suffix in suffixes if (part := tensors.header_of(key + suffix))]
        if len(parts) < len(suffixes):
            yield f"{key} lacks {some(key + suffix for suffix in suffixes if key + suffix not in tensors)}. {_AGAIN}"
            continue
        codes, scale, *shifts = parts
        qtypes = stored_qtypes(tensors, key)
        fits = bool(qtypes) and scale.dtype in SCALE_DTYPES and bool(codes.shape) and codes.nbytes > 0
        if fits and codes.shape[0] > 1:  # quanto scales a weight of one row differently.
            fits = scale.shape == (scale.shape[0] if is_packed else codes.shape[0], *[1] * (len(codes.shape) - 1))
        for shift in shifts:
            fits = (
                fits
                and codes.dtype == torch.uint8
                and shift.shape == scale.shape
                and shift.dtype in (scale.dtype, torch.uint8)
            )
        if not fits:
            found = ", ".join(
                f"{suffix[1:]} {list(part.shape)} {part.dtype}" for suffix, part in zip(suffixes, parts, strict=True)
            )
            yield f"The tensors of {key} do not fit together: {found}. {_AGAIN}"
            continue
        prefix = key.removesuffix("weight")
        if absent := [prefix + name for name in ACTIVATION_SCALES if prefix + name not in tensors]:
            yield f"{key} lacks {some(absent)}. {_AGAIN}"
        if (bias := tensors.header_of(prefix + "bias")) and codes.shape[0] > 1:
            outputs = math.prod(bias.shape)
            if not outputs or (scale.shape[0] % outputs if is_packed else scale.shape[0] != outputs):
                yield f"{prefix}bias has {outputs} values, which does not fit the scales of {key}. {_AGAIN}"


def _map_faults(survey: Survey) -> Iterator[str]:
    """What a load into the model would find, as far as it shows without one."""
    tensors = survey.tensors
    if survey.map is None:
        derive_map(tensors, {key: key for key in tensors}, {})
        return
    remedy = "Use the map that the checkpoint was saved with."
    for key in survey.weight_keys:
        entry, qtypes = survey.entries.get(without_wrappers(key.rpartition(".")[0])), stored_qtypes(tensors, key)
        if qtypes and (entry is None or entry.weights not in qtypes):
            yield f"{key} is {' or '.join(qtypes)}, but {survey.map.origin} says {entry and entry.weights}. {remedy}"
    modules = {without_wrappers(key).rpartition(".")[0] for key in (*tensors, *survey.weight_keys)}
    stored = {without_wrappers(key) for key in (*tensors, *survey.weight_keys)}
    for name, entry in survey.entries.items():
        if name not in modules or (entry.weights and f"{name}.weight".lstrip(".") not in stored):
            yield f"{survey.map.origin} has an entry for {name!r}, whose weight the checkpoint lacks. {remedy}"


def _value_faults(tensors: StoredTensors) -> Iterator[str]:
    for key, header in tensors.headers.items():
        # Other buffers may hold infinities on purpose, as masks do.
        if (
            key.endswith((SCALE, SHIFT, BYTE_CODES, *ACTIVATION_SCALES, "weight", "bias"))
            and header.dtype.is_floating_point
        ):
            values = tensors[key]
            if values.is_meta:
                yield f"{key} was saved from the meta device, without values. Load the model before saving it."
            elif count := sum(int((~part.float().isfinite()).sum()) for part in values.flatten().split(_CHUNK)):
                yield f"{key} has {count} values that are not finite. Quantize the model again, from finite weights."


def _load_without_values(survey: Survey) -> list[str]:
    """A load onto `meta` makes every check of a real one. Returns the unexpected keys."""
    model, tensors = survey.model, survey.tensors
    assert not isinstance(model, str)
    names = Names(model)
    source = Source(tensors, names)
    modules = dict(model.named_modules(remove_duplicate=False))
    entries = names.of_map(survey.map.quantizations) if survey.map else derive_map(tensors, source.origins, modules)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", QRepackWarning)
        return fill_model(model, source, entries, Placement(model, "meta"), True, time.perf_counter()).unexpected_keys
