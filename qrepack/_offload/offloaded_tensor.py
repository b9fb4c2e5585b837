"""A tensor that counts as being on a device, while its bytes live on the host and are lent to each operator.

Note [Offloaded tensors]
Uploads follow the use of a tensor, not the call of a module: whatever uses one, in whatever order, gets it uploaded
first. Its views are offloaded tensors too, so autograd saves no device memory, and the backward pass borrows again.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from .._errors import QRepackError
from .._runtime import torch_private
from .._runtime.devices import CPU
from .._runtime.torch_private import Arguments, Keywords, Operator, map_arguments, storage_id
from .scheduler import Backing, Borrower, Lender, lending_lock

aten = torch.ops.aten
_REMEDY = "Call `remove()` on the handle first."
_Result = TypeVar("_Result")


class OffloadedTensor(Borrower):
    ATTRIBUTES = ("backing", "loans", "_outline")
    _outline: Tensor  # This is a tensor on `meta` with its shape, its strides and its offset in the backing.

    __torch_function__ = torch_private.NO_TORCH_FUNCTION

    @staticmethod
    def over(outline: Tensor, device: torch.device, backing: Backing) -> "OffloadedTensor":
        tensor: OffloadedTensor = torch_private.wrapper_tensor(
            OffloadedTensor, outline.shape, outline.stride(), outline.dtype, device, int(outline.storage_offset())
        )
        tensor._outline, tensor.backing, tensor.loans = outline, backing, WeakKeyDictionary()
        return tensor

    @property
    def host(self) -> Tensor:
        return self.within(self.backing.host_bytes())

    def within(self, memory: Tensor) -> Tensor:
        """View this tensor in the bytes of its backing, wherever they are."""
        outline = self._outline
        last = sum((size - 1) * stride for size, stride in zip(outline.shape, outline.stride(), strict=True))
        if outline.numel() and (outline.storage_offset() + last + 1) * outline.itemsize > len(memory):
            raise QRepackError(f"An offloaded tensor lies outside its block, or its place in it. {_REMEDY}")
        with torch.inference_mode(False):
            values = memory[: len(memory) - len(memory) % outline.itemsize].view(outline.dtype)
            return values.as_strided(
                outline.shape, outline.stride(), values.storage_offset() + outline.storage_offset()
            )

    @torch_private.uncompiled
    def borrow(self, tensors: Sequence[Any], use: Callable[[list[Any]], _Result]) -> _Result:
        lender = self.backing.lender
        own = [t for t in tensors if type(t) is OffloadedTensor and t.backing.lender is lender]
        with lending_lock:
            lent = lender.lend(own)
            if len(lent) < len(tensors):
                loans = dict(zip(map(id, own), lent, strict=True))
                lent = [loans.get(id(tensor), tensor) for tensor in tensors]
            try:
                return use(lent)
            except torch.OutOfMemoryError as error:
                lender.advise(error)
                raise

    def replaced_by(self, values: Tensor) -> "OffloadedTensor":
        with lending_lock:
            backing = self.backing
            backing.prepare_write()
            successor = OffloadedTensor.over(self._outline, self.device, replace(backing))
            backing.copy, backing.block = backing.host_bytes().clone(), None
            successor.copy_(values.detach())
        return successor

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Operator, types: list[type], args: Arguments, kwargs: Keywords | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if any(other is not OffloadedTensor for other in types):  # A quantized weight takes itself apart first.
            return NotImplemented
        if torch_private.is_composite(op):
            return torch_private.decomposed(op, args, kwargs)
        if op.is_view:
            return _view(op, args, kwargs)
        if op is aten._to_copy.default and kwargs.get("device") == CPU:
            return op(args[0].host, **kwargs)
        if op is aten.record_stream.default:
            return None
        if torch.Tag.inplace_view in op.tags:
            raise QRepackError(f"{op} cannot reshape an offloaded tensor in place. {_REMEDY}")
        return _run(op, args, kwargs)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if isinstance(value, OffloadedTensor) and value.backing is self.backing and _form(value) == _form(self):
            return
        is_alike = (value.shape, value.dtype, value.device) == (self.shape, self.dtype, self.device)
        if not (is_alike and isinstance(self, nn.Parameter)):
            raise QRepackError(f"An offloaded parameter can take only data of its shape, dtype and device. {_REMEDY}")
        vars(self).update(vars(self.replaced_by(value)))

    def data_ptr(self) -> int:
        backing, outline = self.backing, self._outline
        start = backing.piece.address_of(backing.index) if backing.copy is None else backing.copy.data_ptr()
        return start + int(outline.storage_offset()) * outline.itemsize

    def tolist(self) -> Any:
        return self.host.tolist()

    def share_memory_(self) -> Any:
        raise QRepackError(f"An offloaded tensor cannot be shared. {_REMEDY}")

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return f"Offloaded({self.host}, device='{self.device}')"

    def __reduce_ex__(self, protocol: object) -> Any:
        return self._like_self(self.host.clone()).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: object) -> Tensor:
        return self._like_self(self.detach().clone())

    def _like_self(self, copy: Tensor) -> Tensor:
        return nn.Parameter(copy, self.requires_grad) if isinstance(self, nn.Parameter) else copy


def _form(tensor: Tensor) -> tuple[object, ...]:
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()


def _view(op: Operator, args: Arguments, kwargs: Keywords) -> object:
    """Take the view of the tensor's outline."""
    tensor = args[0]
    outline = tensor._outline

    def offloaded(view: Tensor) -> Tensor:
        if storage_id(view) != storage_id(outline) or view.is_neg() or view.is_conj():
            raise QRepackError(f"{op} gives no plain view of an offloaded tensor. `clone()` the tensor first.")
        return OffloadedTensor.over(view, tensor.device, tensor.backing)

    with torch.inference_mode(tensor.is_inference()):
        return map_arguments(offloaded, Tensor, op(outline, *args[1:], **kwargs))


@torch_private.uncompiled
def _run(op: Operator, args: Arguments, kwargs: Keywords) -> object:
    """Run an operator on device copies, and copy back to the host what it wrote."""
    by_lender: dict[Lender, list[OffloadedTensor]] = {}
    map_arguments(lambda t: by_lender.setdefault(t.backing.lender, []).append(t), OffloadedTensor, (args, kwargs))
    with lending_lock:
        loans = {
            id(tensor): lent
            for lender, tensors in by_lender.items()
            for tensor, lent in zip(tensors, lender.lend(tensors), strict=True)
        }
        written = [t for t in torch_private.written_by(op, args, kwargs) if isinstance(t, OffloadedTensor)]
        loans |= {id(tensor): loans[id(tensor)].detach() for tensor in written}  # The operator may resize its `out`.
        lent_args, lent_kwargs = map_arguments(lambda tensor: loans[id(tensor)], OffloadedTensor, (args, kwargs))
        try:
            result = op(*lent_args, **lent_kwargs)
            if any(loans[id(tensor)].shape != tensor.shape for tensor in written):
                raise QRepackError(f"{op} cannot resize an offloaded tensor. {_REMEDY}")
        except BaseException as error:
            if isinstance(error, torch.OutOfMemoryError):
                next(iter(by_lender)).advise(error)
            for tensor in written:  # The device copy may be half written.
                if tensor.backing.block is not None:
                    tensor.backing.lender.restore(tensor.backing.block)
            raise
        for tensor in written:
            tensor.backing.prepare_write()
            tensor.host.copy_(loans[id(tensor)])
        originals = {id(loans[id(tensor)]): tensor for tensor in written}
        buffers = set(map(storage_id, loans.values()))

        def released(output: Tensor) -> Tensor:
            """Copy an output that is still in the buffer, since some operators return their input unannounced."""
            if id(output) in originals:
                return originals[id(output)]
            return output.clone() if storage_id(output) in buffers else output

        return map_arguments(released, Tensor, result)
