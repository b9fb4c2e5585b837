"""What calibration has learned of a layer's inputs, and how that changes the layer's quantized weight and its bias."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from .grids import can_be_fitted, fitted_weight, slab_height
from .quantizing import quantized
from .scheme import Scheme
from .weight import Weight


@dataclass(frozen=True, eq=False)
class Guide:
    """It depends on no scheme and no dtype, so one guide also serves an export with zero-points."""

    importance: Tensor | None = None  # This has a number for each column. See Note [Fitting a grid].
    # With these, the mean error of each output is moved into the bias. There is a row for each group of a convolution.
    input_means: Tensor | None = None

    def fits(self, scheme: Scheme, shape: tuple[int, ...]) -> bool:
        return self.importance is not None and can_be_fitted(scheme, shape)


def slabs_of(values: Tensor) -> Iterator[Tensor]:
    return iter(torch.split(values, slab_height(values.shape, values.device)))


def guided_weight(
    values: Tensor, scheme: Scheme, guide: Guide | None, name: str, *, is_symmetric: bool = False
) -> Weight:
    """Quantize values to a plain weight, on fitted grids if the guide has their importance."""
    importance = None if guide is None else guide.importance
    if (importance is not None or is_symmetric) and can_be_fitted(scheme, values.shape):
        return fitted_weight(slabs_of(values), values, scheme, importance, name, is_symmetric=is_symmetric)
    return quantized(values, scheme.qtype, scheme.group_size, scheme.has_zero_points, scheme.activation_qtype, name)


def mean_output_error(values: Tensor, rounded: Tensor, input_means: Tensor) -> Tensor:
    """Return what each output loses on average, when `rounded` replaces a layer's weight."""
    means = input_means.to(values.device, torch.float32)
    losses = []
    for group, rounded_group, mean in zip(values.chunk(len(means)), rounded.chunk(len(means)), means, strict=True):
        for rows, rounded_rows in zip(slabs_of(group), slabs_of(rounded_group), strict=True):
            losses.append((rows.float() - rounded_rows).flatten(1).mul_(mean).sum(1))
    return torch.cat(losses)


def corrected_bias(bias: Tensor, loss: Tensor) -> Tensor:
    return (bias.float() + loss.to(bias.device)).to(bias.dtype)
