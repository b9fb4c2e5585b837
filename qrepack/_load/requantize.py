"""`requantize`, and the steps that every load takes."""

import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from .. import _libraries
from .._entries.forms import Changes
from .._entries.state import State, given_state
from .._errors import CheckpointError, abridged, warn
from .._formats.quanto import as_quantos
from .._formats.quanto_maps import parse_map
from .._model.buffers import place_unsaved_tensors
from .._model.inventory import restored_on_error
from .._model.selection import coverage_of
from .._passes.module_code import extra_state_owners, overrides_load_state_dict, run_post_hooks, set_extra_state
from .._runtime.devices import DeviceLike
from .._runtime.scoped import without_collections
from .._runtime.torch_private import inference
from .filling import Filler
from .mapped import remember_mapped
from .options import LoadOptions
from .placement import Placement
from .planning import plan_load
from .report import LoadReport


@without_collections()
def requantize(
    model: nn.Module,
    state_dict: Mapping[str, object],
    quantization_map: Mapping[str, Mapping[str, Any]],
    device: DeviceLike | None = None,
    *,
    strict: bool = True,
) -> LoadReport:
    """Load a quanto checkpoint into `model`, which may be on the meta device. A drop-in for quanto's `requantize`.

    Each tensor is copied once, in the layout that its device wants. A checkpoint that does not fit raises
    `CheckpointError`, and any error leaves the model as it was.

    Args:
        model: The float model, or one that is quantized already. It is changed in place.
        state_dict: The checkpoint's tensors. Each is read once, and none is changed or kept.
        quantization_map: What quanto's `quantization_map(model)` gave for the saved model.
        device: Where the tensors go. By default the model's device, or the CPU for a model on `meta`.
        strict: Whether a missing key, or a map entry without a module, raises. Otherwise it warns.
    """
    started = time.perf_counter()
    if not isinstance(model, nn.Module):
        raise TypeError(f"requantize takes a torch.nn.Module, not a {type(model).__name__}.")
    quantizations = parse_map(quantization_map)
    state = as_quantos(given_state(state_dict), quantizations)
    report = fill_model(model, state, LoadOptions(strict=strict), Placement(model, device), Changes())
    return replace(report, seconds=time.perf_counter() - started)


def fill_model(
    model: nn.Module, state: State, options: LoadOptions, placement: Placement, changes: Changes
) -> LoadReport:
    """Take a state through the passes and into a model. Any error leaves the model as it was."""
    _libraries.fsdp.refuse_sharded(model, "Load", CheckpointError)
    if overrides_load_state_dict(model):
        warn(
            f"{type(model).__name__} overrides load_state_dict, which qrepack does not call. If it changes the keys "
            "or values, change them beforehand, or use quanto's requantize under qrepack.patch()."
        )
    with inference(False), torch.no_grad(), restored_on_error(model) as undo:
        plan = plan_load(model, state, options, changes)
        placement.choose_devices(model, plan)
        filler = Filler(plan, state.files, placement)
        filler.build()
        place_unsaved_tensors(plan.modules, placement.device_of, filler.replacements(), filler.new_dtype())
        filler.commit()

        set_extra_state(extra_state_owners(plan.modules) if plan.extra_state else {}, plan.extra_state)
        run_post_hooks(model, plan.missing_keys, plan.unexpected_keys)
        if plan.unexpected_keys:
            warn(f"The model has no place for these keys, which were skipped: {abridged(plan.unexpected_keys)}.")
        share, floats = coverage_of(plan.modules, options.recipe.layers if options.recipe else ())
        placement.finish(model)
        filler.restore_trainable_identities(undo)
        remember_mapped(plan.modules.values(), [] if state.files is None else state.files.mapped)
        return LoadReport(
            missing_keys=plan.missing_keys,
            unexpected_keys=plan.unexpected_keys,
            missing_modules=plan.missing_modules,
            layouts=filler.layouts,
            bytes=filler.bytes,
            seconds=0.0,
            notes=changes.notes(),
            largest_added_error=changes.largest_error,
            quantized_share=share,
            largest_floats=floats,
        )
