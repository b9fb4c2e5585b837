"""The quantized classes that quanto lacks: for subclasses of torch's layers, embeddings, Conv1d and Conv3d.

None is registered with quanto, whose `quantize` would then start to use it.
"""

import copyreg
from abc import ABCMeta
from functools import cache
from typing import Any

from optimum.quanto.nn import QModuleMixin
from torch import Tensor, nn
from torch.nn import functional


class _Derived(ABCMeta):
    """The type of the classes that are made on demand. They have no importable name, so pickle makes them again."""


@cache
def quantized_class(cls: type, counterpart: type) -> Any:
    """Return a class that is both `cls` and `counterpart`, the quantized form of a base of it.

    `cls` comes first in it, and so keeps its own code, such as the scaling of Gemma's embedding. quanto drops that.
    """
    if issubclass(counterpart, cls):
        return counterpart
    return _Derived(f"Q{cls.__name__}", (cls, counterpart), {"__module__": __name__})


def adds_forward(cls: type) -> bool:
    """Tell whether a quantized class has a `forward` that quanto's own class for the layer would lose."""
    return isinstance(cls, _Derived) and any(
        getattr(cls, name, None) is not getattr(cls.__bases__[1], name, None) for name in ("forward", "_conv_forward")
    )


def _reduce_class(cls: Any) -> tuple[Any, ...]:
    return quantized_class, cls.__bases__


copyreg.pickle(_Derived, _reduce_class)


class QEmbedding(QModuleMixin, nn.Embedding):
    """An embedding with a quantized weight. Users' pickles name this class."""

    @property
    def bias(self) -> Tensor | None:
        """quanto expects this of every quantized module, and only a subclass may have one."""
        return self._parameters.get("bias", self._buffers.get("bias"))

    @bias.setter
    def bias(self, value: None) -> None:
        """Take the None that PEFT copies back when it unloads an adapter. torch registers any tensor by itself."""

    def forward(self, input: Tensor) -> Tensor:
        options = self.padding_idx, self.max_norm, self.norm_type, self.scale_grad_by_freq, self.sparse
        weight: Any = self.weight if self.weight_qtype is None else self.qweight
        return functional.embedding(input, weight, *options)


def _convolve(module: QModuleMixin, input: Tensor) -> Tensor:
    weight = module.weight if module.weight_qtype is None else module.qweight
    output: Tensor = module._conv_forward(input, weight, module.bias)
    return output


class QConv1d(QModuleMixin, nn.Conv1d):
    """A Conv1d with a quantized weight. Users' pickles name this class."""

    def forward(self, input: Tensor) -> Tensor:
        return _convolve(self, input)


class QConv3d(QModuleMixin, nn.Conv3d):
    """A Conv3d with a quantized weight. Users' pickles name this class."""

    def forward(self, input: Tensor) -> Tensor:
        return _convolve(self, input)


# These layers are quantized only where a pattern or a map names them.
ON_REQUEST: dict[type[nn.Module], QModuleMixin] = {nn.Embedding: QEmbedding, nn.Conv1d: QConv1d, nn.Conv3d: QConv3d}

for _pickled in (quantized_class, *ON_REQUEST.values()):
    _pickled.__module__ = "qrepack.pickles"
