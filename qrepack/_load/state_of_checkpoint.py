"""The producer of a load from files: it describes a checkpoint of any format as a state for one model."""

from dataclasses import replace

import torch
from torch import nn

from .._entries.forms import Changes
from .._entries.lazy import Entries
from .._entries.state import EXTRA_STATE, State
from .._errors import CheckpointError
from .._formats.floats import FloatFormat, UnscaledFloat8Format
from .._formats.gguf import is_gguf
from .._formats.interface import ForeignFormat, Format
from .._formats.quanto import QuantoFormat, quanto_state
from .._formats.quanto_maps import find_map
from .._model.qmodules import is_qmodule
from .._passes.single_files import from_original_names
from .._weight.scheme import SCALE_DTYPES
from .options import LoadOptions


def dtype_for(model: nn.Module, format: Format, options: LoadOptions) -> torch.dtype | None:
    """Choose what the floats are cast to. Another format's scales may have any dtype, so that always needs one."""
    if options.dtype is not None or not isinstance(format, ForeignFormat) or _may_be_adapters(model, format, options):
        return options.dtype
    own = next((tensor.dtype for tensor in model.parameters() if tensor.dtype in SCALE_DTYPES), torch.bfloat16)
    return format.dtype(default=own)


def refuse_floats_without_weights(format: Format, options: LoadOptions) -> None:
    if isinstance(format, FloatFormat) and not (options.takes_floats or options.merge):
        raise CheckpointError(
            f"{format.checkpoint.location.path} holds no quantized weights. Pass `weights`, such as weights='qint8', "
            "to quantize and freeze it while it loads, or run `qrepack quantize`. `load` takes adapters for a "
            "quantized model with strict=False."
        )


def state_for(model: nn.Module, format: Format, options: LoadOptions, changes: Changes) -> State:
    checkpoint = format.checkpoint
    if _may_be_adapters(model, format, options):
        format = QuantoFormat(checkpoint)
    refuse_floats_without_weights(format, options)
    dtype = options.dtype or torch.bfloat16
    state = replace(format.state(dtype), may_lack_dimensions=is_gguf(checkpoint))
    describe = (
        state.entries.copy if state.kind == "foreign" else lambda: format.entries(options.dtype or format.dtype())
    )
    entries = from_original_names(model, checkpoint, describe, strict=options.strict)
    if entries is not None:
        state = _with_converted(state, entries, format)
    if state.kind != "quanto" and checkpoint.given_map is not None:
        return _floats_with_map(state, format)
    if state.kind == "foreign":
        note_activations(format, changes)
    return state


def note_activations(format: Format, changes: Changes) -> None:
    reason = format.why_not_weights_alone()
    if reason:
        changes.remarks.append(f"Activation quantization is not applied, though {reason}.")


def _may_be_adapters(model: nn.Module, format: Format, options: LoadOptions) -> bool:
    """Adapters are floats too, and load into a quantized model as they are."""
    is_float = isinstance(format, FloatFormat | UnscaledFloat8Format)
    return is_float and not options.strict and options.weights is None and any(map(is_qmodule, model.modules()))


def _with_converted(state: State, entries: Entries, format: Format) -> State:
    """Take the entries that were converted from a single file's original names."""
    objects = {key: value for key, value in state.objects.items() if key.endswith(EXTRA_STATE)}
    ties = {key: leader for key, leader in state.ties.items() if key in entries and leader in entries}
    state = replace(state, entries=entries, objects=objects, ties=ties)
    if state.kind != "quanto":
        return state
    reason = format.why_not_weights_alone()
    if reason:
        raise CheckpointError(
            f"{state.source} has other names than the model, and cannot be renamed, because {reason}. Load it into "
            "the model that it was saved from."
        )
    completed = quanto_state(entries)
    return replace(state, entries=completed.entries, quantizations=completed.quantizations)


def _floats_with_map(state: State, format: Format) -> State:
    if not isinstance(format, FloatFormat | UnscaledFloat8Format):
        raise CheckpointError(
            f"{state.source} is a {format.name} checkpoint, which has no map. Pass no quantization_map."
        )
    found = find_map(format.checkpoint)
    assert found is not None
    floats: Entries = {key: replace(entry.values(), encoding=None) for key, entry in state.entries.items()}
    return replace(state, entries=floats, kind="float", quantizations=found.quantizations)
