"""The weights that qrepack builds: thin subclasses of quanto's, which move, save and dequantize through the kernels."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from optimum.quanto import QTensor, WeightQBitsTensor, WeightQBytesTensor
from optimum.quanto.tensor.weights.awq import AWQWeightQBitsTensor
from optimum.quanto.tensor.weights.marlin import MarlinF8QBytesTensor, MarlinInt4WeightQBitsTensor
from optimum.quanto.tensor.weights.tinygemm import TinyGemmWeightQBitsTensor
from torch import Tensor
from torch.nn import functional

from .._core.choice import why_not_run
from .._core.devices import describe
from .._core.weight import Weight
from .._errors import LayoutError
from .equality import same_weight
from .fields import INNER_TENSORS, LABELS, assemble, build, labels_as_text, labels_from_text, read, why_unreadable
from .linear import awq_linear, contiguous_linear, marlin8_linear, marlin_linear

aten = torch.ops.aten
# These arrive undecomposed in inference mode, where quanto would raise on one and dequantize for the other.
_COMPOSITES_OF_A_MOVE = (aten.to, aten._has_compatible_shallow_copy_type)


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
    format = weight._format
    if format is format.plain:
        return build(weight, PlainQBytesTensor if format.bits == 8 else PlainQBitsTensor)
    if reason := why_not_run(format, weight._traits(), describe(weight.device)):
        raise LayoutError(
            f"quanto cannot run the {weight.layout} layout on {weight.device}: {reason}. "
            f"Call `.to({str(weight.device)!r})` first, which picks a layout that runs there."
        )
    # Another CPU's variant would be misread.
    return build(weight.repack(weight.layout) if weight.variant else weight, _CLASSES[weight.layout])


def stock_plain(tensor: Any) -> Any:
    """A tensor of exactly quanto's plain class, as state dicts and pickles want."""
    weight = read(tensor, Weight)
    # Sharing only the shifts would make tied weights look half tied to whoever saves them.
    plain = weight._converted(weight._format.plain, weight.device, copy=weight.layout != "plain")
    return build(plain, WeightQBytesTensor if plain.shift is None else WeightQBitsTensor)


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
    with inference(False):
        weight = read(tensor, Weight)
        # Only unpacked codes have a memory format. It changes before the move, whose result may still be in flight.
        if memory_format not in (None, torch.preserve_format) and weight._format.bits == 8 and weight.layout == "plain":
            weight = replace(weight, data=weight.data.contiguous(memory_format=memory_format))
        return wrap(weight.to(device or weight.device, non_blocking=non_blocking, copy=True))


def unpickle(plain: Any, optimize: bool, requires_grad: bool, is_parameter: bool) -> Any:
    """Users' pickles name this function: keep its module, name and arguments."""
    tensor = moved(plain, plain.device) if optimize else wrap(read(plain, Weight))
    return torch.nn.Parameter(tensor, requires_grad) if is_parameter else tensor.requires_grad_(requires_grad)


class Repackable(QTensor):
    """What the classes below share. Each also derives from the quanto class that `_stock` names."""

    _stock: Any
    _linear: Any = None

    weight_qbits_tensor = weight_qbytes_tensor = stock_plain

    def dequantize(self) -> Any:
        return Dequantize.apply(self)

    def optimize(self) -> Any:
        return moved(self, self.device).requires_grad_(self.requires_grad)

    def data_ptr(self) -> int:
        """accelerate finds tied tensors by this address, which is 0 for each of quanto's."""
        return read(self, Weight).data.data_ptr()

    def equal(self, other: Tensor) -> bool:
        return same_weight(self, other)

    def __repr__(self) -> str:
        return f"{self._stock.__name__}{repr(read(self, Weight)).removeprefix(Weight.__name__)}"

    def __reduce_ex__(self, protocol: Any) -> Any:
        # Pickled plain, because the bytes of tinygemm_cpu mean other weights on another CPU.
        optimize = read(self, Weight).layout != "plain"
        return unpickle, (stock_plain(self), optimize, self.requires_grad, isinstance(self, torch.nn.Parameter))

    def __tensor_flatten__(self) -> tuple[list[str], dict[str, str]]:
        return [name for name in INNER_TENSORS if name in vars(self)], labels_as_text(self)

    @classmethod
    def __tensor_unflatten__(cls, inner: dict[str, Any], meta: dict[str, str], size: Any, stride: Any) -> Any:
        labels = labels_from_text(meta)
        dtype = inner["_scale" if "_scale" in inner else "_scale_shift"].dtype
        return assemble(cls, labels.pop("_size"), labels.pop("_stride"), dtype, **inner, **labels)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.equal:
            return same_weight(*args, **kwargs or {})
        if func is functional.linear and cls._linear is not None:
            return cls._linear(
                lambda *operands: cls._stock.__torch_function__(func, types, operands), *args, **kwargs or {}
            )
        return cls._stock.__torch_function__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is not aten.detach.default:
            return dispatch(cls._stock.__torch_dispatch__, op, types, args, kwargs)
        tensor = args[0]
        fields = {name: value for name, value in vars(tensor).items() if name in INNER_TENSORS or name in LABELS}
        with torch._C.DisableTorchFunctionSubclass(), inference(tensor.is_inference()):
            return assemble(cls, tensor.shape, tensor.stride(), tensor.dtype, **fields)


class PlainQBitsTensor(Repackable, WeightQBitsTensor):
    _stock = WeightQBitsTensor


class PlainQBytesTensor(Repackable, WeightQBytesTensor):
    _stock = WeightQBytesTensor


class TinyGemmTensor(Repackable, TinyGemmWeightQBitsTensor):
    _stock = TinyGemmWeightQBitsTensor
    _linear = staticmethod(contiguous_linear)


class AWQTensor(Repackable, AWQWeightQBitsTensor):
    _stock = AWQWeightQBitsTensor
    _linear = staticmethod(awq_linear)


class MarlinTensor(Repackable, MarlinInt4WeightQBitsTensor):
    _stock = MarlinInt4WeightQBitsTensor
    _linear = staticmethod(marlin_linear)


class Marlin8Tensor(Repackable, MarlinF8QBytesTensor):
    _stock = MarlinF8QBytesTensor
    _linear = staticmethod(marlin8_linear)


_CLASSES = {
    "tinygemm_cpu": TinyGemmTensor,
    "tinygemm_cuda": TinyGemmTensor,
    "awq": AWQTensor,
    "marlin": MarlinTensor,
    "marlin8": Marlin8Tensor,
}
