"""Looks for every fault in a checkpoint that can be found without running its model."""

from collections.abc import Container, Iterator

import torch
from torch import nn

from .._entries.forms import Changes
from .._entries.lazy import NotFiniteError
from .._errors import CheckpointError, abridged
from .._files.checksums import Check, damaged_among, describe_damage
from .._formats.checkpoint import Checkpoint
from .._formats.interface import Format
from .._formats.quanto_faults import SAVE_AGAIN, map_faults, module_faults
from .._formats.quanto_keys import ACTIVATION_SCALES, frozen_weights_in, tensor_key
from .._libraries.configs import Json
from .._load.dry_run import DryRun, without_warnings
from .._load.load import load_format
from .._load.options import LoadOptions
from .survey import Survey

_CHUNK = 1 << 22


def verify(checkpoint: Checkpoint) -> Json:
    survey, location = Survey(checkpoint), checkpoint.location
    weights = survey.format.stored_weights if survey.is_foreign else {}
    is_inexact = any(isinstance(stored.scheme, str) for stored in weights.values())
    options = LoadOptions(weights="qint8" if is_inexact else None, loads_adapter=True)
    faults = [
        *_index_faults(checkpoint),
        *checksum_faults(checkpoint),
        *(() if survey.is_foreign else module_faults(checkpoint)),
        *_value_faults(checkpoint, {key for stored in weights.values() for key in stored.keys}),
        *_decoding_faults(survey),
    ]
    notes = (
        survey.notes() if survey.map or survey.is_foreign else ["There is no quantization map, so a load derives it."]
    )
    if any(file.checksums is None for file in checkpoint.files.values()):
        notes.append("The files have no checksums, so damaged codes go unnoticed. `qrepack.save` records them.")
    try:
        if isinstance(survey.model, str):
            notes.append(f"Shapes were not compared with the model's, because {survey.model}.")
            faults += () if survey.is_foreign else map_faults(checkpoint)
        elif not faults and (spare := _unexpected_keys(survey.model, survey.format, options)):
            notes.append(f"The model has no place for {abridged(spare)}.")
    except CheckpointError as error:
        faults.append(str(error))
    source = str(location.folder.path / location.entry)
    return {
        "source": source,
        "ok": not faults,
        "layers": len(weights or frozen_weights_in(checkpoint)),
        "faults": faults,
        "notes": notes,
    }


def float_faults(checkpoint: Checkpoint) -> list[str]:
    """List the faults that a checkpoint without quantized weights can have."""
    return [*_index_faults(checkpoint), *checksum_faults(checkpoint), *_value_faults(checkpoint)]


def _index_faults(checkpoint: Checkpoint) -> Iterator[str]:
    for name, file in checkpoint.files.items() if checkpoint.index else ():
        if strays := [key for key in file.headers if checkpoint.index and checkpoint.index.get(key) != name]:
            yield f"{file.path} holds keys that the index does not put there: {abridged(strays)}. {SAVE_AGAIN}"


def checksum_faults(checkpoint: Checkpoint) -> Iterator[str]:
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


def _value_faults(checkpoint: Checkpoint, parts: Container[str] = ()) -> Iterator[str]:
    for key, header in checkpoint.headers.items():
        # Other buffers may hold infinities on purpose, as masks do.
        is_finite = key in parts or tensor_key(key).endswith((*ACTIVATION_SCALES, "weight", "bias"))
        if is_finite and header.dtype.is_floating_point:
            values = checkpoint[key]
            if values.is_meta:
                yield f"{key} was saved from the meta device, without values. Load the model before saving it."
            elif count := sum(int((~part.float().isfinite()).sum()) for part in values.flatten().split(_CHUNK)):
                yield f"{key} has {count} values that are not finite. Quantize the model again, from finite weights."


def _unexpected_keys(model: nn.Module, format: Format, options: LoadOptions) -> list[str]:
    with without_warnings():
        return load_format(model, format, options, DryRun(model), Changes()).unexpected_keys
