"""Finds the layers of a diffusers model that lie outside its repeated blocks.

These embed the image, the prompt and the timestep, and project the result. They hold a few percent of the weights, and
every output passes through them with no residual path beside, so below 8 bits they cause most of the error.
"""

from collections import Counter
from collections.abc import Iterator, Mapping

from torch import nn

from .. import _libraries

_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


def outside_blocks(modules: Mapping[str, nn.Module]) -> set[nn.Module]:
    """Return those layers, of each diffusers model among the modules. A model without any block has none."""
    outside: set[nn.Module] = set()
    visited: set[nn.Module] = set()  # A UNet's attention blocks are models too, and count as its parts.
    for module in modules.values():
        if "_internal_dict" in vars(module) and module not in visited and _libraries.diffusers.is_model(module):
            outside |= _outside_blocks_of(module)
            visited.update(module.modules())
    return outside


def _outside_blocks_of(model: nn.Module) -> set[nn.Module]:
    """A block is a member of a list that has several layers. An embedder's list has single layers as its members."""
    modules = dict(model.named_modules(remove_duplicate=False))
    adapters = _libraries.peft.bases_of_adapters(modules)
    layers = {name: module for name, module in modules.items() if isinstance(module, _LAYERS) and name not in adapters}
    members = {name: list(_members_around(name, modules)) for name in layers}
    layer_counts = Counter(member for around in members.values() for member in around)
    inside = {layers[name] for name, around in members.items() if any(layer_counts[member] > 1 for member in around)}
    return {layer for layer in layers.values() if inside and layer not in inside}


def _members_around(name: str, modules: Mapping[str, nn.Module]) -> Iterator[str]:
    """Name the members of lists that contain a module."""
    while name:
        parent = name.rpartition(".")[0]
        if isinstance(modules.get(parent), nn.ModuleList | nn.Sequential):
            yield name
        name = parent
