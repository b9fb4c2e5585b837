import time
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from .._core.devices import DeviceLike
from .._errors import warn
from .._tensor.tensor import inference
from .adapters import unsaved_adapters
from .buffers import place_unsaved_tensors
from .complaints import complain_of_missing, complain_of_unmatched, refuse_offloaded, some, warn_of_quantized_donors
from .conversions import fuse_entries
from .filling import Filler
from .module_code import extra_state_owners, overrides_load_state_dict, rewrite_entries, run_post_hooks, set_extra_state
from .names import Names
from .placement import Placement
from .plans import fill_in_abandoned_ties, plan_group
from .qmodules import Quantization
from .quantization_map import apply_map, parse_map
from .report import LoadReport
from .rollback import restored_on_error
from .slots import find_slots
from .source import Source


def requantize(
    model: nn.Module,
    state_dict: Mapping[str, Any],
    quantization_map: Mapping[str, Mapping[str, Any]],
    device: DeviceLike | None = None,
    *,
    strict: bool = True,
) -> LoadReport:
    """Load a quanto checkpoint into `model`, which may be on the meta device. A drop-in for quanto's `requantize`.

    Each tensor is copied once, to `device` (by default the model's, or the CPU), in the layout that the device wants.
    A checkpoint that does not fit raises `CheckpointError`, and any error leaves the model as it was. With
    `strict=False`, absent keys and modules only warn.
    """
    started = time.perf_counter()
    if not isinstance(model, nn.Module):
        raise TypeError(f"requantize takes a torch.nn.Module, not a {type(model).__name__}.")
    names = Names(model)
    quantizations, source = names.of_map(parse_map(quantization_map)), Source(state_dict, names)
    return fill_model(model, source, quantizations, Placement(model, device), strict, started)


def fill_model(
    model: nn.Module,
    source: Source,
    quantizations: Mapping[str, Quantization],
    placement: Placement,
    strict: bool,
    started: float,
) -> LoadReport:
    if overrides_load_state_dict(model):
        warn(
            f"{type(model).__name__} overrides load_state_dict, which qrepack does not call. If it changes the keys "
            "or values, change them beforehand, or use quanto's requantize under qrepack.patch()."
        )

    with inference(False), torch.no_grad(), restored_on_error(model):
        unmatched = apply_map(model, quantizations)
        complain_of_unmatched(unmatched, strict)
        fuse_entries(model, source)
        rewrite_entries(model, source)
        modules = dict(model.named_modules(remove_duplicate=False))
        groups, empty_keys = find_slots(modules)
        fill_in_abandoned_ties(modules, groups, source)
        excused = unsaved_adapters(modules, groups, source)
        plans = [plan_group(group, source, excused) for group in groups]
        refuse_offloaded(modules, plans)
        state_owners = extra_state_owners(modules)
        missing_keys = [key for plan in plans for keys in plan.missing.values() for key in keys]
        missing_keys += [key for key in state_owners if key not in source]
        complain_of_missing(missing_keys, plans, source, strict)
        warn_of_quantized_donors(plans, source)
        placement.plan(model, plans, source)

        with ExitStack() as stack:
            stored = (item for plan in plans for item in plan.stored.items())
            needed = (key for slot, keys in stored if placement.device_of(slot.key).type != "meta" for key in keys)
            stack.enter_context(source.streaming(needed))
            filler = Filler(source, placement, stack)
            for plan in plans:
                filler.fill(plan)
        place_unsaved_tensors(modules, placement.device_of, filler.replacements(), filler.new_dtype())
        filler.commit()
        set_extra_state(state_owners, source)

        # quanto saves None as the weight of a LayerNorm that has none.
        unexpected_keys = [key for key in empty_keys if key in source and source.take(key) is not None]
        unexpected_keys += source.unread_keys()
        run_post_hooks(model, missing_keys, unexpected_keys)
        if unexpected_keys:
            warn(f"The model has no place for these keys, which were skipped: {some(unexpected_keys)}.")
        placement.finish(model)
    filler.restore_trainable_identities()

    seconds = time.perf_counter() - started
    return LoadReport(missing_keys, unexpected_keys, list(unmatched), filler.layouts, filler.bytes, seconds)
