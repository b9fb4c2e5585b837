"""`requantize`, and the steps that every load takes."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from .. import _libraries
from .._core.devices import DeviceLike
from .._core.torch_private import inference
from .._errors import CheckpointError, warn
from .buffers import place_unsaved_tensors
from .complaints import complain_of_missing, complain_of_unmatched, refuse_offloaded, some, warn_of_quantized_donors
from .conversion import Conversion
from .filling import Filler
from .inventory import empty_keys, modules_in, slots_in, tied_groups
from .module_code import extra_state_owners, overrides_load_state_dict, rewrite_entries, run_post_hooks, set_extra_state
from .names import Names
from .plans import (
    Placement,
    add_activation_scales,
    fill_in_abandoned_ties,
    initialize_missing,
    plan_group,
    skip_tied_copies,
    without_new_layers,
)
from .qmodules import REMOVED_HOOKS, Quantization, is_qmodule, remove_hooks
from .quantization_map import apply_map, parse_map
from .source import Source
from .uses import uses_of
from .wrappers import unwrapped

_TABLES = ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set", "_forward_hooks", "_forward_pre_hooks")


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

    def __repr__(self) -> str:
        layouts = ", ".join(f"{count} {layout}" for layout, count in Counter(self.layouts.values()).items())
        return (
            f"LoadReport({self.bytes / 1e6:,.1f} MB in {self.seconds:.3f} s; quantized weights: {layouts or 'none'}; "
            f"{len(self.missing_keys)} missing and {len(self.unexpected_keys)} unexpected keys)"
        )


def requantize(
    model: nn.Module,
    state_dict: Mapping[str, Any],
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
            rewrite_entries(model, source)
            quantizations = without_new_layers(model, quantizations, source)
        unmatched = apply_map(model, quantizations)
        complain_of_unmatched(unmatched, strict)
        if not is_float:
            rewrite_entries(model, source)
        modules = modules_in(model)
        for name, module in modules.items():
            remove_hooks(module, source.metadata.get(name, {}).get(REMOVED_HOOKS))
        layers = {modules[name] for name in quantizations if name not in unmatched and is_qmodule(modules[name])}
        conversion = Conversion.of(modules, dtype, layers if is_float else frozenset())
        slots = [slot for slot in slots_in(modules) if slot.is_persistent]
        groups = tied_groups(slots, [*_libraries.transformers.declared_ties(modules), *source.ties.items()])
        skip_tied_copies(groups, source)
        if is_float:
            add_activation_scales(groups, source, conversion)
        fill_in_abandoned_ties(modules, groups, source)
        excused = _libraries.peft.unsaved_adapters(modules, groups, source)
        plans = [plan_group(group, source, excused) for group in groups]
        refuse_offloaded(modules, plans)
        initialize_missing(model, modules, plans, dtype, strict)
        state_owners = extra_state_owners(modules)
        missing_keys = [key for plan in plans for keys in plan.missing.values() for key in keys]
        missing_keys += [key for key in state_owners if key not in source]
        complain_of_missing(missing_keys, plans, source, strict)
        warn_of_quantized_donors(plans, source)
        placement.plan(model, plans, source, conversion)

        with ExitStack() as stack:
            stack.enter_context(source.reading(uses_of(plans, placement, source, conversion)))
            filler = Filler(source, placement, conversion, stack)
            for plan in plans:
                filler.fill(plan)
        place_unsaved_tensors(modules, placement.device_of, filler.replacements(), filler.new_dtype())
        filler.commit()
        set_extra_state(state_owners, source)

        # quanto saves None as the weight of a LayerNorm that has none.
        unexpected_keys = [key for key in empty_keys(modules) if key in source and source.take(key) is not None]
        inner = unwrapped(model)
        unexpected_keys += [k for k in source.unread_keys() if not _libraries.transformers.is_never_loaded(inner, k)]
        run_post_hooks(model, missing_keys, unexpected_keys)
        if unexpected_keys:
            warn(f"The model has no place for these keys, which were skipped: {some(unexpected_keys)}.")
        placement.finish(model)
        filler.restore_trainable_identities(undo)
        seconds = time.perf_counter() - started
        return LoadReport(missing_keys, unexpected_keys, list(unmatched), filler.layouts, filler.bytes, seconds)


@contextmanager
def restored_on_error(model: nn.Module) -> Iterator[ExitStack]:
    """Put back each module's attributes, tensors and children if the block raises, for whatever reason.

    No tensor is copied. To change one in place, the block first adds the undoing to the stack that it is given.
    """
    tables: list[Any] = []
    for module in model.modules():
        tables += [vars(module), *(vars(module)[name] for name in _TABLES)]
    contents: list[Any] = [table.copy() if isinstance(table, dict | set) else dict(table.items()) for table in tables]
    undo = ExitStack()
    try:
        yield undo
    except BaseException:
        undo.close()
        for table, content in zip(tables, contents, strict=True):
            if isinstance(table, dict | set):
                table.clear()
                table.update(content)
            else:  # TorchScript's tables have fixed keys.
                for name in [name for name, value in table.items() if value is not content[name]]:
                    table[name] = content[name]
        raise
