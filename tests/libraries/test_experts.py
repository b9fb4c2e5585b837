"""Mixtures of experts, compared with the library's float model that holds the same rounded weights."""

import copy
import json
import pickle

import peft
import pytest
import torch
from optimum import quanto
from safetensors.torch import load_file, save_file
from torch import nn

import qrepack
from qrepack._files.places import Place
from qrepack._files.stored_tensors import StoredTensors
from qrepack._model.unfolding import Expert, ExpertList
from qrepack._runtime import memory
from qrepack._runtime.scratch import Scratch
from tests.support import architectures
from tests.support.libraries import IS_VERSION_5
from tests.support.processes import assert_succeeds

IDS = torch.arange(3, 15)[None]
FUSED = ["mixtral", "qwen3_moe", "olmoe", "gpt_oss", "deepseek_v3", "llama4_text"] if IS_VERSION_5 else ["llama4_text"]
EXPERTS = "*.experts"
needs_version_5 = pytest.mark.skipif(not IS_VERSION_5, reason="version 4 has a Linear for each expert")


@pytest.fixture(scope="module", params=FUSED)
def saved(request, tmp_path_factory):
    (model := architectures.build(request.param)).save_pretrained(folder := tmp_path_factory.mktemp("float"))
    return type(model), folder


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    (model := architectures.build("mixtral")).save_pretrained(folder := tmp_path_factory.mktemp("float"))
    return type(model), folder


@torch.no_grad()
def logits(model, ids=IDS):
    return model(ids).logits


def rounded_like(model, folder):
    dense = type(model).from_pretrained(folder)
    for key in dict(dense.named_parameters()):
        if (values := architectures.dequantized(model, key)) is not None:
            dense.get_parameter(key).data = values
    return dense


def stacks_in(model):
    return {name: module for name, module in model.named_modules() if isinstance(module, ExpertList)}


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("qtype", ["qint8", "qfloat8", "qint4"])
def test_loading_quantizing_and_reloading_agree_with_the_float_model(saved, qtype, tmp_path):
    cls, folder = saved
    model = qrepack.from_pretrained(cls, folder, weights=qtype)
    assert stacks_in(model)
    assert [key for key, tensor in model.named_parameters() if tensor.ndim == 3] == []
    assert_close(logits(model), logits(rounded_like(model, folder)))
    assert torch.equal(logits(qrepack.quantize(cls.from_pretrained(folder), qtype)), logits(model))
    model.save_pretrained(tmp_path)
    for options in ({}, {"mmap": True}, {"weights": qtype}):
        assert torch.equal(logits(qrepack.from_pretrained(cls, tmp_path, **options)), logits(model))


@pytest.mark.parametrize("qtype", ["qint8", "qint4"])
def test_the_floats_of_all_experts_pass_through_the_same_memory(saved, qtype, monkeypatch):
    expected, lend, addresses = logits(qrepack.from_pretrained(*saved, weights=qtype)), Scratch.empty, []

    def recorded(self, size, dtype):
        addresses.append((tensor := lend(self, size, dtype)).data_ptr())
        return tensor

    monkeypatch.setattr(memory, "LARGE_BYTES", 1024)
    monkeypatch.setattr(Scratch, "empty", recorded)
    model = qrepack.from_pretrained(*saved, weights=qtype)
    # A matrix that lies in the file as it is needs no such memory, since the native pass quantizes it.
    joined = sum(len(experts) for name, experts in stacks_in(model).items() if name.endswith("gate_up_proj"))
    assert len(addresses) >= joined > len(set(addresses))
    assert torch.equal(logits(model), expected)


def test_routers_stay_float(saved):
    model = qrepack.from_pretrained(*saved, weights="qint8")
    routers = [tensor for key, tensor in model.named_parameters() if key.endswith((".gate.weight", ".router.weight"))]
    assert {type(tensor) for tensor in routers} == {nn.Parameter}


def test_no_stack_is_read_whole(saved, monkeypatch):
    sizes = []
    monkeypatch.setattr(StoredTensors, "allows_batches", False)
    monkeypatch.setattr(Place, "check", lambda place, values: sizes.append(place.header))  # It follows each read.
    stack = torch.stack
    monkeypatch.setattr(torch, "stack", lambda parts, *a, **k: parts[0].is_meta and stack(parts, *a, **k).to("meta"))
    assert stacks_in(qrepack.from_pretrained(*saved, weights="qint8"))
    assert sizes
    assert [header for header in sizes if len(header.shape) == 3] == []


def test_a_token_runs_only_its_own_experts(saved):
    model, calls = qrepack.from_pretrained(*saved, weights="qint8"), []
    for expert in (module for module in model.modules() if isinstance(module, Expert)):
        expert.register_forward_hook(lambda _, inputs, output: calls.append(len(output)))
    logits(model, IDS[:, :1])
    assert calls == [1] * model.config.num_experts_per_tok * len(stacks_in(model))


def test_gradients_reach_the_inputs(saved):
    model = qrepack.from_pretrained(*saved, weights="qint8").requires_grad_(False)
    inputs = torch.randn(1, 6, model.config.hidden_size, requires_grad=True)
    found, expected = (
        torch.autograd.grad(each(inputs_embeds=inputs).logits.square().sum(), inputs)[0]
        for each in (model, rounded_like(model, saved[1]))
    )
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)


def test_it_generates_what_the_float_model_does(saved):
    model = qrepack.from_pretrained(*saved, weights="qint8")
    options = {"max_new_tokens": 4, "do_sample": False, "disable_compile": True}
    assert torch.equal(model.generate(IDS, **options), rounded_like(model, saved[1]).generate(IDS, **options))


def test_it_moves_offloads_and_is_copied(saved, tmp_path):
    expected = logits(model := qrepack.from_pretrained(*saved, weights="qint4"))
    with qrepack.offload(model, "cpu", max_memory="100MB"):
        assert torch.equal(logits(model), expected)
    assert torch.equal(logits(qrepack.to_device(model, "cpu")), expected)
    assert torch.equal(logits(copy.deepcopy(model)), expected)
    qrepack.save(model, tmp_path / "saved")
    for source, options in ((saved[1], {"weights": "qint4", "offload_folder": tmp_path}), (tmp_path / "saved", {})):
        places = {"model.layers.1": "disk"}
        places |= dict.fromkeys(
            ["model.layers.0", "model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"], "cpu"
        )
        assert torch.equal(logits(qrepack.from_pretrained(saved[0], source, device_map=places, **options)), expected)


def test_widening_gives_the_librarys_own_model_back(saved, tmp_path):
    model = qrepack.from_pretrained(*saved, weights="qint8")
    expected = logits(rounded_like(model, saved[1]))
    qrepack.widen(model, "float")
    assert not stacks_in(model)
    qrepack.save(model, tmp_path)
    assert torch.equal(logits(saved[0].from_pretrained(tmp_path)), expected)
    assert_close(logits(model), expected)


@pytest.mark.parametrize(("exclude", "kept"), [(EXPERTS, set()), ("*.experts.down_proj", {"gate_up_proj"})])
def test_a_pattern_leaves_stacks_float(saved, exclude, kept, tmp_path):
    model = qrepack.from_pretrained(*saved, weights="qint8", exclude=exclude)
    assert {name.rpartition(".")[2] for name in stacks_in(model)} == kept
    assert_close(logits(model), logits(rounded_like(model, saved[1])))
    qrepack.save(model, tmp_path)
    assert (tmp_path / "quanto_qmap.json").exists() == (not kept)
    assert torch.equal(
        logits(qrepack.from_pretrained(saved[0], tmp_path, weights="qint8", exclude=exclude)), logits(model)
    )
    with pytest.raises(qrepack.CheckpointError, match="is quantized already"):
        qrepack.from_pretrained(saved[0], tmp_path, weights="qint8", include="*")
    whole = qrepack.from_pretrained(*saved, weights="qint8")
    assert torch.equal(logits(qrepack.quantize(model, "qint8", include=EXPERTS)), logits(whole))


def test_a_failed_load_leaves_the_stacks(saved, tmp_path):
    cls, folder = saved
    state = load_file(folder / "model.safetensors")
    del state["model.norm.weight"]
    save_file(state, tmp_path / "model.safetensors")
    expected = logits(model := cls.from_pretrained(folder))
    with pytest.raises(qrepack.CheckpointError, match="missing"):
        qrepack.load(model, tmp_path, weights="qint8")
    assert torch.equal(logits(model), expected)
    qrepack.load(model, folder, weights="qint8")
    qrepack.load(model, folder, weights="qint8")
    assert torch.equal(logits(model), logits(qrepack.from_pretrained(cls, folder, weights="qint8")))


def test_a_state_dict_goes_into_a_new_model_and_into_a_loaded_one(saved):
    model, other = (qrepack.from_pretrained(*saved, weights="qint4") for _ in range(2))
    for scale in (module.weight._scale for module in other.modules() if isinstance(module, Expert)):
        scale.zero_()
    qrepack.requantize(new := saved[0](model.config).eval(), model.state_dict(), quanto.quantization_map(model))
    other.load_state_dict(model.state_dict())
    assert torch.equal(logits(new), logits(model))
    assert torch.equal(logits(other), logits(model))


def test_the_command_writes_the_same_model(saved, tmp_path, capsys):
    from qrepack._cli.main import main

    assert not main(["quantize", str(saved[1]), str(tmp_path), "--weights", "qint8"])
    printed = capsys.readouterr().out
    assert "% of the parameters' bytes" in printed
    assert "Left as floats: model.embed_tokens.weight" in printed
    expected = logits(qrepack.from_pretrained(*saved, weights="qint8"))
    assert torch.equal(logits(qrepack.from_pretrained(saved[0], tmp_path)), expected)


def test_a_compiled_model_runs(saved):
    model = qrepack.from_pretrained(*saved, weights="qint8")
    experts = next(
        module
        for name, module in model.named_modules()
        if name.endswith((".mlp", ".feed_forward")) and hasattr(module, "experts")
    )
    inputs = torch.randn(1, 5, model.config.hidden_size)
    with torch.no_grad():
        assert_close(torch.compile(experts, backend="aot_eager")(inputs), experts(inputs))


def test_a_pickle_runs_in_a_new_process(mixtral, tmp_path):
    model = qrepack.from_pretrained(*mixtral, weights="qint8")
    (tmp_path / "model").write_bytes(pickle.dumps((model, IDS, logits(model))))
    code = "import pickle, torch; m, i, e = pickle.load(open({!r}, 'rb')); torch.testing.assert_close(m(i).logits, e)"
    assert_succeeds("-c", code.format(str(tmp_path / "model")))


def test_stock_quanto_refuses_the_checkpoint(saved, tmp_path):
    qrepack.save(qrepack.from_pretrained(*saved, weights="qint8"), tmp_path)
    with pytest.raises(ValueError, match="No quantization map"):
        quanto.QuantizedModelForCausalLM.from_pretrained(str(tmp_path))


@needs_version_5
def test_an_adapter_on_a_stack_keeps_it_float(mixtral):
    config = peft.LoraConfig(target_modules=[], target_parameters=["experts.down_proj"], init_lora_weights=False)
    expected = logits(model := peft.get_peft_model(mixtral[0].from_pretrained(mixtral[1]), config).eval())
    assert not stacks_in(qrepack.quantize(model, "qint8"))
    torch.testing.assert_close(logits(model), expected, rtol=0, atol=0.05)


@needs_version_5
def test_an_adapter_for_stacks_is_never_dropped(mixtral, tmp_path):
    config = peft.LoraConfig(
        target_modules=["q_proj"], target_parameters=["experts.down_proj"], init_lora_weights=False
    )
    peft.get_peft_model(mixtral[0].from_pretrained(mixtral[1]), config).save_pretrained(tmp_path)
    model = qrepack.from_pretrained(*mixtral, weights="qint8")
    expected = logits(peft.PeftModel.from_pretrained(rounded_like(model, mixtral[1]), tmp_path))
    with pytest.warns(qrepack.QRepackWarning, match="were dequantized"):
        assert_close(logits(peft.PeftModel.from_pretrained(model, tmp_path)), expected)
    assert {name.rpartition(".")[2] for name in stacks_in(model)} == {"gate_up_proj"}
    with pytest.warns(qrepack.QRepackWarning, match="were dequantized"):
        assert_close(logits(qrepack.from_pretrained(mixtral[0], tmp_path, weights="qint8")), expected)


@pytest.mark.filterwarnings("ignore:PEFT adapts only float stacks")
@pytest.mark.parametrize("targets", ["all-linear", ["q_proj", "down_proj"]], ids=str)
def test_a_config_gives_the_adapter_that_the_float_model_gets(targets, tmp_path):
    (dense := architectures.build("llama4_text")).save_pretrained(tmp_path)
    models = qrepack.from_pretrained(type(dense), tmp_path, weights="qint8"), dense
    excluded = {"exclude_modules": ["router"]}
    adapted = [peft.get_peft_model(model, peft.LoraConfig(target_modules=targets, **excluded)) for model in models]
    found, expected = ([key for key, p in model.named_parameters() if p.requires_grad] for model in adapted)
    assert found == expected


def as_version_4_quantized(folder, destination, qtypes, has_map):
    """Writes what quanto saves for a Mixtral of version 4, whose keys the float checkpoint still has."""
    state, rounded, entries = load_file(folder / "model.safetensors"), {}, {}
    for key in [key for key in state if ".layers." in key and state[key].ndim == 2]:
        if qtype := qtypes(key):
            layer = nn.Sequential(nn.Linear(*state[key].shape[::-1], bias=False))
            layer[0].weight.data = state.pop(key)
            quanto.quantize(layer, qtype)
            quanto.freeze(layer)
            state |= {key.removesuffix("weight") + name: value for name, value in layer[0].state_dict().items()}
            rounded[key] = layer[0].weight.dequantize().detach()
            entries[key.removesuffix(".weight")] = {"weights": qtype, "activations": "none"}
    for name, tensors in (("old", state), ("rounded", load_file(folder / "model.safetensors") | rounded)):
        (destination / name).mkdir()
        (destination / name / "config.json").write_text((folder / "config.json").read_text())
        save_file(tensors, destination / name / "model.safetensors", {"format": "pt"})
    if has_map:
        (destination / "old/quanto_qmap.json").write_text(json.dumps(entries))
    return state, entries


@pytest.mark.parametrize("has_map", [True, False])
@pytest.mark.parametrize("qtype", ["qint8", "qfloat8_e4m3fn", "qint4", "qint2"])
def test_a_checkpoint_of_version_4_loads_exactly(mixtral, qtype, has_map, tmp_path):
    cls, folder = mixtral
    state, entries = as_version_4_quantized(folder, tmp_path, lambda key: qtype, has_map)
    expected = logits(cls.from_pretrained(tmp_path / "rounded"))
    model = qrepack.from_pretrained(cls, tmp_path / "old")
    assert_close(logits(model), expected)
    qrepack.requantize(new := cls(model.config).eval(), state, entries)
    assert_close(logits(new), expected)
    qrepack.save(model, tmp_path / "new")
    assert_close(logits(qrepack.from_pretrained(cls, tmp_path / "new")), expected)


@needs_version_5
@pytest.mark.parametrize("other", [None, "qint4"])
def test_rows_that_cannot_be_joined_are_refused(mixtral, other, tmp_path):
    as_version_4_quantized(mixtral[1], tmp_path, lambda key: other if ".w3." in key else "qint8", True)
    with pytest.raises(qrepack.CheckpointError, match="under transformers 4"):
        qrepack.from_pretrained(mixtral[0], tmp_path / "old")


@needs_version_5
def test_a_missing_expert_is_refused(mixtral, tmp_path):
    state = {
        key: value for key, value in load_file(mixtral[1] / "model.safetensors").items() if ".experts.1." not in key
    }
    save_file(state, tmp_path / "model.safetensors")
    with pytest.raises(qrepack.CheckpointError, match=r"expected shape \[4,"):
        qrepack.load(mixtral[0].from_pretrained(mixtral[1]), tmp_path, weights="qint8")


@needs_version_5
@pytest.mark.filterwarnings("ignore:PEFT adapts only float stacks")
def test_an_adapter_for_shared_and_routed_experts_reaches_both(tmp_path):
    (dense := architectures.build("deepseek_v3")).save_pretrained(tmp_path / "base")
    config = peft.LoraConfig(target_modules=["down_proj"], init_lora_weights=False)
    (adapted := peft.get_peft_model(dense, config)).save_pretrained(tmp_path / "adapter")
    model = qrepack.from_pretrained(type(dense), tmp_path / "base", weights="qint8")
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["down_proj"]))
    found, expected = ([key for key, p in each.named_parameters() if p.requires_grad] for each in (model, adapted))
    assert found == expected
    assert any(".experts." in key for key in found)
    assert not any(parameter.is_meta for parameter in model.parameters())


@needs_version_5
@pytest.mark.parametrize("part", ["experts", "mlp"])
def test_a_trainable_copy_has_float_stacks(mixtral, part):
    models = qrepack.from_pretrained(*mixtral, weights="qint8"), mixtral[0].from_pretrained(mixtral[1])
    expected = logits(models[0])
    adapted = [
        peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], modules_to_save=[part]))
        for model in models
    ]
    assert_close(logits(adapted[0]), expected)
    for model in adapted:
        model(IDS, labels=IDS).loss.backward()
    found, wanted = ({key for key, p in model.named_parameters() if p.grad is not None} for model in adapted)
    assert found == wanted


@needs_version_5
def test_an_adapter_for_offloaded_stacks_is_refused_by_name(mixtral):
    expected = logits(model := qrepack.from_pretrained(*mixtral, weights="qint8"))
    config = peft.LoraConfig(target_modules=[], target_parameters=["experts.down_proj"])
    with (
        qrepack.offload(model, "cpu", max_memory="100MB"),
        pytest.raises(qrepack.QRepackError, match="down_proj is offl"),
    ):
        peft.get_peft_model(model, config)
    assert torch.equal(logits(model), expected)


@pytest.mark.parametrize("name", [*FUSED, "gpt2"])
def test_a_dequantized_state_is_saved_as_the_float_model_has_it(name, tmp_path):
    (dense := architectures.build(name)).save_pretrained(tmp_path / "float")
    model = qrepack.from_pretrained(type(dense), tmp_path / "float", weights="qint8")
    state = {key: p.dequantize() if isinstance(p, quanto.QTensor) else p for key, p in model.named_parameters()}
    buffers = {key: value for key, value in dense.named_buffers() if key in dense.state_dict()}
    for given, expected in ((state | buffers, model), (dense.state_dict(), dense)):
        model.save_pretrained(tmp_path / "saved", state_dict=given)
        assert_close(logits(type(dense).from_pretrained(tmp_path / "saved")), logits(expected))
