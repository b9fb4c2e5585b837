"""Puts a model's tensors into blocks on the host, or fixes them on the device, and takes them out again."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from .._model.inventory import Slot, slots_of, tied_groups
from .._model.move import move_tensor
from .._runtime.devices import CPU
from .._runtime.torch_private import rebind, rebind_with_class
from .._tensor.cell import cell_of, is_offloaded, weight_of, why_unreadable
from .._tensor.tensor import adopt, rebind_weight, tensor_for
from .._weight.weight import Stored, Weight, parts_of, with_parts
from .blocks import Block, Piece
from .offloaded_tensor import OffloadedTensor
from .planning import blocks_of
from .scheduler import Backing, Scheduler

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


def piece_of(tied: Tied, device: torch.device) -> Piece:
    """Describe the slots' tensor as the device will have it. Nothing is copied or changed."""
    tensor = tied[0].tensor
    return Piece(tensor.detach() if why_unreadable(tensor) else weight_of(tensor), device)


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


def hand_over(tied: Tied, piece: Piece, device: torch.device, block: Block, scheduler: Scheduler) -> None:
    """Make the slots' tensor an offloaded one, with the piece's bytes."""
    parts = [
        OffloadedTensor.over(outline, device, Backing(scheduler, block, piece, index))
        for index, outline in enumerate(parts_of(piece.outline))
    ]
    _replace(tied, _as_tensor(with_parts(piece.outline, parts)))


def take_back(tied: Tied, piece: Piece) -> None:
    """Make the slots' tensor an ordinary one on the CPU. Someone may have put another in the piece's place."""
    tensor = tied[0].tensor
    parts = [tensor] if why_unreadable(tensor) else weight_of(tensor).tensors()
    backings = [part.backing for part in parts if isinstance(part, OffloadedTensor)]
    is_unchanged = [(b.piece, b.index) for b in backings] == [(piece, index) for index in range(len(parts))]
    if is_unchanged:
        _replace(tied, _as_tensor(piece.release()))
    else:
        move(tied, CPU)
        piece.release()


def _as_tensor(stored: Stored) -> Tensor:
    return tensor_for(stored) if isinstance(stored, Weight) else stored


def _can_be_offloaded(tensor: Tensor, is_untouched: bool) -> bool:
    if not isinstance(tensor, nn.Parameter) or not tensor.numel():
        return False
    is_dense = type(tensor) is nn.Parameter and tensor.layout == torch.strided
    return bool(cell_of(tensor)) or (is_dense and (is_untouched or not tensor.requires_grad))
