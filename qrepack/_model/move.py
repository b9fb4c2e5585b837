"""`to_device`, and the report of which weights could not get the layout that was asked for."""

from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .._errors import QRepackError, abridged, warn
from .._libraries.wrappers import models_inside
from .._matmul.layout_choice import packing_in_layout, requested_layout
from .._runtime.devices import META, DeviceLike, resolve_device
from .._runtime.torch_private import inference
from .._tensor.attributes import QUANTIZED_WEIGHTS, plain_through_quanto
from .._tensor.cell import cell_of, weight_of, why_unreadable
from .._tensor.packed_weight import PackedWeight
from .._tensor.tensor import moved
from .._weight.capabilities import describe
from .._weight.packings import Layout
from .._weight.weight import Weight
from .inventory import modules_in, slots_in, tied_groups
from .module_methods import give_methods

_Movable = TypeVar("_Movable")
_ACCEPTED = "to_device takes a module, a pipeline, a tensor or a PackedWeight"


def to_device(
    module_or_weight: _Movable, device: DeviceLike, *, layout: Layout | None = None, non_blocking: bool = False
) -> _Movable:
    """Move a module, a pipeline or one weight to a device, with quantized weights in the layout that the device wants.

    Args:
        module_or_weight: A module or a diffusers pipeline moves in place and is returned. A tensor or a `PackedWeight`
            is left as it is, and the moved one is returned.
        device: Where it goes.
        layout: The layout for every weight that can run in it, in place of the one that the device wants. A warning
            names the others.
        non_blocking: As in `Tensor.to`.
    """
    device = resolve_device(device)
    subject: Any = module_or_weight
    with inference(False), requested_layout(layout):
        if isinstance(subject, PackedWeight):
            subject = subject.to(device, non_blocking=non_blocking)
        elif isinstance(subject, Tensor):
            subject = _move_single(subject, device, non_blocking)
        else:
            for model in models_inside(subject, _ACCEPTED).values():
                _move_module(model, device, non_blocking)
    if layout is not None:
        warn_of_refusals(layout_refusals(_weights_of(subject), layout), layout)
    result: _Movable = subject
    return result


def _weights_of(subject: object) -> dict[str, Weight]:
    if isinstance(subject, PackedWeight):
        subject = subject.to_quanto()
    if isinstance(subject, Tensor):
        return {"the weight": weight_of(subject)} if cell_of(subject) else {}
    return weights_in(models_inside(subject, _ACCEPTED))


def move_tensor(tensor: Tensor, device: torch.device, non_blocking: bool = False, copy: bool = False) -> Tensor:
    if isinstance(tensor, QUANTIZED_WEIGHTS) and why_unreadable(tensor):
        tensor = plain_through_quanto(tensor)
    if why_unreadable(tensor):
        return tensor.to(device, non_blocking=non_blocking, copy=copy)
    return moved(tensor, device, non_blocking=non_blocking, copy=copy)


def _move_single(tensor: Tensor, device: torch.device, non_blocking: bool) -> Tensor:
    if isinstance(tensor, nn.Parameter):
        with torch.no_grad():
            return nn.Parameter(move_tensor(tensor, device, non_blocking), tensor.requires_grad)
    result = move_tensor(tensor, device, non_blocking)
    return result.requires_grad_(tensor.requires_grad) if result.is_leaf else result


def _moved_or_kept(tensor: Tensor, device: torch.device, non_blocking: bool) -> Tensor:
    """Move a module's tensor. A weight that needs no change keeps its cell, so its aliases stay aliases."""
    result = move_tensor(tensor, device, non_blocking)
    return tensor if cell_of(tensor) and weight_of(result) is weight_of(tensor) else result


def _move_module(module: nn.Module, device: torch.device, non_blocking: bool) -> None:
    if device.type == "cuda" and not non_blocking:
        # Waiting once lets the Python of each weight overlap the copy of the one before.
        try:
            return _move_module(module, device, non_blocking=True)
        finally:
            torch.cuda.current_stream(device).synchronize()
    give_methods(module.modules())
    ties = [group for group in tied_groups(slots_in(modules_in(module))) if len(group) > 1]
    tie_of = {id(slot.tensor): number for number, group in enumerate(ties) for slot in group}
    moved_ties: dict[int, Tensor] = {}

    def move(tensor: Tensor) -> Tensor:
        if (tie := tie_of.get(id(tensor))) is None:
            return _moved_or_kept(tensor, device, non_blocking)
        if tie not in moved_ties:
            moved_ties[tie] = _moved_or_kept(tensor, device, non_blocking)
        return moved_ties[tie]

    try:
        module._apply(move)
    except RuntimeError as error:
        if "Couldn't swap" not in str(error):
            raise
        raise QRepackError(
            f"{error}: an autograd graph or a weak reference still holds that weight. Delete the model's outputs, or "
            "compute them under torch.no_grad(), and call to_device again. It continues where it stopped."
        ) from error
    finally:
        # Between some device types, torch makes a new Parameter for each place that held the same one.
        for group in (ties[tie] for tie in moved_ties):
            new = {id(slot.tensor): now for slot in group if (now := slot.table[slot.name]) is not slot.tensor}
            for slot in group:
                slot.put(new.get(id(slot.tensor), slot.tensor))


def weights_in(models: Mapping[str, nn.Module]) -> dict[str, Weight]:
    """Return the models' quantized weights, by their module's name, which starts with that of its model."""
    modules = (item for prefix, model in models.items() for item in model.named_modules(prefix=prefix))
    return {name: cell.weight for name, module in modules if (cell := cell_of(module._parameters.get("weight")))}


def layout_refusals(weights: Mapping[str, Weight], layout: str) -> dict[str, str]:
    """Return why each weight that is not in the layout did not get it."""
    refusals = {}
    for name, weight in weights.items():
        if weight.layout != layout:
            reason = packing_in_layout(layout, weight.traits(), describe(weight.device))
            is_reason = isinstance(reason, str) and weight.device != META
            refusals[name] = str(reason) if is_reason else "its values were not loaded onto a device"
    return refusals


def warn_of_refusals(refusals: Mapping[str, str], layout: str) -> None:
    """Warn once, for the calls that return no report."""
    names_by_reason: dict[str, list[str]] = {}
    for name, reason in refusals.items():
        names_by_reason.setdefault(reason, []).append(name)
    if refusals:
        reasons = abridged(f"{abridged(names)} ({reason})" for reason, names in names_by_reason.items())
        warn(f"The {layout} layout cannot run {reasons}. They have the layout that their device wants.")
