"""The tensors that qrepack builds: thin subclasses of quanto's around a `Cell`. See Note [One state per weight]."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from copy import deepcopy
from dataclasses import replace
from functools import lru_cache, partial
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from optimum.quanto import QTensor, WeightQBitsTensor, WeightQBytesTensor
from optimum.quanto.tensor.weights.awq import AWQWeightQBitsTensor
from optimum.quanto.tensor.weights.marlin import MarlinF8QBytesTensor, MarlinInt4WeightQBitsTensor
from optimum.quanto.tensor.weights.tinygemm import TinyGemmWeightQBitsTensor
from torch import Tensor, nn

from .._errors import LayoutError
from .._matmul.layout_choice import placed
from .._matmul.table import why_not_run
from .._runtime import torch_private
from .._runtime.devices import CPU
from .._runtime.scoped import set_to
from .._runtime.torch_private import Arguments, Context, Keywords, Operator, inference, without_torch_function
from .._weight.capabilities import describe
from .._weight.packings import Packing
from .._weight.scheme import SCALE_DTYPES
from .._weight.weight import TENSOR_FIELDS, RemoteTensor, Weight
from .attributes import ATTRIBUTES, build_stock
from .cell import Cell, cell_of, check_shape, in_place_of, is_offloaded, weight_of, why_unreadable
from .copies import WEIGHT_OPERATORS, clone
from .linear import linear
from .readers import convolution, embedding, take_apart, transpose
from .views import TracedView, Transposed, WeightView, read_only_array, run_on_values, values_of

aten = torch.ops.aten
# These functions save the weight for their backward pass, so they are given a `_StandIn`.
_SAVING_FUNCTIONS = {torch.conv1d, torch.conv2d, torch.conv3d, torch.matmul, torch.mm, torch.addmm, torch.mul}
_keeps_weights_whole = ContextVar("qrepack_keeps_weights_whole", default=False)


class Dequantize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, tensor: Tensor) -> Tensor:
        return weight_of(tensor).dequantize()

    @staticmethod
    def backward(ctx: Context, *gradients: Tensor) -> Tensor:
        return gradients[0]


class _StandIn(torch.autograd.Function):
    """Gives a second tensor over the same weight, for autograd to save. torch cannot move a saved Parameter."""

    @staticmethod
    def forward(ctx: Context, tensor: Tensor) -> Tensor:
        return tensor_for(weight_of(tensor))

    @staticmethod
    def backward(ctx: Context, *gradients: Tensor) -> Tensor:
        return gradients[0]


class Repackable(QTensor):
    """The base of qrepack's weight classes. Each of them also derives from quanto's class for its layout.

    A write through one alias may change the layout, and the other aliases then keep the class of the old layout. So no
    method may depend on the class: each asks the cell.
    """

    _cell: Cell
    _is_hf_initialized = True  # Otherwise transformers would draw random values for it, also after a load.

    def __new__(cls, value: Tensor, requires_grad: bool = False, **_: object) -> Any:
        """Make a Parameter of a weight, since libraries rebuild one as `type(parameter)(value, requires_grad=...)`."""
        adopt(value)
        return nn.Parameter(value, requires_grad)

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    def dequantize(self) -> Any:
        return Dequantize.apply(self)

    def optimize(self) -> Tensor:
        return moved(self, self.device).requires_grad_(self.requires_grad)

    def weight_qbits_tensor(self) -> Tensor:
        """Convert to exactly quanto's plain class, as state dicts and pickles want."""
        weight = weight_of(self)
        device = CPU if isinstance(weight.data, RemoteTensor) else weight.device
        # A repacked weight is copied whole. Otherwise two tied weights would share their shifts but not their codes,
        # which confuses code that looks for ties.
        return build_stock(weight.converted(weight.packing.plain, device, copy=weight.layout != "plain"))

    weight_qbytes_tensor = weight_qbits_tensor

    def save_to_state_dict(self, destination: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        if _keeps_weights_whole.get():
            destination[prefix.removesuffix(".")] = self
        else:
            QTensor.save_to_state_dict(self.weight_qbits_tensor(), destination, prefix, keep_vars)

    def equal(self, other: Tensor) -> bool:
        return same_weight(self, other)

    def numpy(self) -> object:
        return read_only_array(weight_of(self).dequantize())

    def tolist(self) -> object:
        return weight_of(self).dequantize().tolist()

    def data_ptr(self) -> int:
        """Return the address of the codes.

        torch would return 0 for every weight, and accelerate would take them all for tied, since it finds ties by their
        address.
        """
        return weight_of(self).data.data_ptr()

    def share_memory_(self) -> Tensor:
        for tensor in weight_of(self).tensors():
            tensor.share_memory_()
        return self

    def is_shared(self) -> bool:
        return all(tensor.is_shared() for tensor in weight_of(self).tensors())

    def __setitem__(self, index: Any, value: QTensor) -> None:
        if self.requires_grad and self.is_leaf and torch.is_grad_enabled():
            raise RuntimeError("A weight that requires grad is written to in place. Do it under torch.no_grad().")
        Tensor.__setitem__(self, index, value)

    apply_ = map_ = map2_ = __dlpack__ = WeightView.apply_

    def __repr__(self, **_: object) -> str:
        return weight_of(self).describe(stock_class(weight_of(self).packing).__name__)

    def __copy__(self) -> Tensor:
        copy = _get_data(self).requires_grad_(self.requires_grad)
        vars(copy).update(vars(self))
        return copy

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        with inference(False):
            copy = memo[id(self)] = tensor_for(clone(weight_of(self))).requires_grad_(self.requires_grad)
        vars(copy).update(deepcopy({name: value for name, value in vars(self).items() if name != "_cell"}, memo))
        return copy

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        # It is pickled plain, because the bytes of tinygemm_cpu mean other weights on another CPU.
        plain, optimize = self.weight_qbits_tensor(), weight_of(self).layout != "plain"
        return unpickle, (plain, optimize, self.requires_grad, isinstance(self, nn.Parameter))

    def __tensor_flatten__(self) -> tuple[list[str], str]:
        # A compiled graph's guards call this for every weight in every run.
        cell = self._cell
        cell.is_compiled = cell.is_compiled or torch_private.is_compiling()
        signature = cell.weight.signature
        return list(_inner_names(signature)), signature

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], signature: str, size: object, stride: object) -> Tensor:
        return tensor_for(Weight.from_signature(signature, [inner[name] for name in _inner_names(signature)]))

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., object], types: object, args: Arguments = (), kwargs: Keywords | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is nn.functional.linear:
            return linear(*args, **kwargs)
        if not torch.compiler.is_dynamo_compiling():
            if func is torch.equal or (func in FUNCTIONS and cell_of(args[0])):
                return FUNCTIONS[func](*args, **kwargs)
            if func in _SAVING_FUNCTIONS and torch.is_grad_enabled():
                args, kwargs = torch_private.map_arguments(_StandIn.apply, Repackable, (args, kwargs))
            # Stock quanto tensors are dequantized here. Otherwise quanto would handle the call, and write to a copy of
            # `out`.
            if "out" in kwargs:
                args = torch_private.map_arguments(lambda t: t if cell_of(t) else t.dequantize(), QTensor, args)
        with without_torch_function():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, op: Operator, types: object, args: Arguments, kwargs: Keywords | None = None) -> Any:
        kwargs = kwargs or {}
        if op in WEIGHT_OPERATORS:
            with inference(False):
                result = WEIGHT_OPERATORS[op](weight_of(args[0]), *args[1:], **kwargs)
                return tensor_for(result) if isinstance(result, Weight) else result
        handler = take_apart if op is torch.ops.qrepack.matmul.default else OPERATORS.get(op)
        result = handler(*args, **kwargs) if handler else NotImplemented
        return run_on_values(op, args, kwargs) if result is NotImplemented else result


def _add_properties() -> None:
    """Give the class quanto's attributes, and a name for each inner tensor, through which torch.compile reads it."""

    def attribute(name: str) -> property:
        return property(lambda self: self._cell.attribute(name), lambda self, new: self._cell.set_attribute(name, new))

    def inner_tensor(field: str) -> property:
        def assign(self: Repackable, tensor: QTensor) -> None:
            self._cell.weight = replace(self._cell.weight, **{field: tensor})

        return property(lambda self: getattr(self._cell.weight, field), assign)

    for name in ATTRIBUTES:
        setattr(Repackable, name, attribute(name))
    for field in TENSOR_FIELDS:
        setattr(Repackable, f"_inner_{field}", inner_tensor(field))


_add_properties()


@lru_cache(maxsize=1024)
def _inner_names(signature: str) -> tuple[str, ...]:
    return tuple(f"_inner_{field}" for field in Weight.fields_in(signature))


class PlainQBitsTensor(Repackable, WeightQBitsTensor): ...


class PlainQBytesTensor(Repackable, WeightQBytesTensor): ...


class TinyGemmTensor(Repackable, TinyGemmWeightQBitsTensor): ...


class AWQTensor(Repackable, AWQWeightQBitsTensor): ...


class MarlinTensor(Repackable, MarlinInt4WeightQBitsTensor): ...


class Marlin8Tensor(Repackable, MarlinF8QBytesTensor): ...


_CLASSES = {"plain": PlainQBitsTensor, "awq": AWQTensor, "marlin": MarlinTensor, "marlin8": Marlin8Tensor}


def _class_for(packing: Packing) -> type[Repackable]:
    return PlainQBytesTensor if packing.is_unpacked else _CLASSES.get(packing.layout, TinyGemmTensor)


def stock_class(packing: Packing) -> type:
    """Return quanto's own class for a packing."""
    return _class_for(packing).__bases__[1]


def _over(cell: Cell, shape: torch.Size, stride: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    tensor: Repackable = torch_private.wrapper_tensor(_class_for(cell.weight.packing), shape, stride, dtype, device)
    tensor._cell = cell
    return tensor


def tensor_for(weight: Weight) -> Tensor:
    """Make a tensor around a weight whose layout is known to run on its device."""
    return _over(Cell(weight), weight.shape, weight.stride, weight.dtype, weight.device)


def wrap(weight: Weight) -> Tensor:
    """Make a tensor around any weight, or raise if its layout cannot run on its device."""
    packing = weight.packing
    if packing is not packing.plain and (reason := why_not_run(packing, weight.traits(), describe(weight.device))):
        raise LayoutError(
            f"quanto cannot run the {weight.layout} layout on {weight.device}: {reason}. "
            f"Call `.to({str(weight.device)!r})` first, which picks a layout that runs there."
        )
    # Another CPU's variant would be misread.
    return tensor_for(weight.repack(weight.layout) if packing.variant else weight)


def moved(tensor: Tensor, device: torch.device, *, non_blocking: bool = False, copy: bool = False) -> Tensor:
    """Bring a readable tensor to a device, in the layout that the device wants."""
    with inference(False):
        return tensor_for(placed(weight_of(tensor), device, non_blocking=non_blocking, copy=copy))


def as_parameter(tensor: Tensor, requires_grad: bool) -> Tensor:
    """Turn a tensor that nobody else holds into a Parameter.

    `nn.Parameter` would detach a weight, and the first operator on any tensor subclass makes torch import 500 modules.
    """
    if not cell_of(tensor):
        return nn.Parameter(tensor, requires_grad)
    torch_private.mark_as_parameter(tensor)
    return tensor.requires_grad_(requires_grad)


def adopt(tensor: QTensor) -> None:
    """Turn a stock weight into one of qrepack's, in place. It is left alone while torch.compile is at work."""
    if not (
        cell_of(tensor) or isinstance(tensor, Transposed) or why_unreadable(tensor) or torch_private.is_compiling()
    ):
        weight = weight_of(tensor)
        for name in ATTRIBUTES:
            vars(tensor).pop(name, None)
        tensor._cell, tensor.__class__ = Cell(weight), _class_for(weight.packing)


def rebind_weight(tensor: QTensor, value: QTensor) -> None:
    """Make a quantized tensor an alias of another, whatever its device and layout."""
    tensor._cell.forget_graphs_unless_like(weight_of(value))
    torch_private.rebind(tensor, _get_data(value))
    tensor._cell, tensor.__class__ = value._cell, _class_for(weight_of(value).packing)


def same_weight(input: Tensor, other: Tensor) -> bool:
    """Do `torch.equal`. quanto's own is False for a subclass, and for one weight in two layouts."""
    if why_unreadable(input) or why_unreadable(other):
        return torch.equal(values_of(input), values_of(other))
    return weight_of(input).equals(weight_of(other))


def whole_weights() -> AbstractContextManager[None]:
    """Have `state_dict()` hold each of qrepack's weights under its own key instead of as parts, in this thread.

    Nothing is repacked then. It is for callers that look a weight up by its key, or want only the keys.
    """
    return set_to(_keeps_weights_whole, True)


def _alias(tensor: Repackable, is_inference: bool | None = None) -> Tensor:
    with without_torch_function(), inference(tensor.is_inference() if is_inference is None else is_inference):
        return _over(tensor._cell, tensor.shape, tensor.stride(), tensor.dtype, tensor.device)


def _get_data(tensor: Repackable) -> Tensor:
    return _alias(tensor, is_inference=False)


def _set_data(tensor: Repackable, value: object) -> None:
    """Take the value's dtype and device, as in torch. The tensor's earlier aliases keep what they had."""
    if not isinstance(value, Tensor):
        raise TypeError(f"A weight's data must be a tensor, not a {type(value).__name__}.")
    check_shape(old := weight_of(tensor), value.shape)
    with inference(False), torch.no_grad():
        adopt(value)
        if not cell_of(value):
            values = values_of(value).detach()
            dtype = values.dtype if values.dtype in SCALE_DTYPES else old.dtype
            value = tensor_for(tensor._cell.quantized(values, dtype))
        if cell_of(value) is tensor._cell:
            tensor.__class__ = _class_for(old.packing)
        else:
            rebind_weight(tensor, tensor_for(in_place_of(old, weight_of(value))) if is_offloaded(tensor) else value)


def _get_grad(tensor: Repackable) -> Tensor | None:
    """Note that the gradient was read, which is all that shows of an optimizer that is written by hand."""
    with without_torch_function():
        gradient: Tensor | None = tensor.grad
    tensor._cell.has_gradient = gradient is not None
    return gradient


def _set_grad(tensor: Repackable, gradient: Tensor | None) -> None:
    with without_torch_function():
        tensor.grad = gradient
    tensor._cell.has_gradient = gradient is not None


def refuse_as_data(tensor: Tensor, value: Tensor) -> None:
    """Refuse `dense.data = value` for a value that has no memory of its own, since the next use would crash."""
    if type(tensor) in (Tensor, nn.Parameter) and isinstance(
        value, Repackable | Transposed | TracedView | RemoteTensor
    ):
        raise LayoutError(
            "A dense tensor cannot take a quantized or offloaded one as its `data`. Assign its `dequantize()` or its "
            "`clone()`, or give the module the whole weight."
        )


def _copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> object:
    """Copy one quantized weight into another without rounding it again."""
    return NotImplemented if not cell_of(target) or why_unreadable(source) else copy_weight(target, weight_of(source))


def copy_weight(target: QTensor, weight: Weight) -> object:
    target._cell.write_weight(weight)
    target.__class__ = _class_for(weight_of(target).packing)
    return target


def replace_weight(target: QTensor, weight: Weight) -> None:
    """Give a tensor and its aliases another weight of their shape, dtype and device. Its qtype may differ."""
    target._cell.store(weight)
    target.__class__ = _class_for(weight_of(target).packing)


def _as_strided(tensor: Repackable, size: list[int], stride: list[int], offset: int | None = None) -> object:
    """Keep a weight quantized under an `as_strided` that changes nothing. FSDP2 calls one on a gathered weight."""
    is_whole = (tuple(size), tuple(stride)) == (tensor.shape, tensor.stride()) and not offset
    return _alias(tensor) if is_whole else NotImplemented


_OWN_METHODS = (
    "tolist data_ptr share_memory_ is_shared apply_ map_ map2_ __dlpack__ __repr__ __deepcopy__ __reduce_ex__"
)
FUNCTIONS: dict[object, Callable[..., object]] = {
    torch.equal: same_weight,
    Tensor.data.__get__: _get_data,  # type: ignore[attr-defined]
    Tensor.data.__set__: _set_data,  # type: ignore[attr-defined]
    Tensor.grad.__get__: _get_grad,  # type: ignore[union-attr]
    Tensor.grad.__set__: _set_grad,  # type: ignore[union-attr]
    **{getattr(Tensor, name): getattr(Repackable, name) for name in _OWN_METHODS.split()},
}
# A handler that returns NotImplemented leaves the operator to `run_on_values`.
OPERATORS: dict[object, Callable[..., object]] = {
    aten.detach.default: _alias,
    aten.alias.default: _alias,
    aten.copy_.default: _copy,
    aten.t.default: transpose,
    aten.as_strided.default: _as_strided,
    aten.embedding.default: embedding,
    **{op: partial(convolution, op) for op in (aten.convolution.default, aten.convolution_backward.default)},
}


def unpickle(plain: Tensor, optimize: bool, requires_grad: bool, is_parameter: bool) -> Tensor:
    """Rebuild a pickled weight. Users' pickles depend on this function's name and arguments."""
    tensor = moved(plain, plain.device) if optimize else wrap(weight_of(plain))
    return as_parameter(tensor, requires_grad) if is_parameter else tensor.requires_grad_(requires_grad)


def _send_to_process(tensor: Repackable) -> tuple[Callable[..., Tensor], tuple[object, ...]]:
    """Pickle the weight in its own layout, so that torch shares its memory with the other process."""
    return receive_weight, (weight_of(tensor), tensor.requires_grad, isinstance(tensor, nn.Parameter))


def receive_weight(weight: Weight, requires_grad: bool, is_parameter: bool) -> Tensor:
    return unpickle(wrap(weight), False, requires_grad, is_parameter)


unpickle.__module__ = receive_weight.__module__ = "qrepack.pickles"
for _cls in Repackable.__subclasses__():
    ForkingPickler.register(_cls, _send_to_process)
