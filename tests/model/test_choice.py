"""`weights` as patterns, and the layers that stay float by default."""

import copy

import diffusers
import peft
import pytest
import torch
import transformers
from optimum import quanto
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import AutoModelForCausalLM

import qrepack
from qrepack._cli.main import main
from tests.support import architectures
from tests.support.foreign_files import assert_values, qtypes_in, values_in, write_comfy, write_compressed
from tests.support.libraries import IS_VERSION_5, logits_of, saved_to, seeded_llama
from tests.support.pipelines import image_of, tiny_flux_pipeline

MIXED = {"*.v_proj": "qint8", "*.mlp.down_proj": "float", "*": "qint4"}
UNET_OUTSIDE = {"conv_in", "conv_out", "time_embedding.linear_1", "time_embedding.linear_2"}


def last_parts(model):
    return {name.rpartition(".")[2]: qtype for name, qtype in qtypes_in(model).items()}


def float_layers(model):
    return {name for name, layer in model.named_modules() if type(layer) in (nn.Linear, nn.Conv2d)}


def every_way(dense, folder, weights, **options):
    """Quantize on each way in, check that all agree, and return the models."""
    cls = type(dense)
    floats = saved_to(folder / "float", dense)
    qrepack.convert(floats, folder / "converted", weights=weights, **options)
    qrepack.load(loaded := copy.deepcopy(dense), floats, weights=weights, **options)
    models = [
        qrepack.quantize(copy.deepcopy(dense), weights, **options),
        loaded,
        qrepack.from_pretrained(cls, floats, weights=weights, **options),
        qrepack.from_pretrained(cls, folder / "converted"),
        qrepack.from_pretrained(cls, folder / "converted", weights=weights, **options),
    ]
    for model in models[1:]:
        assert qtypes_in(model) == qtypes_in(models[0])
        assert_values(model, values_in(models[0]))
    return models


def is_tied(model):
    return model.get_output_embeddings().weight is model.get_input_embeddings().weight


def test_the_first_match_wins(tmp_path):
    model = every_way(dense := seeded_llama(), tmp_path, MIXED, group_size=32)[0]
    usual = dict.fromkeys(["q_proj", "k_proj", "o_proj", "gate_proj", "up_proj", "lm_head"], "qint4")
    assert last_parts(model) == usual | {"v_proj": "qint8"}
    qrepack.quantize(dense, "qint8", include="*.v_proj")
    qrepack.quantize(dense, "qint4", group_size=32, exclude=["*.v_proj", "*.down_proj"])
    assert torch.equal(logits_of(model), logits_of(dense))


@pytest.mark.parametrize(
    ("weights", "options", "expected"),
    [
        ({"*.v_proj": quanto.qint8, "*.up_proj": "qint2"}, {}, {"v_proj": "qint8", "up_proj": "qint2"}),
        (
            MIXED,
            {"include": ["*.v_proj", "*.mlp.*"], "exclude": "*.gate_proj"},
            {"v_proj": "qint8", "up_proj": "qint4"},
        ),
        ({"lm_head": "qint8", "model.*": None}, {}, {"lm_head": "qint8"}),
        ({"*.embed_tokens": "qint8"}, {}, {"embed_tokens": "qint8", "lm_head": "qint8"}),
        ({"*.embed_tokens": "qint8", "lm_head": "float"}, {}, {"embed_tokens": "qint8"}),
    ],
)
def test_patterns_choose_layers_too(weights, options, expected):
    assert last_parts(qrepack.quantize(seeded_llama(tie_word_embeddings=True), weights, **options)) == expected


def test_a_tied_head_shares_the_codes_of_a_named_embedding(tmp_path):
    weights = {"*.embed_tokens": "qint8", "*": "qint4"}
    for model in every_way(seeded_llama(tie_word_embeddings=True), tmp_path, weights):
        assert is_tied(model)
        assert (last_parts(model)["lm_head"], last_parts(model)["q_proj"]) == ("qint8", "qint4")


def test_patterns_see_through_peft_and_leave_its_adapters():
    model = peft.get_peft_model(seeded_llama(), peft.LoraConfig(target_modules=["v_proj"]))
    found = qtypes_in(qrepack.quantize(model, {"model.layers.0.self_attn.v_proj": "qint8", "*": "qint4"}))
    assert {name.split("self_attn.")[1]: qtype for name, qtype in found.items() if "v_proj" in name} == {
        "v_proj.base_layer": "qint8"
    }


@pytest.mark.skipif(not IS_VERSION_5, reason="version 4 has a Linear for each expert")
def test_experts_get_their_own_qtype(tmp_path):
    model = every_way(architectures.build("mixtral"), tmp_path, {"*.experts": "qint4", "*": "qint8"})[0]
    assert {("experts" in name, qtype) for name, qtype in qtypes_in(model).items()} == {
        (True, "qint4"),
        (False, "qint8"),
    }


def test_a_quantized_source_is_converted_by_the_patterns_and_not_loaded_against_them(tmp_path):
    qrepack.save(first := qrepack.quantize(seeded_llama(), "qint8"), tmp_path / "qint8")
    with pytest.raises(qrepack.CheckpointError, match="q_proj as qint8, not as qint4"):
        qrepack.from_pretrained(AutoModelForCausalLM, tmp_path / "qint8", weights=MIXED)
    qrepack.convert(tmp_path / "qint8", tmp_path / "mixed", weights=MIXED)
    model = qrepack.from_pretrained(AutoModelForCausalLM, tmp_path / "mixed")
    assert qtypes_in(model) == qtypes_in(qrepack.quantize(seeded_llama(), MIXED))
    key = "model.layers.0.self_attn.v_proj.weight"
    assert torch.equal(values_in(model)[key], values_in(first)[key])


def test_compressed_tensors_are_read_and_written_by_the_patterns(tmp_path):
    weights = {"*.mlp.*": "qint4", "*.self_attn.*": "qint8"}
    values = write_compressed(tmp_path / "source", seeded_llama(), {"num_bits": 8, "strategy": "channel"})
    qrepack.convert(tmp_path / "source", tmp_path / "mixed", to="compressed-tensors", weights=weights, group_size=32)
    for name in ("source", "mixed"):
        model = qrepack.from_pretrained(AutoModelForCausalLM, tmp_path / name, weights=weights)
        assert qtypes_in(model) == qtypes_in(qrepack.quantize(seeded_llama(), weights))
        assert_values(model.model.layers[0].self_attn, {k.split("attn.")[-1]: v for k, v in values.items()})
    if IS_VERSION_5:
        theirs = AutoModelForCausalLM.from_pretrained(tmp_path / "mixed")
        torch.testing.assert_close(logits_of(theirs), logits_of(model), rtol=1e-4, atol=1e-5)


def test_a_merge_asks_the_patterns_for_each_layers_qtype(tmp_path):
    qrepack.save(qrepack.quantize(seeded_llama(), "qint4"), tmp_path / "qint4")
    config = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
    peft.get_peft_model(seeded_llama(), config).save_pretrained(tmp_path / "adapter")
    options = {"merge": tmp_path / "adapter", "weights": {"*.v_proj": "qint8", "*": "qint4"}}
    qrepack.convert(tmp_path / "qint4", tmp_path / "merged", **options)
    model = qrepack.from_pretrained(AutoModelForCausalLM, tmp_path / "qint4", **options)
    assert last_parts(model)["v_proj"] == "qint8"
    assert_values(qrepack.from_pretrained(AutoModelForCausalLM, tmp_path / "merged"), values_in(model))
    options["weights"] = {"*.q_proj": "qint8", "*": "qint4"}
    with pytest.raises(qrepack.CheckpointError, match="would lose the adapter"):
        qrepack.convert(tmp_path / "qint4", tmp_path / "lost", **options)


def test_patterns_on_the_command_line_with_and_without_a_config(tmp_path, capsys):
    floats = saved_to(tmp_path / "float", seeded_llama())
    words = [word for pair in MIXED.items() for word in ("--weights", "=".join(pair).removeprefix("*="))]
    assert main(["quantize", *words, str(floats), str(tmp_path / "with")]) == 0
    assert "Quantized 7 layers to qint8 and qint4" in capsys.readouterr().out
    (floats / "config.json").unlink()
    words = ["--weights", "lm_head=qint4", *words, "--group-size", "32"]
    assert main(["quantize", *words, str(floats), str(tmp_path / "without")]) == 0
    for name in ("with", "without"):
        qrepack.load(model := seeded_llama(), tmp_path / name)
        assert qtypes_in(model) == qtypes_in(qrepack.quantize(seeded_llama(), MIXED))
    assert [path.name for path in (tmp_path / "without").glob("*qmap.json")] == ["qrepack_qmap.json"]
    assert main(["quantize", str(floats), str(tmp_path / "twice"), "--weights", "qint4", "--weights", "qint8"]) == 1
    assert "an earlier --weights" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("weights", "error", "message"),
    [
        ({"v_proj": "qint8", "*": "qint4"}, ValueError, r"weights has the pattern 'v_proj'.*self_attn\.v_proj"),
        ({"*.v_proj": "int8"}, qrepack.QRepackError, r"weights\['\*\.v_proj'\] is 'int8'"),
        ({"*": "float"}, qrepack.QRepackError, "quantizes nothing"),
        ({}, qrepack.QRepackError, "quantizes nothing"),
        ({0: "qint8"}, TypeError, "keys of weights are patterns"),
    ],
)
def test_wrong_patterns_change_nothing(weights, error, message):
    with pytest.raises(error, match=message):
        qrepack.quantize(model := seeded_llama(), weights)
    assert not qtypes_in(model)


def test_a_pattern_that_comes_too_late_is_pointed_out():
    with pytest.warns(qrepack.QRepackWarning, match=r"'\*\.v_proj' after '\*'"):
        model = qrepack.quantize(seeded_llama(), {"*": "qint4", "*.v_proj": "qint8"})
    assert set(qtypes_in(model).values()) == {"qint4"}


def test_a_pipelines_components_take_patterns_and_groups(tmp_path):
    floats = saved_to(tmp_path / "float", tiny_flux_pipeline())
    weights = {"transformer": {"*.to_v": "qint8", "*": "qint4"}, "text_encoder_2": {"*.wo": "qint8", "*": "qint4"}}
    weights["text_encoder"] = "qint8"
    pipelines = [qrepack.from_pretrained(diffusers.FluxPipeline, floats, weights=weights, group_size=32)]
    qrepack.convert(floats, tmp_path / "call", weights=weights, group_size={"transformer": 32, "text_encoder_2": 32})
    words = ["text_encoder=qint8", "transformer:*.to_v=qint8", "*.wo=qint8", "qint4"]
    options = [f"--weights={word}" for word in words]
    assert main(["quantize", str(floats), str(tmp_path / "command"), *options, "--group-size=32"]) == 0
    pipelines += [qrepack.from_pretrained(diffusers.FluxPipeline, tmp_path / name) for name in ("call", "command")]
    for pipeline in pipelines:
        found = last_parts(pipeline.transformer) | last_parts(pipeline.text_encoder_2)
        assert [name for name, qtype in found.items() if qtype != "qint4"] == ["to_v", "wo"]
        assert set(qtypes_in(pipeline.text_encoder).values()) == {"qint8"}
        assert pipeline.text_encoder_2.encoder.block[0].layer[0].SelfAttention.q.weight._group_size == 32
        assert "proj_out" in float_layers(pipeline.transformer)
        assert torch.equal(image_of(pipeline), image_of(pipelines[0]))
    with pytest.raises(ValueError, match=r"weights has the pattern '\*\.nowhere'"):
        qrepack.convert(floats, tmp_path / "wrong", weights={"*.nowhere": "qint8", "*": "qint4"})
    with pytest.raises(qrepack.QRepackError, match="group_size applies"):
        qrepack.convert(floats, tmp_path / "wrong", weights="qint8", group_size=32)


@pytest.mark.parametrize("weights", ["qint8", "qint4", MIXED])
@pytest.mark.parametrize("name", ["llama", "bert", "t5"])
def test_a_tied_head_stays_tied(tmp_path, name, weights):
    dense = seeded_llama(tie_word_embeddings=True) if name == "llama" else architectures.build(name)
    if name != "llama" and weights is MIXED:
        weights = {"*.0.*": "qint8", "*": "qint4"}
    assert is_tied(dense)
    for model in every_way(dense, tmp_path, weights):
        assert is_tied(model)
        assert torch.equal(model.get_output_embeddings().weight, dense.get_output_embeddings().weight)


def test_quanto_alone_reads_a_checkpoint_whose_head_stayed_tied(tmp_path):
    qrepack.save(model := qrepack.quantize(seeded_llama(tie_word_embeddings=True), "qint4"), tmp_path)
    stock = quanto.QuantizedModelForCausalLM.from_pretrained(tmp_path)._wrapped
    torch.testing.assert_close(logits_of(stock), logits_of(model), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("is_copy", [True, False])
def test_the_values_tell_whether_a_declared_tie_holds(tmp_path, is_copy):
    floats = saved_to(tmp_path / "float", seeded_llama(tie_word_embeddings=True))
    state = load_file(floats / "model.safetensors")
    state["lm_head.weight"] = state["model.embed_tokens.weight"] * (1 if is_copy else 2)
    save_file(state, floats / "model.safetensors", {"format": "pt"})
    models = [qrepack.from_pretrained(AutoModelForCausalLM, floats, weights="qint8")]
    for to in ("quanto", "compressed-tensors"):
        qrepack.convert(floats, tmp_path / to, to=to, weights="qint8")
        models.append(qrepack.from_pretrained(AutoModelForCausalLM, tmp_path / to))
    assert [(is_tied(model), "lm_head" in qtypes_in(model)) for model in models] == [(is_copy, not is_copy)] * 3


def test_a_head_that_was_untied_in_memory_is_quantized():
    model = seeded_llama(tie_word_embeddings=True)
    model.lm_head.weight = nn.Parameter(model.lm_head.weight * 2)
    assert "lm_head" in qtypes_in(qrepack.quantize(model, "qint8"))


@pytest.mark.parametrize("name", ["llama", "UNet2DModel"])
def test_include_gives_quantos_choice_and_quanto_keeps_it(tmp_path, name):
    dense = seeded_llama(tie_word_embeddings=True) if name == "llama" else architectures.build(name)
    model = every_way(dense, tmp_path, "qint4", include="*")[0]
    with qrepack.patch():
        quanto.quantize(dense, weights="qint4")
        quanto.freeze(dense)
    assert not float_layers(dense)
    assert qtypes_in(model) == qtypes_in(dense)
    assert_values(model, values_in(dense))
    # A checkpoint with that choice agrees with the same qtype under the defaults.
    again = qrepack.from_pretrained(type(dense), tmp_path / "converted", weights="qint4", exclude="*norm*")
    assert qtypes_in(again) == qtypes_in(dense)


# The outer layers of Wan's autoencoder are Conv3d, which stay float anyway.
@pytest.mark.parametrize("name", [name for name in architectures.DIFFUSERS if name != "AutoencoderKLWan"])
def test_below_8_bits_the_layers_outside_the_blocks_stay_float(name):
    dense = architectures.build(name)
    outside = {layer for layer in float_layers(dense) if "block" not in layer}
    assert float_layers(qrepack.quantize(copy.deepcopy(dense), "qint4")) == outside != set()
    assert not float_layers(qrepack.quantize(dense, "qint8"))


def test_every_way_keeps_them_float(tmp_path):
    dense = architectures.build("UNet2DModel")
    models = every_way(dense, tmp_path, "qint4")
    qrepack.convert(tmp_path / "float", tmp_path / "qint8", weights="qint8")
    comfy = saved_to(tmp_path / "comfy", dense)
    linears = [name for name, layer in dense.named_modules() if type(layer) is nn.Linear]
    write_comfy(comfy / "diffusion_pytorch_model.safetensors", dense.state_dict(), linears)
    qrepack.convert(tmp_path / "qint8", tmp_path / "qint4", weights="qint4")
    models.append(qrepack.from_pretrained(type(dense), tmp_path / "qint4"))
    assert [float_layers(model) for model in models] == [UNET_OUTSIDE] * 6
    foreign = qrepack.from_pretrained(type(dense), comfy, weights="qint4")
    assert qtypes_in(foreign).keys() == set(linears) - UNET_OUTSIDE
    report = qrepack.load(dense, tmp_path / "float", weights="qint4")
    assert "outside the blocks" in report.largest_floats[0].reason


def test_a_pattern_of_weights_can_name_them():
    weights = {"conv_in": "qint4", "time_embedding.*": "qint2", "*": "qint4"}
    assert float_layers(qrepack.quantize(architectures.build("UNet2DModel"), weights)) == {"conv_out"}


def test_adapters_and_wrappers_do_not_hide_the_blocks():
    model = architectures.build("UNet2DModel")
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["linear_1", "to_q"]), model)
    qrepack.quantize(nn.Sequential(model), "qint4")
    found = {name.removesuffix(".base_layer") for name in float_layers(model) if "lora_" not in name}
    assert found == UNET_OUTSIDE


def test_other_models_have_no_such_layers():
    config = transformers.ViTConfig(hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
    assert not float_layers(qrepack.quantize(transformers.ViTModel(config), "qint4"))


def test_a_tied_head_that_is_all_there_is_to_quantize():
    model = seeded_llama(tie_word_embeddings=True)
    with pytest.warns(qrepack.QRepackWarning, match="1 stays float by default"):
        qrepack.quantize(nn.Sequential(model.model.embed_tokens, model.lm_head), "qint8")
    assert is_tied(model)
    assert list(qtypes_in(qrepack.quantize(model, "qint8", exclude="model.layers.*"))) == ["lm_head"]
