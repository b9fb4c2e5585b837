"""A model's tensors while it is offloaded: those that are streamed, and those that are fixed on the device."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from .._core.devices import CPU, META
from .._core.rebind import rebind
from .._core.streamed import Streamed
from .._core.weight import Weight
from .._loading.slots import identity
from .._quanto.fields import read, why_unreadable
from .._quanto.moves import move_tensor
from .._quanto.tensors import Repackable, adopt, build
from .._quanto.writes import rebind_weight
from .host_memory import aligned, place
from .planning import blocks_of

_Place = tuple[dict[str, Any], str, Tensor]


@dataclass(eq=False)
class Item:
    """One parameter or buffer, with every place that holds it."""

    places: list[_Place] = field(default_factory=list)

    @property
    def tensor(self) -> Any:
        return self.places[0][2]

    def parts_on(self, device: torch.device) -> list[Tensor]:
        """Tensors of the sizes that it has on the device."""
        if why_unreadable(self.tensor):
            return [self.tensor]
        weight = read(self.tensor, Weight)
        return weight._converted(weight._wanted_by(device), META)._tensors()

    def move(self, device: torch.device) -> None:
        """Parameters keep their identity, since an optimizer may hold them."""
        moved = move_tensor(self.tensor.detach(), device)
        for table, name, tensor in self.places:
            if table.get(name) is not tensor:
                continue
            if isinstance(tensor, Repackable):
                rebind_weight(tensor, moved)
            elif type(tensor) in (Tensor, nn.Parameter):
                gradient, tensor.grad = tensor.grad, None
                rebind(tensor, moved.detach())
                tensor.grad = None if gradient is None else gradient.to(device)
            else:
                table[name] = nn.Parameter(moved, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else moved

    def stream(self, device: torch.device, block: Tensor, offset: int, over: Callable[[Tensor], Streamed]) -> int:
        """Moves its bytes into the block, in the device's layout. Returns the offset after them."""
        weight = None if why_unreadable(self.tensor) else read(self.tensor, Weight)
        weight = weight and weight._converted(weight._wanted_by(device), CPU)
        hosts = []
        for part in [self.tensor.detach()] if weight is None else weight._tensors():
            hosts.append(place(block, offset, part).copy_(part))
            offset += aligned(part.nbytes)
        stand_ins: dict[int, Tensor] = {}
        for table, name, tensor in self.places:
            if weight is not None:
                rebind_weight(tensor, build(weight._holding(map(over, hosts))))
            else:  # The original keeps no memory of its own, and returns in `restore`.
                rebind(tensor, hosts[0].detach())
                table[name] = stand_ins.setdefault(id(tensor), nn.Parameter(over(hosts[0]), tensor.requires_grad))
        return offset

    def restore(self) -> None:
        """Back to an ordinary tensor on the CPU."""
        if not why_unreadable(self.tensor):
            return self.move(CPU)
        copy = self.tensor.detach().to(CPU, copy=True)
        for table, name, tensor in self.places:
            rebind(tensor, copy.detach())
            if isinstance(stand_in := table.get(name), Streamed):
                table[name] = tensor.requires_grad_(stand_in.requires_grad)


def _places(module: nn.Module, tables: tuple[str, ...]) -> Iterator[_Place]:
    for table in (vars(module)[name] for name in tables):
        yield from ((table, name, tensor) for name, tensor in table.items() if tensor is not None)


def items_in(modules: list[nn.Module], items: dict[Hashable, Item]) -> list[Item]:
    """Adds the modules' tensors to `items`, and returns those that are new."""
    new = []
    for module in modules:
        for found in _places(module, ("_parameters", "_buffers")):
            adopt(found[2])
            if (key := identity(found[2])) not in items:
                new.append(items.setdefault(key, Item()))
            if not any(table is found[0] and name == found[1] for table, name, _ in items[key].places):
                items[key].places.append(found)
    return new


def sort_out(models: list[nn.Module]) -> tuple[list[tuple[nn.Module, list[Item]]], list[Item]]:
    """The blocks, each with its model, and what has to stay on the device."""
    items: dict[Hashable, Item] = {}
    blocks, fixed = [], list[Item]()
    for model in models:
        # Nobody has chosen what to train in a model that is as `from_pretrained` leaves it.
        is_untouched = not model.training and all(parameter.requires_grad for parameter in model.parameters())
        for modules in blocks_of(model):
            block: list[Item] = []
            for item in items_in(modules, items):
                (block if _can_stream(item.tensor, is_untouched) else fixed).append(item)
            if block:
                blocks.append((model, block))
    return blocks, fixed


def _can_stream(tensor: Tensor, is_untouched: bool) -> bool:
    if not isinstance(tensor, nn.Parameter) or not tensor.numel():
        return False
    is_dense = type(tensor) is nn.Parameter and tensor.layout == torch.strided
    return isinstance(tensor, Repackable) or (is_dense and (is_untouched or not tensor.requires_grad))
