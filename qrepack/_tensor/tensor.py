"""The weights that qrepack builds: thin subclasses of quanto's, which route torch's calls through two tables."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeVar

import torch
from optimum.quanto import QTensor, WeightQBitsTensor, WeightQBytesTensor
from optimum.quanto.tensor.weights.awq import AWQWeightQBitsTensor
from optimum.quanto.tensor.weights.marlin import MarlinF8QBytesTensor, MarlinInt4WeightQBitsTensor
from optimum.quanto.tensor.weights.tinygemm import TinyGemmWeightQBitsTensor
from torch import Tensor, nn
from torch._subclasses.fake_tensor import is_fake

from .._core.choice import why_not_run
from .._core.devices import CPU, describe
from .._core.formats import Format
from .._core.streamed import Streamed
from .._core.weight import Weight
from .._errors import LayoutError
from .cell import (
    INNER_TENSORS,
    LABELS,
    Fields,
    assemble,
    build_stock_plain,
    fields_of,
    flattened,
    format_of,
    names_in,
    read,
    unflattened,
    why_unreadable,
)
from .equality import same_weight

_Handler = TypeVar("_Handler", bound=Callable[..., Any])
# Each handler takes the function or operator first. One that returns NotImplemented leaves the call to torch.
FUNCTIONS: dict[Any, Callable[..., Any]] = {torch.equal: lambda _, *args, **kwargs: same_weight(*args, **kwargs)}
OPERATORS: dict[Any, Callable[..., Any]] = {}
WRITE = "any other operator that writes to an argument"
OTHER = "any other"
SAVE = "a call of save_to_state_dict"
REBUILD = "a call of the class"


def handles(table: dict[Any, Callable[..., Any]], *keys: Any) -> Callable[[_Handler], _Handler]:
    def register(handler: _Handler) -> _Handler:
        table.update(dict.fromkeys(keys, handler))
        return handler

    return register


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


def is_traced(tensor: Tensor) -> bool:
    """Whether torch.compile or torch.export is looking at it."""
    return torch.compiler.is_dynamo_compiling() or torch._guards.TracingContext.try_get() is not None or is_fake(tensor)


def class_for(format: Format | None) -> Any:
    assert format is not None
    if format is format.plain:
        return PlainQBytesTensor if format.bits == 8 else PlainQBitsTensor
    return _CLASSES[format.layout]


def build(weight: Weight, workspace: Tensor | None = None) -> Any:
    """`wrap`, for a weight that is known to run."""
    cls, fields = class_for(weight.format), fields_of(weight, workspace)
    return assemble(cls, weight.shape, weight.stride, weight.dtype, weight.device, _fields=fields)


def wrap(weight: Weight) -> Any:
    """The quanto tensor that runs this weight."""
    format = weight.format
    if format is not format.plain and (reason := why_not_run(format, weight.traits(), describe(weight.device))):
        raise LayoutError(
            f"quanto cannot run the {weight.layout} layout on {weight.device}: {reason}. "
            f"Call `.to({str(weight.device)!r})` first, which picks a layout that runs there."
        )
    # Another CPU's variant would be misread.
    return build(weight.repack(weight.layout) if weight.format.variant else weight)


def as_parameter(tensor: Any, requires_grad: bool) -> Any:
    """`nn.Parameter` for a tensor that nobody else holds.

    That would detach a weight, and the first operator on any tensor subclass makes torch import 500 modules.
    """
    if not isinstance(tensor, Repackable):
        return nn.Parameter(tensor, requires_grad)
    tensor._is_param = True
    return tensor.requires_grad_(requires_grad)


def alias(tensor: Any) -> Any:
    """See Note [Shared fields]."""
    fields = tensor._fields
    with torch._C.DisableTorchFunctionSubclass():
        cls = class_for(format_of(fields))
        return assemble(cls, tensor.shape, tensor.stride(), tensor.dtype, tensor.device, _fields=fields)


def adopt(tensor: Any) -> None:
    """Turns one of quanto's own weights into qrepack's, in place. Not while the compiler studies its class."""
    if not (isinstance(tensor, Repackable) or why_unreadable(tensor) or torch._guards.CompileContext.try_get()):
        weight = read(tensor, Weight)
        fields = fields_of(weight, vars(tensor).get("_workspace"))
        for name in (*INNER_TENSORS, *LABELS):
            vars(tensor).pop(name, None)
        tensor._fields, tensor.__class__ = fields, class_for(weight.format)


def stock_plain(tensor: Any) -> Any:
    """A tensor of exactly quanto's plain class, as state dicts and pickles want."""
    weight = read(tensor, Weight)
    if isinstance(weight.data, Streamed):
        return build_stock_plain(weight.converted(weight.format.plain, CPU))
    # Sharing only the shifts would make tied weights look half tied to whoever saves them.
    return build_stock_plain(weight.converted(weight.format.plain, weight.device, copy=weight.layout != "plain"))


def moved(tensor: Any, device: torch.device, *, non_blocking: bool = False, copy: bool = False) -> Any:
    """A readable tensor on a device, in the layout that the device wants."""
    with inference(False):
        return build(read(tensor, Weight).to(device, non_blocking=non_blocking, copy=copy))


def optimized(tensor: Any) -> Any:
    """quanto's `optimize`. Loading goes through it, so it copies: a model must not alias its checkpoint."""
    return moved(tensor, tensor.device, copy=True).requires_grad_(tensor.requires_grad)


def unpickle(plain: Any, optimize: bool, requires_grad: bool, is_parameter: bool) -> Any:
    """Users' pickles name this function: keep its module, name and arguments."""
    tensor = moved(plain, plain.device) if optimize else wrap(read(plain, Weight))
    return nn.Parameter(tensor, requires_grad) if is_parameter else tensor.requires_grad_(requires_grad)


unpickle.__module__ = "qrepack._quanto.tensors"


class Dequantize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Any) -> Tensor:
        return read(tensor, Weight).dequantize()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        return gradients[0]


class _Field:
    """One of quanto's attributes, kept in the shared fields."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, tensor: Any, cls: type | None = None) -> Any:
        if tensor is None:
            return self
        try:
            return tensor._fields[self._name]
        except KeyError:
            raise AttributeError(self._name) from None

    def __set__(self, tensor: Any, value: Any) -> None:
        tensor._fields[self._name] = value
        if self._name in ("_data", "_qtype"):
            tensor._fields.pop("_format", None)


class Repackable(QTensor):
    """What the classes below share. Each also derives from the quanto class that `_stock` names.

    A write may change the layout under an alias's class, so behaviour depends on the fields alone.
    """

    _stock: Any
    _fields: Fields
    _data, _scale, _shift, _scale_shift, _original_shift, _workspace = map(_Field, INNER_TENSORS)
    _qtype, _axis, _group_size, activation_qtype = map(_Field, LABELS)

    weight_qbits_tensor = weight_qbytes_tensor = stock_plain

    def __new__(cls, value: Tensor, requires_grad: bool = False, **_: Any) -> Any:
        """Libraries rebuild a parameter as `type(parameter)(value, requires_grad=...)`."""
        adopt(value)
        FUNCTIONS[REBUILD](value)
        return nn.Parameter(value, requires_grad)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    @property
    def _codes(self) -> Tensor:
        return read(self, Weight).data

    @_codes.setter
    def _codes(self, data: Tensor) -> None:
        self._fields.update(fields_of(replace(read(self, Weight), data=data)))

    def dequantize(self) -> Any:
        return Dequantize.apply(self)

    def numpy(self) -> Any:
        array = self.detach().dequantize().cpu().numpy()
        array.flags.writeable = False
        return array

    def save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        if FUNCTIONS[SAVE](self, destination, prefix) is NotImplemented:
            super().save_to_state_dict(destination, prefix, keep_vars)

    def optimize(self) -> Any:
        return moved(self, self.device).requires_grad_(self.requires_grad)

    def equal(self, other: Tensor) -> bool:
        return same_weight(self, other)

    def __repr__(self) -> str:
        weight = read(self, Weight)
        return f"{class_for(weight.format)._stock.__name__}{repr(weight).removeprefix(Weight.__name__)}"

    def __tensor_flatten__(self) -> tuple[list[str], str]:
        inner, description = flattened(self)
        return list(inner), description

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Any], description: str, size: Any, stride: Any) -> Any:
        return build(*unflattened([inner[name] for name in names_in(description)], description))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return call_function(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return call_operator(op, args, kwargs or {})


def call_function(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    handler = FUNCTIONS.get(func) if func is nn.functional.linear or not torch.compiler.is_dynamo_compiling() else None
    if handler is not None and (result := handler(func, *args, **kwargs)) is not NotImplemented:
        return result
    if torch.compiler.is_dynamo_compiling():
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)
    return FUNCTIONS[OTHER](func, args, kwargs)


def call_operator(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    handler = OPERATORS.get(op.overloadpacket) or (OPERATORS[WRITE] if op._schema.is_mutable else None)
    if handler is not None and (result := handler(op, *args, **kwargs)) is not NotImplemented:
        return result
    return OPERATORS[OTHER](op, args, kwargs)


class PlainQBitsTensor(Repackable, WeightQBitsTensor):
    _stock = WeightQBitsTensor


class PlainQBytesTensor(Repackable, WeightQBytesTensor):
    _stock = WeightQBytesTensor


class TinyGemmTensor(Repackable, TinyGemmWeightQBitsTensor):
    _stock = TinyGemmWeightQBitsTensor


class AWQTensor(Repackable, AWQWeightQBitsTensor):
    _stock = AWQWeightQBitsTensor


class MarlinTensor(Repackable, MarlinInt4WeightQBitsTensor):
    _stock = MarlinInt4WeightQBitsTensor


class Marlin8Tensor(Repackable, MarlinF8QBytesTensor):
    _stock = MarlinF8QBytesTensor


_CLASSES = {
    "tinygemm_cpu": TinyGemmTensor,
    "tinygemm_cuda": TinyGemmTensor,
    "awq": AWQTensor,
    "marlin": MarlinTensor,
    "marlin8": Marlin8Tensor,
}
REPACKABLE_CLASSES = (PlainQBitsTensor, PlainQBytesTensor, *dict.fromkeys(_CLASSES.values()))
