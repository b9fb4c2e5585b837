"""Lets a visitor answer each product of a model's layers with their weights.

A hook on a layer could neither replace the weight that a quantized or offloaded layer uses, nor tell the product from
what a subclass does to it afterwards. So hooks only say which layer is running, and a torch function mode catches the
product inside it.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from .layers import Matrix

_CONVOLUTIONS = (functional.conv1d, functional.conv2d, functional.conv3d)
_MATMULS = (torch.matmul, Tensor.matmul, Tensor.__matmul__)
_GROUPS_POSITION = 3  # A convolution's arguments after its bias are the stride, the padding, the dilation and this.


class Call(NamedTuple):
    """One product of a layer."""

    matrix: Matrix
    input: Tensor
    weight: Tensor
    bias: Tensor | None
    operation: Callable[[Tensor, Tensor, Tensor | None], Tensor]  # It takes an input, a weight and a bias.
    is_lookup: bool = False
    convolution_groups: int | None = None


Visitor = Callable[[Call], Tensor]


class _Taps(TorchFunctionMode):
    def __init__(self, matrices: Iterable[Matrix], visit: Visitor) -> None:
        super().__init__()
        self.matrix_of = {layer: matrix for matrix in matrices for layer in matrix.layers.values()}
        self.bypassed: set[Matrix] = set()
        self._tables = {id(layer.weight): m for layer, m in self.matrix_of.items() if isinstance(layer, nn.Embedding)}
        self._visit = visit
        self._running: list[Matrix] = []

    def enter(self, layer: nn.Module, _: object) -> None:
        self._running.append(self.matrix_of[layer])

    def leave(self, *_: object) -> None:
        del self._running[-1:]

    def __torch_function__(self, func: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        call = _call_of(self._running[-1], func, args, kwargs) if self._running else None
        if call is not None:
            return self._visit(call)
        result = func(*args, **kwargs)
        if not self._running and isinstance(result, Tensor):
            self.bypassed.update(self._tables[id(argument)] for argument in args if id(argument) in self._tables)
        return result


@contextmanager
def tapped(matrices: Iterable[Matrix], visit: Visitor) -> Iterator[set[Matrix]]:
    """The set gets the embeddings whose weight is also used outside their layers, where no visitor sees it."""
    taps = _Taps(matrices, visit)
    with ExitStack() as stack:
        for layer in taps.matrix_of:
            stack.enter_context(layer.register_forward_pre_hook(taps.enter))
            stack.enter_context(layer.register_forward_hook(taps.leave, prepend=True, always_call=True))
        with taps:
            yield taps.bypassed


def _call_of(matrix: Matrix, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Call | None:
    """Describe a function's call, if it multiplies by a weight of the matrix's shape."""
    if len(args) < 2:
        return None
    if func is torch.addmm and len(args) == 3 and not kwargs and args[2].shape == matrix.shape[::-1]:
        return Call(matrix, args[1], args[2].T, args[0], functional.linear)
    if func in _MATMULS and args[1].shape == matrix.shape[::-1] and len(matrix.shape) == 2:
        return Call(matrix, args[0], args[1].T, None, functional.linear)
    is_product = func is functional.linear or func is functional.embedding or func in _CONVOLUTIONS
    if not is_product or args[1].shape != matrix.shape:
        return None
    input, weight, *rest = args
    if func is functional.embedding:
        return Call(matrix, input, weight, None, lambda ids, table, _: func(ids, table, *rest, **kwargs), True)
    options = dict(kwargs)
    bias = rest.pop(0) if rest else options.pop("bias", None)
    if func is functional.linear:
        return Call(matrix, input, weight, bias, func)
    groups = rest[_GROUPS_POSITION] if len(rest) > _GROUPS_POSITION else options.get("groups", 1)
    return Call(matrix, input, weight, bias, lambda *own: func(*own, *rest, **options), convolution_groups=groups)
