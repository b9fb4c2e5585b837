"""A model's tensors while it is offloaded: those that are streamed, and those that are fixed on the device."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from .._core.devices import CPU, META
from .._core.rebind import become, rebind
from .._core.streamed import Home, Streamed
from .._core.weight import Weight
from .._model.move import move_tensor
from .._model.slots import identity
from .._tensor.cell import read, why_unreadable
from .._tensor.offloaded import is_streamed
from .._tensor.tensor import Repackable, adopt, build
from .._tensor.writes import rebind_weight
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

    def _weight_for(self, device: torch.device, place: torch.device) -> Weight:
        """On `place`, in the device's layout."""
        weight = read(self.tensor, Weight)
        weight = weight.converted(weight.format_for(device), place)
        if weight.format.interleaves_scales and weight.original_shift is None:  # A write would need room for it.
            weight = replace(weight, original_shift=weight.scales_in(weight.format.plain)[1])
        return weight

    def parts_on(self, device: torch.device) -> list[Tensor]:
        """Tensors of the sizes that it has on the device."""
        return [self.tensor] if why_unreadable(self.tensor) else self._weight_for(device, META).tensors()

    def _replace(self, value: Tensor) -> None:
        """Parameters keep their identity, since an optimizer may hold them."""
        for tensor in {id(tensor): tensor for _, _, tensor in self.places}.values():
            gradient, tensor.grad = tensor.grad, None
            if isinstance(tensor, Repackable):
                rebind_weight(tensor, value)
            elif isinstance(tensor, Streamed) or isinstance(value, Streamed):
                become(tensor, nn.Parameter(value, False), ("_host", "home", "loans", "_is_param"))
            elif type(tensor) in (Tensor, nn.Parameter):
                rebind(tensor, value.detach())
            else:
                for table, name, _ in self.places:
                    table[name] = (
                        nn.Parameter(value, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else value
                    )
            tensor.grad = None if gradient is None else gradient.to(tensor.device)

    def move(self, device: torch.device) -> None:
        self._replace(move_tensor(self.tensor.detach(), device, copy=is_streamed(self.tensor)))

    def stream(self, device: torch.device, block: Tensor, offset: int, new_home: Callable[[], Home]) -> int:
        """Moves its bytes into the block, in the device's layout. Returns the offset after them."""
        weight = None if why_unreadable(self.tensor) else self._weight_for(device, CPU)
        parts = []
        for part in [self.tensor.detach()] if weight is None else weight.tensors():
            parts.append(Streamed.over(place(block, offset, part).copy_(part), device, new_home()))
            offset += aligned(part.nbytes)
        self._replace(parts[0] if weight is None else build(weight.with_tensors(parts)))
        return offset


def _places(module: nn.Module) -> Iterator[_Place]:
    for table in (module._parameters, module._buffers):
        yield from ((table, name, tensor) for name, tensor in table.items() if tensor is not None)


def items_in(modules: list[nn.Module], items: dict[Hashable, Item]) -> list[Item]:
    """Adds the modules' tensors to `items`, and returns those that are new."""
    new = []
    for module in modules:
        for found in _places(module):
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
