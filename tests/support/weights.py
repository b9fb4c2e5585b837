"""Random weights, and exact comparisons."""

import math
from typing import NamedTuple

import torch
from optimum import quanto

from qrepack import PackedWeight

from . import reference

# Each is a layout and the keywords of `repack`.
FOUR_BIT_FORMATS = [
    ("plain", {}),
    *(("tinygemm_cpu", {"variant": variant}) for variant in ("avx512", "avx2", "neon")),
    *(("tinygemm_cuda", {"inner_k_tiles": tiles}) for tiles in (2, 4, 8)),
    ("awq", {}),
    ("marlin", {}),
]


def format_name(format):
    return "-".join(map(str, [format[0], *format[1].values()]))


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


def byte_sample(qtype, shape=(128, 256), dtype=torch.bfloat16):
    """A stock 8-bit weight over every byte that is not a NaN."""
    qtype = quanto.qtypes[qtype]
    codes = torch.randint(256, shape, dtype=torch.uint8)
    codes[codes.view(qtype.dtype).float().isnan()] = 0
    scale = (torch.rand(shape[0], 1) / 1000 + 0.001).to(dtype)
    return quanto.WeightQBytesTensor(qtype, 0, shape, codes.stride(), codes.view(qtype.dtype), scale, None)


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


def assert_packs_sample(weight, source):
    """The weight's tensors are the reference's, and it gives back its source exactly."""
    expected = reference.pack(source.codes, weight.layout, weight.variant, weight.inner_k_tiles, weight.group_size)
    assert_same_bits(weight.data, expected, "codes")
    scale, shift = reference.scales(source.scale, source.shift, len(source.codes), weight.layout)
    assert_same_bits(weight.scale, scale, "scale")
    assert (weight.shift is None) == (shift is None)
    if shift is not None:
        assert_same_bits(weight.shift, shift, "shift")
    assert_same_bits(weight.dequantize(), reference.dequantize(source.codes, source.scale, source.shift), "values")
    assert_is_sample(weight, source)


def assert_every_target_packs_sample(weight, source):
    for layout, options in FOUR_BIT_FORMATS:
        assert_packs_sample(weight.repack(layout, **options), source)


def assert_marlin8_round_trip(stock, device):
    packed = PackedWeight.from_quanto(stock).to(device, "plain").repack("marlin8")
    codes = stock._data.view(torch.uint8) ^ (0x80 if stock.qtype == quanto.qint8 else 0)
    assert_same_bits(packed.data, reference.pack(codes, "marlin8"))
    assert_same_bits(packed.scale, reference.by_group(stock._scale, len(codes), "marlin8"))
    plain = packed.repack("plain")
    assert_same_bits(plain.data, stock._data)
    assert_same_bits(plain.scale, stock._scale)
    for weight in (packed, plain):
        assert_same_bits(weight.dequantize(), stock.dequantize())
