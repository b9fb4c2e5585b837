"""The kernels against the slow reference, on every instruction set."""

import hashlib

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from qrepack import PackedWeight
from tests.support import reference
from tests.support.weights import (
    FOUR_BIT_FORMATS,
    assert_every_target_packs_sample,
    assert_marlin8_round_trip,
    assert_packs_sample,
    assert_same_bits,
    byte_sample,
    format_name,
    from_parts,
    sample,
)

VARIANTS = list(reference.TINYGEMM_CPU_VARIANTS)
HALF_TYPES = [torch.bfloat16, torch.float16]


HASHES = (torch.arange(192 * 384) * 2654435761 % 2**32).view(192, 384)


def digest_of(tensor):
    return hashlib.sha256(tensor.numpy().tobytes()).hexdigest()[:16]


@pytest.mark.parametrize(
    ("layout", "options", "digest"),
    [
        ("plain", {}, "3d674e7c46c12688"),
        ("tinygemm_cpu", {"variant": "avx512"}, "6c30ee4c86be7162"),
        ("tinygemm_cpu", {"variant": "avx2"}, "1bafcff53379afa2"),
        ("tinygemm_cpu", {"variant": "default"}, "efd122809966eb22"),
        ("tinygemm_cpu", {"variant": "neon"}, "8af087fef36a0412"),
        ("tinygemm_cpu", {"variant": "sve256"}, "efd122809966eb22"),
        ("tinygemm_cuda", {}, "21f053ab758209ee"),
        ("tinygemm_cuda", {"inner_k_tiles": 8}, "111e1cd6d57e2743"),
        ("awq", {}, "fb5e4ef23f10a0bc"),
        ("marlin", {}, "024aa525515dcf54"),
    ],
)
def test_digests(isa, layout, options, digest):
    side = torch.ones(192 * 3, 1, dtype=torch.bfloat16)
    weight = from_parts((HASHES >> 28).byte(), side, side, 128).weight.repack("tinygemm_cpu", variant="avx512_msvc")
    assert digest_of(weight.repack(layout, **options).data) == digest


def test_the_marlin8_digest(isa):
    stock = byte_sample("qfloat8_e4m3fn", HASHES.shape)
    stock._data.view(torch.uint8).copy_(HASHES >> 24)
    assert digest_of(PackedWeight.from_quanto(stock).repack("marlin8").data) == "83a9f38ee7c8e972"


@pytest.mark.parametrize("format", FOUR_BIT_FORMATS, ids=format_name)
@pytest.mark.parametrize("dtype", HALF_TYPES)
@pytest.mark.parametrize("zero_points", [False, True])
@pytest.mark.parametrize(("shape", "group_size"), [((192, 384), 128), ((128, 128), None)])
def test_every_pair(isa, format, dtype, zero_points, shape, group_size):
    source = sample(shape, group_size, dtype, zero_points=zero_points)
    assert_every_target_packs_sample(source.weight.repack(format[0], **format[1]), source)


@given(
    blocks=st.integers(1, 40),
    spans=st.integers(1, 5),
    format=st.sampled_from([("tinygemm_cuda", 8, 32), ("awq", 4, 64), ("marlin", 64, 16)]),
)
def test_the_smallest_multiples(isa, blocks, spans, format):
    layout, rows, columns = format
    source = sample((rows * blocks, columns * spans), columns)
    assert_packs_sample(source.weight.repack(layout), source)


@pytest.mark.parametrize("qtype", ["qint8", "qfloat8_e4m3fn"])
@pytest.mark.parametrize("dtype", HALF_TYPES)
@pytest.mark.parametrize("shape", [(64, 16), (192, 400), (256, 256)], ids=str)
def test_marlin8(isa, qtype, dtype, shape):
    assert_marlin8_round_trip(byte_sample(qtype, shape, dtype), "cpu")


@pytest.mark.parametrize("qtype", ["qint8", "qfloat8_e4m3fn", "qfloat8_e4m3fnuz", "qfloat8_e5m2"])
@pytest.mark.parametrize("dtype", [*HALF_TYPES, torch.float32])
def test_plain_dequantize_of_every_byte(isa, qtype, dtype):
    stock = byte_sample(qtype, (37, 259), dtype)
    stock._data.view(torch.uint8)[:, :256] = torch.arange(256)
    assert_same_bits(PackedWeight.from_quanto(stock).dequantize(), stock.dequantize())


@given(
    blocks=st.integers(1, 20),
    groups=st.integers(1, 5),
    group_size=st.sampled_from([2, 32, 64, 96, 128, 256]),
    chain=st.lists(st.sampled_from(VARIANTS), min_size=1, max_size=3),
    dtype=st.sampled_from(HALF_TYPES),
    zero_points=st.booleans(),
)
def test_chains_of_variants(isa, blocks, groups, group_size, chain, dtype, zero_points):
    source = sample((16 * blocks, groups * group_size), group_size, dtype, zero_points=zero_points)
    weight = source.weight
    for variant in chain:
        weight = weight.repack("tinygemm_cpu", variant=variant)
        assert weight.variant == variant
        assert_packs_sample(weight, source)


@given(
    rows=st.integers(1, 150),
    groups=st.integers(1, 5),
    width=st.sampled_from([1, 10, 32, 33, 96, 128, 300]),
    grouped=st.booleans(),
    bits=st.sampled_from([2, 4]),
    dtype=st.sampled_from([*HALF_TYPES, torch.float32, torch.float64]),
    zero_points=st.booleans(),
)
def test_plain_dequantize(isa, rows, groups, width, grouped, bits, dtype, zero_points):
    group_size = width if grouped else None
    source = sample((rows, groups * width), group_size, dtype, bits=bits, zero_points=zero_points)
    assert_same_bits(source.weight.data, reference.pack_plain(source.codes, bits, group_size))
    assert_same_bits(source.weight.dequantize(), source.stock.dequantize())


@pytest.mark.parametrize("dtype", HALF_TYPES)
@pytest.mark.parametrize("zero_points", [False, True])
def test_every_scale_bit_pattern(isa, dtype, zero_points):
    """Subnormals, signed zeros, overflows, infinities and NaNs."""
    scale = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).view(-1, 1)
    shift = torch.randint(256, scale.shape, dtype=torch.uint8) if zero_points else scale[torch.randperm(2**16)]
    if not zero_points:
        shift[::2] = scale.roll(1500 if dtype == torch.float16 else 200)[::2]  # Close enough for the sum to round.
    codes = (torch.arange(2**16 * 32) % 16).to(torch.uint8).view(256, -1)
    source = from_parts(codes, scale, shift, 32)
    assert_same_bits(source.weight.dequantize(), source.stock.dequantize())
    assert_packs_sample(source.weight.repack("awq").repack("tinygemm_cpu"), source)


@pytest.mark.parametrize("rows", [1040, 1072, 1088])
def test_outputs_large_enough_to_be_streamed(isa, rows):
    source = sample((rows, 4096))
    for layout, options in FOUR_BIT_FORMATS:
        if layout != "marlin" or rows % 64 == 0:
            packed = source.weight.repack(layout, **options)
            assert_same_bits(packed.data, reference.pack(source.codes, layout, **options, group_size=128))
            assert_same_bits(packed.repack("plain").data, source.weight.data)
    assert_marlin8_round_trip(byte_sample("qint8", (rows // 128 * 64, 4160)), "cpu")


@pytest.mark.parametrize("threads", [1, 3, 16])
def test_the_number_of_threads_changes_nothing(isa, threads):
    source, before = sample((1040, 4224)), torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        assert_packs_sample(source.weight.repack("tinygemm_cpu"), source)
    finally:
        torch.set_num_threads(before)
