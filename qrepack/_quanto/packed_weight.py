from typing import Any

from torch import Tensor
from typing_extensions import Self

from .._core.weight import Weight
from .fields import read
from .tensors import inference, wrap


class PackedWeight(Weight):
    """One quantized weight, in any layout, on any device. Immutable: every method returns a weight.

    `data`, `scale` and `shift` are its tensors, as docs/layouts.md gives them. Get one with `from_quanto`.
    """

    @classmethod
    def from_quanto(cls, qtensor: Tensor) -> Self:
        """The weight inside one of quanto's tensors. Nothing is copied."""
        return read(qtensor, cls)

    def to_quanto(self) -> Any:
        """A quanto tensor that runs this weight. Only another CPU's variant of tinygemm_cpu is copied."""
        with inference(False):
            return wrap(self)
