"""`to_device`."""

from collections import defaultdict
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .._core.devices import DeviceLike, resolve_device
from .._errors import QRepackError
from .._tensor.cell import QUANTIZED_WEIGHTS, plain_through_quanto, why_unreadable
from .._tensor.packed_weight import PackedWeight
from .._tensor.tensor import inference, moved
from .module_methods import give_methods
from .qmodules import is_qmodule

_Movable = TypeVar("_Movable")


def to_device(module_or_weight: _Movable, device: DeviceLike, *, non_blocking: bool = False) -> _Movable:
    """Move a module or one weight to a device, with quantized weights in the layout that the device wants.

    A module moves in place and is returned. A weight is left as it is, and the moved one is returned.
    """
    device = resolve_device(device)
    subject: Any = module_or_weight
    with inference(False):
        if isinstance(subject, PackedWeight):
            subject = subject.to(device, non_blocking=non_blocking)
        elif isinstance(subject, Tensor):
            subject = _move_single(subject, device, non_blocking)
        else:
            _move_module(
                module_inside(subject, "to_device takes a module, a tensor or a PackedWeight"), device, non_blocking
            )
    result: _Movable = subject
    return result


def move_tensor(tensor: Tensor, device: torch.device, non_blocking: bool = False, copy: bool = False) -> Any:
    if isinstance(tensor, QUANTIZED_WEIGHTS) and why_unreadable(tensor):
        tensor = plain_through_quanto(tensor)
    if why_unreadable(tensor):
        return tensor.to(device, non_blocking=non_blocking, copy=copy)
    return moved(tensor, device, non_blocking=non_blocking, copy=copy)


def _move_single(tensor: Tensor, device: torch.device, non_blocking: bool) -> Any:
    if isinstance(tensor, nn.Parameter):
        with torch.no_grad():
            return nn.Parameter(move_tensor(tensor, device, non_blocking), tensor.requires_grad)
    result = move_tensor(tensor, device, non_blocking)
    return result.requires_grad_(tensor.requires_grad) if result.is_leaf else result


def module_inside(subject: Any, expectation: str) -> nn.Module:
    # quanto's QuantizedModelForCausalLM and QuantizedDiffusersModel are not modules themselves.
    module = subject if isinstance(subject, nn.Module) else getattr(subject, "_wrapped", None)
    if not isinstance(module, nn.Module):
        raise TypeError(f"{expectation}, not a {type(subject).__name__}.")
    return module


def _move_module(module: nn.Module, device: torch.device, non_blocking: bool) -> None:
    if device.type == "cuda" and not non_blocking:
        # Waiting once lets the Python of each weight overlap the copy of the one before.
        try:
            return _move_module(module, device, non_blocking=True)
        finally:
            torch.cuda.current_stream(device).synchronize()
    for qmodule in filter(is_qmodule, module.modules()):
        give_methods(qmodule)
    ties = _dense_ties(module)
    moved_ties: dict[int, Tensor] = {}

    def move(tensor: Tensor) -> Any:
        if id(tensor) not in ties:
            return move_tensor(tensor, device, non_blocking)
        if id(tensor) not in moved_ties:
            moved_ties[id(tensor)] = move_tensor(tensor, device, non_blocking)
        return moved_ties[id(tensor)]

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
        # Between some device types, torch makes a new Parameter for each place that holds one.
        for key, (original, places) in ties.items():
            if key in moved_ties:
                first = next((table[name] for table, name in places if table[name] is not original), original)
                for table, name in places:
                    table[name] = first


def _dense_ties(module: nn.Module) -> dict[int, tuple[Tensor, list[tuple[dict[str, Any], str]]]]:
    """Unquantized tensors that several places hold, by id. Quantized parameters change in place, and stay tied."""
    places = defaultdict(list)
    for owner in module.modules():
        for table in (owner._parameters, owner._buffers):
            for name, tensor in table.items():
                if tensor is not None and not isinstance(tensor, QUANTIZED_WEIGHTS):
                    places[id(tensor)].append((table, name))
    return {key: (found[0][0][found[0][1]], found) for key, found in places.items() if len(found) > 1}  # type: ignore[misc]
