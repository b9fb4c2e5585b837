"""Quantizes an entry as a calibration's guide says, and corrects its layer's bias."""

from collections.abc import Iterator

from torch import Tensor

from .._runtime.devices import CPU
from .._weight.grids import fitted_weight, slab_height
from .._weight.guide import Guide, corrected_bias, guided_weight, mean_output_error, slabs_of
from .._weight.scheme import Scheme
from .._weight.weight import Weight
from .lazy import LazyTensor
from .rows import pieces

_SLABS_IN_A_READ = 8


class GuidedWeight:
    """Makes one weight. Its rounding errors decide the bias, so whichever of the two is read first does the work."""

    def __init__(self, name: str, floats: LazyTensor, scheme: Scheme, guide: Guide) -> None:
        self._name = name
        self._floats = floats
        self._scheme = scheme
        self._guide = guide
        self._loss: Tensor | None = None

    def of_values(self, values: Tensor) -> Weight:
        weight = guided_weight(values, self._scheme, self._guide, self._name)
        if self._guide.input_means is not None:
            self._loss = mean_output_error(values, weight.dequantize(), self._guide.input_means)
        return weight

    def read(self) -> Weight:
        """Where it can, this holds only a few rows of the floats."""
        importance = self._guide.importance
        if importance is None or self._guide.input_means is not None:
            return self.of_values(self._floats.read())
        return fitted_weight(self._slabs(), self._floats.outline(), self._scheme, importance, self._name)

    def corrected(self, bias: LazyTensor) -> LazyTensor:
        def correct(values: Tensor) -> Tensor:
            if self._loss is None:
                self.read()
            assert self._loss is not None
            return corrected_bias(values, self._loss)

        return bias.then(correct)

    def _slabs(self) -> Iterator[Tensor]:
        floats = self._floats
        stored = floats.uncast or floats
        if stored.place is None:
            yield from slabs_of(floats.read())
            return
        rows = floats.shape[0]
        height = _SLABS_IN_A_READ * slab_height(floats.shape, CPU)
        for piece in pieces(stored, [(start, min(start + height, rows)) for start in range(0, rows, height)]):
            yield from slabs_of(piece.values(floats.dtype).read())
