"""Puts a model's tensors into blocks on the host, or fixes them on the device, and takes them out again."""

import weakref
from collections.abc import Callable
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
from .blocks import Piece
from .offloaded_tensor import OffloadedTensor
from .planning import blocks_of, expert_lists_in
from .scheduler import Backing

Tied = list[Slot]  # These are all the slots that hold one tensor.


class Cut(NamedTuple):
    """The tensors of one block."""

    ties: list[Tied]
    models: list[int]  # These are the positions of the models that use it. It belongs to the first.
    is_expert: bool


class Division(NamedTuple):
    """Some models' tensors, divided into blocks and those that must be on the device while their model runs."""

    blocks: list[Cut]
    fixed: list[tuple[int, Tied]]  # Each comes with the position of its model.


def divide_tensors(models: list[nn.Module]) -> Division:
    """Divide the tensors of the models. A tied tensor goes into the first block that uses it."""
    cuts: list[Cut] = []
    cut_of: dict[nn.Module, Cut] = {}
    users: dict[nn.Module, list[int]] = {}
    for position, model in enumerate(models):
        lists = expert_lists_in(model)
        dense = blocks_of(model, left_out={module for experts in lists for module in experts.modules()})
        groups = [(modules, False) for modules in dense]
        groups += [(list(expert.modules()), True) for experts in lists for expert in experts.children()]
        groups += [([experts], False) for experts in lists]
        for modules, is_expert in groups:
            cuts.append(Cut([], [position], is_expert))
            for module in modules:
                cut_of.setdefault(module, cuts[-1])
                users.setdefault(module, []).append(position)
    slots = [slot for module in cut_of for slot in slots_of(module)]
    for slot in slots:
        adopt(slot.tensor)
    # Nobody has chosen what to train in a model that is as `from_pretrained` leaves it.
    is_untouched = [not m.training and all(parameter.requires_grad for parameter in m.parameters()) for m in models]
    fixed = []
    for tied in tied_groups(slots):
        cut = cut_of[tied[0].module]
        if _can_be_offloaded(tied[0].tensor, is_untouched[cut.models[0]]):
            cut.ties.append(tied)
            cut.models.extend({user for slot in tied for user in users[slot.module]} - set(cut.models))
        else:
            fixed.append((cut.models[0], tied))
    return Division([cut for cut in cuts if cut.ties], fixed)


class WeakTie:
    """Finds the slots of one parameter again, without keeping their modules or the tensor alive."""

    def __init__(self, tied: Tied) -> None:
        self._places = [(weakref.ref(slot.module), slot.name, id(slot.tensor)) for slot in tied]

    def slots(self) -> Tied:
        """List those of the slots that still exist, and still hold the tensor."""
        slots = []
        for found, name, tensor_id in self._places:
            if (module := found()) is not None and id(tensor := module._parameters.get(name)) == tensor_id:
                assert tensor is not None
                slots.append(Slot(name, module, module._parameters, name, tensor))
        return slots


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


def move(tied: Tied, device: torch.device, copy: bool = False) -> None:
    """Make the slots' tensor an ordinary one on the device."""
    tensor = tied[0].tensor
    _replace(tied, move_tensor(tensor.detach(), device, copy=copy or is_offloaded(tensor)))


def hand_over(tied: Tied, piece: Piece, device: torch.device, backing_for: Callable[[Piece, int], Backing]) -> None:
    """Make the slots' tensor an offloaded one, with the piece's bytes."""
    parts = [
        OffloadedTensor.over(outline, device, backing_for(piece, index))
        for index, outline in enumerate(parts_of(piece.outline))
    ]
    _replace(tied, _as_tensor(with_parts(piece.outline, parts)))


def take_back(tied: Tied, piece: Piece) -> None:
    """Make the slots' tensor an ordinary one on the CPU. Someone may have put another in the piece's place."""
    if not tied:
        piece.release()
        return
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
