import pytest
import torch
from optimum import quanto
from torch._subclasses import FakeTensorMode

from qrepack import LayoutError, QRepackWarning
from qrepack._weight import first_use_quantize, ops, quantizing
from qrepack._weight.packings import PLAIN
from qrepack._weight.quantizing import quantized, with_values
from tests.support.weights import assert_same_bits

QTYPES = list(PLAIN)
BYTE_QTYPES = [qtype for qtype in QTYPES if PLAIN[qtype].bits == 8]
DTYPES = [torch.bfloat16, torch.float16, torch.float32]
every_qtype = pytest.mark.parametrize("qtype", QTYPES)
every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
allows_overflow = pytest.mark.filterwarnings("ignore:Some values of a weight are too far apart")


@pytest.fixture(params=["kernels", "torch"])
def path(request, monkeypatch):
    if request.param == "torch":
        monkeypatch.setattr(quantizing, "_has_kernel", lambda *_: False)


def group_size_for(qtype, size=128):
    return size if PLAIN[qtype].bits < 8 else None


def assert_as_quanto(values, qtype, group_size=None):
    """Quantizes as `freeze` does, and expects its bits, except that a code of NaN is 0."""
    kind = quanto.qtypes[qtype]
    if kind.bits == 8:
        scale, shift = quanto.AbsmaxOptimizer()(values, kind, 0), None
    else:
        scale, shift = quanto.MaxOptimizer()(values, kind, 0, group_size)
    theirs = quanto.quantize_weight(values, kind, 0, scale, shift, group_size, optimized=False)
    data = theirs._data if kind.bits == 8 else theirs._data._data
    ours = quantized(values, qtype, group_size)
    assert (ours.shape, ours.stride, ours.data.dtype) == (theirs.shape, theirs.stride(), data.dtype)
    if kind.bits == 8:
        assert ours.data.is_contiguous() == data.is_contiguous()
    assert_same_bits(ours.data.view(torch.uint8), data.view(torch.uint8).masked_fill(data.float().isnan(), 0))
    assert_same_bits(ours.scale, scale)
    if shift is not None:
        assert_same_bits(ours.shift, shift)
    return ours


def finite_values(dtype):
    """Every finite 16-bit float but -0, in order. For float32 they are those of bfloat16, with random low bits."""
    bits = torch.arange(-(2**15) + 1, 2**15, dtype=torch.int32)
    if dtype == torch.float32:
        values = (bits << 16 | torch.randint_like(bits, 2**16)).view(dtype)
    else:
        values = bits.to(torch.int16).view(dtype)
    values = values[values.isfinite()].sort().values
    return torch.cat([values, values[: -len(values) % 1024]])


@allows_overflow
@every_dtype
@every_qtype
def test_every_value_gets_quantos_code(isa, qtype, dtype):
    values = finite_values(dtype)
    by_size = values[values.abs().argsort()]
    orders = [values, by_size, values[torch.randperm(len(values))]]
    assert_as_quanto(torch.cat(orders).view(-1, 1024), qtype, group_size_for(qtype))
    # Here nearly every magnitude is the largest of a row once.
    assert_as_quanto(by_size[1:-1].view(-1, 2), qtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@every_qtype
def test_every_significand_is_divided_by_every_other(isa, qtype, dtype):
    steps = round(1 / torch.finfo(dtype).eps)
    tops = 2 + torch.arange(0, steps, steps // 128).view(-1, 1) * 2 / steps
    below = ((1 + torch.arange(steps) / steps) / 2.0 ** torch.tensor([0, 1, 2, 3, 7, 14, 16]).view(-1, 1)).flatten()
    assert_as_quanto(torch.cat([tops, -tops / 3, below.expand(len(tops), -1)], dim=1).to(dtype), qtype)


@every_dtype
@every_qtype
def test_ties_go_to_even(isa, qtype, dtype):
    kind = quanto.qtypes[qtype]
    if kind.is_floating_point:
        codes = torch.arange(128, dtype=torch.uint8).view(kind.dtype).float()
        codes = codes[codes.isfinite()]
    else:
        codes = torch.arange(2.0**kind.bits if kind.bits < 8 else 128)
    row = torch.cat([codes, (codes[1:] + codes[:-1]) / 2]).to(dtype)
    weight = assert_as_quanto(torch.stack([row, -row]), qtype)
    assert weight.scale.flatten().tolist() == [1, 1]


@pytest.mark.usefixtures("path")
@pytest.mark.parametrize(
    ("shape", "group_size"),
    [
        ((1, 1), None),
        ((1, 40), None),
        ((1, 128), 128),
        ((1, 384), 128),
        ((5, 1), None),
        ((7, 33), None),
        ((3, 288), 96),
        ((130, 1031), None),
        ((1, 4, 3, 3), None),
        ((1, 32, 3, 3), 96),
        ((6, 3, 3, 3), None),
        ((9, 32, 3, 3), 96),
        ((5, 8, 1, 1), None),
    ],
)
@every_qtype
def test_odd_shapes_and_convolutions(qtype, shape, group_size):
    assert_as_quanto(torch.randn(shape).bfloat16(), qtype, group_size_for(qtype, group_size))


@pytest.mark.usefixtures("path")
@every_qtype
def test_strided_and_unaligned_values(qtype, monkeypatch):
    monkeypatch.setattr(quantizing, "_SLAB_VALUES", 1000)
    for values in [
        torch.randn(384, 7).t(),
        torch.randn(7, 800)[:, :768:2],
        torch.randn(7, 32, 2, 6).to(memory_format=torch.channels_last),
        torch.randn(7 * 384 + 1).half()[1:].view(7, 384),
        torch.randn(7, 384, requires_grad=True),
    ]:
        assert not assert_as_quanto(values, qtype, group_size_for(qtype)).scale.requires_grad


@every_qtype
def test_threads_change_nothing(qtype, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    assert_as_quanto(torch.randn(701, 384).bfloat16(), qtype, group_size_for(qtype))


@allows_overflow
@every_dtype
@every_qtype
def test_torchs_operators_follow_the_same_rules(qtype, dtype, monkeypatch):
    monkeypatch.setattr(quantizing, "_has_kernel", lambda *_: False)
    values = finite_values(dtype)
    values = torch.cat([values, values[torch.randperm(len(values))], torch.zeros(1024, dtype=dtype)])
    assert_as_quanto(values.view(-1, 1024), qtype, group_size_for(qtype))


@every_qtype
def test_float64_meta_fake_and_empty_values(qtype):
    group_size = group_size_for(qtype)
    real = assert_as_quanto(torch.randn(6, 256, dtype=torch.float64), qtype, group_size)
    meta = quantized(torch.empty(6, 256, device="meta"), qtype, group_size)
    with FakeTensorMode():
        fake = quantized(torch.empty(6, 256), qtype, group_size)
    for weight in (meta, fake):
        assert [tensor.shape for tensor in weight.tensors()] == [tensor.shape for tensor in real.tensors()]
    assert quantized(torch.empty(0, 256), qtype, group_size).dequantize().shape == (0, 256)


@pytest.mark.usefixtures("path")
@every_dtype
@every_qtype
def test_zero_and_vanishing_rows_give_zeros(qtype, dtype):
    values = torch.zeros(3, 100, dtype=dtype)
    values[1, ::2] = torch.finfo(dtype).tiny * torch.finfo(dtype).eps
    values[2] = torch.randn(100)
    assert not assert_as_quanto(values, qtype).dequantize()[:2].any()


@pytest.mark.usefixtures("path")
@pytest.mark.parametrize("zero_points", [False, True])
@every_dtype
@every_qtype
def test_values_that_are_not_finite_are_refused(qtype, dtype, zero_points):
    for bad in (torch.nan, -torch.nan, torch.inf, -torch.inf):
        for place, others in [((0, 0), 1.0), ((4, 74), -1.0), ((2, 40), 0.0)]:
            values = torch.full((5, 75), others, dtype=dtype)
            values[place] = bad
            with pytest.raises(LayoutError, match="NaN or infinite"):
                quantized(values, qtype, None, zero_points)


@pytest.mark.usefixtures("path")
def test_a_range_that_overflows_warns():
    with pytest.warns(QRepackWarning, match="too far apart"):
        assert_as_quanto(torch.tensor([[-4e4, 4e4], [0, 1]]).half(), "qint4")


def test_groups_must_divide_the_rows():
    with pytest.raises(LayoutError, match=r"Groups of 128 .* \[2, 192\]"):
        quantized(torch.ones(2, 192), "qint4", 128)


@every_qtype
def test_a_lone_row_keeps_its_bits_when_its_values_are_written_back(qtype):
    weight = quantized(torch.randn(1, 4, 3, 3), qtype, None)
    again = with_values(weight, weight.dequantize(), weight.dequantize())
    for found, expected in zip(again.tensors(), weight.tensors(), strict=True):
        assert_same_bits(found, expected)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("qtype", ["qint4", "qfloat8_e4m3fn"])
def test_no_temporary_is_as_large_as_the_floats(qtype, transposed, monkeypatch):
    monkeypatch.setattr(quantizing, "_SLAB_VALUES", 1 << 15)
    values = torch.randn(512, 512).bfloat16()
    with torch.profiler.profile(profile_memory=True) as profile:
        quantized(values.t() if transposed else values, qtype, group_size_for(qtype))
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) <= values.nbytes / 2


@pytest.mark.parametrize("qtype", ["qint2", "qint8"])
def test_the_schema_and_the_fake_kernel(qtype):
    torch.library.opcheck(torch.ops.qrepack.quantize.default, (torch.randn(5, 64), PLAIN[qtype].key))


@pytest.mark.parametrize(
    "fault", [lambda values: values * 1.01, lambda values: values.view(-1, 11)], ids=["wrong", "raises"]
)
def test_a_faulty_kernel_warns_once_and_gives_way_to_torch(fault, monkeypatch, request):
    kernel = ops.quantize
    monkeypatch.setattr(ops, "quantize", lambda values, target: kernel(fault(values), target))
    first_use_quantize._check.cache_clear()
    request.addfinalizer(first_use_quantize._check.cache_clear)
    with pytest.warns(QRepackWarning, match="quantizes torch.float32 to qint8 does not match"):
        assert_as_quanto(torch.randn(8, 64), "qint8")
    assert_as_quanto(torch.randn(8, 64), "qint8")  # A second warning would be an error.


@every_dtype
@pytest.mark.parametrize("qtype", BYTE_QTYPES)
def test_every_byte_dequantizes_as_in_torch(isa, qtype, dtype, monkeypatch):
    scale = finite_values(dtype)[::61].view(-1, 1, 1, 1)
    codes = torch.arange(256, dtype=torch.uint8).view(PLAIN[qtype].codes.dtype)
    codes = codes.view(torch.uint8)[codes.float().isfinite().logical_not().argsort(stable=True)]
    data = torch.cat([codes[:200], codes, codes[:3]]).repeat(len(scale), 1).view(-1, 51, 3, 3)
    weight = quantized(torch.zeros(data.shape, dtype=dtype), qtype, None)
    weight = weight.with_tensors([data.view(weight.data.dtype), scale])
    calls, kernel = [], ops.dequantize
    monkeypatch.setattr(ops, "dequantize", lambda *arguments: calls.append(1) or kernel(*arguments))
    found, expected = weight.dequantize(), ops.dequantize_bytes(weight.data, scale)
    assert calls
    assert torch.equal(found.isnan(), expected.isnan())
    assert_same_bits(found.masked_fill(found.isnan(), 0), expected.masked_fill(expected.isnan(), 0))


@pytest.mark.parametrize("qtype", ["qint8", "qfloat8_e4m3fn"])
def test_a_weight_that_outgrows_the_cache_dequantizes_as_in_torch(qtype):
    weight = quantized(torch.randn(8, 2048).bfloat16().repeat(513, 1), qtype, None)
    assert_same_bits(weight.dequantize(), ops.dequantize_bytes(weight.data, weight.scale))
