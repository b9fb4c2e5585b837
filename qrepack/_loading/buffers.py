"""Non-persistent buffers, such as a rotary embedding's `inv_freq`. No checkpoint has them."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._errors import CheckpointError
from .slots import is_instance_of


def place_unsaved_buffers(modules: dict[str, nn.Module], device: torch.device) -> None:
    """Moves them to the device, after rebuilding those that are on `meta`."""
    twins = _Twins(modules)
    placed: dict[int, tuple[Tensor, Tensor]] = {}  # The original stays alive, so that its id is not reused.
    for path, module in modules.items():
        for name in sorted(module._non_persistent_buffers_set):
            buffer = module._buffers.get(name)
            if buffer is None:
                continue
            if id(buffer) not in placed:
                key = f"{path}.{name}" if path else name
                values = twins.rebuild(key, buffer) if buffer.is_meta and device.type != "meta" else buffer
                placed[id(buffer)] = buffer, values.to(device, buffer.dtype)
            module._buffers[name] = placed[id(buffer)][1]


class _WeightsOnMeta(TorchFunctionMode):
    """torch's layers start their weights with `torch.empty`, while buffers are computed from other factories."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **{**(kwargs or {}), "device": "meta"} if func is torch.empty else kwargs or {})


def _constructor(module: Any) -> Callable[[], nn.Module] | None:
    if is_instance_of(module, "transformers", "PreTrainedModel"):
        return lambda: type(module)(deepcopy(module.config))
    if is_instance_of(module, "diffusers", "ConfigMixin"):
        return lambda: type(module).from_config(module.config)
    return None


class _Twins:
    """Second, weightless instances of the library models inside a model. Their constructors compute the buffers."""

    def __init__(self, modules: dict[str, nn.Module]) -> None:
        self._modules = modules
        self._buffers: dict[str, dict[str, Tensor]] = {}
        self._failure: Exception | None = None

    def rebuild(self, key: str, skeleton: Tensor) -> Tensor:
        parts = key.split(".")
        # Outermost first: an inner model may have been given more than its config.
        for depth in range(len(parts)):
            values = self._buffers_of(".".join(parts[:depth])).get(".".join(parts[depth:]))
            if values is not None and not values.is_meta and values.shape == skeleton.shape:
                return values
        raise CheckpointError(
            f"{key}: expected values in this non-persistent buffer, found it on the meta device. No checkpoint holds "
            "it, and the model's library cannot rebuild it. Assign it before loading, or build the model under "
            "accelerate's `init_empty_weights()`, which leaves buffers real."
        ) from self._failure

    def _buffers_of(self, path: str) -> dict[str, Tensor]:
        if path not in self._buffers:
            self._buffers[path] = {}
            if construct := _constructor(self._modules[path]):
                try:
                    with torch.random.fork_rng(devices=[]), torch.device("cpu"), _WeightsOnMeta():
                        self._buffers[path] = dict(construct().named_buffers(remove_duplicate=False))
                except Exception as error:  # Any constructor may run here. The error above reports its failure.
                    self._failure = error
        return self._buffers[path]
