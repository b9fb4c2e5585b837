"""Takes rows out of a weight and stacks them again, without dequantizing any."""

from dataclasses import replace

import torch
from torch import Tensor

from .packings import Packing
from .torch_quantize import packed
from .weight import Weight


def has_own_scales_per_row(weight: Weight) -> bool:
    """Tell whether the rows can be taken apart. quanto gives a weight of one row a scale per column, or just one."""
    return weight.shape[0] > 1


def rows_of(weight: Weight, indices: Tensor) -> Weight:
    """Return a plain weight of the rows that a vector of indices names, in its order."""
    packing = weight.packing
    if packing is not packing.plain:
        height = _block_height(packing)
        blocks, positions = indices.div(height, rounding_mode="floor").unique(return_inverse=True)
        return rows_of(_blocks_of(weight, blocks).repack("plain"), positions * height + indices % height)
    groups = _spans(indices, weight.groups())
    sides = [side.index_select(0, groups) for side in weight.tensors()[1:]]
    if packing.is_unpacked:  # Not every torch can index float8.
        data = weight.data.view(torch.uint8).index_select(0, indices).view(weight.data.dtype)
    else:
        height = len(weight.data)
        offsets = (groups // height * packing.bits).to(torch.uint8).view(-1, *[1] * (weight.data.ndim - 1))
        data = packed((weight.data.index_select(0, groups % height) >> offsets) & (2**packing.bits - 1), packing.bits)
    return with_height(weight, len(indices)).with_tensors([data, *sides])


def stacked(piece: Weight, tensors: list[Tensor], count: int) -> Weight:
    """Stack `count` plain weights shaped like `piece`. Each of the `tensors` joins one part of all of them."""
    (data, *sides), bits = tensors, piece.packing.bits
    # A byte pairs codes from rows that lie far apart in its piece, so the codes have to be unpacked and packed again.
    if piece.packing.codes.is_packed:
        pieces = data.unflatten(0, (count, -1))
        codes = torch.cat([(pieces >> offset) & (2**bits - 1) for offset in range(0, 8, bits)], dim=1)
        data = packed(codes[:, : len(sides[0]) // count].flatten(0, 1), bits)
    return with_height(piece, count * piece.shape[0]).with_tensors([data, *sides])


def with_height(weight: Weight, height: int) -> Weight:
    """Change the number of rows that a weight claims. Its tensors must be replaced next."""
    shape = torch.Size([height, *weight.shape[1:]])
    return replace(weight, shape=shape, stride=torch.empty(shape, device="meta").stride())


def _spans(starts: Tensor, length: int) -> Tensor:
    """List the indices that some spans of `length` elements cover. `starts` has the spans' numbers."""
    return starts if length == 1 else (starts[:, None] * length + torch.arange(length, device=starts.device)).flatten()


def _block_height(packing: Packing) -> int:
    """Return the number of consecutive rows whose codes a packing mixes."""
    return packing.block_rows or packing.multiples[0]


def _blocks_of(weight: Weight, blocks: Tensor) -> Weight:
    """Cut blocks of rows out of a packed weight. `blocks` must ascend, because only the last block may be short."""
    n, height = weight.shape[0], _block_height(weight.packing)
    if blocks[0] < 0 or blocks[-1] * height >= n:
        raise IndexError(f"An index is out of range for a weight of {n} rows.")

    def cut(tensor: Tensor, axis: int) -> Tensor:
        indices = _spans(blocks, tensor.shape[axis] * height // n)
        return tensor.index_select(axis, indices[indices < tensor.shape[axis]] if n % height else indices)

    scale, shift, original = weight.scale, weight.shift, weight.original_shift
    scale = cut(scale, 1)
    return replace(
        with_height(weight, scale.shape[1]),
        data=cut(weight.data, 1 if weight.layout in ("marlin", "marlin8") else 0),
        scale=scale,
        shift=None if shift is None else cut(shift, 1),
        original_shift=None if original is None else cut(original, 0),
    )
