import time
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from .._core.devices import CPU, DeviceLike, resolve_device
from .._core.transfer import transfer_for_load
from .._errors import CheckpointError, warn
from .._quanto.tensors import inference
from .buffers import place_unsaved_tensors
from .filling import Filler, GroupPlan, plan_group
from .module_code import extra_state_owners, overrides_load_state_dict, rewrite_entries, run_post_hooks, set_extra_state
from .quantization_map import apply_map, parse_map
from .report import LoadReport
from .rollback import restored_on_error
from .slots import find_slots
from .source import Source

_LISTED = 5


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
    quantizations, source = parse_map(quantization_map), Source(state_dict)
    device = _default_device(model) if device is None else resolve_device(device)

    if overrides_load_state_dict(model):
        warn(
            f"{type(model).__name__} overrides load_state_dict, which qrepack.requantize does not call. If it changes "
            "the keys or values, change them beforehand, or use quanto's requantize under qrepack.patch()."
        )

    with inference(False), torch.no_grad(), restored_on_error(model):
        unmatched = apply_map(model, quantizations)
        if unmatched:
            _complain(strict, _describe_unmatched(unmatched))
        rewrite_entries(model, source)
        modules = dict(model.named_modules(remove_duplicate=False))
        groups, empty_keys = find_slots(modules)
        plans = [plan_group(group, source) for group in groups]
        state_owners = extra_state_owners(modules)
        missing_keys = [key for plan in plans for keys in plan.missing.values() for key in keys]
        missing_keys += [key for key in state_owners if key not in source]
        if missing_keys:
            _complain(strict, _describe_missing(missing_keys, plans, source, strict))
        _warn_of_quantized_donors(plans, source)

        with transfer_for_load(device) as transfer:
            filler = Filler(source, device, transfer)
            for plan in plans:
                filler.fill(plan)
        place_unsaved_tensors(modules, device, filler.replacements(), filler.new_dtype())
        filler.commit()
        set_extra_state(state_owners, source)

        # quanto saves None as the weight of a LayerNorm that has none.
        unexpected_keys = [key for key in empty_keys if key in source and source.take(key) is not None]
        unexpected_keys += source.unread_keys()
        run_post_hooks(model, missing_keys, unexpected_keys)
        if unexpected_keys:
            warn(f"The model has no place for these keys, which were skipped: {_some(unexpected_keys)}.")

    seconds = time.perf_counter() - started
    return LoadReport(missing_keys, unexpected_keys, list(unmatched), filler.layouts, filler.bytes, seconds)


def _default_device(model: nn.Module) -> torch.device:
    first = next(model.parameters(), None)
    return CPU if first is None or first.is_meta else first.device


def _complain(strict: bool, message: str) -> None:
    if strict:
        raise CheckpointError(
            f"{message} Use the model configuration and the quantization map that the checkpoint was saved with, or "
            "pass strict=False to load the rest."
        )
    warn(message)


def _some(items: Iterable[str]) -> str:
    listed = list(items)
    rest = len(listed) - _LISTED
    return ", ".join(map(str, listed[:_LISTED])) + (f" and {rest} more" if rest > 0 else "")


def _describe_unmatched(unmatched: Mapping[str, str]) -> str:
    entries = _some(f"{found} at {name!r}" for name, found in unmatched.items())
    return f"Expected a quantizable module for each entry of the quantization map, found {entries}."


def _describe_missing(missing_keys: list[str], plans: list[GroupPlan], source: Source, strict: bool) -> str:
    message = f"Expected these keys in the checkpoint, found them missing: {_some(missing_keys)}."
    if strict:
        wanted = {key for plan in plans for slot in plan.stored for key in (slot.key, *slot.frozen_keys())}
        spare = [key for key in source.unread_keys() if key not in wanted]
        return message + (f" It has these, which nothing uses: {_some(spare)}." if spare else "")
    on_meta = [slot.key for plan in plans for slot in plan.missing if slot.skeleton.is_meta]
    if on_meta:
        return f"{message} These had no values, and are filled with NaN (integers with 0): {_some(on_meta)}."
    return f"{message} The model keeps the values that it had for them."


def _warn_of_quantized_donors(plans: list[GroupPlan], source: Source) -> None:
    for plan in plans:
        for slot, donor in plan.borrowed.items():
            if slot.spec is None and donor.key not in source:
                warn(
                    f"{slot.key} is tied to {donor.key}, which the checkpoint holds only quantized, so it is quantized "
                    "too. If it was a float tensor in the saved model, save it as well."
                )
