"""Looks for every fault in a checkpoint that can be found without running its model."""

import math
import time
import warnings
from collections.abc import Iterator
from typing import Any

from .._errors import CheckpointError, QRepackWarning
from .._model.complaints import some
from .._model.inventory import modules_in
from .._model.names import Names
from .._model.plans import Placement
from .._model.qmodules import group_size_for
from .._model.requantize import fill_model
from .._model.source import Source
from .._model.wrappers import bare_name
from .._tensor.stored import ACTIVATION_SCALES, BYTE_CODES, SCALE, SHIFT, StoredParts, tensor_key
from .file_access import FileReader
from .location import Location, PathLike
from .maps import derive_map
from .survey import Survey
from .tensors import StoredTensors
from .weight_files import Header
from .writing import checksum_of

_AGAIN = "Download or save the checkpoint again."
_CHUNK = 1 << 22


def verify(location: Location, quantization_map: PathLike | None) -> dict[str, Any]:
    survey = Survey(location, quantization_map)
    tensors = survey.tensors
    faults = [*_index_faults(tensors), *_checksum_faults(tensors), *_module_faults(survey), *_value_faults(tensors)]
    notes = [] if survey.map else ["There is no quantization map, so a load derives it."]
    if any(file.checksums is None for file in tensors.files.values()):
        notes.append("The files have no checksums, so damaged codes go unnoticed. `qrepack.save` records them.")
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


def float_faults(tensors: StoredTensors) -> list[str]:
    """List the faults that a checkpoint without quantized weights can have."""
    return [*_index_faults(tensors), *_checksum_faults(tensors), *_value_faults(tensors)]


def _index_faults(tensors: StoredTensors) -> Iterator[str]:
    for name, file in tensors.files.items() if tensors.index else ():
        if strays := [key for key in file.headers if tensors.index and tensors.index.get(key) != name]:
            yield f"{file.path} holds keys that the index does not put there: {some(strays)}. {_AGAIN}"


def _checksum_faults(tensors: StoredTensors) -> Iterator[str]:
    for file in tensors.files.values():
        if (recorded := file.checksums) is None:
            continue
        with FileReader() as reader:
            found = {key: checksum_of(file.read(key, reader)) for key in sorted(file.extents)}
        if recorded != "".join(found.values()):
            damaged = some(key for key, checksum in found.items() if checksum not in recorded) or "its list of tensors"
            yield f"{file.path} has changed since it was saved: the checksums differ for {damaged}. {_AGAIN}"


def _module_faults(survey: Survey) -> Iterator[str]:
    """Check the tensors of each quantized module, frozen or not, against each other."""
    tensors, frozen = survey.tensors, set(survey.weight_keys)
    for key in dict.fromkeys(
        name.removesuffix(name.rpartition(".")[2]) + "weight" for name in map(tensor_key, tensors)
    ):
        prefix, weight = key.removesuffix("weight"), tensors.header_of(key)
        entry, bias = survey.entries.get(bare_name(prefix[:-1])), tensors.header_of(prefix + "bias")
        is_unfrozen = bool(entry and entry.weights and weight and len(weight.shape) > 1)
        if not (key in frozen or is_unfrozen or (entry and entry.activations)):
            continue
        if key in frozen:
            yield from _frozen_faults(key, StoredParts(key, tensors.header_of), bias)
        elif weight and bias and bias.shape != (weight.shape[:1] if is_unfrozen else weight.shape):
            yield f"{prefix}bias has the shape {list(bias.shape)}, which does not fit that of {key}. {_AGAIN}"
        scales = [prefix + name for name in ACTIVATION_SCALES]
        if absent := [name for name in scales if tensors.header_of(name) is None]:
            yield f"{key} lacks {some(absent)}. {_AGAIN}"
        for name in (key, prefix + "bias", *scales):
            if (header := tensors.header_of(name)) and not header.dtype.is_floating_point:
                yield f"{name} is {header.dtype}, not floating-point. {_AGAIN}"
            elif header and name in scales and header.shape not in ((), (1,)):
                yield f"{name} has the shape {list(header.shape)}, and should be a single number. {_AGAIN}"


def _frozen_faults(key: str, stored: StoredParts, bias: Header | None) -> Iterator[str]:
    if stored.absent:
        yield f"{key} lacks {some(stored.absent)}. {_AGAIN}"
        return
    if not stored.qtypes:
        found = (f"{name[len(key) + 1 :]} {list(part.shape)} {part.dtype}" for name, part in stored.parts.items())
        yield f"The tensors of {key} do not fit together: {', '.join(found)}. {_AGAIN}"
        return
    (rows, *rest), name = stored.grouped_shape, key.removesuffix("weight") + "bias"
    outputs, width = rows if bias is None else math.prod(bias.shape), math.prod(rest)
    if bias is not None and len(bias.shape) != 1:
        yield f"{name} has the shape {list(bias.shape)}, and should be a vector. {_AGAIN}"
    elif not outputs or (rows % outputs if stored.is_packed else rows != outputs):
        yield f"{name} has {outputs} values, which does not fit the scales of {key}. {_AGAIN}"
    elif stored.is_packed and (expected := group_size_for(inputs := rows // outputs * width) or inputs) != width:
        yield f"{key} has groups of {width} values, where quanto's layers have {expected}. {_AGAIN}"


def _map_faults(survey: Survey) -> Iterator[str]:
    """List what a load into the model would find, as far as it shows without one."""
    tensors = survey.tensors
    if survey.map is None:
        derive_map(tensors, {key: key for key in tensors}, {})
        return
    remedy = "Use the map that the checkpoint was saved with."
    for key in survey.weight_keys:
        entry, qtypes = (
            survey.entries.get(bare_name(key.rpartition(".")[0])),
            StoredParts(key, tensors.header_of).qtypes,
        )
        if qtypes and (entry is None or entry.weights not in qtypes):
            yield f"{key} is {' or '.join(qtypes)}, but {survey.map.origin} says {entry and entry.weights}. {remedy}"
    modules = {bare_name(key).rpartition(".")[0] for key in (*tensors, *survey.weight_keys)}
    stored = {bare_name(key) for key in (*tensors, *survey.weight_keys)}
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
    """Load onto `meta`, which makes every check of a real load, and return the unexpected keys."""
    model, tensors = survey.model, survey.tensors
    assert not isinstance(model, str)
    names = Names(model)
    source = Source(tensors, names)
    modules = modules_in(model)
    entries = names.of_map(survey.map.quantizations) if survey.map else derive_map(tensors, source.origins, modules)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", QRepackWarning)
        return fill_model(model, source, entries, Placement(model, "meta"), True, time.perf_counter()).unexpected_keys
