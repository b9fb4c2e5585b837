"""What other libraries do to quanto's attributes and to its autograd functions."""

import pytest
import torch
from optimum import quanto
from optimum.quanto.tensor.weights import qbits, qbytes, tinygemm
from torch import nn

import qrepack
from qrepack import LayoutError, PackedWeight
from qrepack._tensor.tensor import tensor_for
from tests.support.models import checkpoint_of, loaded, mlp, output_of
from tests.support.processes import assert_succeeds
from tests.support.weight_behaviour import assert_near, values_of
from tests.support.weights import assert_same_bits, byte_sample, sample

LAYOUTS = ["plain", "tinygemm_cpu", "awq", "marlin", "plain 8", "marlin8"]
FUNCTIONS = {
    "qint8": (qbytes, "WeightQBytesLinearFunction"),
    "qint4": (tinygemm.qbits, "TinyGemmQBitsLinearFunction"),
    "qint2": (qbits, "QuantizedLinearFunction"),
}


@pytest.fixture(params=LAYOUTS)
def weight(request):
    source = PackedWeight.from_quanto(byte_sample("qfloat8")) if "8" in request.param else sample().weight
    return tensor_for(source.repack(request.param.split()[0])._weight)


def test_copies_of_the_inner_tensors_can_be_swapped_in(weight):
    before, alias = PackedWeight.from_quanto(weight).repack("plain"), weight.detach()
    holder = weight if type(weight._data) is torch.Tensor else weight._data
    holder._data = codes = holder._data.clone()
    for name in ("_scale", "_shift", "_scale_shift"):
        if hasattr(weight, name):
            setattr(weight, name, getattr(weight, name).clone())
    weight._data = weight._data
    assert PackedWeight.from_quanto(alias).data is codes
    assert PackedWeight.from_quanto(weight).repack("plain")._weight.equals(before._weight)


def test_other_scales_reach_every_reader(weight):
    before, view = values_of(weight), weight[0]
    for name in ("_scale", "_shift"):
        if hasattr(weight, name):
            setattr(weight, name, getattr(weight, name) * 2)
    assert_same_bits(values_of(weight), before * 2)
    assert_same_bits(view.clone(), before[0] * 2)
    assert_same_bits(weight.weight_qbits_tensor().dequantize(), before * 2)


@pytest.mark.usefixtures("quantos_layouts")
def test_tinygemm_derives_the_plain_scales_and_refuses_a_write_into_them():
    source = sample()
    weight = source.weight.to("cpu").to_quanto()
    assert_same_bits(weight._scale, source.scale)
    assert_same_bits(weight._shift, source.shift)
    with pytest.raises(RuntimeError, match="Inplace update"):
        weight._scale.mul_(2)
    weight._scale_shift = weight._scale_shift * 2
    assert_near(values_of(weight), source.stock.dequantize() * 2)


def test_attributes_of_another_layout_are_refused(weight):
    for name, value in (("_data", torch.zeros(2, 2)), ("_axis", -1)):
        with pytest.raises(LayoutError, match=f"cannot take this {name}"):
            setattr(weight, name, value)


@pytest.mark.parametrize("qtype", FUNCTIONS)
@pytest.mark.parametrize("replaced", ["forward", "backward", "class"])
@pytest.mark.parametrize("way", ["built", "stock under patch", "offloaded", "compiled"])
@pytest.mark.usefixtures("quantos_layouts")
def test_replaced_linear_functions_run(monkeypatch, qtype, replaced, way):
    def run():
        (output := call(inputs := torch.ones(2, 256).bfloat16().requires_grad_())).sum().backward()
        return output.detach(), inputs.grad

    def make():
        return nn.Sequential(nn.Linear(256, 16, bias=False, dtype=torch.bfloat16))

    loader = quanto.requantize if way == "stock under patch" else None
    call = model = loaded(checkpoint_of(make(), qtype), make, requantize=loader).requires_grad_(False)
    if way == "compiled":
        torch.compiler.reset()
        call = torch.compile(model, backend="aot_eager")
    elif way != "built":
        qrepack.patch() if loader else qrepack.offload(model, "cpu")
    output, gradient = run()
    stock = getattr(*FUNCTIONS[qtype])
    forward, backward = stock.forward, stock.backward
    methods = {
        "forward": staticmethod(lambda ctx, *operands: forward(ctx, *operands) * 2),
        "backward": staticmethod(lambda ctx, gradient: backward(ctx, gradient * 2)),
    }
    if replaced == "class":
        monkeypatch.setattr(*FUNCTIONS[qtype], type("Replacement", (stock,), methods))
    else:
        monkeypatch.setattr(stock, replaced, methods[replaced])
    new_output, new_gradient = run()
    assert_near(new_output, output * (1 if replaced == "backward" else 2))
    assert_near(new_gradient, gradient * (1 if replaced == "forward" else 2))


def test_functions_that_were_replaced_before_qrepack_was_imported_run():
    code = """
import functools, torch
from optimum import quanto
from optimum.quanto.tensor.weights.qbytes import WeightQBytesLinearFunction as Linear
calls = []
for name, stock in (("forward", Linear.forward), ("backward", Linear.backward)):
    replacement = functools.wraps(stock)(lambda *args, name=name, stock=stock: calls.append(name) or stock(*args))
    setattr(Linear, name, staticmethod(replacement))
import qrepack
qrepack.patch()
quanto.quantize(model := torch.nn.Sequential(torch.nn.Linear(64, 8)), weights="qint8")
quanto.freeze(model)
model(torch.ones(2, 64)).sum().backward()
assert calls == ["forward", "backward"], calls
"""
    assert_succeeds("-c", code)


def test_a_quantized_activation_moves_and_casts_in_inference_mode():
    qrepack.patch()
    activation = quanto.quantize_activation(torch.randn(4, 8), quanto.qint8, torch.tensor(0.02))
    with torch.inference_mode():
        for cast in (activation.to("cpu", torch.float16), activation.to(torch.float16), activation.half()):
            assert (cast.qtype, cast.dtype) == (quanto.qint8, torch.float16)
            assert_near(cast.dequantize(), activation.dequantize())


def test_a_write_reaches_its_target_when_a_quantized_activation_comes_first():
    model = loaded(checkpoint_of(mlp(torch.float32), "qint8")).requires_grad_(False)
    activation = quanto.quantize_activation(torch.randn(384, 256), quanto.qint8, torch.tensor(0.04))
    torch.neg(activation, out=model[0].weight)
    assert_near(values_of(model[0].weight), -activation.dequantize())
    assert output_of(model).isfinite().all()
