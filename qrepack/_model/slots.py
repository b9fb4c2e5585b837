"""The places of a model that a checkpoint fills, grouped by the ties between them."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .._core.streamed import on_host
from .._tensor.stored import WeightSpec
from .wrappers import is_instance_of


@dataclass(eq=False)
class Slot:
    """One parameter or persistent buffer, under one of its names."""

    key: str
    table: dict[str, Any]
    name: str
    skeleton: Tensor
    spec: WeightSpec | None

    def frozen_keys(self) -> tuple[str, ...]:
        return () if self.spec is None else self.spec.keys(self.key)


def persistent_tensors(module: nn.Module) -> Iterator[tuple[dict[str, Any], str, Tensor | None]]:
    for name, parameter in module._parameters.items():
        yield module._parameters, name, parameter
    for name, buffer in module._buffers.items():
        if name not in module._non_persistent_buffers_set:
            yield module._buffers, name, buffer


def find_slots(modules: dict[str, nn.Module]) -> tuple[list[list[Slot]], list[str]]:
    """The groups of tied slots, most of them of one, and the keys of the parameters that are None."""
    slots, empty_keys = {}, []
    for path, module in modules.items():
        for table, name, tensor in persistent_tensors(module):
            key = f"{path}.{name}" if path else name
            if tensor is None:
                empty_keys.append(key)
            else:
                slots[key] = Slot(key, table, name, tensor, WeightSpec.of(module, name))

    groups: dict[Hashable, list[Slot]] = {}
    for slot in slots.values():
        groups.setdefault(identity(slot.skeleton), []).append(slot)
    for first_key, second_key in declared_ties(modules):
        if first_key in slots and second_key in slots:
            first, second = groups[identity(slots[first_key].skeleton)], groups[identity(slots[second_key].skeleton)]
            if first is not second and first[0].skeleton.shape == second[0].skeleton.shape:
                first.extend(second)
                groups.update((identity(slot.skeleton), first) for slot in second)
    return list({id(group): group for group in groups.values()}.values()), empty_keys


def identity(tensor: Tensor) -> Hashable:
    """Equal for tied tensors: one object, or two over the same memory, as `a.data = b.data` makes them."""
    tensor = on_host(tensor)
    is_dense = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    if is_dense and not tensor.is_meta and tensor.numel():
        return type(tensor), tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
    return id(tensor)


def abandoned_ties(modules: dict[str, nn.Module]) -> Iterator[tuple[str, str]]:
    """The ties of transformers' classes whose config has turned them off.

    quanto's wrapper does that after quantizing the head, yet saves the other tied tensors, such as a bias, only once.
    """
    for path, module in modules.items():
        if isinstance(ties := getattr(type(module), "_tied_weights_keys", None), dict):
            prefix = path and f"{path}."
            yield from ((prefix + leader, prefix + follower) for follower, leader in ties.items())


def declared_ties(modules: dict[str, nn.Module]) -> Iterator[tuple[str, str]]:
    """The ties that transformers' models declare. accelerate's `init_empty_weights` leaves these untied."""
    for path, module in modules.items():
        if "config" not in vars(module) or not is_instance_of(module, "transformers", "PreTrainedModel"):
            continue
        model: Any = module
        prefix = path and f"{path}."
        if hasattr(model, "get_expanded_tied_weights_keys"):
            yield from ((prefix + a, prefix + b) for b, a in model.get_expanded_tied_weights_keys().items())
        elif getattr(model.config, "tie_word_embeddings", False) and model.get_output_embeddings() is not None:
            # transformers 4
            names = {id(child): name for name, child in model.named_modules()}
            ends = [names.get(id(end)) for end in (model.get_input_embeddings(), model.get_output_embeddings())]
            yield f"{prefix}{ends[0]}.weight", f"{prefix}{ends[1]}.weight"
