"""Tensors that no checkpoint has: non-persistent buffers, such as a rotary `inv_freq`, and plain attributes."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .. import _libraries
from .._errors import CheckpointError, warn
from .._libraries.classes import tensors_in
from .._runtime.weightless import weightless
from .inventory import Slot

_REMEDY = (
    "Assign it before loading, or build the model under accelerate's `init_empty_weights()`, which leaves it real."
)


def place_unsaved_tensors(
    modules: dict[str, nn.Module],
    device_of: Callable[[str], torch.device],
    loaded: Mapping[int, Tensor],
    new_dtype: torch.dtype | None,
) -> None:
    """Move the buffers to their devices, and rebuild whatever is on `meta`.

    `loaded` has the new tensors by the id of the skeleton's, for buffers that are another name for one of them.
    `new_dtype` is the checkpoint's dtype, if the skeleton was built in another.
    """
    twins = _Twins(modules, new_dtype)
    placed, originals = dict(loaded), []
    for path, module in modules.items():
        prefix = path and f"{path}."
        for name in sorted(module._non_persistent_buffers_set):
            buffer, device = module._buffers.get(name), device_of(prefix + name)
            if buffer is not None and id(buffer) not in placed:
                originals.append(buffer)  # It stays alive, so that its id is not reused.
                values = twins.rebuild(prefix + name, buffer) if buffer.is_meta and device.type != "meta" else buffer
                if values is None:
                    raise CheckpointError(
                        f"{prefix}{name}: expected values in this non-persistent buffer, found it on the meta device. "
                        f"No checkpoint holds it, and the model's library cannot rebuild it. {_REMEDY}"
                    ) from twins.failure
                placed[id(buffer)] = values.to(device)
            if buffer is not None:
                module._buffers[name] = placed[id(buffer)]
        if device_of(path).type != "meta":
            _rebuild_attributes(module, prefix, twins)


def initialize_absent(modules: dict[str, nn.Module], slots: list[Slot], dtype: torch.dtype | None) -> None:
    """Give the slots that are on `meta` the values that the model's library starts them with, where it has any."""
    twins, values = _Twins(modules, dtype, [slot.key for slot in slots]), dict[int, Tensor | None]()
    for slot in [slot for slot in slots if slot.tensor.is_meta]:
        if (tie := id(slot.tensor)) not in values:
            found = twins.rebuild(slot.key, slot.tensor)
            if found is None or bool(found.isnan().any()):
                found = None
            elif isinstance(slot.tensor, nn.Parameter):
                found = nn.Parameter(found.detach(), slot.tensor.requires_grad)
            values[tie] = found
        if (value := values[tie]) is not None:
            slot.tensor = value


def _rebuild_attributes(module: nn.Module, prefix: str, twins: "_Twins") -> None:
    """Rebuild plain tensor attributes on the CPU, where `Module.to` leaves them. One may be a cache, so none raises."""
    for name, value in [item for item in vars(module).items() if type(item[1]) is Tensor and item[1].is_meta]:
        if (values := twins.rebuild(prefix + name, value)) is not None:
            vars(module)[name] = values
        elif not module._forward_pre_hooks:  # weight_norm and its like compute their attribute in one.
            warn(f"{prefix}{name} is a tensor on the meta device that no checkpoint holds. {_REMEDY}")


class _Twins:
    """Second, weightless instances of the library models inside a model. Their constructors compute the tensors."""

    def __init__(self, modules: dict[str, nn.Module], dtype: torch.dtype | None, keys: Collection[str] = ()) -> None:
        """The tensors of the `keys` are initialised too, though they are weights."""
        self._modules, self._dtype, self._keys = modules, dtype, keys
        self._twins: dict[str, Any] = {}
        self.failure: Exception | None = None

    def rebuild(self, key: str, skeleton: Tensor) -> Tensor | None:
        parts = key.split(".")
        # Outermost first: an inner model may have been given more than its config.
        for depth in range(len(parts)):
            found = self._twin(".".join(parts[:depth]))
            for part in parts[depth:]:
                found = getattr(found, part, None)
            if isinstance(found, Tensor) and not found.is_meta and found.shape == skeleton.shape:
                # In a new dtype, the library decides which tensors follow it and which keep their precision.
                return found if self._dtype else found.to(skeleton.dtype)
        return None

    def _twin(self, path: str) -> Any:
        if path not in self._twins:
            self._twins[path] = None
            module = self._modules[path]
            construct = _libraries.transformers.constructor_of(module)
            if construct := construct or _libraries.diffusers.constructor_of(module):
                try:
                    keys = {key.removeprefix(path and f"{path}.") for key in self._keys}
                    self._twins[path] = _built_with_values(construct, keys, self._dtype)
                except Exception as error:  # Any constructor may run here. The caller reports its failure.
                    self.failure = error
        return self._twins[path]


def _built_with_values(construct: Callable[[], nn.Module], keys: set[str], dtype: torch.dtype | None) -> nn.Module:
    """Build a model whose only weights with values are those of the keys."""
    with weightless(dtype) as allocated:
        model = construct()
    if _libraries.transformers.is_model(model):
        _libraries.transformers.initialize(model, keys)
        return model
    # Other models get their values in their constructors, so those run again, with memory for just these weights.
    wanted = [tensor.untyped_storage() for key, tensor in tensors_in(model).items() if key in keys and tensor.is_meta]
    if not wanted:
        return model
    calls = {number for number, tensor in enumerate(allocated) if tensor.untyped_storage() in wanted}
    with weightless(dtype, calls):
        return construct()
