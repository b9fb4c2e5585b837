"""quanto's CUDA-only classes as the oracle. With their assertions compiled out, they pack and unpack on the CPU."""

import inspect
from pathlib import Path
from types import CodeType

import pytest
import torch
from optimum import quanto
from optimum.quanto.tensor.weights import awq
from optimum.quanto.tensor.weights.marlin import fp8, int4

import qrepack
from qrepack import PackedWeight
from qrepack._tensor import tensor as tensors
from qrepack._tensor.attributes import ATTRIBUTES
from tests.support.weights import assert_same_bits, byte_sample, sample

CLASSES = {"awq": awq.AWQWeightQBitsTensor, "marlin": int4.MarlinInt4WeightQBitsTensor}


def code_inside(code):
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from code_inside(constant)


@pytest.fixture(autouse=True)
def _without_assertions(monkeypatch):
    for module in (awq.packed, awq.qbits, fp8.packed, fp8.qbits, int4.packed, int4.qbits):
        compiled = compile(Path(module.__file__).read_text(), module.__file__, "exec", optimize=1)
        stripped = {(code.co_name, code.co_firstlineno): code for code in code_inside(compiled)}
        for owner in [module, *filter(inspect.isclass, vars(module).values())]:
            for function in (getattr(value, "__func__", value) for value in vars(owner).values()):
                if inspect.isfunction(function) and function.__code__.co_filename == module.__file__:
                    key = function.__code__.co_name, function.__code__.co_firstlineno
                    monkeypatch.setattr(function, "__code__", stripped[key])


def packed_by_quanto(layout, source):
    shape = source.codes.shape
    arguments = (quanto.qint4, 0, 128, shape, (shape[1], 1), source.codes.view(-1, 128), source.scale, source.shift)
    return CLASSES[layout](*arguments)


def assert_same_fields(ours, theirs):
    derived = {name: getattr(ours, name) for name in ATTRIBUTES if hasattr(ours, name)}
    found = derived if isinstance(ours, quanto.QTensor) else vars(ours)
    assert found.keys() == vars(theirs).keys()
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    for name, value in vars(theirs).items():
        if type(value) is torch.Tensor:
            assert_same_bits(found[name], value, name)
        elif isinstance(value, torch.Tensor):
            assert isinstance(found[name], type(value))
            assert_same_fields(found[name], value)
        elif name != "activation_qtype":  # quanto's Marlin class has it wrong.
            assert found[name] == value


@pytest.mark.parametrize("layout", CLASSES)
@pytest.mark.parametrize("shape", [(256, 512), (192, 128)], ids=str)
@pytest.mark.parametrize("zero_points", [False, True])
def test_four_bit_weights_equal_quantos(isa, layout, shape, zero_points):
    source = sample(shape, dtype=torch.float16, zero_points=zero_points)
    theirs = packed_by_quanto(layout, source)
    assert_same_fields(tensors.tensor_for(source.weight.repack(layout)._weight), theirs)
    plain = PackedWeight.from_quanto(theirs).repack("plain")
    assert_same_bits(plain.data, source.weight.data)
    assert_same_bits(plain.shift, theirs.weight_qbits_tensor()._shift)


@pytest.fixture
def stock_marlin8(monkeypatch):
    """quanto's packer is CUDA code, so the codes are qrepack's. Its unpacker is Python, and checks them."""
    plain = byte_sample("qfloat8_e4m3fn", (192, 256))
    weight = PackedWeight.from_quanto(plain).repack("marlin8")
    monkeypatch.setattr(torch.ops.quanto, "pack_fp8_marlin", lambda **_: weight.data, raising=False)
    return plain, weight, fp8.MarlinF8QBytesTensor(plain.qtype, 0, plain.shape, (256, 1), plain._data, plain._scale)


def test_float8_weights_equal_quantos(isa, stock_marlin8):
    plain, weight, theirs = stock_marlin8
    assert_same_bits(theirs._data.unpack().contiguous(), plain._data)
    assert_same_fields(tensors.tensor_for(weight._weight), theirs)


def test_a_stock_marlin8_weight_leaves_without_its_defects(stock_marlin8):
    plain, _, theirs = stock_marlin8
    qrepack.patch()
    for result in (qrepack.to_device(theirs, "cpu"), theirs.to("cpu", copy=True), theirs.weight_qbytes_tensor()):
        assert result.activation_qtype is None
        assert result._data.is_contiguous()
        assert_same_bits(result.dequantize(), plain.dequantize())
