"""How a quantized weight behaves, in every layout. A subclass provides the fixture `weight`, a frozen Parameter."""

import copy
import pickle

import pytest
import torch
from optimum import quanto
from torch import nn
from torch.nn import functional

import qrepack
from qrepack import LayoutError, PackedWeight

from .models import layout_of
from .weights import assert_same_bits

SHAPE = (256, 512)


def frozen_by_quanto(values, qtype):
    """The plain weight that quanto's `freeze` makes of these values."""
    model = nn.Sequential(nn.Linear(*values.shape[::-1], bias=False))
    model[0].weight = nn.Parameter(values.cpu())
    quanto.quantize(model, weights=qtype)
    with qrepack.disable_optimizations():
        quanto.freeze(model)
    return model[0].weight.detach()


def random_like(weight):
    return torch.randn(weight.shape).to(weight.dtype).to(weight.device)


def values_of(weight):
    return PackedWeight.from_quanto(weight).dequantize().cpu()


def assert_quantizes(weight, values):
    expected = values_of(frozen_by_quanto(values, weight.qtype))
    if weight.is_cuda:  # A GPU divides by a constant through its reciprocal.
        assert (values_of(weight) != expected).float().mean() < 0.02
    else:
        assert_same_bits(values_of(weight), expected)


def assert_near(found, expected, share=0.02):
    assert (found.cpu().float() - expected.cpu().float()).norm() < share * expected.cpu().float().norm()


def assign(weight, values):
    weight.data = values


def add_through_data(weight, values):
    weight.data += values


def add_to_rows(weight, values):
    weight.data[:4] += values


WRITES = {
    "data =": (assign, lambda old, x: x),
    "copy_": (lambda w, x: w.copy_(x), lambda old, x: x),
    "data.copy_": (lambda w, x: w.data.copy_(x), lambda old, x: x),
    "data +=": (add_through_data, lambda old, x: old + x),
    "detach().sub_": (lambda w, x: w.detach().sub_(x), lambda old, x: old - x),
    "mul_": (lambda w, x: w.mul_(x), lambda old, x: old * x),
    "out=": (lambda w, x: torch.neg(x, out=w), lambda old, x: -x),
    "_foreach": (lambda w, x: torch._foreach_mul_([w], [x]), lambda old, x: old * x),
    "[:] =": (lambda w, x: w.__setitem__(slice(None), x), lambda old, x: x),
    "view": (lambda w, x: w.view(-1).copy_(x.flatten()), lambda old, x: x),
    "by keyword": (lambda w, x: torch.narrow(input=w, dim=0, start=0, length=256).copy_(x), lambda old, x: x),
    "atleast_3d": (lambda w, x: torch.atleast_3d(w).copy_(x[..., None]), lambda old, x: x),
    "unsafe_chunk": (lambda w, x: w.unsafe_chunk(1)[0].copy_(x), lambda old, x: x),
    "shallow copy": (lambda w, x: (w.device and copy.copy(w)).copy_(x), lambda old, x: x),
    "view of a view": (lambda w, x: w.data.T[:].data.t().copy_(x), lambda old, x: x),
}


class WeightBehaviour:
    @pytest.mark.parametrize("duplicate", [torch.clone, copy.deepcopy])
    def test_copies_stay_quantized_and_apart(self, weight, duplicate):
        before, twin = values_of(weight), duplicate(weight)
        assert (layout_of(twin), twin.device) == (layout_of(weight), weight.device)
        assert isinstance(twin, nn.Parameter) == (duplicate is copy.deepcopy)
        assert twin.data_ptr() != weight.data_ptr()
        assert_same_bits(values_of(twin), before)
        twin.zero_()
        assert not values_of(twin).any()
        assert_same_bits(values_of(weight), before)

    def test_repr(self, weight):
        assert layout_of(weight) in repr(weight)

    @pytest.mark.parametrize("name", WRITES)
    @pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
    def test_a_write_takes_effect(self, weight, name, mode):
        (write, result), values, layout = WRITES[name], random_like(weight), layout_of(weight)
        earlier, before = PackedWeight.from_quanto(weight), values_of(weight)
        with mode():
            write(weight, values)
        assert (layout_of(weight), isinstance(weight, nn.Parameter)) == (layout, True)
        assert_quantizes(weight, result(before, values.cpu()))
        assert_same_bits(earlier.dequantize(), before)
        inputs = random_like(weight)[:3]
        assert_near(functional.linear(inputs, weight), inputs.cpu().float() @ values_of(weight).float().t())

    @pytest.mark.parametrize("write", [add_to_rows, lambda w, x: w[:4].add_(x), lambda w, x: w.chunk(64)[0].add_(x)])
    def test_a_write_to_some_rows_leaves_the_bits_of_the_others(self, weight, write):
        before = values_of(weight)
        write(weight, 8.0)
        assert_near(values_of(weight)[:4], before[:4] + 8, 0.05)
        assert_same_bits(values_of(weight)[4:], before[4:])

    @pytest.mark.parametrize("write", [assign, torch.Tensor.copy_, lambda w, x: w.data.copy_(x)])
    @pytest.mark.parametrize("qtype", [None, "qint2"])
    def test_a_quantized_value_replaces_the_weight(self, weight, write, qtype):
        other = qrepack.to_device(frozen_by_quanto(random_like(weight), qtype or weight.qtype), weight.device)
        write(weight, other)
        assert weight.qtype == other.qtype
        assert_same_bits(values_of(weight), values_of(other))
        inputs = random_like(weight)[:3]
        assert_near(functional.linear(inputs, weight), functional.linear(inputs, other))

    def test_aliases_see_writes_but_not_assignments(self, weight):
        alias, view = weight.data, weight[:4]
        weight.neg_()
        assert_same_bits(view.clone(), values_of(weight)[:4])
        assert_same_bits(values_of(alias), before := values_of(weight))
        weight.data = random_like(weight)
        assert_same_bits(values_of(alias), before)

    @pytest.mark.parametrize("write", ["w[0].copy_(w[1])", "w[0] += w[1]", "w[:128].lerp_(w[128:], 0.5)"])
    def test_a_write_between_views_takes_effect(self, weight, write):
        dense, transposed = values_of(weight), weight.t()
        for target in (weight, dense):
            exec(write, {"w": target})
        assert_near(values_of(weight)[0], dense[0], 0.15)
        assert_same_bits(transposed + 0, values_of(weight).t() + 0)

    def test_writes_that_cannot_work_raise(self, weight):
        before = values_of(weight)
        with pytest.raises(LayoutError, match="needs floats"):
            weight.apply_(abs)
        with pytest.raises(ValueError, match="read-only"):
            weight.float().numpy()[0] = 0
        with pytest.raises(LayoutError, match="cannot write"):
            weight.unsqueeze_(0)
        with pytest.raises(LayoutError, match=r"shape \[0\]"):
            weight.data = torch.empty(0)
        with pytest.raises(RuntimeError, match=r"no_grad"):
            weight.requires_grad_()[0] = 1
        assert_same_bits(values_of(weight), before)

    def test_a_transpose_passes_a_write_on_or_refuses_it(self, weight):
        if layout_of(weight) == "plain" and weight.qtype.bits == 8:
            for write in (lambda t: t.zero_(), lambda t: t.data[0].zero_()):
                with pytest.raises(LayoutError, match="cannot write"):
                    write(weight.t())
        else:
            weight.t().zero_()
            assert not values_of(weight).any()

    def test_views_read_like_tensors(self, weight):
        values = values_of(weight)
        assert weight[1, :3].cpu().tolist() == values[1, :3].tolist()
        assert type(weight[0] * 2) is torch.Tensor
        assert_same_bits(pickle.loads(pickle.dumps(weight[2].cpu())), values[2])

    def test_a_change_that_rounding_erases_warns(self, weight):
        with pytest.warns(qrepack.QRepackWarning, match=r"Under [1-5]0% of a change.*widen"):
            weight.data = weight.dequantize().float().add(random_like(weight) * 2e-3).to(weight.dtype)

    @pytest.mark.parametrize("write", ["w.data += a @ b", "w.data.addmm_(a, b)", "w[:] += a @ b"])
    @pytest.mark.filterwarnings("ignore:An addition turns")
    def test_a_merge_by_hand_keeps_its_update(self, weight, write):
        """The update is a fraction of a step between two codes."""
        before = weight.to(torch.float32).dequantize().cpu()
        up = random_like(weight)[:, :1].sign()
        down = random_like(weight)[:1].sign() * float(before.std()) / 128
        exec(write, {"w": weight, "a": up, "b": down})
        change = (up.float() @ down.float()).cpu()
        found = weight.to(torch.float32).dequantize().cpu() - before
        assert 0.85 < (found * change).sum() / change.square().sum() < 1.15
        inputs = random_like(weight)[:3]
        assert_near(functional.linear(inputs, weight), inputs.cpu().float() @ values_of(weight).float().t())

    @pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
    def test_a_cast_converts_the_scales(self, weight, dtype):
        plain, cast = PackedWeight.from_quanto(weight).repack("plain"), weight.to(dtype)
        found = PackedWeight.from_quanto(cast).repack("plain")
        assert cast.dtype == dtype
        assert_same_bits(found.data, plain.data)
        assert_same_bits(found.scale, plain.scale.to(dtype))
        assert dtype == weight.dtype or layout_of(cast) == found.to(weight.device).layout
        assert_near(values_of(cast), values_of(weight))

    def test_meta_and_to_empty(self, weight):
        module, values = nn.ParameterList([weight]), random_like(weight)
        assert module.to("meta")[0].is_meta
        module.to_empty(device=values.device)
        assert (module[0] is weight, weight.device) == (True, values.device)
        weight.copy_(values)
        assert_quantizes(weight, values)

    def test_the_class_rebuilds_a_parameter(self, weight):
        assert weight.device is not None  # As accelerate looks first.
        rebuilt = type(weight)(weight.to("cpu"), requires_grad=True)
        assert (isinstance(rebuilt, nn.Parameter), rebuilt.requires_grad) == (True, True)
        assert_same_bits(values_of(rebuilt), values_of(weight))

    def test_strided_inputs_in_inference_mode(self, weight):
        inputs = random_like(weight)[:6].t().contiguous().t()
        expected = functional.linear(inputs.contiguous(), weight)
        with torch.inference_mode():
            assert_near(functional.linear(inputs, weight), expected, 0.005)

    @pytest.mark.parametrize("batch", [(), (2, 3)])
    def test_gradients(self, weight, batch):
        dense = values_of(weight).float().requires_grad_()
        inputs, bias, gradient = (torch.randn(shape) for shape in ((*batch, SHAPE[1]), SHAPE[:1], (*batch, SHAPE[0])))
        ours = [tensor.to(weight.dtype).to(weight.device).detach().requires_grad_() for tensor in (inputs, bias)]
        output = functional.linear(ours[0], weight.requires_grad_(), ours[1])
        weight.data = random_like(weight)  # The gradient is that of the weight which ran.
        output.backward(gradient.to(weight.dtype).to(weight.device))
        functional.linear(inputs.requires_grad_(), dense, bias.requires_grad_()).backward(gradient)
        for found, expected in zip((*ours, weight), (inputs, bias, dense), strict=True):
            assert_near(found.grad, expected.grad)
