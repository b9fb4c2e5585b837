"""Random weights, and exact comparisons."""

import math
from typing import NamedTuple

import torch
from optimum import quanto

from qrepack import PackedWeight


class Sample(NamedTuple):
    codes: torch.Tensor
    scale: torch.Tensor
    shift: torch.Tensor
    stock: torch.Tensor

    @property
    def weight(self):
        return PackedWeight.from_quanto(self.stock)


def from_parts(codes, scale, shift, group_size, qtype=quanto.qint4):
    grouped = codes if group_size is None else codes.view(-1, group_size)
    stock = quanto.WeightQBitsTensor(qtype, 0, group_size, codes.shape, codes.stride(), grouped, scale, shift)
    return Sample(codes, scale, shift, stock)


def sample(shape=(64, 256), group_size=128, dtype=torch.bfloat16, *, bits=4, zero_points=False, seed=0):
    """The shifts are far from 8 * scale, where TinyGemm's mid loses their bits."""
    generator = torch.Generator().manual_seed(seed)
    codes = torch.randint(2**bits, shape, dtype=torch.uint8, generator=generator)
    side = (shape[0], *[1] * (len(shape) - 1)) if group_size is None else (math.prod(shape) // group_size, 1)
    scale = (torch.rand(side, generator=generator) / 10 + 0.01).to(dtype)
    if zero_points:
        shift = torch.randint(2**bits, side, dtype=torch.uint8, generator=generator)
    else:
        shift = (scale * torch.randn(side, generator=generator) / 4).to(dtype)
    return from_parts(codes, scale, shift, group_size, quanto.qtypes[f"qint{bits}"])


def assert_same_bits(actual, expected, name="tensor"):
    """The sign of zero counts, and NaN payloads do not."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), name
    actual, expected = actual.detach().cpu(), expected.detach().cpu()
    if actual.is_floating_point() and actual.element_size() > 1:
        assert torch.equal(actual.isnan(), expected.isnan()), name
        actual, expected = (torch.where(tensor.isnan(), 0, tensor) for tensor in (actual, expected))
    assert torch.equal(*(tensor.flatten().clone().view(torch.uint8) for tensor in (actual, expected))), name


def assert_same_state(actual, expected):
    assert sorted(actual) == sorted(expected)
    for key, tensor in expected.items():
        if tensor is not None:
            assert_same_bits(actual[key], tensor, key)


def assert_is_sample(weight, source):
    plain = weight.repack("plain")
    assert_same_bits(plain.data, source.stock._data._data, "codes")
    assert_same_bits(plain.scale, source.scale, "scale")
    assert_same_bits(plain.shift, source.shift, "shift")
