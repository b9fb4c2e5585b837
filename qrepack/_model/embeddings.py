"""Quantized embeddings, which quanto lacks and mmgp's files have.

They are not registered with quanto, whose `quantize` would then start to quantize every embedding.
"""

from typing import Any

from optimum.quanto.nn import QModuleMixin
from torch import Tensor, nn
from torch.nn import functional

from .subclasses import quantized_class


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


def quantized_embedding_class(cls: type) -> Any:
    """Users' pickles name this function."""
    return quantized_class(cls, QEmbedding)
