"""`PackedWeight.from_tensors`, on bytes that the reference's formulas and torch's own packer wrote."""

import pytest
import torch

from qrepack import LayoutError, PackedWeight
from tests.support import reference
from tests.support.weights import FOUR_BIT_FORMATS, assert_same_bits, byte_sample, format_name, sample


def parts_in(layout, source, variant=None, inner_k_tiles=None):
    data = reference.pack(source.codes, layout, variant, inner_k_tiles, 128)
    return data, *reference.scales(source.scale, source.shift, len(source.codes), layout)


@pytest.mark.parametrize("format", FOUR_BIT_FORMATS, ids=format_name)
def test_four_bit_tensors_come_in_from_every_layout(format):
    (layout, options), source = format, sample()
    parts = parts_in(layout, source, **options)
    weight = PackedWeight.from_tensors(
        *parts, layout=layout, qtype="qint4", shape=(64, 256), variant=options.get("variant")
    )
    assert (weight.group_size, weight.inner_k_tiles) == (128, options.get("inner_k_tiles"))
    plain = weight.repack("plain")
    assert_same_bits(plain.data, source.weight.data)
    assert_same_bits(plain.scale, source.scale)
    # TinyGemm's mid has lost the last bits of a shift.
    assert torch.allclose(plain.shift, source.shift, rtol=0, atol=0.004 if "tinygemm" in layout else 0)


def test_what_torch_packed_runs_with_torchs_bits():
    source, inputs = sample(), torch.randn(2, 256).bfloat16()
    data, pairs = (
        torch._convert_weight_to_int4pack_for_cpu(source.codes.int(), 2),
        parts_in("tinygemm_cuda", source, None, 2)[1].contiguous(),
    )
    weight = PackedWeight.from_tensors(data, pairs, layout="tinygemm_cpu", qtype="qint4", shape=(64, 256))
    assert weight.data.data_ptr() == data.data_ptr()
    expected = torch._weight_int4pack_mm_for_cpu(inputs, data, 128, pairs)
    assert_same_bits(torch.nn.functional.linear(inputs, weight.to_quanto()), expected)


@pytest.mark.parametrize("qtype", ["qint8", "qfloat8"])
@pytest.mark.parametrize("layout", ["plain", "marlin8"])
def test_eight_bit_tensors_come_in(qtype, layout):
    packed = PackedWeight.from_quanto(stock := byte_sample(qtype)).repack(layout)
    weight = PackedWeight.from_tensors(packed.data, packed.scale, layout=layout, qtype=qtype, shape=stock.shape)
    assert_same_bits(weight.dequantize(), stock.dequantize())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"shape": (128, 128)}, "data: expected shape"),
        ({"shape": (64,)}, "shape is"),
        ({"layout": "awq"}, "expected shape.*int16"),
        ({"layout": "plain"}, "expected shape.*uint8"),
        ({"layout": "gptq"}, "no layout"),
        ({"qtype": "qint8"}, "does not take the qtype"),
        ({"shift": None}, "has a tensor of shifts"),
        ({"shift": torch.zeros(2, 64)}, "shift: expected"),
        ({"group_size": 100}, "groups of 100"),
        ({"group_size": 64}, "scale: expected"),
        ({"scale": torch.ones(2, 64, device="meta")}, "one device"),
    ],
)
def test_tensors_that_do_not_fit_are_refused(change, message):
    arguments = dict(zip(("data", "scale", "shift"), parts_in("marlin", sample()), strict=True))
    with pytest.raises(LayoutError, match=message):
        PackedWeight.from_tensors(**arguments | {"layout": "marlin", "qtype": "qint4", "shape": (64, 256)} | change)
