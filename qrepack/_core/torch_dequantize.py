"""Dequantizes plain weights with torch's own operators, for the devices and dtypes that no native kernel covers."""

import torch
from torch import Tensor


def dequantize_bytes(data: Tensor, scale: Tensor) -> Tensor:
    return scale * (data.to(scale.dtype) if data.is_floating_point() else data)


def dequantize_bits(data: Tensor, bits: int, rows: int, scale: Tensor, shift: Tensor) -> Tensor:
    mask = (1 << bits) - 1
    codes = torch.cat([(data >> offset) & mask for offset in range(0, 8, bits)])[:rows]
    if shift.is_floating_point():
        return (scale * codes).sub_(shift)
    return scale * (codes.to(torch.int8) - shift.to(torch.int8))
