"""`requantize`, and the steps that every load takes."""

import time
from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from .. import _libraries
from .._errors import CheckpointError, abridged, warn
from .._formats.quanto_maps import parse_map
from .._libraries.wrappers import unwrapped
from .._model.buffers import place_unsaved_tensors
from .._model.conversion import Conversion
from .._model.inventory import empty_keys, modules_in, restored_on_error, slots_in, tied_groups
from .._model.module_code import (
    extra_state_owners,
    overrides_load_state_dict,
    rewrite_entries,
    run_post_hooks,
    set_extra_state,
)
from .._model.names import Names
from .._model.qmodules import REMOVED_HOOKS, is_qmodule, remove_hooks
from .._model.selection import FloatTensor, coverage_of
from .._model.state_reader import StateReader
from .._runtime.devices import DeviceLike
from .._runtime.scoped import without_collections
from .._runtime.torch_private import inference
from .._weight.quantizing import checking_later
from .._weight.scheme import Quantization
from .adapters import unsaved_adapters
from .batched import plan_batched_reads
from .filling import Filler
from .layers import apply_map, transpose_conv1ds, unfold_experts, without_new_layers
from .mismatches import complain_of_missing, complain_of_unmatched, refuse_offloaded, warn_of_quantized_donors
from .plans import (
    Placement,
    add_activation_scales,
    fill_in_abandoned_ties,
    initialize_missing,
    plan_group,
    skip_tied_copies,
)
from .slot_values import uses_of


@dataclass(frozen=True, repr=False)
class LoadReport:
    """What a load did."""

    missing_keys: list[str]
    """Keys that the model needs and the checkpoint lacks. A key that a tied tensor stands in for is not missing."""
    unexpected_keys: list[str]
    """Keys of the checkpoint that the model has no place for."""
    missing_modules: list[str]
    """Entries of the quantization map that name no quantizable module."""
    layouts: dict[str, str]
    """The layout of each frozen weight that was loaded, by its module's name."""
    bytes: int
    """The size of the checkpoint's tensors that were loaded."""
    seconds: float
    layout_refusals: dict[str, str] = field(default_factory=dict)
    """For each weight that could not get the `layout` that was asked for, the reason, by its module's name."""
    notes: list[str] = field(default_factory=list)
    """How the model differs from another format's file, such as by scales that were rounded to its dtype."""
    largest_added_error: float | None = None
    """If weights were quantized again, the largest error that this added to one of them, relative to its norm."""
    quantized_share: float = 0.0
    """The share of the model's parameters that is quantized, by the bytes that they would take as floats."""
    largest_floats: list[FloatTensor] = field(default_factory=list)
    """The five largest parameters that stayed float, each with its `key`, its `bytes` and the `reason`."""

    def __repr__(self) -> str:
        layouts = ", ".join(f"{count} {layout}" for layout, count in Counter(self.layouts.values()).items())
        return (
            f"LoadReport({self.bytes / 1e6:,.1f} MB in {self.seconds:.3f} s; quantized weights: {layouts or 'none'}; "
            f"{self.quantized_share:.1%} of the parameters' bytes; "
            f"{len(self.missing_keys)} missing and {len(self.unexpected_keys)} unexpected keys)"
        ) + "".join(f"\n{note}" for note in (*self.notes, *self.largest_floats[:3]))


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
    quantizations, reader = parse_map(quantization_map), StateReader(state_dict, Names(model))
    return fill_model(model, reader, reader.names.of_map(quantizations), Placement(model, device), strict, started)


def fill_model(
    model: nn.Module,
    reader: StateReader,
    quantizations: Mapping[str, Quantization],
    placement: Placement,
    strict: bool,
    started: float,
    dtype: torch.dtype | None = None,
    is_float: bool = False,
) -> LoadReport:
    """Apply the map to the model and fill it from the source. If that `is_float`, the map's layers are quantized."""
    _libraries.fsdp.refuse_sharded(model, "Load", CheckpointError)
    if overrides_load_state_dict(model):
        warn(
            f"{type(model).__name__} overrides load_state_dict, which qrepack does not call. If it changes the keys "
            "or values, change them beforehand, or use quanto's requantize under qrepack.patch()."
        )

    with inference(False), torch.no_grad(), restored_on_error(model) as undo:
        if is_float:  # The modules' loading code sees the float model, which is what it was written for.
            rewrite_entries(model, reader)
            quantizations = without_new_layers(model, quantizations, reader)
        quantizations = unfold_experts(model, quantizations, reader)
        unmatched = apply_map(model, quantizations)
        complain_of_unmatched(unmatched, strict)
        if not is_float:
            rewrite_entries(model, reader)
        modules = modules_in(model)
        for name, module in modules.items():
            remove_hooks(module, reader.metadata.get(name, {}).get(REMOVED_HOOKS))
        layers = {modules[name] for name in quantizations if name not in unmatched and is_qmodule(modules[name])}
        conversion = Conversion.of(modules, dtype, transpose_conv1ds(modules, reader) | (layers if is_float else set()))
        slots = [slot for slot in slots_in(modules) if slot.is_persistent]
        groups = tied_groups(slots, [*_libraries.transformers.declared_ties(modules), *reader.ties.items()])
        skip_tied_copies(groups, reader)
        if is_float:
            add_activation_scales(groups, reader, conversion)
        fill_in_abandoned_ties(modules, groups, reader)
        excused = unsaved_adapters(modules, groups, reader)
        plans = [plan_group(group, reader, excused) for group in groups]
        refuse_offloaded(modules, plans)
        initialize_missing(model, modules, plans, dtype, strict)
        state_owners = extra_state_owners(modules)
        missing_keys = [key for plan in plans for keys in plan.missing.values() for key in keys]
        missing_keys += [key for key in state_owners if key not in reader]
        complain_of_missing(missing_keys, plans, reader, strict)
        warn_of_quantized_donors(plans, reader)
        placement.plan(model, plans, reader, conversion)

        with ExitStack() as stack:
            stack.enter_context(checking_later())
            reads = plan_batched_reads(plans, placement, reader, conversion) if reader.has_files else {}
            batch = stack.enter_context(reader.reading(uses_of(plans, placement, reader, conversion, reads)))
            filler = Filler(reader, placement, conversion, stack)
            for plan in plans:
                if batch is not None and (slot := next(iter(plan.stored), None)) in reads and slot is not None:
                    filler.fill_from_batch(slot, reads[slot], batch)
                else:
                    filler.fill(plan)
        place_unsaved_tensors(modules, placement.device_of, filler.replacements(), filler.new_dtype())
        filler.commit()
        set_extra_state(state_owners, reader)

        # quanto saves None as the weight of a LayerNorm that has none.
        unexpected_keys = [key for key in empty_keys(modules) if key in reader and reader.take(key) is not None]
        inner = unwrapped(model)
        unexpected_keys += [
            k for k in reader.unread_keys() if not _libraries.transformers_keys.is_never_loaded(inner, k)
        ]
        run_post_hooks(model, missing_keys, unexpected_keys)
        if unexpected_keys:
            warn(f"The model has no place for these keys, which were skipped: {abridged(unexpected_keys)}.")
        share, floats = coverage_of(modules)
        placement.finish(model)
        filler.restore_trainable_identities(undo)
        seconds = time.perf_counter() - started
        report = LoadReport(missing_keys, unexpected_keys, list(unmatched), filler.layouts, filler.bytes, seconds)
        return replace(report, quantized_share=share, largest_floats=floats)
