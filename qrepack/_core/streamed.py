"""A tensor that counts as being on a device, while its bytes live on the host and are lent to each operator.

Note [Streamed tensors]
Nothing is hooked into a model's forward. Whatever uses such a tensor, in whatever order, gets it uploaded first. Its
views are streamed tensors too, so autograd saves no device memory, and the backward pass borrows the bytes again.
"""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from .._errors import QRepackError

aten = torch.ops.aten
# No process can map an address with this bit, so code that follows it faults instead of misreading.
UNREADABLE = 1 << 62
# Held from the loan until the operator is queued, so that no other thread hands out the same buffer.
lending_lock = threading.RLock()
_CPU = torch.device("cpu")
_REMEDY = "Call `remove()` on the handle first."


class Lender(Protocol):
    def lend(self, tensors: Sequence["Streamed"]) -> list[Tensor]:
        """Device copies, valid for the work that is queued on the current stream before the next call."""


@dataclass(eq=False)
class Home:
    """Where a streamed tensor and its views have their bytes: in a block, or once replaced there, in a copy."""

    lender: Lender
    block: Any
    copy: Tensor | None = None


class Streamed(Tensor):
    home: Home
    loans: dict[int, Tensor]  # The lender's views of it, by the id of their buffer.
    _host: Tensor

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def over(host: Tensor, device: torch.device, home: Home) -> "Streamed":
        tensor: Streamed = Tensor._make_wrapper_subclass(
            Streamed, host.shape, host.stride(), host.storage_offset(), dtype=host.dtype, device=device
        )
        tensor._host, tensor.home, tensor.loans = host, home, {}
        return tensor

    @property
    def host(self) -> Tensor:
        host, copy = self._host, self.home.copy
        return (
            host if copy is None else copy.view(host.dtype).as_strided(host.shape, host.stride(), host.storage_offset())
        )

    def succeeded_by(self, values: Tensor) -> "Streamed":
        """A tensor with new values in this one's place. This one and its views keep the old values."""
        with lending_lock:
            host, home = self.host, self.home
            successor = Streamed.over(host, self.device, Home(home.lender, home.block))
            home.copy = torch.empty(0, dtype=torch.uint8, device=_CPU).set_(host.untyped_storage()).clone()
            home.block = None
            successor.copy_(values.detach())
        return successor

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if any(other is not Streamed for other in types):  # A quantized weight takes itself apart first.
            return NotImplemented
        if op.is_view:
            return _view(op, args, kwargs)
        if op is aten._to_copy.default and kwargs.get("device") == _CPU:
            return op(args[0].host, **kwargs)
        if op is aten.record_stream.default:
            return None
        if op._schema.is_mutable and torch.Tag.inplace_view in op.tags:
            raise QRepackError(f"{op} cannot reshape an offloaded tensor in place. {_REMEDY}")
        return _run(op, args, kwargs)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if isinstance(value, Streamed) and value.home is self.home and value._host.is_set_to(self._host):
            return
        if (value.shape, value.dtype, value.device) != (self.shape, self.dtype, self.device) or not isinstance(
            self, nn.Parameter
        ):
            raise QRepackError(f"An offloaded parameter can take only data of its shape, dtype and device. {_REMEDY}")
        vars(self).update(vars(self.succeeded_by(value)))

    def data_ptr(self) -> int:
        return self.host.data_ptr() | UNREADABLE

    def tolist(self) -> Any:
        return self.host.tolist()

    def share_memory_(self) -> Any:
        raise QRepackError(f"An offloaded tensor cannot be shared. {_REMEDY}")

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Offloaded({self.host}, device='{self.device}')"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._like_self(self.host.clone()).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self._like_self(self.detach().clone())

    def _like_self(self, copy: Tensor) -> Tensor:
        return nn.Parameter(copy, self.requires_grad) if isinstance(self, nn.Parameter) else copy


def on_host(tensor: Tensor) -> Tensor:
    return tensor.host if isinstance(tensor, Streamed) else tensor


def _mapped(change: Callable[[Any], Any], kind: type, value: Any) -> Any:
    """Over an operator's arguments or results. It runs for every operator, and pytree is ten times slower."""
    if isinstance(value, kind):
        return change(value)
    if type(value) in (list, tuple):
        return type(value)([_mapped(change, kind, item) for item in value])
    return {name: _mapped(change, kind, item) for name, item in value.items()} if type(value) is dict else value


def _view(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    # In inference mode, `to` and `reshape` arrive whole, and may copy.
    if torch.is_inference_mode_enabled() and op is not aten.detach.default:
        result = op.decompose(*args, **kwargs)
        if result is not NotImplemented:
            return result
    tensor = args[0]
    with torch.inference_mode(tensor.is_inference()):
        views = op(tensor.host, *args[1:], **kwargs)
        return _mapped(lambda host: Streamed.over(host, tensor.device, tensor.home), Tensor, views)


def _run(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    by_lender: dict[Lender, list[Streamed]] = {}
    _mapped(lambda tensor: by_lender.setdefault(tensor.home.lender, []).append(tensor), Streamed, (args, kwargs))
    with lending_lock:
        loans = {
            id(tensor): lent
            for lender, tensors in by_lender.items()
            for tensor, lent in zip(tensors, lender.lend(tensors), strict=True)
        }
        lent_args, lent_kwargs = _mapped(lambda tensor: loans[id(tensor)], Streamed, (args, kwargs))
        result = op(*lent_args, **lent_kwargs)
        written = {}
        for tensor in written_by(op, args, kwargs):
            if isinstance(tensor, Streamed):
                tensor.host.copy_(lent := loans[id(tensor)])
                written[id(lent)] = tensor
        buffers = {lent.untyped_storage()._cdata for lent in loans.values()}

        def released(output: Tensor) -> Tensor:
            """Some operators return their input without saying so."""
            if id(output) in written:
                return written[id(output)]
            is_lent = output.layout == torch.strided and output.untyped_storage()._cdata in buffers
            return output.clone() if is_lent else output

        return _mapped(released, Tensor, result)


def written_by(op: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that an operator changes."""
    if not op._schema.is_mutable:
        return []
    written = [
        args[position] if position < len(args) else kwargs.get(formal.name)
        for position, formal in enumerate(op._schema.arguments)
        if formal.alias_info is not None and formal.alias_info.is_write
    ]
    return tree_leaves(written)
