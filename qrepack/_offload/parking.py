"""Takes the tensors that are in no block, such as adapters and buffers, off the device while their model is idle.

Note [Parked tensors]
These tensors are ordinary ones while their model runs, since optimizers and batch norms write to them. To park one is
to swap its contents for a wrapper that has no memory and still reports the device. Its own contents are emptied and
kept, so that its hooks and its place in autograd survive. Anything that needs its values swaps them back first.
A tensor that something else holds, as a view, a graph or DDP does, is not parked: a write there would be lost.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from .._runtime import torch_private
from .._runtime.devices import CPU, META
from .._runtime.torch_private import Arguments, Keywords, Operator, inference, map_arguments, without_torch_function
from .fingerprints import fingerprints_of
from .scheduler import lending_lock

_PROPERTIES = ("device", "dtype", "shape", "ndim", "layout", "requires_grad", "is_leaf", "is_meta", "is_cuda", "is_cpu")
_METHODS = ("size", "dim", "numel", "element_size", "is_floating_point", "is_complex")
# Libraries ask these of an idle model, and they need no values.
_QUESTIONS = {getattr(Tensor, name).__get__ for name in _PROPERTIES} | {getattr(Tensor, name) for name in _METHODS}


@dataclass(eq=False)
class _HostCopy:
    values: Tensor
    fingerprint: int | None = None  # It is worked out when it is first needed.


@dataclass(eq=False)
class _Parking:
    """What it takes to bring a parked tensor back."""

    lot: "ParkingLot"
    cls: type[Tensor]
    wrapper_id: int
    other: Tensor  # This has whichever contents the tensor does not: its own while it is parked, and else the wrapper.
    values: Tensor
    gradient: Tensor | None
    hooks: list[RemovableHandle] = field(default_factory=list)


class ParkedTensor(Tensor):
    _parking: _Parking
    _successor: Tensor  # A wrapper that an operator or a graph still holds stands for this tensor.

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: object, args: Arguments = (), kwargs: Keywords | None = None
    ) -> Any:
        if function in _QUESTIONS:
            with without_torch_function():
                return function(*args, **kwargs or {})
        args, kwargs = torch_private.tree_map_only(ParkedTensor, _unparked, (args, kwargs or {}))
        return function(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Operator, types: object, args: Arguments, kwargs: Keywords | None = None
    ) -> Any:
        """Another subclass's code reaches this, because it runs with `__torch_function__` turned off."""
        args, kwargs = map_arguments(_unparked, ParkedTensor, (args, kwargs or {}))
        return op(*args, **kwargs or {})

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return _unparked(self).__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _unparked(self).__reduce_ex__(protocol)


class ParkingLot:
    """Has the host's copies of one model's tensors."""

    def __init__(self) -> None:
        self._copies: dict[int, _HostCopy] = {}  # They are listed by the id of their tensor.
        self.bytes_moved = 0

    def remember(self, tensor: Tensor, values: Tensor) -> None:
        """Note the values that a tensor was given from the host, so that they need not be copied back."""
        if _is_plain(tensor) and values.is_cpu:
            self._copies[id(tensor)] = _HostCopy(values.detach().clone())

    def park(self, tensors: Sequence[Tensor], also_in_training: bool) -> None:
        """Park those of a model's tensors that nothing else holds, and copy back the ones that have changed."""
        self._copies = {id(tensor): self._copies[id(tensor)] for tensor in tensors if id(tensor) in self._copies}
        with _outside_autograd():
            leaving = [tensor for tensor in tensors if _may_leave(tensor, also_in_training)]
            _wait_for_work_on({tensor.device for tensor in leaving})
            unchanged = self._unchanged(leaving)
            for tensor in leaving:
                if id(tensor) not in unchanged:
                    self._copies[id(tensor)] = _HostCopy(tensor.detach().to(CPU, copy=True))
                self._park(tensor)

    def _unchanged(self, tensors: Sequence[Tensor]) -> set[int]:
        known = [(tensor, self._copies[id(tensor)]) for tensor in tensors if id(tensor) in self._copies]
        known = [(tensor, copy) for tensor, copy in known if _form(tensor) == _form(copy.values)]
        if not known:
            return set()
        if new := [copy for _, copy in known if copy.fingerprint is None]:
            for copy, fingerprint in zip(new, fingerprints_of([copy.values for copy in new]).tolist(), strict=True):
                copy.fingerprint = fingerprint
        try:
            found = fingerprints_of([tensor.detach() for tensor, _ in known])
            expected = torch.tensor([copy.fingerprint for _, copy in known], device=CPU).to(found.device)
            changed = set((found != expected).nonzero().flatten().tolist())
        except torch.OutOfMemoryError:  # Copying them all back takes no memory there.
            return set()
        return {id(tensor) for position, (tensor, _) in enumerate(known) if position not in changed}

    def _park(self, tensor: Tensor) -> None:
        """Each step leaves a state from which `unpark` recovers, since Ctrl-C may come between any two."""
        device, dtype, cls = tensor.device, tensor.dtype, type(tensor)
        other = torch_private.wrapper_tensor(ParkedTensor, tensor.shape, tensor.stride(), dtype, device)
        gradient = None if tensor.grad is None else tensor.grad.to(CPU, copy=True)
        with without_torch_function():
            other.requires_grad_(tensor.requires_grad)
            values = self._copies[id(tensor)].values
            parking = _Parking(self, cls, torch_private.contents_id(other), other, values, gradient)
            if torch_private.holders_of(tensor):  # A graph may yet add to its gradient.
                parking.hooks.append(torch_private.before_accumulating(tensor, lambda: unpark(tensor)))
            vars(tensor)["_parking"] = parking
            if cls is nn.Parameter:
                torch_private.mark_as_parameter(tensor)
            tensor.__class__ = ParkedTensor
            try:
                torch_private.swap_contents(tensor, other)
            except RuntimeError:  # Only this refusal shows that torch holds it weakly, as autocast's cache does.
                unpark(tensor)
                return
            other.__class__ = Tensor
            other.grad = None
            with inference(other.is_inference()):
                other.data = torch.empty(0, dtype=dtype, device=device)


def unpark(tensor: Tensor, device: torch.device | None = None) -> None:
    """Give a parked tensor its values back, on its own device or on another."""
    with lending_lock, without_torch_function(), _outside_autograd():
        parking: _Parking | None = vars(tensor).get("_parking")
        if parking is None:
            return
        other = parking.other
        if torch_private.contents_id(tensor) == parking.wrapper_id:
            other.__class__ = Tensor
            with inference(other.is_inference()):
                torch_private.rebind(other, parking.values.to(device or tensor.device, copy=True))
            other.grad = None if parking.gradient is None else parking.gradient.to(other.device)
            parking.lot.bytes_moved += parking.values.nbytes if device is None else 0
            torch_private.swap_contents(tensor, other)
        other.__class__, vars(other)["_successor"] = ParkedTensor, tensor
        if other.requires_grad and torch_private.holders_of(other):  # A graph has recorded the wrapper.
            other.register_hook(tensor.backward)
        for hook in parking.hooks:
            hook.remove()
        tensor.__class__ = parking.cls
        vars(tensor).pop("_is_param", None)
        del vars(tensor)["_parking"]


def unpark_all(tensors: Iterable[Tensor], device: torch.device | None = None) -> None:
    for tensor in tensors:
        if "_parking" in vars(tensor):
            unpark(tensor, device)


def _unparked(tensor: Tensor) -> Tensor:
    unpark(tensor)
    successor: Tensor = vars(tensor).get("_successor", tensor)
    return successor if successor is tensor else _unparked(successor)


def _wait_for_work_on(devices: Iterable[torch.device]) -> None:
    """These are ordinary tensors, so nobody knows which streams still read them or write to them."""
    for device in devices:
        if device != CPU and hasattr(module := torch.get_device_module(device), "Stream"):
            module.synchronize(device)


def _outside_autograd() -> AbstractContextManager[object]:
    return inference(False) if torch.is_inference_mode_enabled() else torch.no_grad()


def _form(tensor: Tensor) -> tuple[object, ...]:
    return tensor.dtype, tensor.shape, tensor.stride()


def _is_plain(tensor: Tensor) -> bool:
    """Tell whether a copy of the tensor's memory is all that it takes to build it again."""
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided or tensor.is_quantized:
        return False
    is_dense = tensor.is_contiguous() or tensor.stride() == torch.empty_like(tensor, device=META).stride()
    return is_dense and tensor.numel() > 0 and not tensor.storage_offset()


def _may_leave(tensor: Tensor, also_in_training: bool) -> bool:
    if not (_is_plain(tensor) and tensor.is_leaf) or torch_private.is_memory_shared(tensor):
        return False
    if also_in_training and tensor.requires_grad:
        return torch_private.holders_of(tensor) <= 1  # That one is the node that accumulates its gradient.
    return tensor.grad is None and not torch_private.holders_of(tensor)
