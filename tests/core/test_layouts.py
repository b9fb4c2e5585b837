"""The kernels against the slow reference, on every instruction set."""

import hashlib

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support import reference
from tests.support.weights import assert_is_sample, assert_same_bits, from_parts, sample

VARIANTS = list(reference.TINYGEMM_CPU_VARIANTS)
HALF_TYPES = [torch.bfloat16, torch.float16]


@pytest.mark.parametrize(
    ("layout", "variant", "digest"),
    [
        ("plain", None, "3d674e7c46c12688"),
        ("tinygemm_cpu", "avx512", "6c30ee4c86be7162"),
        ("tinygemm_cpu", "avx2", "1bafcff53379afa2"),
        ("tinygemm_cpu", "default", "efd122809966eb22"),
        ("tinygemm_cpu", "neon", "8af087fef36a0412"),
        ("tinygemm_cpu", "sve256", "efd122809966eb22"),
    ],
)
def test_digests(isa, layout, variant, digest):
    codes = ((torch.arange(192 * 384) * 2654435761 % 2**32) >> 28).to(torch.uint8).view(192, 384)
    side = torch.ones(192 * 3, 1, dtype=torch.bfloat16)
    weight = from_parts(codes, side, side, 128).weight.repack("tinygemm_cpu", variant="avx512_msvc")
    data = weight.repack(layout, variant=variant).data
    assert hashlib.sha256(data.numpy().tobytes()).hexdigest()[:16] == digest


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
        assert_same_bits(weight.data, reference.pack_tinygemm_cpu(source.codes, variant))
        assert_same_bits(weight.scale, reference.tinygemm_pairs(source.scale, source.shift, 16 * blocks))
        assert_same_bits(weight.dequantize(), reference.dequantize(source.codes, source.scale, source.shift))
        assert_is_sample(weight, source)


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
    packed = source.weight.repack("tinygemm_cpu")
    assert_same_bits(packed.scale, reference.tinygemm_pairs(scale, shift, 256))
    assert_same_bits(packed.dequantize(), source.stock.dequantize())
    assert_is_sample(packed, source)


@pytest.mark.parametrize("threads", [1, 3, 16])
def test_the_number_of_threads_changes_nothing(isa, threads):
    source, before = sample((1040, 4224)), torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        packed = source.weight.repack("tinygemm_cpu", variant="avx2")
        assert_same_bits(packed.data, reference.pack_tinygemm_cpu(source.codes, "avx2"))
        assert_same_bits(packed.dequantize(), reference.dequantize(source.codes, source.scale, source.shift))
        assert_is_sample(packed, source)
    finally:
        torch.set_num_threads(before)
