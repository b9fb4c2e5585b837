"""A tensor that counts as being on a device, while its bytes live on the host and are lent to each operator.

Note [Streamed tensors]
Nothing is hooked into a model's forward. Whatever uses such a tensor, in whatever order, gets it uploaded first. Its
views are streamed tensors too, so autograd saves no device memory, and the backward pass borrows the bytes again.
"""

import threading
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from .._errors import QRepackError

aten = torch.ops.aten
# No process can map an address with this bit, so code that follows it faults instead of misreading.
UNREADABLE = 1 << 62
# Held from the loan until the operator is queued, so that no other thread hands out the same buffer.
lending_lock = threading.RLock()


class Lender(Protocol):
    def lend(self, tensors: Sequence["Streamed"]) -> list[Tensor]:
        """Device copies, valid for the work that is queued on the current stream before the next call."""


class Streamed(Tensor):
    host: Tensor
    lender: Lender
    block: Any

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def over(host: Tensor, device: torch.device, lender: Lender, block: Any) -> "Streamed":
        tensor: Streamed = Tensor._make_wrapper_subclass(
            Streamed, host.shape, host.stride(), host.storage_offset(), dtype=host.dtype, device=device
        )
        tensor.host, tensor.lender, tensor.block = host, lender, block
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if any(other is not Streamed for other in types):  # A quantized weight takes itself apart first.
            return NotImplemented
        if op.is_view:
            return _view(op, args, kwargs)
        if op is aten._to_copy.default and kwargs.get("device") == torch.device("cpu"):
            return op(args[0].host, **kwargs)
        if op is aten.record_stream.default:
            return None
        if torch.Tag.inplace_view in op.tags:
            raise QRepackError(
                f"{op} cannot reshape an offloaded tensor in place. Call `remove()` on the handle first."
            )
        return _run(op, args, kwargs)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if (value.shape, value.dtype, value.device) != (self.shape, self.dtype, self.device):
            raise QRepackError(
                "An offloaded tensor keeps its shape, dtype and device. Call `remove()` on the handle first."
            )
        if not isinstance(value, Streamed) or (value.data_ptr(), value.stride()) != (self.data_ptr(), self.stride()):
            self.detach().copy_(value.detach())

    def data_ptr(self) -> int:
        return self.host.data_ptr() | UNREADABLE

    def tolist(self) -> Any:
        return self.host.tolist()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Offloaded({self.host}, device='{self.device}')"

    def __reduce_ex__(self, protocol: Any) -> Any:
        copy = self.host.clone()
        return (nn.Parameter(copy, self.requires_grad) if isinstance(self, nn.Parameter) else copy).__reduce_ex__(
            protocol
        )

    def __deepcopy__(self, memo: Any) -> Tensor:
        copy = self.detach().clone()
        return nn.Parameter(copy, self.requires_grad) if isinstance(self, nn.Parameter) else copy


def on_host(tensor: Tensor) -> Tensor:
    return tensor.host if isinstance(tensor, Streamed) else tensor


def _view(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    # In inference mode, `to` and `reshape` arrive whole, and may copy.
    if op is not aten.detach.default and (result := op.decompose(*args, **kwargs)) is not NotImplemented:
        return result
    tensor = args[0]
    with torch.inference_mode(tensor.is_inference()):
        views = op(tensor.host, *args[1:], **kwargs)
        return tree_map_only(
            Tensor, lambda host: Streamed.over(host, tensor.device, tensor.lender, tensor.block), views
        )


def _run(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    by_lender: dict[Lender, list[Streamed]] = {}
    for value in tree_leaves((args, kwargs)):
        if isinstance(value, Streamed):
            by_lender.setdefault(value.lender, []).append(value)
    with lending_lock:
        loans = {
            id(tensor): (tensor, lent)
            for lender, tensors in by_lender.items()
            for tensor, lent in zip(tensors, lender.lend(tensors), strict=True)
        }
        lent_args, lent_kwargs = tree_map_only(Streamed, lambda tensor: loans[id(tensor)][1], (args, kwargs))
        result = op(*lent_args, **lent_kwargs)
        written = {}
        for tensor in written_by(op, args, kwargs):
            if isinstance(tensor, Streamed):
                tensor.host.copy_(lent := loans[id(tensor)][1])
                written[id(lent)] = tensor
        buffers = {lent.untyped_storage()._cdata for _, lent in loans.values()}

        def released(output: Tensor) -> Tensor:
            """Some operators return their input without saying so."""
            if id(output) in written:
                return written[id(output)]
            return (
                output.clone()
                if output.layout == torch.strided and output.untyped_storage()._cdata in buffers
                else output
            )

        return tree_map_only(Tensor, released, result)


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
