"""The weights that qrepack builds: thin subclasses of quanto's, which move, save and dequantize through the kernels."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from optimum.quanto import QTensor, WeightQBitsTensor, WeightQBytesTensor
from optimum.quanto.tensor.weights.tinygemm import TinyGemmWeightQBitsTensor
from torch import Tensor

from .._core.weight import Weight
from .._errors import LayoutError
from .equality import same_weight
from .fields import build, read, why_unreadable

aten = torch.ops.aten
# These arrive undecomposed in inference mode, where quanto would raise on one and dequantize for the other.
_COMPOSITES_OF_A_MOVE = (aten.to, aten._has_compatible_shallow_copy_type)
_TINYGEMM_GROUP_SIZES = (32, 64, 128, 256)


@contextmanager
def inference(enabled: bool) -> Iterator[None]:
    """`torch.inference_mode`, but leaving it does not turn gradients back on.

    Weights are always built outside it: an inference tensor could not be trained through or be a Parameter later.
    """
    if enabled == torch.is_inference_mode_enabled():
        yield
    else:
        with torch.inference_mode(enabled), torch.no_grad():
            yield


def wrap(weight: Weight) -> Any:
    """The quanto tensor that runs this weight."""
    if weight.layout == "plain":
        return build(weight, PlainQBytesTensor if weight._format.bits == 8 else PlainQBitsTensor)
    if not weight.data.is_cpu:
        raise LayoutError(
            f"quanto runs the {weight.layout} layout only on the CPU, and this weight is on {weight.device}. "
            f"Call `.to({str(weight.device)!r})` first, which picks a layout that runs there."
        )
    group_size = weight.group_size or weight.shape[1]
    if group_size not in _TINYGEMM_GROUP_SIZES:
        raise LayoutError(
            f"torch's tinygemm matmul takes groups of {list(_TINYGEMM_GROUP_SIZES)}, and this weight's have "
            f"{group_size}. Call `.repack('plain')` first."
        )
    return build(weight.repack(weight.layout), TinyGemmTensor)


def stock_plain(tensor: Any) -> Any:
    """A tensor of exactly quanto's plain class, as state dicts and pickles want."""
    plain = read(tensor, Weight).repack("plain")
    return build(plain, WeightQBytesTensor if plain._format.bits == 8 else WeightQBitsTensor)


def moved(tensor: Any, device: torch.device, *, non_blocking: bool = False, copy: bool = False) -> Any:
    """A readable tensor on a device, in the layout that the device wants."""
    with inference(False):
        return wrap(read(tensor, Weight).to(device, non_blocking=non_blocking, copy=copy))


def optimized(tensor: Any) -> Any:
    """quanto's `optimize`. Loading goes through it, so it copies: a model must not alias its checkpoint."""
    return moved(tensor, tensor.device, copy=True).requires_grad_(tensor.requires_grad)


class Dequantize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Any) -> Tensor:
        return read(tensor, Weight).dequantize()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        return gradients[0]


def dispatch(stock: Callable[..., Any], op: Any, types: Any, args: Any, kwargs: dict[str, Any] | None) -> Any:
    """Takes over moves, and leaves the rest to `stock`, quanto's own `__torch_dispatch__`."""
    tensor, kwargs = args[0] if args else None, kwargs or {}
    if op.overloadpacket in _COMPOSITES_OF_A_MOVE:
        return op.decompose(*args, **kwargs)
    if op is aten._to_copy.default and not why_unreadable(tensor):
        return _to_copy(tensor, **kwargs)
    if op.is_view and isinstance(tensor, Tensor):
        # torch refuses an inference tensor as a view of a normal one.
        with inference(tensor.is_inference()):
            return stock(op, types, args, kwargs)
    return stock(op, types, args, kwargs)


def _to_copy(
    tensor: Any,
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
    non_blocking: bool = False,
    memory_format: torch.memory_format | None = None,
    **_: Any,
) -> Any:
    if dtype not in (None, tensor.dtype):
        raise LayoutError(
            f"The dtype of a quantized weight cannot be changed, here from {tensor.dtype} to {dtype}. "
            "Quantize the model in the dtype that it should run in."
        )
    result = moved(tensor, device or tensor.device, non_blocking=non_blocking, copy=True)
    if memory_format not in (None, torch.preserve_format) and isinstance(result, PlainQBytesTensor):
        # Only unpacked codes have a memory format.
        with inference(False):
            weight = read(result, Weight)
            return wrap(replace(weight, data=weight.data.contiguous(memory_format=memory_format)))
    return result


def unpickle(plain: Any, optimize: bool, requires_grad: bool, is_parameter: bool) -> Any:
    """Users' pickles name this function: keep its module, name and arguments."""
    tensor = moved(plain, plain.device) if optimize else wrap(read(plain, Weight))
    return torch.nn.Parameter(tensor, requires_grad) if is_parameter else tensor.requires_grad_(requires_grad)


class Repackable(QTensor):
    """What the classes below share. Each also derives from the quanto class that `_stock` names."""

    _stock: Any

    def dequantize(self) -> Any:
        return Dequantize.apply(self)

    def optimize(self) -> Any:
        return moved(self, self.device).requires_grad_(self.requires_grad)

    def equal(self, other: Tensor) -> bool:
        return same_weight(self, other)

    def __repr__(self) -> str:
        return f"{self._stock.__name__}{repr(read(self, Weight)).removeprefix(Weight.__name__)}"

    def __reduce_ex__(self, protocol: Any) -> Any:
        # Pickled plain, because the bytes of tinygemm_cpu mean other weights on another CPU.
        optimize = read(self, Weight).layout != "plain"
        return unpickle, (stock_plain(self), optimize, self.requires_grad, isinstance(self, torch.nn.Parameter))

    @classmethod
    def __tensor_unflatten__(cls, inner: dict[str, Any], meta: Any, size: Any, stride: Any) -> Any:
        stock_inner = {name: tensor for name, tensor in inner.items() if name != "_original_shift"}
        tensor = cls._stock.__tensor_unflatten__(stock_inner, meta, size, stride)
        tensor.__class__ = cls
        vars(tensor).update(inner)
        return tensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.equal:
            return same_weight(*args, **kwargs or {})
        return cls._stock.__torch_function__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is aten.detach.default:
            with inference(args[0].is_inference()):
                return build(read(args[0], Weight)._map(Tensor.detach), cls)
        return dispatch(cls._stock.__torch_dispatch__, op, types, args, kwargs)


class PlainQBitsTensor(Repackable, WeightQBitsTensor):
    _stock = WeightQBitsTensor
    weight_qbits_tensor = stock_plain


class PlainQBytesTensor(Repackable, WeightQBytesTensor):
    _stock = WeightQBytesTensor
    weight_qbytes_tensor = stock_plain


class TinyGemmTensor(Repackable, TinyGemmWeightQBitsTensor):
    _stock = TinyGemmWeightQBitsTensor
    _original_shift: Tensor | None = None
    weight_qbits_tensor = stock_plain

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        names, meta = super().__tensor_flatten__()
        return names if self._original_shift is None else [*names, "_original_shift"], meta
