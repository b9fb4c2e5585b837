import pytest
import torch

from qrepack import LayoutError
from qrepack._runtime import native
from qrepack._weight import ops
from tests.support.weights import assert_same_bits, sample

PLAIN, PACKED = "plain/qint4", "tinygemm_cpu/qint4/avx2"


def test_schemas_and_fake_kernels():
    plain = sample().weight
    packed = plain.repack("tinygemm_cpu", variant="avx2")
    for op, arguments in [
        ("repack", (plain.data, PLAIN, PACKED, 64, 256)),
        ("repack", (packed.data, PACKED, PLAIN, 64, 256)),
        ("convert_scales", (plain.scale, PLAIN, plain.shift, PLAIN, PACKED, 64, 2)),
        ("convert_scales", (packed.scale, PACKED, packed.scale, PACKED, PLAIN, 64, 2)),
        ("convert_scales", (packed.scale, PACKED, None, PACKED, PLAIN, 64, 2)),
        ("dequantize", (packed.data, PACKED, plain.scale, plain.shift, 64, 256, 2)),
        ("multiply_codes", (torch.randn(2, 256).bfloat16(), plain.data, PLAIN, plain.scale, plain.shift, None, 64, 2)),
        ("dequantize_panel", (packed.data, PACKED, plain.scale, plain.shift, [64, 256, 2, 8, 40], True)),
    ]:
        torch.library.opcheck(getattr(torch.ops.qrepack, op).default, arguments)


def test_strided_and_unaligned_codes(isa):
    data = sample().weight.data
    expected = ops.repack(data, PLAIN, PACKED, 64, 256)
    unaligned = torch.cat([torch.zeros(1, dtype=torch.uint8), data.flatten()])[1:]
    for odd in (data.t().contiguous().t(), unaligned):
        assert_same_bits(ops.repack(odd, PLAIN, PACKED, 64, 256), expected)


@pytest.mark.parametrize(("n", "k"), [(0, 256), (64, 0)])
def test_empty_weights(n, k):
    assert ops.repack(torch.empty(0, dtype=torch.uint8), PLAIN, PACKED, n, k).shape == (n, k // 2)


@pytest.mark.parametrize(
    ("size", "n", "k", "message"),
    [(100, 64, 256, "must hold 8192 bytes, got 100"), (1024, 8, 256, "multiple of 16"), (24, 16, 3, "columns")],
)
def test_wrong_sizes_are_refused(size, n, k, message):
    with pytest.raises(LayoutError, match=message):
        ops.repack(torch.zeros(size, dtype=torch.uint8), PLAIN, PACKED, n, k)


def test_mixed_dtypes_are_refused():
    weight = sample().weight
    with pytest.raises(LayoutError, match="shifts the same or uint8"):
        ops.convert_scales(weight.scale, PLAIN, weight.shift.half(), PLAIN, PACKED, 64, 2)


def test_threads_follow_torch(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 7)
    monkeypatch.setattr(native, "_cpu_launch", lambda *arguments: arguments)
    assert native.cpu_launch()[1] == 7
