"""Random sequences of everything that can happen to a weight, beside a dense model to which the same happens."""

import copy
import io
import warnings

import pytest
import torch
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test
from optimum import quanto
from torch import nn

import qrepack
from qrepack._weight.quantizing import surviving_share
from tests.support.models import QTYPES, checkpoint_of, layout_of
from tests.support.weight_behaviour import assert_near
from tests.support.weights import assert_same_bits

LAYER = st.integers(0, 3)  # Two Linears and two convolutions, each of the shape of its neighbour.
MODE = st.sampled_from([torch.no_grad, torch.inference_mode])
WRITES = [
    "w[0].copy_(w[1])",
    "w[0] += w[1]",
    "w[:4].lerp_(other[4:8], 0.5)",
    "w[2] = other[3] * 2",
    "w.add_(other[5])",
    "w.data.neg_()",
    "w.transpose(0, 1)[:, 6].mul_(3)",
    "torch.add(other[1], w[2], out=w[3])",
    "torch.mul(other, 2, out=w[:])",
    "torch._foreach_add_([w[0], w[1], other[2]], [w[4], other[5], w[6]])",
    "w.flatten(1).index_copy_(0, torch.tensor([7]), other.flatten(1)[:1])",
]
VIEWS = ["w[1]", "w[2:6]", "w.transpose(0, 1)", "w.flatten(1).t()", "w.detach()", "w.unbind()[3]"]


def build():
    layers = [nn.Linear(256, 16), nn.Linear(256, 16), nn.Conv2d(32, 16, 3), nn.Conv2d(32, 16, 3)]
    return nn.ModuleList(layers).bfloat16().requires_grad_(False)


def pickled(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def stored(before, wanted, module):
    """What quanto makes of the wanted values, in the groups that differ from before."""
    size = module.weight_group_size
    found = module.optimizer(wanted, module.weight_qtype, 0, *[size] * (module.weight_qtype.bits < 8))
    scale, shift = found if isinstance(found, tuple) else (found, None)
    rounded = quanto.quantize_weight(wanted, module.weight_qtype, 0, scale, shift, size, optimized=False).dequantize()
    groups = [tensor.reshape(len(scale), -1) for tensor in (before, wanted, rounded)]
    return torch.where((groups[0] == groups[1]).all(1, keepdim=True), groups[0], groups[2]).view(before.shape)


class Weights(RuleBasedStateMachine):
    def __init__(self, qtype):
        super().__init__()
        torch.manual_seed(0)
        self.model, self.dense, self.handle, self.views = build(), build(), None, []
        checkpoint_of(self.model, qtype)
        qrepack.to_device(self.model.requires_grad_(False), "cpu")
        self.take_values()

    def take_values(self):
        for ours, dense in zip(self.model, self.dense, strict=True):
            dense.weight.data, dense.bias.data = ours.weight.dequantize().clone(), ours.bias.detach().clone()

    def teardown(self):
        qrepack.unpatch()

    def would_lose(self, layer, write):
        wanted = [each.weight.clone() for each in self.dense]
        exec(write, {"torch": torch, "w": wanted[layer], "other": wanted[layer ^ 1]})
        changes = zip((each.weight for each in self.dense), wanted, self.model, strict=True)
        return any(surviving_share(old, new, stored(old, new, module)) < 0.92 for old, new, module in changes)

    @rule(layer=LAYER, write=st.sampled_from(WRITES), mode=MODE)
    def write(self, layer, write, mode):
        before = [each.weight.clone() for each in self.dense]
        if ("+=" in write or "add_" in write) and self.would_lose(layer, write):
            return  # Such an addition is rounded as a merge is, which test_a_merge_by_hand_keeps_its_update checks.
        for model in (self.model, self.dense):
            with mode(), warnings.catch_warnings():
                warnings.simplefilter("ignore", qrepack.QRepackWarning)
                exec(write, {"torch": torch, "w": model[layer].weight, "other": model[layer ^ 1].weight})
        for old, dense, module in zip(before, self.dense, self.model, strict=True):
            dense.weight.copy_(stored(old, dense.weight, module))

    @rule(layer=LAYER, view=st.sampled_from(VIEWS), mode=MODE)
    def keep_a_view(self, layer, view, mode):
        with mode():
            self.views.append([eval(view, {"w": model[layer].weight}) for model in (self.model, self.dense)])

    @rule(layer=LAYER, is_plain=st.booleans())
    def assign(self, layer, is_plain):
        value = qrepack.PackedWeight.from_quanto(self.model[layer ^ 1].weight).to("cpu", copy=True)
        self.model[layer].weight.data = (value.repack("plain") if is_plain else value).to_quanto()
        self.dense[layer].weight.data = self.dense[layer ^ 1].weight.clone()

    @precondition(lambda self: self.handle is None)
    @rule(dtype=st.sampled_from([torch.bfloat16, torch.float16, torch.float32]))
    def cast(self, dtype):
        self.views = []  # As with quanto's weights, torch refuses to convert a module while a view holds one.
        self.model.to(dtype)
        for ours, dense in zip(self.model, self.dense, strict=True):
            assert_near(ours.weight.dequantize(), dense.weight)
        self.take_values()

    @precondition(lambda self: self.handle is None)
    @rule(is_plain=st.booleans())
    def move(self, is_plain):
        self.views = []
        if not is_plain:
            qrepack.to_device(self.model, "cpu")
            return
        with qrepack.disable_optimizations():
            qrepack.to_device(self.model, "cpu")
        assert {layout_of(layer.weight) for layer in self.model} == {"plain"}

    @precondition(lambda self: self.handle is None)
    @rule(duplicate=st.sampled_from([copy.deepcopy, pickled]))
    def go_on_with_a_copy(self, duplicate):
        original, self.model, self.views = self.model, duplicate(self.model), []
        original[0].weight.zero_()

    @rule(change=st.sampled_from([qrepack.patch, qrepack.unpatch]))
    def patch(self, change):
        change()

    @rule(budget=st.sampled_from([6_500, 12_500, 10**6]))
    def offload_or_remove(self, budget):
        self.views = []
        if self.handle is None:
            self.handle = qrepack.offload(self.model, "cpu", max_memory=budget)
        else:
            self.handle = self.handle.remove()

    @invariant()
    def agrees_with_the_dense_model(self):
        for ours, dense in zip(self.model, self.dense, strict=True):
            assert torch.equal(ours.weight.dequantize(), dense.weight)
            inputs = torch.randn(2, *dense.weight.shape[1:]).to(dense.weight.dtype)
            assert_near(ours(inputs), dense(inputs), 0.05)
        for ours, dense in self.views:
            assert_same_bits(ours + 0, dense + 0)


@pytest.mark.parametrize("qtype", QTYPES)
def test_a_quantized_model_follows_a_dense_one(qtype):
    run_state_machine_as_test(
        lambda: Weights(qtype), settings=settings(max_examples=12, stateful_step_count=20, phases=[Phase.generate])
    )
