"""Decides what becomes of each tensor of a checkpoint that the loader cannot read as it is."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

import torch
from torch import nn

from .._errors import CheckpointError
from .._formats.checkpoint import Checkpoint
from .._formats.detection import format_of
from .._formats.floats import UnscaledFloat8Format
from .._formats.interface import ForeignFormat, Format
from .._formats.lazy import Entries, Lazy, LazyTensor, LazyWeight
from .._libraries.transformers_layers import stacks_of
from .._libraries.wrappers import unwrapped
from .._model.conversion import Conversion
from .._model.inventory import modules_in
from .._model.names import Names
from .._model.qmodules import has_quantizable_weight, is_qmodule
from .._weight.scheme import SCALE_DTYPES
from .changes import Changes
from .single_files import under_model_names
from .view import View


class Request(NamedTuple):
    """What the caller of a load or a conversion asks of the weights."""

    weights: str | None
    # This names the layers for `weights`. Without it, they are those that the checkpoint has quantized.
    chosen: Callable[[], Collection[str]] | None
    dtype: torch.dtype | None
    has_zero_points: bool = False  # Whether codes with offsets must have integer ones.


def dtype_of(format: Format, default: torch.dtype = torch.bfloat16) -> torch.dtype:
    """Find a model's dtype: the one that its config names, or else that of most of the bytes that are not quantized."""
    config = format.checkpoint.read_config() if format.checkpoint.has_config else {}
    named = getattr(torch, str(config.get("dtype") or config.get("torch_dtype")), None)
    if isinstance(named, torch.dtype) and named in SCALE_DTYPES:
        return named
    sizes = Counter[torch.dtype]()
    for header in map(format.checkpoint.header_of, format.dense_keys):
        if header is not None and header.dtype in SCALE_DTYPES:
            sizes[header.dtype] += header.nbytes
    return max(sizes, key=sizes.__getitem__, default=default)


def is_quantized_entry(value: Lazy) -> bool:
    return isinstance(value, LazyWeight) or value.encoding is not None


def layers_by_key(model: nn.Module, entries: Entries) -> dict[str, str]:
    """Name the Linear or Conv2d whose weight each key is, or the stack of experts that it becomes a part of."""
    modules, names, found = modules_in(model), Names(model), {}
    translate = names.of_keys(entries)
    for key in entries:
        name, _, last = translate(key).rpartition(".")
        module = modules.get(name)
        is_layer = isinstance(module, nn.Linear | nn.Conv2d) and (is_qmodule(module) or has_quantizable_weight(module))
        if is_layer and last == "weight":
            found[key] = name
    if any(map(stacks_of, modules.values())):
        for derivation in names.rearrangement(entries, True, lambda key: entries[key].values().outline()).derivations:
            keys = (key for expert in derivation.rows_by_expert or () for key in expert)
            found |= dict.fromkeys(keys, names.inside_wrappers(derivation.target))
    return found


def fitted(
    checkpoint: Checkpoint,
    entries: Entries,
    layers: Mapping[str, str],
    request: Request,
    changes: Changes,
    dtype_for: Callable[[str], torch.dtype],
) -> Entries:
    """Keep the codes that a layer can hold, and quantize again where that is asked for. The rest becomes floats."""
    chosen = None if request.chosen is None else set(request.chosen())
    result = dict(entries)
    for key, value in entries.items():
        is_wanted = key in layers and (is_quantized_entry(value) if chosen is None else layers[key] in chosen)
        if not is_wanted or len(value.shape) < 2:
            if is_quantized_entry(value):
                result[key] = value.values(dtype_for(key))
                changes.widened.append(key)
        elif isinstance(value, LazyWeight) and _is_as_asked(value, request):
            result[key] = changes.with_scales_in(key, value, dtype_for(key))
        elif request.weights is not None:
            result[key] = changes.quantized(key, value, request.weights, dtype_for(key), request.has_zero_points)
        else:
            assert isinstance(value, LazyTensor)
            raise CheckpointError(
                f"{checkpoint.location.path} holds {key} as {value.encoding}, which has no exact form in quanto. Pass "
                "`weights`, such as weights='qint8' (--weights on the command line), to quantize it again."
            )
    return result


def _is_as_asked(weight: LazyWeight, request: Request) -> bool:
    lacks_zero_points = (
        request.has_zero_points and weight.scheme.codes.has_offsets and not weight.scheme.has_zero_points
    )
    return request.weights is None or (request.weights == weight.scheme.qtype and not lacks_zero_points)


def note_activations(format: Format, changes: Changes) -> None:
    if reason := format.why_not_weights_alone():
        changes.remarks.append(f"Activation quantization is not applied, though {reason}.")


def imported(
    model: nn.Module, checkpoint: Checkpoint, request: Request, strict: bool, keeps_meta_values: bool
) -> tuple[View, torch.dtype | None] | None:
    """Return what the loader reads in the checkpoint's place, or None if it reads the checkpoint itself.

    Another format also comes with the model's dtype. Its view is quantized as the request says.
    """
    format, changes = format_of(checkpoint), Changes()
    if not isinstance(format, ForeignFormat):
        entries = under_model_names(
            model, checkpoint, lambda: format.entries(request.dtype or dtype_of(format)), strict
        )
        if entries is not None and (reason := format.why_not_weights_alone()):
            raise CheckpointError(
                f"{checkpoint.location.path} has other names than the model, and cannot be renamed, because {reason}. "
                "Load it into the model that it was saved from."
            )
        return (
            None
            if entries is None
            else (View(checkpoint, entries, changes, keeps_meta_values, checkpoint.given_map), None)
        )
    own = next((tensor.dtype for tensor in model.parameters() if tensor.dtype in SCALE_DTYPES), torch.bfloat16)
    dtype = request.dtype or dtype_of(format, own)
    stored = format.entries(dtype)
    entries = under_model_names(model, checkpoint, lambda: stored, strict) or stored
    if checkpoint.given_map is not None:
        if not isinstance(format, UnscaledFloat8Format):
            raise CheckpointError(
                f"{checkpoint.location.path} is a {format.name} checkpoint, which has no map. Pass no quantization_map."
            )
        floats: Entries = {key: value.values() for key, value in entries.items()}
        return View(checkpoint, floats, changes, keeps_meta_values, checkpoint.given_map), dtype
    note_activations(format, changes)
    layers, kept = layers_by_key(model, entries), Conversion.of(modules_in(model), dtype, frozenset()).kept_dtypes
    entries = fitted(
        checkpoint, entries, layers, request, changes, lambda k: kept.get(f"{layers.get(k)}.weight", dtype)
    )
    if strict and not any(isinstance(value, LazyWeight) for value in entries.values()):
        raise CheckpointError(
            f"{checkpoint.location.path} is quantized, but in no Linear or Conv2d layer of this "
            f"{type(unwrapped(model)).__name__}. Check the class and the config. If they are right, convert the file "
            "with to='float', and load that with `weights`."
        )
    return View(checkpoint, entries, changes, keeps_meta_values), dtype
