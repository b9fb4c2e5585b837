"""Every matmul against the float64 product with the dequantized weight, and the choice between them."""

import copy
import math

import pytest
import torch
from optimum import quanto
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

import qrepack
from qrepack._matmul import backward, dense, table, trust
from qrepack._matmul.layout_choice import placed
from qrepack._matmul.native_matmul import native_matmul
from qrepack._runtime.native import current_isa, forced_isa
from qrepack._tensor import compiled, linear
from qrepack._tensor.tensor import tensor_for
from qrepack._weight import ops
from qrepack._weight.capabilities import describe
from qrepack._weight.quantizing import quantized
from tests.support.libraries import relative_error
from tests.support.models import QTYPES, quantized_by_quanto
from tests.support.processes import assert_succeeds, run_python
from tests.support.products import TOLERANCES, ProductsOnADevice
from tests.support.weights import assert_same_bits


@pytest.fixture(params=["slow bfloat16", "fast bfloat16"])
def device(request, monkeypatch, isa):
    """The CPU, as one with bfloat16 instructions and one without, and with panels of a few rows."""
    monkeypatch.setattr(dense, "has_bfloat16_instructions", lambda: request.param == "fast bfloat16")
    monkeypatch.setattr(table, "has_matrix_instructions", lambda: request.param == "fast bfloat16")
    monkeypatch.setattr(dense, "_PANEL_BYTES", 40_000)
    caches = (dense.is_slow_on_cpu, table.matmuls_for)
    for cache in caches:
        cache.cache_clear()
    yield torch.device("cpu")
    for cache in caches:
        cache.cache_clear()


class TestOnTheCpu(ProductsOnADevice):
    pass


@pytest.fixture
def calls(monkeypatch):
    """The name of each matmul that took a call."""
    names = []

    def spied(matmul):
        def call(*arguments):
            if (output := matmul.call(*arguments)) is not None:
                names.append(matmul.name)
            return output

        return matmul._replace(call=call)

    monkeypatch.setattr(table, "MATMULS", list(map(spied, table.MATMULS)))
    monkeypatch.setattr(compiled, "_shortcuts", {})
    table.matmuls_for.cache_clear()
    yield names
    table.matmuls_for.cache_clear()


def layer_of(qtype, dtype=torch.bfloat16):
    return qrepack.quantize(nn.Sequential(nn.Linear(256, 192, dtype=dtype)), qtype).requires_grad_(False)


OWN, INT4, DENSE = "qrepack's own matmul", "torch's int4 matmul", "dequantize and a dense matmul"
# Integer codes keep qrepack's matmul for many rows on x86, unless the CPU has AMX.
MANY = OWN if current_isa().startswith("avx") and not table.has_matrix_instructions() else DENSE


@pytest.mark.parametrize(
    ("qtype", "layout", "names"),
    [
        ("qint8", None, [OWN, OWN, MANY]),
        ("qfloat8", None, [OWN, OWN, DENSE]),
        ("qint4", None, [OWN, OWN, MANY]),
        ("qint4", "tinygemm_cpu", [OWN, INT4, DENSE]),
    ],
)
@pytest.mark.parametrize("way", ["eager", "with gradients", "compiled", "offloaded", "autocast"])
def test_every_way_of_calling_takes_the_same_choice(calls, qtype, layout, names, way):
    model = qrepack.to_device(layer_of(qtype), "cpu", layout=layout)
    inputs = [torch.randn(1, rows, 256).bfloat16() for rows in (1, 8, 100)]
    expected = list(map(model, inputs))
    if way == "offloaded":
        qrepack.offload(model, "cpu", layout=layout)
    elif way == "compiled":
        torch.compiler.reset()
        model = torch.compile(model, backend="aot_eager")
    with torch.autocast("cpu", torch.bfloat16, enabled=way == "autocast"):
        found = [model(input.requires_grad_(way == "with gradients")).detach() for input in inputs]
    assert calls == 2 * names
    for pair in zip(found, expected, strict=True):
        assert relative_error(*pair) <= (8e-3 if way == "autocast" else 0)


@pytest.mark.parametrize("qtype", QTYPES)
@pytest.mark.parametrize("dtype", list(TOLERANCES), ids=str)
def test_the_switch_gives_quantos_bits_for_any_number_of_rows(qtype, dtype):
    ours = qrepack.quantize(copy.deepcopy(stock := nn.Sequential(nn.Linear(256, 192, dtype=dtype))), qtype)
    quanto.quantize(stock, weights=qtype)
    quanto.freeze(stock)
    with qrepack.use_matmul("quanto"), torch.no_grad():
        for shape in [(1, 256), (2, 3, 256), (200, 256)]:
            assert_same_bits(ours(input := torch.randn(shape).to(dtype)), stock(input))


def test_the_switch_is_a_call_or_a_context(calls):
    model, input = layer_of("qint8"), torch.randn(1, 256).bfloat16()
    with qrepack.use_matmul("quanto"):
        model(input)
    model(input)
    qrepack.use_matmul("quanto")
    with pytest.raises(qrepack.QRepackError, match=r"'fast'\. Use 'fastest', or 'quanto'"):
        qrepack.use_matmul("fast")
    model(input)
    assert calls == ["torch's int8 matmul", OWN, "torch's int8 matmul"]


def test_the_variable_sets_the_default():
    code = "from qrepack._matmul.preference import is_fastest; print(is_fastest())"
    assert assert_succeeds("-c", code, QREPACK_MATMUL="quanto").strip() == "False"
    assert "QREPACK_MATMUL is 'best'" in run_python("-c", code, QREPACK_MATMUL="best").stderr


def test_a_wrong_kernel_is_noticed_on_first_use(calls, monkeypatch):
    monkeypatch.setattr(trust, "_verdicts", {})
    monkeypatch.setattr(trust, "_reported", set())
    kernel = ops.multiply_codes
    monkeypatch.setattr(ops, "multiply_codes", lambda *arguments: kernel(*arguments).roll(1, -1))
    model, input, state = layer_of("qint8"), torch.randn(1, 256).bfloat16(), torch.get_rng_state()
    with pytest.warns(qrepack.QRepackWarning, match="qrepack's qint8 matmul on cpu does not give"):
        model(input)
    assert (calls, torch.equal(state, torch.get_rng_state())) == ([DENSE], True)


def test_whatever_watches_operators_sees_the_matmul():
    model, inputs = layer_of("qint8", torch.float32), torch.randn(2, 3, 256)
    expected = model(inputs[1])
    with FlopCounterMode(display=False):
        assert_same_bits(model(inputs[1]), expected)
    assert_same_bits(make_fx(model)(inputs[0])(inputs[1]), expected)
    assert relative_error(torch.vmap(model)(inputs)[1], expected) < 1e-5
    tangent = torch.func.jvp(model, (inputs[0],), (inputs[1],))[1]
    assert relative_error(tangent, expected - model[0].bias) < 1e-5


@pytest.mark.parametrize("qtype", ["qint8", "qint4"])
@pytest.mark.parametrize("rows", [2, 100])
def test_an_output_can_be_changed_in_place(qtype, rows):
    model, input = layer_of(qtype), torch.randn(2, rows, 256).bfloat16().requires_grad_()
    model(input).mul_(2).sum().backward()
    assert relative_error(input.grad[0, 0], 2 * model[0].weight.dequantize().double().sum(0)) < 8e-3


@pytest.mark.parametrize("rows", [2, 100])
@pytest.mark.parametrize("lowered", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_keeps_small_scales(rows, lowered):
    weight = tensor_for(placed(quantized(torch.randn(64, 256) * 1e-3, "qfloat8_e5m2", None), "cpu"))
    input = torch.randn(rows, 256)
    with torch.autocast("cpu", lowered):
        found = functional.linear(input, weight)
    assert (found.dtype, relative_error(found, input @ weight.dequantize().t()) < 8e-3) == (lowered, True)


@pytest.mark.parametrize("qtype", ["qint8", "qfloat8", "qint4"])
def test_quantized_activations(qtype):
    stock = quantized_by_quanto(nn.Sequential(nn.Linear(256, 64)), qtype, activations="qint8")
    with torch.no_grad(), quanto.Calibration(streamline=False):
        stock(input := torch.randn(3, 256))
    with torch.no_grad():
        expected, found = stock(input), qrepack.to_device(stock, "cpu")(input)
    assert relative_error(found.dequantize(), expected.dequantize()) < 5e-3


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_convolution_and_its_gradient(device, dtype):
    layer = qrepack.quantize(nn.Sequential(nn.Conv2d(16, 8, 3, dtype=dtype)), "qint8")[0]
    images = torch.randn(2, 16, 9, 9).to(dtype).requires_grad_()
    wide = images.detach().double().requires_grad_()
    expected = functional.conv2d(wide, layer.weight.dequantize().detach().double(), layer.bias.detach().double())
    gradient = torch.randn_like(found := layer(images))
    torch.autograd.backward([found, expected], [gradient, gradient.double()])
    assert (found.dtype, images.grad.dtype, layer.bias.grad.dtype) == (dtype,) * 3
    assert (
        max(relative_error(found.detach(), expected.detach()), relative_error(images.grad, wide.grad))
        < TOLERANCES[dtype]
    )


@pytest.mark.parametrize("qtype", ["qint8", "qfloat8", "qint4"])
@torch.no_grad()
def test_a_shortcut_gives_what_the_general_way_gives_and_follows_every_change(qtype, monkeypatch):
    layer, input = layer_of(qtype)[0], torch.randn(1, 1, 256).bfloat16()
    first = layer(input)
    with monkeypatch.context() as patched:
        patched.setattr(linear, "multiply", None)
        assert_same_bits(layer(input), first)
    with qrepack.use_matmul("quanto"):
        assert_same_bits(layer(input), copy.deepcopy(layer)(input))
    with torch.autocast("cpu", torch.float16):
        assert functional.linear(input, layer.weight).dtype == torch.float16
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        layer(input.view(2, 128))
    for change in (
        layer.weight.neg_,
        lambda: setattr(layer.weight, "_scale", layer.weight._scale * 2),
        layer.bias.zero_,
    ):
        before = layer(input)
        change()
        assert_same_bits(layer(input), copy.deepcopy(layer)(input))
        assert not torch.equal(layer(input), before)


@pytest.mark.parametrize("layout", ["plain", "tinygemm_cpu"])
@pytest.mark.parametrize("way", ["with gradients", "autocast", "autocast to another dtype", "compiled"])
@pytest.mark.parametrize("rows", [1, 3])
def test_the_shortcut_serves_every_way_of_calling(layout, way, rows, monkeypatch):
    model, input = qrepack.to_device(layer_of("qint4"), "cpu", layout=layout), torch.randn(rows, 1, 256).bfloat16()
    monkeypatch.setattr(compiled, "_shortcuts", {})
    call = torch.compile(model, backend="aot_eager") if way == "compiled" else model
    lowered = torch.bfloat16 if way == "autocast" else torch.float16
    with torch.autocast("cpu", lowered, enabled=way.startswith("autocast")):
        first = call(input)
        monkeypatch.setattr(linear, "multiply", None)
        assert_same_bits(call(input), first)


@pytest.mark.parametrize("wanted", ["input", "weight", "bias"])
def test_the_shortcut_loses_no_gradient(wanted):
    layer, input = layer_of("qint8")[0], torch.randn(1, 256).bfloat16()
    layer(input)
    tensor = {"input": input, "weight": layer.weight, "bias": layer.bias}[wanted].requires_grad_()
    layer(input).sum().backward()
    assert tensor.grad.abs().sum() > 0


@torch.no_grad()
def test_a_shortcut_follows_memory_that_moves():
    layer, input = layer_of("qint4")[0], torch.randn(1, 256).bfloat16()
    first = layer(input)
    layer.share_memory()
    assert_same_bits(layer(input), first)


def test_compiled_layers_of_one_form_keep_their_own_weights():
    model = qrepack.quantize(nn.Sequential(*(nn.Linear(128, 128) for _ in range(3))).bfloat16(), "qint8")
    call, input = torch.compile(model.requires_grad_(False), backend="aot_eager"), torch.randn(1, 128).bfloat16()
    assert_same_bits(call(input), model(input))
    model[1].weight.neg_()
    assert_same_bits(call(input), model(input))


@pytest.mark.parametrize("way", ["no_grad", "inference_mode", "meta by default"])
def test_a_shortcuts_output_is_like_any_other(way):
    modes = {"no_grad": torch.no_grad, "inference_mode": torch.inference_mode}
    for shape in [(256,), (2, 1, 3, 256), (2, 0, 256)]:
        layer, input = layer_of("qint4")[0], torch.randn(shape).bfloat16()
        with modes.get(way, lambda: torch.device("meta"))():
            first, second = layer(input), layer(input)
        assert_same_bits(second, first)
        assert (second.stride(), second.is_inference()) == (first.stride(), way == "inference_mode")


@pytest.mark.parametrize("qtype", ["qint4", "qint2"])
@pytest.mark.parametrize("group_size", [32, 64, 96, 128])
@pytest.mark.parametrize("zero_points", [False, True])
def test_the_usual_groups_take_the_integer_kernels(isa, qtype, group_size, zero_points):
    """An input under half a unit of its run rounds to zero there, while the float kernel keeps it."""
    values = torch.zeros(48, 384)
    values[:, 0] = 3
    weight = quantized(values.bfloat16(), qtype, group_size, zero_points)
    for rows in (1, 2, 4, 30):
        input = torch.ones(rows, 384).bfloat16()
        input[:, 0] = 2**-17
        with forced_isa(isa):
            assert native_matmul(input, weight, None).abs().max() == 0
            input[:, 0] = 2**-13
            assert relative_error(native_matmul(input, weight, None), torch.full((rows, 48), 3 * 2**-13)) < 8e-3


@pytest.mark.parametrize("shape", [(192, 256), (48, 75), (16, 1)])
def test_the_backward_pass_of_qint8_takes_the_integer_kernels(shape, monkeypatch):
    monkeypatch.setattr(backward, "own_rows", lambda *_: math.inf)
    monkeypatch.setattr(backward, "_PANEL_BYTES", 0)
    monkeypatch.setattr(backward, "_LEAST_COLUMNS", 100)
    weight = quantized((torch.randn(shape) * torch.logspace(-6, 0, shape[0])[:, None]).bfloat16(), "qint8", None)
    values, tensor = weight.dequantize().double(), tensor_for(weight)
    for rows in (4, 70):
        input = torch.randn(8, rows, shape[1]).bfloat16().requires_grad_()
        gradient = torch.randn(shape[0], 8, rows).mul(1e-9).bfloat16().permute(1, 2, 0)
        with monkeypatch.context() as patched:
            patched.setattr(backward, "dense_input_gradient", None)
            (found,) = torch.autograd.grad(functional.linear(input, tensor), input, gradient)
        assert relative_error(found, gradient.double() @ values) < 8e-3
    (first,) = torch.autograd.grad(
        functional.linear(input, tensor), input, gradient.requires_grad_(), create_graph=True
    )
    (second,) = torch.autograd.grad(first.sum(), gradient)
    assert relative_error(second[0, 0], values.sum(1)) < 8e-3


@pytest.mark.parametrize(
    ("has_bfloat16", "has_amx", "most_rows"), [(False, False, math.inf), (True, False, 256), (True, True, 80)]
)
def test_the_integer_kernels_yield_only_to_instructions_for_the_dtype(monkeypatch, has_bfloat16, has_amx, most_rows):
    monkeypatch.setattr(table, "current_isa", lambda: "avx512_vnni")
    monkeypatch.setattr(table, "has_matrix_instructions", lambda: has_amx)
    monkeypatch.setattr(table, "is_slow_on_cpu", lambda dtype: dtype == torch.float16 or not has_bfloat16)
    for dtype, expected in ((torch.bfloat16, most_rows), (torch.float16, math.inf)):
        weight = quantized(torch.randn(16, 256).to(dtype), "qint8", None)
        assert table.own_rows(weight.traits(), describe(weight.device)) == expected
        for rows in (31, 32):
            takes_integers = backward._suits_integers(torch.ones(rows, 16, dtype=dtype), weight)
            assert takes_integers == (dtype == torch.bfloat16 and not has_bfloat16 and rows == 32)


def test_the_first_use_check_reaches_the_kernel_of_the_weights_group_size(monkeypatch):
    monkeypatch.setattr(trust, "_verdicts", {})
    monkeypatch.setattr(trust, "_reported", set())

    def wrong_for_96(input, weight):
        return functional.linear(input, weight.dequantize()) * (2 if weight.group_size == 96 else 1)

    weight = quantized(torch.randn(16, 192).bfloat16(), "qint4", 96)
    with pytest.warns(qrepack.QRepackWarning, match="does not give"):
        assert not trust.is_sound(wrong_for_96, weight, 1, is_own=True)
