"""A model's state for saving. Unlike `state_dict()`, it converts no weight before that weight is asked for."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import _libraries
from .._errors import CheckpointError
from .._formats.quanto import QuantoFormat
from .._formats.quanto_keys import part_keys
from .._model.inventory import identity, slots_of
from .._model.qmodules import REMOVED_HOOKS, removed_hooks, saves_like_quanto
from .._runtime.devices import CPU, META
from .._tensor.cell import weight_of, why_unreadable
from .._tensor.views import values_of
from .._weight.weight import RemoteTensor, on_host


class Fetcher(NamedTuple):
    """Gets the values of a tensor that is on `meta`."""

    values: Callable[[], Tensor]
    keeps_dtype: bool  # Otherwise only the values can tell their dtype, and they are fetched for that too.


Fetchers = dict[str, Fetcher]  # By the tensor's key.


@dataclass(frozen=True)
class Entry:
    """One tensor to be saved, or one quantized weight, which is saved in parts."""

    tensor: Tensor
    is_frozen: bool = False
    fetch: Fetcher | None = None

    @property
    def identity(self) -> Hashable:
        return self.is_frozen, identity(self.tensor)

    @property
    def nbytes(self) -> int:
        if not self.is_frozen:
            return self.tensor.numel() * self.tensor.itemsize
        weight = weight_of(self.tensor)
        scales = weight.scale.numel() // (2 if weight.packing.interleaves_scales else 1)
        shift_bytes = weight.packing.codes.has_offsets * (1 if weight.scheme.has_zero_points else weight.dtype.itemsize)
        return weight.data.nbytes + scales * (weight.dtype.itemsize + shift_bytes)

    def keys(self, key: str) -> tuple[str, ...]:
        return part_keys(key, weight_of(self.tensor).qtype) if self.is_frozen else (key,)

    def outlines(self, key: str) -> dict[str, Tensor]:
        """Return tensors with the shapes and dtypes of `parts`, without converting a weight."""
        if not self.is_frozen:
            return {key: self.tensor if self.fetch is None or self.fetch.keeps_dtype else self.fetch.values().to(META)}
        weight = weight_of(self.tensor)
        weight = weight.with_tensors(torch.empty(t.shape, dtype=t.dtype, device=META) for t in weight.tensors())
        return QuantoFormat.write(key, weight.repack("plain"))

    def parts(self, key: str) -> dict[str, Tensor]:
        """Return what is saved for the entry, on the CPU and in the plain layout."""
        tensor = self.tensor if self.fetch is None else self.fetch.values()
        if not self.is_frozen:  # A float module may hold a quantized weight, through a tie.
            return {key: on_host(values_of(tensor.detach())).to(CPU)}
        return QuantoFormat.write(key, weight_of(tensor).plain_on(CPU))


def state_of(model: nn.Module, fetchers: Fetchers | None = None) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the model's own state, with an `Entry` for each tensor, and the metadata of its modules.

    The modules' saving code and hooks run. A replacement of `state_dict` itself does not, since trainers put floats
    there, and the checkpoint would not match its quantization map.
    """
    _libraries.fsdp.refuse_sharded(model, "Save", CheckpointError)
    state: Any = OrderedDict()
    state._metadata = metadata = OrderedDict[str, Any]()
    state = _collect(model, "", state, dict(fetchers or {}), is_hooked=False)
    return {key: Entry(value) if isinstance(value, Tensor) else value for key, value in state.items()}, metadata


def _collect(module: nn.Module, path: str, state: Any, fetchers: Fetchers, is_hooked: bool) -> Any:
    """Add a module's subtree to `state`. A hook expects real tensors, so below one every weight is converted now."""
    prefix = path and f"{path}."
    hooks = [hook for hook in module._state_dict_hooks.values() if hook is not copy_from_host]
    is_hooked = is_hooked or bool(hooks)
    for name, values in _libraries.accelerate.offloaded_tensors(module).items():
        fetchers[prefix + name] = Fetcher(values, keeps_dtype=False)
    metadata: dict[str, object] = {"version": module._version}
    state._metadata[path] = metadata
    if removed := removed_hooks(module):
        metadata[REMOVED_HOOKS] = removed
    for hook in module._state_dict_pre_hooks.values():
        hook(module, prefix, False)
    own: dict[str, Any] = {}
    is_frozen = saves_like_quanto(module) and not why_unreadable(module.weight)
    if is_frozen:
        own = {slot.key: slot.tensor for slot in slots_of(module, path) if slot.is_persistent}
    else:
        module._save_to_state_dict(own, prefix, True)
    for key, value in own.items():
        if isinstance(value, Tensor):
            value = Entry(value, is_frozen and key == f"{prefix}weight", fetchers.get(key) if value.is_meta else None)
        has_values = isinstance(value, Entry) and (value.fetch or not value.tensor.is_meta)
        state.update(value.parts(key) if is_hooked and has_values else {key: value})
    for name, child in module._modules.items():
        if child is not None:
            _collect(child, prefix + name, state, fetchers, is_hooked)
    for hook in hooks:
        state = hook(module, state, prefix, metadata) or state
    return state


def copy_from_host(module: nn.Module, state: dict[str, Any], prefix: str, metadata: object) -> None:
    """Put copies into an offloaded module's state dict, since a later assignment reuses a parameter's place.

    `state_of` skips this hook, because a save writes each tensor at once.
    """
    for key in (prefix + name for name in module._parameters):
        if isinstance(state.get(key), RemoteTensor) and not isinstance(state[key], nn.Parameter):
            state[key] = state[key].host.clone()
