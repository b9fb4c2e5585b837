"""Puts a model's tensors into blocks on the host, or fixes them on the device, and takes them out again."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .._core.devices import CPU, META
from .._core.torch_private import rebind, rebind_with_class
from .._core.weight import Weight
from .._model.inventory import Slot, slots_of, tied_groups
from .._model.move import move_tensor
from .._tensor.cell import cell_of, is_offloaded, read, why_unreadable
from .._tensor.tensor import adopt, build, rebind_weight
from .host_memory import aligned, place
from .planning import blocks_of
from .tensor import Backing, OffloadedTensor

Tied = list[Slot]  # These are all the slots that hold one tensor.


class Division(NamedTuple):
    """A model's tensors, divided into blocks and those that must stay on the device."""

    blocks: list[tuple[nn.Module, list[Tied]]]  # Each comes with the model that it is part of.
    fixed: list[Tied]


def divide_tensors(models: list[nn.Module]) -> Division:
    """Divide the tensors of the models. A tied tensor goes into the first block that uses it."""
    blocks: list[tuple[nn.Module, list[Tied]]] = []
    block_of: dict[nn.Module, int] = {}
    for model in models:
        for modules in blocks_of(model):
            block_of |= {module: len(blocks) for module in modules if module not in block_of}
            blocks.append((model, []))
    slots = [slot for module in block_of for slot in slots_of(module)]
    for slot in slots:
        adopt(slot.tensor)
    # Nobody has chosen what to train in a model that is as `from_pretrained` leaves it.
    untouched = [m for m in models if not m.training and all(parameter.requires_grad for parameter in m.parameters())]
    fixed: list[Tied] = []
    for tied in tied_groups(slots):
        model, block = blocks[block_of[tied[0].module]]
        (block if _can_be_offloaded(tied[0].tensor, model in untouched) else fixed).append(tied)
    return Division([(model, block) for model, block in blocks if block], fixed)


def _weight_for(tensor: Tensor, device: torch.device, where: torch.device) -> Weight:
    """Bring a weight to `where`, in the layout of `device`, with room for all that a later write may put into it."""
    return read(tensor).converted(read(tensor).format_for(device), where).with_plain_shift()


def parts_on(tied: Tied, device: torch.device) -> list[Tensor]:
    """Return tensors of the sizes that the slots' tensor has on the device."""
    tensor = tied[0].tensor
    return [tensor] if why_unreadable(tensor) else _weight_for(tensor, device, META).tensors()


def _replace(tied: Tied, value: Tensor) -> None:
    """Give the slots new contents. Parameters keep their identity, since an optimizer may hold them."""
    for tensor in {id(slot.tensor): slot.tensor for slot in tied}.values():
        gradient, tensor.grad = tensor.grad, None
        if cell_of(tensor):
            rebind_weight(tensor, value)
        elif isinstance(tensor, OffloadedTensor) or isinstance(value, OffloadedTensor):
            rebind_with_class(tensor, nn.Parameter(value, False), OffloadedTensor.ATTRIBUTES)
        elif type(tensor) in (Tensor, nn.Parameter):
            rebind(tensor, value.detach())
        else:
            for slot in tied:
                slot.put(nn.Parameter(value, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else value)
        tensor.grad = None if gradient is None else gradient.to(tensor.device)


def move(tied: Tied, device: torch.device) -> None:
    """Make the slots' tensor an ordinary one on the device."""
    tensor = tied[0].tensor
    _replace(tied, move_tensor(tensor.detach(), device, copy=is_offloaded(tensor)))


def put_into_block(tied: Tied, device: torch.device, block: Tensor, offset: int, backing: Callable[[], Backing]) -> int:
    """Move the bytes of the slots' tensor into the block, in the device's layout. Return the offset after them."""
    tensor = tied[0].tensor
    weight = None if why_unreadable(tensor) else _weight_for(tensor, device, CPU)
    parts: list[Tensor] = []
    for part in [tensor.detach()] if weight is None else weight.tensors():
        parts.append(OffloadedTensor.over(place(block, offset, part).copy_(part), device, backing()))
        offset += aligned(part.nbytes)
    _replace(tied, parts[0] if weight is None else build(weight.with_tensors(parts)))
    return offset


def _can_be_offloaded(tensor: Tensor, is_untouched: bool) -> bool:
    if not isinstance(tensor, nn.Parameter) or not tensor.numel():
        return False
    is_dense = type(tensor) is nn.Parameter and tensor.layout == torch.strided
    return bool(cell_of(tensor)) or (is_dense and (is_untouched or not tensor.requires_grad))
