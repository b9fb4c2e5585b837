"""State dicts whose quantized weights are stand-ins on `meta`, so that no weight is converted before it is needed."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial, wraps
from operator import getitem
from typing import Any

import torch
from optimum.quanto import WeightQBitsTensor, WeightQBytesTensor
from torch import Tensor, nn

from .._core.devices import CPU
from .._core.weight import Weight
from .._integrations.overrides import Layer, Override
from .cell import read, why_unreadable
from .offloaded import offloading_hooks
from .stored import BYTE_CODES, PACKED_CODES, SCALE, SHIFT, WeightSpec


@dataclass(frozen=True)
class Deferred:
    """One of the tensors that stand for a parameter in a state dict."""

    stand_in: Tensor
    owner: Hashable  # Equal for tied parameters.
    fetch: Callable[[], Any]  # The parameter, or its `Weight`.
    position: int

    def value(self, converted: dict[Hashable, list[Tensor]]) -> Tensor:
        if self.owner not in converted:
            whole = self.fetch()
            whole = whole if why_unreadable(whole) else read(whole, Weight)
            converted[self.owner] = whole.to(CPU, "plain").tensors() if isinstance(whole, Weight) else [whole.to(CPU)]
        return converted[self.owner][self.position]


_deferred: ContextVar[dict[int, Deferred] | None] = ContextVar("qrepack_deferred", default=None)


def _stand_ins(weight: Weight) -> list[Tensor]:
    if weight.layout == "plain":
        return [torch.empty(tensor.shape, dtype=tensor.dtype, device="meta") for tensor in weight.tensors()]
    plain, (n, k) = weight.format.plain, weight.shape
    shape, dtype = plain.storage(n, k)
    codes = torch.empty(shape, dtype=dtype, device="meta").view(-1, weight.group_size or k)
    shift_dtypes = [] if plain.bits == 8 else [torch.uint8 if weight.traits().zero_points else weight.dtype]
    sides = plain.scale_shape(n, weight.groups())
    return [codes, *(torch.empty(sides, dtype=dtype, device="meta") for dtype in (weight.dtype, *shift_dtypes))]


def _save_to_state_dict(original: Callable[..., None]) -> Callable[..., None]:
    @wraps(original)
    def save_to_state_dict(self: Any, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        if (deferred := _deferred.get()) is None or why_unreadable(self):
            return original(self, destination, prefix, keep_vars)
        weight = read(self, Weight)
        owner = weight.device, weight.data.data_ptr(), weight.scale.data_ptr()
        suffixes = WeightSpec.of_weight(weight).keys("")
        for position, (suffix, stand_in) in enumerate(zip(suffixes, _stand_ins(weight), strict=True)):
            destination[prefix + suffix[1:]] = stand_in
            if weight.device.type != "meta":
                deferred[id(stand_in)] = Deferred(stand_in, owner, lambda: weight, position)

    return save_to_state_dict


_DEFERRAL = Layer(
    "save()",
    height=2,
    overrides=[
        Override(cls, "save_to_state_dict", "self destination prefix keep_vars", _save_to_state_dict)
        for cls in (WeightQBitsTensor, WeightQBytesTensor)
    ],
)


@contextmanager
def deferred_weights() -> Iterator[dict[int, Deferred]]:
    """Applies to this thread or task. Yields what each stand-in stands for, by its id."""
    deferred: dict[int, Deferred] = {}
    _DEFERRAL.hold()
    token = _deferred.set(deferred)
    try:
        yield deferred
    finally:
        _deferred.reset(token)
        _DEFERRAL.release()


def _offloaded_by_accelerate(model: nn.Module, state: dict[str, Any]) -> Iterator[Deferred]:
    for path, module in model.named_modules(remove_duplicate=False):
        for hook in offloading_hooks(module):
            for name in hook.original_devices:
                key = f"{path}.{name}" if path else name
                keys = [
                    key + suffix for suffix in ("", PACKED_CODES, BYTE_CODES, SCALE, SHIFT) if key + suffix in state
                ]
                for position, part in enumerate(state[key] for key in keys):
                    if part.is_meta:
                        yield Deferred(part, key, partial(getitem, hook.weights_map, name), position)


def deferred_state_dict(model: nn.Module) -> tuple[dict[str, Any], dict[int, Deferred]]:
    """Falls back to the ordinary state dict if a module's hook computes with the stand-ins."""
    try:
        with deferred_weights() as deferred:
            state = model.state_dict()
        deferred |= {id(part.stand_in): part for part in _offloaded_by_accelerate(model, state)}
        if not any(
            isinstance(value, Tensor) and value.is_meta and id(value) not in deferred for value in state.values()
        ):
            return state, deferred
    except RuntimeError:
        pass
    return model.state_dict(), {}
