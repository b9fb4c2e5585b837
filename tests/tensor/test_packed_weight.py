import pickle

import pytest
import torch
from optimum import quanto
from optimum.quanto.tensor.weights.tinygemm import TinyGemmWeightQBitsTensor

from qrepack import LayoutError, PackedWeight
from tests.support.weights import assert_is_sample, assert_same_bits, sample


def test_from_quanto_and_back_copy_nothing():
    for stock in (sample().stock, sample().stock.optimize()):
        weight = PackedWeight.from_quanto(stock)
        assert weight.data.data_ptr() == stock._data._data.data_ptr() == weight.to_quanto()._data._data.data_ptr()
        assert isinstance(weight.to_quanto(), type(stock))


def test_it_is_immutable():
    with pytest.raises(AttributeError):
        sample().weight.data = None


def test_a_stock_tinygemm_weight_gives_quantos_recovered_shift():
    source = sample()
    stock = source.stock.optimize()
    theirs, ours = stock.weight_qbits_tensor(), PackedWeight.from_quanto(stock).repack("plain")
    assert not torch.equal(theirs._shift, source.shift), "the sample must be one on which quanto loses bits"
    assert_same_bits(ours.data, theirs._data._data)
    assert_same_bits(ours.shift, theirs._shift)
    assert_same_bits(PackedWeight.from_quanto(stock).dequantize(), stock.dequantize())


def test_keeping_the_shift_costs_under_three_percent():
    weight = sample().weight
    assert weight.nbytes < weight.repack("tinygemm_cpu").nbytes <= 1.03 * weight.nbytes


@pytest.mark.usefixtures("quantos_layouts")
def test_to_picks_the_devices_layout_unless_told():
    source = sample()
    assert source.weight.to("cpu").layout == "tinygemm_cpu"
    assert source.weight.to("cpu").to("cpu", "plain").layout == "plain"
    assert source.weight.to("cpu").to("meta").layout == "plain"
    assert source.weight.to("cpu", "plain", copy=True).data.data_ptr() != source.weight.data.data_ptr()


@pytest.mark.parametrize("variant", ["neon", "avx512"])
def test_to_quanto_never_runs_another_cpus_variant(variant):
    source = sample((128, 256))
    tensor = source.weight.repack("tinygemm_cpu", variant=variant).to_quanto()
    assert isinstance(tensor, TinyGemmWeightQBitsTensor)
    assert_same_bits(tensor._data._data, source.stock.optimize()._data._data)
    assert_is_sample(PackedWeight.from_quanto(tensor), source)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (lambda: sample((1000, 256)), "multiple of 16 output features.*1000"),
        (lambda: sample((16, 33), None), "multiple of 2 input features.*33"),
        (lambda: sample(bits=2), "qint2.*qint4"),
        (lambda: sample(dtype=torch.float32), "torch.float32"),
        (lambda: sample((16, 8, 4, 4), None), r"matrices.*\[16, 8, 4, 4\]"),
    ],
)
def test_what_a_layout_cannot_hold(source, message):
    with pytest.raises(LayoutError, match=message):
        source().weight.repack("tinygemm_cpu")


@pytest.mark.parametrize(
    ("layout", "options", "shape", "message"),
    [
        ("tinygemm_cuda", {}, (12, 128), "multiple of 8 output features.*12"),
        ("tinygemm_cuda", {"inner_k_tiles": 8}, (8, 64), "multiple of 128 input features.*64"),
        ("tinygemm_cuda", {"inner_k_tiles": 3}, (8, 64), r"inner_k_tiles 3.*\[2, 4, 8\]"),
        ("awq", {}, (4, 96), "multiple of 64 input features.*96"),
        ("awq", {"variant": "avx2"}, (4, 64), "It has none"),
        ("marlin", {}, (96, 128), "multiple of 64 output features.*96"),
        ("marlin8", {}, (64, 128), "qint4.*qint8"),
    ],
)
def test_what_the_gpu_layouts_cannot_hold(layout, options, shape, message):
    with pytest.raises(LayoutError, match=message):
        sample(shape, None).weight.repack(layout, **options)


@pytest.mark.parametrize("layout", ["tinygemm_cuda", "awq", "marlin"])
def test_to_quanto_says_where_a_layout_runs(layout):
    with pytest.raises(LayoutError, match=f"cannot run the {layout} layout on cpu.*NVIDIA"):
        sample().weight.repack(layout).to_quanto()


def test_a_packed_weight_pickles_with_its_variant():
    source = sample()
    again = pickle.loads(pickle.dumps(source.weight.repack("tinygemm_cpu", variant="neon")))
    assert again.variant == "neon"
    assert_is_sample(again, source)


def test_bad_requests_name_what_is_accepted():
    weight = sample().weight
    with pytest.raises(LayoutError, match=r"'gptq'.*tinygemm_cpu"):
        weight.repack("gptq")
    with pytest.raises(LayoutError, match=r"'sse'.*avx2"):
        weight.repack("tinygemm_cpu", variant="sse")
    with pytest.raises(LayoutError, match="freeze"):
        PackedWeight.from_quanto(torch.ones(4, 4))
    with pytest.raises(LayoutError, match=r"groups of .* 96"):
        sample((16, 192), 96).weight.repack("tinygemm_cpu").to_quanto()
    with pytest.raises(LayoutError, match="on meta"):
        weight.to("meta", "tinygemm_cpu").to_quanto()


def test_the_last_axis_is_refused_not_misread():
    values = torch.randn(128, 128)
    scale, shift = quanto.MaxOptimizer()(values, quanto.qint4, -1)
    with pytest.raises(LayoutError, match="axis -1"):
        PackedWeight.from_quanto(quanto.quantize_weight(values, quanto.qint4, -1, scale, shift))
