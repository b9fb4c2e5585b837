"""Finds the faults of a checkpoint in quanto's format that show in its headers and its map."""

import math
from collections.abc import Iterator

from .._entries.state import stored_tensors
from .._errors import abridged
from .._files.file_contents import Header
from .._libraries.wrappers import bare_name
from .._weight.scheme import STORED_GROUP_SIZES
from .checkpoint import Checkpoint
from .quanto import spelled
from .quanto_keys import ACTIVATION_SCALES, StoredParts, frozen_weights_in, tensor_key
from .quanto_maps import bare_entries, derive_map, find_map

SAVE_AGAIN = "Download or save the checkpoint again."


def module_faults(checkpoint: Checkpoint) -> Iterator[str]:
    """Check the tensors of each quantized module, frozen or not, against each other."""
    frozen, entries = frozen_weights_in(checkpoint), bare_entries(find_map(checkpoint))
    for key in dict.fromkeys(
        name.removesuffix(name.rpartition(".")[2]) + "weight" for name in map(tensor_key, checkpoint)
    ):
        prefix, weight = key.removesuffix("weight"), checkpoint.header_of(key)
        entry, bias = entries.get(bare_name(prefix[:-1])), checkpoint.header_of(prefix + "bias")
        is_unfrozen = bool(entry and entry.weights and weight and len(weight.shape) > 1)
        if not (key in frozen or is_unfrozen or (entry and entry.activations)):
            continue
        if key in frozen:
            yield from _frozen_faults(key, StoredParts(key, checkpoint.header_of), bias)
        elif weight and bias and bias.shape != (weight.shape[:1] if is_unfrozen else weight.shape):
            yield f"{prefix}bias has the shape {list(bias.shape)}, which does not fit that of {key}. {SAVE_AGAIN}"
        scales = [prefix + name for name in ACTIVATION_SCALES]
        if absent := [name for name in scales if checkpoint.header_of(name) is None]:
            yield f"{key} lacks {abridged(absent)}. {SAVE_AGAIN}"
        for name in (key, prefix + "bias", *scales):
            if (header := checkpoint.header_of(name)) and not header.dtype.is_floating_point:
                yield f"{name} is {header.dtype}, not floating-point. {SAVE_AGAIN}"
            elif header and name in scales and header.shape not in ((), (1,)):
                yield f"{name} has the shape {list(header.shape)}, and should be a single number. {SAVE_AGAIN}"


def _frozen_faults(key: str, stored: StoredParts, bias: Header | None) -> Iterator[str]:
    if stored.absent:
        yield f"{key} lacks {abridged(stored.absent)}. {SAVE_AGAIN}"
        return
    if not stored.qtypes:
        found = (f"{name[len(key) + 1 :]} {list(part.shape)} {part.dtype}" for name, part in stored.parts.items())
        yield f"The tensors of {key} do not fit together: {', '.join(found)}. {SAVE_AGAIN}"
        return
    (rows, *rest), name = stored.grouped_shape, key.removesuffix("weight") + "bias"
    outputs, width = rows if bias is None else math.prod(bias.shape), math.prod(rest)
    if bias is not None and len(bias.shape) != 1:
        yield f"{name} has the shape {list(bias.shape)}, and should be a vector. {SAVE_AGAIN}"
    elif not outputs or (rows % outputs if stored.is_packed else rows != outputs):
        yield f"{name} has {outputs} values, which does not fit the scales of {key}. {SAVE_AGAIN}"
    elif stored.is_packed and rows != outputs and width not in STORED_GROUP_SIZES:
        yield f"{key} has groups of {width} values, which is none of {sorted(STORED_GROUP_SIZES)}. {SAVE_AGAIN}"


def map_faults(checkpoint: Checkpoint) -> Iterator[str]:
    """List what a load into the model would find, as far as it shows without one."""
    frozen, entries = frozen_weights_in(checkpoint), bare_entries(found := find_map(checkpoint))
    if found is None:
        derive_map(spelled(stored_tensors(checkpoint)), {}, checkpoint.location.path)
        return
    remedy = "Use the map that the checkpoint was saved with."
    for key in frozen:
        entry, qtypes = entries.get(bare_name(key.rpartition(".")[0])), StoredParts(key, checkpoint.header_of).qtypes
        if qtypes and (entry is None or entry.weights not in qtypes):
            yield f"{key} is {' or '.join(qtypes)}, but {found.origin} says {entry and entry.weights}. {remedy}"
    modules = {bare_name(key).rpartition(".")[0] for key in (*checkpoint, *frozen)}
    stored = {bare_name(key) for key in (*checkpoint, *frozen)}
    for name, entry in entries.items():
        if name not in modules or (entry.weights and f"{name}.weight".lstrip(".") not in stored):
            yield f"{found.origin} has an entry for {name!r}, whose weight the checkpoint lacks. {remedy}"
