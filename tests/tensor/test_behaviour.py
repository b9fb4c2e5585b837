"""Weights that qrepack built, and stock ones under `patch()`."""

import contextlib
import copy
import gc
import multiprocessing.reduction
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from optimum import quanto
from torch import nn
from torch.nn import functional

import qrepack
from qrepack import PackedWeight
from tests.support.models import Checkpoint, checkpoint_of, layout_of, loaded, mlp, output_of
from tests.support.processes import assert_succeeds
from tests.support.weight_behaviour import SHAPE, WeightBehaviour, assert_near, values_of
from tests.support.weights import assert_same_bits, assert_same_state, sample

CASES = [("qint4", torch.bfloat16), ("qint4", torch.float32), ("qint8", torch.bfloat16), ("qfloat8", torch.float16)]


def stock_layer(qtype, dtype=torch.bfloat16, shape=SHAPE):
    model = nn.Sequential(nn.Linear(*shape[::-1], dtype=dtype))
    nn.init.normal_(model[0].weight)
    quanto.quantize(model, weights=qtype)
    quanto.freeze(model)
    return model.requires_grad_(False)


@pytest.fixture(params=["built", "stock under patch"])
def made(request):
    if request.param == "built":  # Unless it is told, `to_device` leaves a stock tinygemm_cpu weight in its layout.
        return lambda model: qrepack.to_device(model, "cpu", layout="plain")
    return lambda model: qrepack.patch() and model


class TestOnTheCpu(WeightBehaviour):
    @pytest.fixture(params=CASES, ids=str)
    def weight(self, request, made):
        return made(stock_layer(*request.param))[0].weight

    def test_shared_memory(self, weight):
        layout = layout_of(weight)
        assert not weight.is_shared()
        assert weight.share_memory_().is_shared()
        received = pickle.loads(multiprocessing.reduction.ForkingPickler.dumps(weight))
        assert (layout_of(received), received.is_shared()) == (layout, True)
        assert_same_bits(values_of(received), values_of(weight))

    def test_compiled_with_inductor(self, weight):
        torch.compiler.reset()
        layer = nn.Linear(*SHAPE[::-1], bias=False)
        layer.weight = weight
        results = []
        for run in (torch.compile(layer, fullgraph=True), layer):
            for batch in (3, 5):
                inputs = torch.ones(batch, SHAPE[1], dtype=weight.dtype, requires_grad=True)
                (output := run(inputs)).backward(torch.ones_like(output))
                results.append(torch.cat([output, inputs.grad], dim=1))
        assert all(map(torch.equal, results[:2], results[2:]))


def test_a_compiled_model_sees_a_write():
    torch.compiler.reset()
    model, inputs = qrepack.to_device(stock_layer("qint4"), "cpu"), torch.ones(2, SHAPE[1], dtype=torch.bfloat16)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    before = compiled(inputs)
    lacks_guards = torch.__version__ < "2.13"
    with pytest.warns(qrepack.QRepackWarning, match="compiled again") if lacks_guards else contextlib.nullcontext():
        model[0].weight.data.neg_()
    assert not torch.equal(compiled(inputs), before)
    assert torch.equal(compiled(inputs), model(inputs))


@pytest.mark.parametrize("backward", [False, True])
def test_the_matmul_operators_pass_opcheck(backward):
    weight, inputs = sample((64, 256)).weight.to("cpu").to_quanto(), torch.randn(3, 64 if backward else 256)
    names, description = weight.__tensor_flatten__()
    inner = [getattr(weight, name) for name in names]
    torch.library.opcheck(torch.ops.qrepack.packed_matmul, (inputs.bfloat16(), inner, description, backward))
    dense = torch.randn(64, 256, dtype=torch.float64, requires_grad=True)
    torch.library.opcheck(torch.ops.qrepack.matmul, (inputs.double().requires_grad_(), dense, backward))
    assert torch.autograd.gradcheck(
        torch.ops.qrepack.matmul, (inputs.double().requires_grad_(), dense, backward), fast_mode=True
    )


@pytest.mark.parametrize("inputs", [4, 8, 100, 1004, 1008])
def test_qint8_rows_that_torchs_kernel_misreads(made, inputs):
    model = made(stock_layer("qint8", shape=(5, inputs)))
    unaligned = torch.randn(3 * inputs + 1, dtype=torch.bfloat16)[1:].view(3, inputs)
    assert_near(
        model(unaligned),
        functional.linear(unaligned.float(), values_of(model[0].weight).float(), model[0].bias.float()),
    )


@pytest.mark.parametrize("qtype", ["qint2", "qint4", "qint8", "qfloat8"])
@pytest.mark.parametrize("build", [lambda: nn.Linear(48, 1), lambda: nn.Linear(256, 3), lambda: nn.Conv2d(32, 5, 3)])
def test_writes_to_odd_weights(qtype, build):
    checkpoint_of(model := nn.Sequential(build()), qtype)
    weight = qrepack.to_device(model, "cpu")[0].weight
    weight.data.copy_(values := torch.randn(weight.shape))
    weight.data[0] = values[0] = 0
    assert (weight.dequantize() - values).abs().max() < (1.5 if qtype == "qint2" else 0.3)
    again = loaded(Checkpoint(model.state_dict(), quanto.quantization_map(model)), lambda: nn.Sequential(build()))
    assert_same_bits(values_of(again[0].weight), values_of(weight))


def test_zero_points_stay_zero_points():
    weight = sample(zero_points=True).weight.to_quanto()
    weight.copy_(values := torch.rand(64, 256) + 1)
    assert PackedWeight.from_quanto(weight).shift.dtype == torch.uint8
    assert_near(weight.dequantize(), values, 0.05)


def test_autocast_feeds_the_kernel_its_dtype(made):
    model, inputs = made(stock_layer("qint4")), torch.randn(2, SHAPE[1], requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        (output := model(inputs)).sum().backward()
    assert_same_bits(output, model(inputs.bfloat16()))
    assert inputs.grad.dtype == torch.float32


def test_a_model_is_copied_cast_and_freed(made):
    model = made(loaded(checkpoint_of(mlp()), requantize=quanto.requantize))
    twin, state = copy.deepcopy(model), model.state_dict()
    assert_same_bits(output_of(twin), output_of(model))
    twin.load_state_dict(checkpoint_of(mlp()).state)
    assert_same_state(model.state_dict(), state)
    assert output_of(twin.float()).dtype == torch.float32
    gc.disable()
    try:
        layer = weakref.ref(twin[0])
        del twin
        assert layer() is None
    finally:
        gc.enable()


def test_a_pickle_means_the_same_on_another_instruction_set(tmp_path, made):
    model = made(stock_layer("qint4"))
    torch.save((model, values_of(model[0].weight)), tmp_path / "model.pt")
    code = f"""import torch
model, values = torch.load({str(tmp_path / "model.pt")!r}, weights_only=False)
assert torch.equal(model[0].weight.dequantize(), values)
assert (model(torch.eye(512).bfloat16()) - model[0].bias - values.t()).abs().max() < 0.1"""
    assert_succeeds("-c", code, ATEN_CPU_CAPABILITY="default")


def test_contiguous_gives_a_contiguous_weight():
    stock = quanto.quantize_weight(torch.randn(32, 16).t(), quanto.qint8, 0, torch.full((16, 1), 0.03))
    weight = qrepack.to_device(stock, "cpu")
    assert (weight.is_contiguous(), weight.contiguous().is_contiguous()) == (False, True)
    assert torch.equal(weight.contiguous().dequantize(), stock.dequantize())


@pytest.mark.parametrize("qtype", ["qint4", "qint8"])
def test_a_dense_layer_can_take_a_view_as_its_data(made, qtype):
    weight, part = made(stock_layer(qtype))[0].weight, nn.Linear(SHAPE[1], SHAPE[0] // 2)
    part.weight.data = weight.data.chunk(2)[1]
    assert_same_bits(part.weight * 1, values_of(weight)[SHAPE[0] // 2 :])
    assert f"{weight[0, 0]:.2f}" == f"{values_of(weight)[0, 0]:.2f}"
    assert weight.t().tolist() == values_of(weight).t().tolist()


def test_a_view_sees_a_write_into_the_scales(made):
    weight = made(stock_layer("qint8"))[0].weight
    before, view = values_of(weight), weight[0]
    weight._scale.data.mul_(2)
    assert_same_bits(view.mul_(1).clone(), before[0] * 2)
    assert_same_bits(values_of(weight), before * 2)


def test_threads_that_write_to_different_rows_lose_nothing():
    weight = qrepack.to_device(stock_layer("qint8", shape=(32, 512)), "cpu")[0].weight
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda row: weight[row].fill_(127.0), range(32)))
    assert (values_of(weight) == 127).all()


def test_a_move_that_changes_nothing_keeps_aliases():
    model = qrepack.to_device(stock_layer("qint4"), "cpu")
    alias = model[0].weight.data
    qrepack.to_device(model, "cpu")
    alias.zero_()
    assert not values_of(model[0].weight).any()


@pytest.mark.parametrize("qtype", ["qint4", "qint8"])
def test_second_derivatives_reach_the_weight(made, qtype):
    weight = made(stock_layer(qtype, torch.float32, (8, 256)))[0].weight.requires_grad_()
    dense, inputs = values_of(weight).requires_grad_(), torch.randn(3, 256, requires_grad=True)
    for each in (weight, dense):
        (gradient,) = torch.autograd.grad(functional.linear(inputs, each).square().sum(), inputs, create_graph=True)
        gradient.square().sum().backward()
    assert_near(weight.grad, dense.grad, 1e-4)


def test_an_offloaded_weight_refuses_other_attributes():
    with qrepack.offload(model := stock_layer("qint8"), "cpu"), pytest.raises(qrepack.LayoutError, match="remove"):
        model[0].weight._scale = model[0].weight._scale.clone()
