from collections import OrderedDict

import peft
import pytest
import torch
from torch import nn

import qrepack
from tests.support.libraries import tiny_llama
from tests.support.models import Checkpoint, checkpoint_of, loaded, mlp, on_meta, output_of
from tests.support.weights import assert_same_state

WRAPPERS = {
    "": lambda model: model,
    "module.": nn.DataParallel,
    "_orig_mod.": torch.compile,
    "module._orig_mod.": lambda model: nn.DataParallel(torch.compile(model)),
    "_orig_mod.module.": lambda model: torch.compile(nn.DataParallel(model)),
}


def prefixed(checkpoint, prefix):
    return Checkpoint(*({prefix + name: value for name, value in table.items()} for table in checkpoint))


@pytest.mark.parametrize("saved", WRAPPERS)
@pytest.mark.parametrize("loading", WRAPPERS)
def test_wrappers_on_either_side(saved, loading):
    checkpoint, model = checkpoint_of(mlp()), on_meta(mlp)
    qrepack.requantize(WRAPPERS[loading](model), *prefixed(checkpoint, saved))
    assert_same_state(model.state_dict(), checkpoint.state)


def test_keys_and_map_may_have_different_prefixes():
    checkpoint = checkpoint_of(mlp())
    model = loaded(Checkpoint(prefixed(checkpoint, "module.").state, checkpoint.map))
    assert_same_state(model.state_dict(), checkpoint.state)


def test_regional_compilation_in_both_directions():
    def bare():
        return nn.Sequential(mlp())

    def regional():
        return nn.Sequential(torch.compile(mlp()))

    for saved, loading in ((bare, regional), (regional, bare)):
        checkpoint = checkpoint_of(saved())
        state = loaded(checkpoint, loading).state_dict()
        assert list(state) != list(checkpoint.state)
        assert all(map(torch.equal, state.values(), checkpoint.state.values()))


@pytest.mark.parametrize("prefix", ["", "module."])
@pytest.mark.parametrize("wrap", [WRAPPERS[""], nn.DataParallel])
@pytest.mark.parametrize("alone", [True, False])
def test_a_submodule_really_named_module(prefix, wrap, alone):
    def build():
        parts = {"module": nn.ModuleDict({"head": nn.Linear(32, 16)})} | ({} if alone else {"head": nn.Linear(32, 16)})
        return nn.ModuleDict(parts)

    checkpoint, model = checkpoint_of(build()), on_meta(build)
    qrepack.requantize(wrap(model), *prefixed(checkpoint, prefix))
    assert_same_state(model.state_dict(), checkpoint.state)


def test_two_keys_for_one_tensor_are_refused():
    checkpoint = prefixed(checkpoint_of(mlp()), "module.")
    checkpoint.state["module._orig_mod.0.bias"] = checkpoint.state["module.0.bias"] + 1
    with pytest.raises(qrepack.CheckpointError, match=r"both stand for '0\.bias'"):
        loaded(checkpoint)


def test_unexpected_keys_keep_their_spelling():
    checkpoint = prefixed(checkpoint_of(mlp()), "module.")
    with pytest.warns(qrepack.QRepackWarning):
        report = qrepack.requantize(on_meta(mlp), checkpoint.state | {"module.x": torch.ones(1)}, checkpoint.map)
    assert report.unexpected_keys == ["module.x"]


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize(
    "inject", [peft.get_peft_model, lambda model, config: peft.inject_adapter_in_model(config, model)]
)
def test_a_base_checkpoint_loads_under_adapters(device, inject):
    checkpoint, tokens = checkpoint_of(tiny_llama(), exclude="lm_head"), torch.arange(6)[None]
    with torch.device(device):
        model = inject(tiny_llama(), peft.LoraConfig(target_modules=["q_proj", "down_proj"]))
    report = qrepack.requantize(model, *checkpoint)
    assert any(name.endswith("q_proj.base_layer") for name in report.layouts)
    assert all(parameter.requires_grad == ("lora_" in name) for name, parameter in model.named_parameters())
    assert torch.equal(output_of(model, tokens).logits, output_of(loaded(checkpoint, tiny_llama), tokens).logits)


def test_a_trainable_copy_of_a_layer_gets_the_layers_values():
    checkpoint = checkpoint_of(mlp(), exclude="3")
    model = peft.get_peft_model(mlp(), peft.LoraConfig(target_modules=["0"], modules_to_save=["3"]))
    qrepack.requantize(model, *checkpoint)
    assert torch.equal(output_of(model), output_of(loaded(checkpoint)))


@pytest.mark.parametrize("options", [{"use_dora": True}, {"init_lora_weights": "pissa"}])
def test_adapters_that_start_from_the_base_cannot_precede_it(options):
    model = peft.get_peft_model(mlp(), peft.LoraConfig(target_modules=["0"], **options))
    with pytest.raises(qrepack.CheckpointError, match="added after the base"):
        qrepack.requantize(model, *checkpoint_of(mlp()))


def test_half_an_adapter_is_missing():
    model = peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["0"], r=2), mlp())
    checkpoint = checkpoint_of(mlp())
    with pytest.raises(qrepack.CheckpointError, match=r"missing: 0\.lora_B\.default\.weight"):
        qrepack.requantize(model, checkpoint.state | {"0.lora_A.weight": torch.ones(2, 256)}, checkpoint.map)


@pytest.mark.parametrize("saved", WRAPPERS)
@pytest.mark.parametrize("loading", ["", "_orig_mod.module."])
def test_metadata_follows_the_renaming(saved, loading):
    checkpoint, model, versions = prefixed(checkpoint_of(mlp()), saved), on_meta(mlp), []
    state = OrderedDict(checkpoint.state)
    state._metadata = {"": {"version": 1}} | {saved[:-1]: {"version": 7}, saved + "1": {"version": 8}}
    for module in (model, model[1]):
        module._register_load_state_dict_pre_hook(
            lambda state, prefix, metadata, *_: versions.append(metadata["version"])
        )
    qrepack.requantize(WRAPPERS[loading](model), state, checkpoint.map)
    assert versions == [7, 8]
