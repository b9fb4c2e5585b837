"""The producer of a model's own tensors. Unlike `state_dict()`, it converts no weight before that one is read."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from .. import _libraries
from .._entries.forms import part_headers
from .._entries.lazy import Entries, Lazy, LazyTensor, LazyWeight, together
from .._entries.state import State
from .._errors import CheckpointError
from .._files.file_contents import Header
from .._formats.quanto import spelled
from .._model.inventory import identity, slots_of
from .._model.qmodules import REMOVED_HOOKS, removed_hooks, saves_like_quanto
from .._runtime.devices import CPU
from .._tensor.cell import weight_of, why_unreadable
from .._tensor.views import values_of
from .._weight.weight import RemoteTensor, on_host


def state_of(
    model: nn.Module, *, unread: Entries | None = None, state_dict: Mapping[str, object] | None = None
) -> State:
    """Describe a model's state, under the names that it has.

    The modules' saving code and hooks run. A replacement of `state_dict` itself does not, since trainers put floats
    there, and the checkpoint would not match its quantization map.

    Args:
        unread: The values of the tensors that are on `meta`.
        state_dict: What to describe in place of the model's own tensors.
    """
    _libraries.fsdp.refuse_sharded(model, "Save", CheckpointError)
    collector = _Collector(unread or {})
    own: Any = OrderedDict()
    own._metadata = metadata = OrderedDict[str, Any]()
    own = collector.collect(model, "", own, is_hooked=False)
    values = own if state_dict is None else state_dict
    entries = {}
    objects = {}
    for key, value in values.items():
        if isinstance(value, Tensor):
            entries[key] = collector.entry_for(key, value)
        elif isinstance(value, Lazy):
            entries[key] = value
        else:
            objects[key] = value
    return State(entries, "quanto", objects=objects, metadata=metadata)


@dataclass
class _Collector:
    unread: Entries
    # Tied tensors get one entry. The tensor is kept too, so that its identity is not given to another.
    _known: dict[Hashable, tuple[Lazy, Tensor]] = field(default_factory=dict)
    # One hook of accelerate's may hold the tensors of a whole subtree.
    _fetchers: dict[str, Callable[[], Tensor]] = field(default_factory=dict)

    def collect(self, module: nn.Module, path: str, state: Any, *, is_hooked: bool) -> Any:
        """Add a module's subtree to `state`. A hook expects real tensors, so below one every weight is read now."""
        prefix = path and f"{path}."
        hooks = [hook for hook in module._state_dict_hooks.values() if hook is not copy_from_host]
        is_hooked = is_hooked or bool(hooks)
        metadata: dict[str, object] = {"version": module._version}
        state._metadata[path] = metadata
        if removed := removed_hooks(module):
            metadata[REMOVED_HOOKS] = removed
        for hook in module._state_dict_pre_hooks.values():
            hook(module, prefix, False)

        is_frozen = saves_like_quanto(module) and not why_unreadable(module.weight)
        fetchers = self._fetchers
        fetchers |= {prefix + name: fetch for name, fetch in _libraries.accelerate.offloaded_tensors(module).items()}
        for key, value in _own_tensors(module, path, is_frozen=is_frozen).items():
            if not isinstance(value, Tensor) or (value.is_meta and key not in fetchers and key not in self.unread):
                state[key] = value
                continue
            entry = self.entry_for(key, value, fetchers.get(key), is_frozen=is_frozen and key == f"{prefix}weight")
            if is_hooked:
                state.update({name: tensor.read() for name, tensor in spelled({key: entry}).items()})
            else:
                state[key] = entry

        for name, child in module._modules.items():
            if child is not None:
                self.collect(child, prefix + name, state, is_hooked=is_hooked)
        for hook in hooks:
            state = hook(module, state, prefix, metadata) or state
        return state

    def entry_for(
        self, key: str, tensor: Tensor, fetch: Callable[[], Tensor] | None = None, *, is_frozen: bool = False
    ) -> Lazy:
        """Describe a tensor. `fetch` gets the values of one that accelerate keeps on `meta`."""
        if tensor.is_meta and key in self.unread:
            return self.unread[key]
        if tensor.is_meta and fetch is None:
            raise CheckpointError(f"{key} is on the meta device, and has no values to save. Load the model first.")
        tie = is_frozen, identity(tensor)
        if tie not in self._known:
            get = fetch if tensor.is_meta and fetch is not None else lambda: tensor
            self._known[tie] = _lazy_weight(key, tensor, get) if is_frozen else _lazy_tensor(get), tensor
        return self._known[tie][0]


def _own_tensors(module: nn.Module, path: str, *, is_frozen: bool) -> dict[str, Any]:
    if is_frozen:
        return {slot.key: slot.tensor for slot in slots_of(module, path) if slot.is_persistent}
    own: dict[str, Any] = {}
    module._save_to_state_dict(own, path and f"{path}.", True)
    return own


def _lazy_tensor(get: Callable[[], Tensor]) -> LazyTensor:
    def read() -> Tensor:  # A float module may hold a quantized weight, through a tie.
        return on_host(values_of(get().detach())).to(CPU)

    tensor = get()  # Only the values that accelerate has offloaded can tell their dtype.
    return LazyTensor(tuple(tensor.shape), tensor.dtype, read, is_borrowed=True)


def _lazy_weight(key: str, tensor: Tensor, get: Callable[[], Tensor]) -> LazyWeight:
    weight = weight_of(tensor)
    shape = tuple(weight.shape)
    if weight.packing is weight.packing.plain:
        headers = [Header(tuple(part.shape), part.dtype) for part in weight.tensors()]
    else:
        headers = part_headers(weight.scheme, shape, weight.dtype)
    parts = together(lambda: weight_of(get()).plain_on(CPU).tensors(), headers, is_borrowed=True, key=key)
    return LazyWeight(weight.scheme, shape, tuple(parts))


def copy_from_host(module: nn.Module, state: dict[str, Any], prefix: str, metadata: object) -> None:
    """Put copies into an offloaded module's state dict, since a later assignment reuses a parameter's place.

    `state_of` skips this hook, because a save writes each tensor at once.
    """
    for key in (prefix + name for name in module._parameters):
        if isinstance(state.get(key), RemoteTensor) and not isinstance(state[key], nn.Parameter):
            state[key] = state[key].host.clone()
