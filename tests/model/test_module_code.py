"""Hooks, loaders and extra state that modules bring along."""

import gc

import pytest
import torch
from torch import nn

import qrepack
from tests.support.models import checkpoint_of, loaded, mlp, on_meta, output_of
from tests.support.weights import assert_same_state


def normalized():
    return nn.Sequential(nn.Linear(256, 8), nn.BatchNorm1d(8))


def test_a_modules_own_loader_does_not_alias_the_checkpoint():
    source = normalized()
    source(torch.randn(4, 256))
    checkpoint = checkpoint_of(source)
    expected = {key: value.clone() for key, value in checkpoint.state.items()}
    model = loaded(checkpoint, normalized)
    for tensor in checkpoint.state.values():
        tensor.zero_()
    assert_same_state(model.state_dict(), expected)


def test_a_modules_own_loader_sees_versions_and_reports_errors():
    checkpoint = checkpoint_of(normalized())
    del checkpoint.state["1.num_batches_tracked"]
    with pytest.raises(qrepack.CheckpointError, match="num_batches_tracked"):
        loaded(checkpoint, normalized)
    unversioned = checkpoint._replace(state=dict(checkpoint.state))
    assert loaded(unversioned, normalized)[1].num_batches_tracked == 0
    unversioned.state["1.running_mean"] = torch.ones(3)
    with pytest.raises(qrepack.CheckpointError, match=r"1\.running_mean"):
        loaded(unversioned, normalized)


def test_hooks_survive_and_run():
    checkpoint, model, calls = checkpoint_of(mlp()), on_meta(mlp), []
    legacy = {key.replace("0.bias", "0.b"): value for key, value in checkpoint.state.items()}

    def rename(module, state, prefix, *_):
        assert module is model[0]
        state[prefix + "bias"] = state.pop(prefix + "b")

    model[0].register_load_state_dict_pre_hook(rename)
    model[0].register_load_state_dict_post_hook(lambda *_: calls.append("loaded"))
    handle = model[0].register_forward_hook(lambda *_: calls.append("forward"))
    for _ in range(2):
        qrepack.requantize(model, legacy, checkpoint.map)
        gc.collect()
    output_of(model)
    handle.remove()
    output_of(model)
    assert calls == ["loaded", "loaded", "forward"]
    assert "0.b" in legacy
    assert_same_state(model.state_dict(), checkpoint.state)


def test_extra_state():
    class Counted(nn.Sequential):
        state = None

        def get_extra_state(self):
            return self.state

        def set_extra_state(self, state):
            self.state = state

    source = Counted(*mlp())
    source.state = {"steps": [3]}
    model = loaded(checkpoint_of(source), lambda: Counted(*mlp()))
    assert model.state == source.state
    assert model.state["steps"] is not source.state["steps"]


def test_a_loader_that_writes_in_place_leaves_the_checkpoint_alone():
    class Doubling(nn.LayerNorm):
        def _load_from_state_dict(self, *arguments):
            super()._load_from_state_dict(*arguments)
            self.weight.data.mul_(2)

    checkpoint = checkpoint_of(nn.Sequential(nn.LayerNorm(2)))
    assert loaded(checkpoint, lambda: nn.Sequential(Doubling(2)))[0].weight.tolist() == [2, 2]
    assert checkpoint.state["0.weight"].tolist() == [1, 1]
