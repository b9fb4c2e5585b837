"""Checks that some tensors are the codes, the scales and the offsets of a plain weight."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Protocol

import torch
from torch import Tensor

from .packings import PLAIN
from .scheme import SCALE_DTYPES, STORED_GROUP_SIZES, Scheme
from .weight import Weight


class Part(Protocol):
    """One of a weight's tensors, or its header in a file."""

    @property
    def shape(self) -> Sequence[int]: ...

    @property
    def dtype(self) -> torch.dtype: ...


def why_not_parts_of(scheme: Scheme, shape: Sequence[int], parts: Mapping[str, Part]) -> str | None:
    """Say which part does not suit a weight of this scheme and shape, or return None.

    `parts` has the codes, the scales and any offsets, in that order, under the names that the message should use.
    """
    codes, size, scale = scheme.codes, scheme.group_size, list(parts.values())[1]
    rows, *rest = grouped = shape if size is None else (math.prod(shape) // size, size)
    scale_shapes = [(rows, *[1] * len(rest))]
    if rows == 1:  # quanto gives a lone row one scale for each column, or a single number.
        scale_shapes.append((*[1] * len(rest), grouped[-1]) if codes.has_groups else ())
    expected = [
        ([((rows * codes.bits + 7) // 8, *rest)], [codes.dtype]),
        (scale_shapes, list(SCALE_DTYPES)),
        ([tuple(scale.shape)], [scale.dtype, torch.uint8]),
    ]
    for (name, part), (shapes, dtypes) in zip(parts.items(), expected, strict=False):
        if part.shape not in shapes or part.dtype not in dtypes:
            return (
                f"{name}: expected shape {list(shapes[0])} and dtype {' or '.join(map(str, dtypes))} for a "
                f"{scheme.qtype} weight of shape {list(shape)}{f' in groups of {size}' if size else ''}, found shape "
                f"{list(part.shape)} and dtype {part.dtype}"
            )
    return None


def with_stored_groups(scheme: Scheme, shape: Sequence[int], scale: Part) -> Scheme:
    """Read a weight's groups from the number of its scales. If no size gives that number, the scheme stays as it is."""
    if not scheme.codes.has_groups or not scale.shape or not shape:
        return scheme
    rows = shape[0]
    columns = math.prod(shape[1:])
    if scale.shape[0] == rows:
        return scheme._replace(group_size=None)
    sizes = (size for size in STORED_GROUP_SIZES if columns % size == 0 and rows * columns // size == scale.shape[0])
    return scheme._replace(group_size=next(sizes, scheme.group_size))


def plain_weight(scheme: Scheme, parts: Iterable[Tensor], skeleton: Tensor) -> Weight:
    """Make a weight over parts that are known to fit. It takes the shape and the strides of `skeleton`."""
    data, scale, *shifts = parts
    shift, packing = next(iter(shifts), None), PLAIN[scheme.qtype]
    return Weight(
        data, scale, shift, skeleton.shape, scheme.group_size, packing, skeleton.stride(), scheme.activation_qtype
    )
