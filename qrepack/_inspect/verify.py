"""Looks for every fault in a checkpoint that can be found without running its model."""

from collections.abc import Container, Iterator

import torch
from torch import nn

from .._entries.forms import Changes
from .._entries.lazy import NotFiniteError
from .._errors import CheckpointError, abridged
from .._files.checksums import Check, damaged_among, describe_damage
from .._formats.checkpoint import Checkpoint
from .._formats.quanto_faults import SAVE_AGAIN, map_faults, module_faults
from .._formats.quanto_keys import ACTIVATION_SCALES, frozen_weights_in, tensor_key
from .._formats.quanto_maps import find_map
from .._libraries.configs import Json
from .._load.dry_run import DryRun, without_warnings
from .._load.load import load_format
from .._load.options import LoadOptions
from .survey import Survey

_CHUNK = 1 << 22


def verify(checkpoint: Checkpoint, *, has_config: bool = True) -> Json:
    """Check one model, after `file_faults` has checked its files."""
    survey = Survey(checkpoint, has_config=has_config)
    weights = survey.format.stored_weights if survey.is_foreign else {}
    faults = [
        *(module_faults(checkpoint) if survey.is_quantos else ()),
        *value_faults(checkpoint, {key for stored in weights.values() for key in stored.keys}),
        *_decoding_faults(survey),
        *(_remains_of_quantized_layers(checkpoint) if survey.is_float else ()),
    ]
    notes = survey.notes()
    if survey.is_quantos and not survey.map:
        notes.append("There is no quantization map, so a load derives it.")
    try:
        if isinstance(survey.model, str):
            if has_config:
                notes.append(f"Shapes were not compared with the model's, because {survey.model}.")
            faults += map_faults(checkpoint) if survey.is_quantos else ()
        elif not faults and (spare := _unexpected_keys(survey.model, survey)):
            notes.append(f"The model has no place for {abridged(spare)}.")
    except CheckpointError as error:
        faults.append(str(error))
    return {"layers": len(weights or frozen_weights_in(checkpoint)), "faults": faults, "notes": notes}


def file_faults(checkpoint: Checkpoint) -> list[str]:
    return [*_index_faults(checkpoint), *_checksum_faults(checkpoint)]


def _index_faults(checkpoint: Checkpoint) -> Iterator[str]:
    for name, file in checkpoint.files.items() if checkpoint.index else ():
        if strays := [key for key in file.headers if checkpoint.index and checkpoint.index.get(key) != name]:
            yield f"{file.path} holds keys that the index does not put there: {abridged(strays)}. {SAVE_AGAIN}"


def _checksum_faults(checkpoint: Checkpoint) -> Iterator[str]:
    for file in checkpoint.files.values():
        damaged = damaged_among(Check(file, key) for key in list(file.unchecked))
        if damaged:
            yield describe_damage(file, sorted(check.key for check in damaged))
        elif file.lacks_recorded_tensors:
            yield describe_damage(file, ["its list of tensors"])
        file.unchecked.clear()  # The other checks go on to read what is there.


def _decoding_faults(survey: Survey) -> Iterator[str]:
    """Decode the weights whose scales lie among their codes."""
    for key, stored in survey.format.stored_weights.items() if survey.is_foreign else ():
        if isinstance(stored.scheme, str) and len(stored.keys) == 1:
            try:
                survey.format.read(key, stored, torch.float32).values().read()
            except NotFiniteError:
                yield f"{key} has values that are not finite. {SAVE_AGAIN}"


def value_faults(checkpoint: Checkpoint, parts: Container[str] = ()) -> Iterator[str]:
    """`parts` are the keys of another format's quantized weights."""
    for key, header in checkpoint.headers.items():
        if not header.dtype.is_floating_point:
            continue
        # Other tensors may hold infinities on purpose, as masks do, but none of a matrix's values is NaN on purpose.
        is_finite = key in parts or tensor_key(key).endswith((*ACTIVATION_SCALES, "weight", "bias"))
        if not is_finite and len(header.shape) < 2:
            continue
        values = checkpoint[key]
        if values.is_meta:
            yield f"{key} was saved from the meta device, without values. Load the model before saving it."
            continue
        chunks = (chunk.float() for chunk in values.flatten().split(_CHUNK))
        count = sum(int((~chunk.isfinite() if is_finite else chunk.isnan()).sum()) for chunk in chunks)
        if count:
            yield f"{key} has {count} values that are not finite. Get the model again, from finite weights."


def _remains_of_quantized_layers(checkpoint: Checkpoint) -> Iterator[str]:
    """A quantized checkpoint that has lost some tensors may look like a float one."""
    scales = [key for key in checkpoint if key.endswith(ACTIVATION_SCALES)]
    if scales and find_map(checkpoint) is not None:
        yield f"{scales[0]} belongs to a quantized layer whose other scale is missing. {SAVE_AGAIN}"
    for key, header in checkpoint.headers.items():
        if key.endswith(".weight") and len(header.shape) > 1 and header.dtype in (torch.int8, torch.uint8):
            yield f"{key} holds integers, and has no scale. {SAVE_AGAIN}"


def _unexpected_keys(model: nn.Module, survey: Survey) -> list[str]:
    stored = survey.format.stored_weights.values() if survey.is_foreign else ()
    is_inexact = any(isinstance(weight.scheme, str) for weight in stored)
    options = LoadOptions(weights="qint8" if is_inexact else None, loads_adapter=True, keeps_floats=survey.is_float)
    with without_warnings():
        return load_format(model, survey.format, options, DryRun(model), Changes()).unexpected_keys
