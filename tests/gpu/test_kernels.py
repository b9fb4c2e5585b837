"""The CUDA kernels. `make gpu-check` also runs the tests named `small` under compute-sanitizer."""

import pytest
import torch

from qrepack import PackedWeight
from qrepack._weight import capabilities, ops
from qrepack._weight.packings import PLAIN
from qrepack._weight.quantizing import quantized
from qrepack._weight.torch_quantize import quantize_rows
from tests.support.libraries import relative_error
from tests.support.products import TOLERANCES, exact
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

HALF_TYPES = [torch.bfloat16, torch.float16]


def test_the_first_use_check_passed(gpu):
    traits = capabilities.describe(gpu)
    assert traits.has_qrepack_kernels
    assert traits.tinygemm is not None


@pytest.mark.parametrize("format", FOUR_BIT_FORMATS, ids=format_name)
@pytest.mark.parametrize(
    ("shape", "group_size", "dtype", "zero_points"),
    [((192, 384), 128, torch.bfloat16, False), ((128, 128), None, torch.float16, True)],
)
def test_small_every_pair(gpu, format, shape, group_size, dtype, zero_points):
    source = sample(shape, group_size, dtype, zero_points=zero_points)
    assert_every_target_packs_sample(source.weight.to(gpu, "plain").repack(format[0], **format[1]), source)


@pytest.mark.parametrize(
    ("layout", "shape"),
    [("tinygemm_cpu", (176, 130)), ("tinygemm_cpu", (16, 2)), ("tinygemm_cuda", (136, 160)), ("awq", (132, 64))],
)
def test_small_edges(gpu, layout, shape):
    source = sample(shape, None)
    assert_packs_sample(source.weight.to(gpu, layout), source)


@pytest.mark.parametrize("qtype", ["qint8", "qfloat8_e4m3fn"])
@pytest.mark.parametrize("dtype", HALF_TYPES)
def test_small_marlin8(gpu, qtype, dtype):
    assert_marlin8_round_trip(byte_sample(qtype, (192, 400), dtype), gpu)


@pytest.mark.parametrize("bits", [2, 4])
@pytest.mark.parametrize("dtype", [*HALF_TYPES, torch.float32])
@pytest.mark.parametrize(("shape", "group_size"), [((5, 33), None), ((127, 192), 96), ((256, 256), 128)])
def test_small_plain_dequantize(gpu, bits, dtype, shape, group_size):
    weight = sample(shape, group_size, dtype, bits=bits).weight
    assert_same_bits(weight.to(gpu, "plain").dequantize(), weight.dequantize())


@pytest.mark.parametrize("qtype", PLAIN)
@pytest.mark.parametrize("dtype", [*HALF_TYPES, torch.float32])
def test_small_quantize_equals_torchs_operators(gpu, qtype, dtype):
    format = PLAIN[qtype]
    for shape in [(67, 128), (6, 75), (3, 4104)]:
        values = (torch.randn(shape) * torch.rand(shape[0], 1)).to(gpu, dtype)
        for found, expected in zip(ops.quantize(values, format.key), quantize_rows(values, format), strict=True):
            assert_same_bits(found, expected)


def own_product(input, weight, bias):
    """Call the kernel itself, so that no fallback can hide a fault of it."""
    sides = weight.scale, weight.shift, bias.to(weight.device)
    arguments = weight.data, weight.packing.key, *sides, weight.shape[0], weight.groups()
    return ops.multiply_codes(input.to(weight.device), *arguments).cpu()


# A team has 32 threads under 2048 columns, then 64, and 128 from 4096. With 75 columns each thread takes single codes.
@pytest.mark.parametrize("columns", [75, 256, 3072, 12288])
@pytest.mark.parametrize(
    ("qtype", "zero_points"),
    [("qint8", False), ("qfloat8_e4m3fn", False), ("qint4", False), ("qint4", True), ("qint2", True)],
)
@pytest.mark.parametrize("dtype", list(TOLERANCES), ids=str)
def test_small_matmul(gpu, columns, qtype, zero_points, dtype):
    group_size = 128 if qtype in ("qint4", "qint2") and columns % 128 == 0 else None
    weight = quantized(torch.randn(22, columns).to(dtype), qtype, group_size, zero_points).plain_on(gpu)
    for rows in (1, 3, 11):
        input, bias = torch.randn(rows, columns).to(dtype), torch.randn(22).mul(columns**0.5).to(dtype)
        assert relative_error(own_product(input, weight, bias), exact(input, weight, bias)) < TOLERANCES[dtype], rows


@pytest.mark.parametrize("columns", [3072, 12288])
def test_small_matmul_sums_again_after_an_overflow(gpu, columns):
    weight = quantized(torch.randn(6, columns).mul(2**-12).bfloat16(), "qint8", None).plain_on(gpu)
    input, bias = torch.randn(3, columns).mul(5e37).bfloat16(), torch.randn(6).mul(1e36).bfloat16()
    assert relative_error(own_product(input, weight, bias).double(), exact(input, weight, bias)) < 8e-3


def test_small_unaligned_and_strided_codes(gpu):
    data = sample().weight.data
    arguments = ("plain/qint4", "awq/qint4", 64, 256)
    unaligned = torch.cat([torch.zeros(1, dtype=torch.uint8), data.flatten()]).to(gpu)[1:]
    for odd in (unaligned, data.t().contiguous().to(gpu).t()):
        assert_same_bits(ops.repack(odd, *arguments), ops.repack(data, *arguments))


@pytest.mark.parametrize("dtype", HALF_TYPES)
def test_every_scale_bit_pattern(gpu, dtype):
    scale = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).view(-1, 1)
    codes = (torch.arange(2**16 * 32) % 16).to(torch.uint8).view(256, -1)
    source = from_parts(codes, scale, scale.roll(1500 if dtype == torch.float16 else 200), 32)
    assert_packs_sample(source.weight.to(gpu, "tinygemm_cuda"), source)


@pytest.mark.parametrize("tiles", [2, 4, 8])
@pytest.mark.parametrize("shape", [(8, 128), (1000, 1024)], ids=str)
def test_codes_equal_torchs_packer(gpu, tiles, shape):
    source = sample(shape)
    theirs = torch._convert_weight_to_int4pack((source.codes[:, ::2] << 4 | source.codes[:, 1::2]).to(gpu), tiles)
    assert_same_bits(source.weight.to(gpu, "plain").repack("tinygemm_cuda", inner_k_tiles=tiles).data, theirs)


@pytest.mark.parametrize("layout", ["tinygemm_cpu", "tinygemm_cuda", "awq", "marlin"])
def test_a_flux_sized_weight_equals_the_cpus(real_gpu, layout):
    weight = sample((12288, 3072)).weight
    assert_same_bits(weight.to(real_gpu, layout).data, weight.repack(layout).data)


def test_over_2_to_the_32_codes(real_gpu):
    n, k = 2**16, 2**16 + 128
    plain = torch.empty(n // 2, k // 8, dtype=torch.int64, device=real_gpu).random_().view(torch.uint8)
    packed = ops.repack(plain, "plain/qint4", "awq/qint4", n, k)
    last_rows = plain[-64:].cpu() >> 4
    assert_same_bits(packed[-16:], ops.repack(last_rows[:32] | last_rows[32:] << 4, "plain/qint4", "awq/qint4", 64, k))
    assert torch.equal(ops.repack(packed, "awq/qint4", "plain/qint4", n, k).view(torch.int64), plain.view(torch.int64))


def test_kernels_run_on_the_current_stream(gpu):
    source = sample((256, 512))
    weight = source.weight.to(gpu, "plain")
    codes, stream = weight.data.clone(), torch.cuda.Stream()
    weight.data.zero_()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(200_000_000)
        weight.data.copy_(codes)
        packed = weight.repack("awq")
    assert not stream.query(), "the repack waited for the GPU"
    stream.synchronize()
    assert_packs_sample(packed, source)


def test_kernels_can_be_captured(gpu):
    source = sample((256, 512))
    weight, graph = source.weight.to(gpu, "plain"), torch.cuda.CUDAGraph()
    capabilities.describe(gpu)
    with torch.cuda.graph(graph):
        packed = weight.repack("marlin")
    graph.replay()
    assert_packs_sample(packed, source)


def test_another_gpu(gpu, second_gpu):
    source = sample()
    moved = source.weight.to(0).to_quanto().to(second_gpu)
    assert (moved.device.index, torch.cuda.current_device()) == (1, gpu.index)
    assert_packs_sample(PackedWeight.from_quanto(moved), source)
