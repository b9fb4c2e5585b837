"""Quantized embeddings, which quanto lacks and mmgp's files have.

They are not registered with quanto, whose `quantize` would then start to quantize every embedding.
"""

import copyreg
from abc import ABCMeta
from functools import cache
from typing import Any

from optimum.quanto.nn import QModuleMixin
from torch import Tensor, nn
from torch.nn import functional


class QEmbedding(QModuleMixin, nn.Embedding):
    """An embedding with a quantized weight. Users' pickles name this class."""

    @property
    def bias(self) -> Tensor | None:
        """quanto expects this of every quantized module, and only a subclass may have one."""
        return self._parameters.get("bias", self._buffers.get("bias"))

    def forward(self, input: Tensor) -> Tensor:
        options = self.padding_idx, self.max_norm, self.norm_type, self.scale_grad_by_freq, self.sparse
        weight: Any = self.weight if self.weight_qtype is None else self.qweight
        return functional.embedding(input, weight, *options)


class _Derived(ABCMeta):
    """The type of the classes that are made on demand. They have no importable name, so pickle makes them again."""


@cache
def quantized_embedding_class(cls: type) -> Any:
    """Return the quantized counterpart of a class of embeddings. Users' pickles name this function.

    A subclass comes first in it, and so keeps its own code, such as the scaling of Gemma's embedding.
    """
    return QEmbedding if cls is nn.Embedding else _Derived(f"Q{cls.__name__}", (cls, QEmbedding), {})


def _reduce_class(cls: Any) -> tuple[Any, ...]:
    return quantized_embedding_class, cls.__bases__[:1]


copyreg.pickle(_Derived, _reduce_class)
