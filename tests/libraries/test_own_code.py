"""What is not a weight stays the library's: a layer's own forward, new heads, adapters, ties and footprints."""

import json

import diffusers
import peft
import pytest
import torch
import transformers
from optimum import quanto
from torch import nn
from transformers import AutoModelForCausalLM

import qrepack
from tests.support import architectures
from tests.support.checkpoints import write_json
from tests.support.libraries import logits_of, relative_error, saved_to, seeded_llama
from tests.support.pipelines import tiny_flux_pipeline


@pytest.fixture
def source(tmp_path):
    return saved_to(tmp_path / "source", seeded_llama())


def quantized_from(source, **options):
    return qrepack.from_pretrained(AutoModelForCausalLM, source, **{"weights": "qint8"} | options)


def by_quanto(cls, folder):
    quanto.quantize(model := cls.from_pretrained(folder), weights="qint8")
    quanto.freeze(model)
    return model


def by_requantize(cls, folder):
    saved = by_quanto(cls, folder)
    quanto.requantize(model := cls.from_pretrained(folder), saved.state_dict(), quanto.quantization_map(saved))
    return model


ENTRY_POINTS = {
    "quantize": lambda cls, folder: qrepack.quantize(cls.from_pretrained(folder), "qint8"),
    "quanto's quantize": by_quanto,
    "quanto's requantize": by_requantize,
    "QuantoConfig": lambda cls, folder: cls.from_pretrained(folder, quantization_config=transformers.QuantoConfig()),
}


@pytest.mark.parametrize("name", ["bit", "phimoe", "nomic_bert"])
@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
def test_subclasses_and_split_layers_under_the_patch(tmp_path, name, entry_point):
    if name not in architectures.all_names():
        pytest.skip("this version of the library lacks it")
    dense = architectures.build(name)
    qrepack.patch()
    model = ENTRY_POINTS[entry_point](type(dense), saved_to(tmp_path / "float", dense))
    output = architectures.output_of(model, torch.float32)
    assert relative_error(output, architectures.output_of(dense, torch.float32)) < 0.1
    again = type(dense).from_pretrained(saved_to(tmp_path / "out", model))
    assert torch.equal(architectures.output_of(again, torch.float32), output)


@pytest.mark.parametrize("is_quantized", [False, True])
def test_a_new_head_is_initialised_and_stays_float(tmp_path, source, is_quantized):
    if is_quantized:
        qrepack.save(quantized_from(source, exclude="lm_head"), source := tmp_path / "quantized")
    cls = transformers.AutoModelForSequenceClassification
    with pytest.warns(qrepack.QRepackWarning):
        model = qrepack.from_pretrained(cls, source, weights="qint8", num_labels=40, strict=False)
    assert type(model.score) is nn.Linear
    assert float(model.score.weight.detach().std()) == pytest.approx(model.config.initializer_range, rel=0.1)


def test_an_adapter_beside_the_weights_is_applied_and_saved(tmp_path, source):
    config = peft.LoraConfig(init_lora_weights=False, target_modules="all-linear")
    saved_to(source, dense := peft.get_peft_model(AutoModelForCausalLM.from_pretrained(source), config))
    assert relative_error(logits_of(seeded_llama()), logits_of(dense)) > 0.2
    model = quantized_from(source)
    assert relative_error(logits_of(model), logits_of(dense)) < 0.05
    qrepack.save(model, tmp_path / "out")
    assert torch.equal(logits_of(quantized_from(tmp_path / "out")), logits_of(model))


def test_a_damaged_checkpoint_is_never_handed_to_the_library(tmp_path, source):
    qrepack.save(quantized_from(source), out := tmp_path / "out", max_shard_size="10kB")
    (out / "config.json").write_bytes((source / "config.json").read_bytes())
    index = json.loads((path := out / "model.safetensors.index.json").read_text())
    write_json(path, index | {"weight_map": index["weight_map"] | {"stale": max(index["weight_map"].values())}})
    with qrepack.patch(), pytest.raises(qrepack.CheckpointError, match="stale"):
        AutoModelForCausalLM.from_pretrained(out)


def test_options_that_are_turned_off_are_harmless(tmp_path, source):
    qrepack.save(model := quantized_from(source), out := tmp_path / "out")
    options = {"load_in_8bit": False, "load_in_4bit": False, "force_download": False, "low_cpu_mem_usage": True}
    with qrepack.patch():
        assert torch.equal(logits_of(AutoModelForCausalLM.from_pretrained(out, **options)), logits_of(model))


@pytest.mark.parametrize("option", ["include", "exclude"])
def test_a_pattern_that_matches_no_layer_names_the_nearest(source, option):
    patterns = {option: ["*.mlp.*", "q_proj"]}
    for call in (
        lambda: quantized_from(source, **patterns),
        lambda: qrepack.load(seeded_llama(), source, weights="qint8", **patterns),
        lambda: qrepack.quantize(seeded_llama(), "qint8", **patterns),
    ):
        with pytest.raises(ValueError, match=rf"{option}.*'q_proj'.*layers\.0\.self_attn\.q_proj") as caught:
            call()
        assert isinstance(caught.value, qrepack.QRepackError)
    with qrepack.patch():
        quanto.quantize(model := seeded_llama(), weights="qint8", **patterns)
    assert isinstance(model.lm_head, quanto.QLinear) == (option == "exclude")


def test_a_pipelines_pattern_needs_one_component(tmp_path):
    saved_to(tmp_path, tiny_flux_pipeline())
    weights = {"transformer": "qint8", "text_encoder_2": "qint8"}
    pipeline = qrepack.from_pretrained(diffusers.FluxPipeline, tmp_path, weights=weights, exclude="proj_out")
    assert type(pipeline.transformer.proj_out) is nn.Linear
    with pytest.raises(ValueError, match="proj_out"):
        qrepack.from_pretrained(diffusers.FluxPipeline, tmp_path, weights=weights, exclude="proj-out")


def test_a_head_in_modules_to_save_is_trained_as_floats(source):
    config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"])
    model = peft.get_peft_model(quantized_from(source, weights="qint4"), config)
    before = (head := model.lm_head.modules_to_save["default"]).weight.detach().clone()
    model(ids := torch.arange(3, 19)[None], labels=ids).loss.backward()
    torch.optim.SGD([head.weight], lr=1e-3).step()
    assert type(head) is nn.Linear
    torch.testing.assert_close(head.weight.detach(), before - 1e-3 * head.weight.grad, rtol=0, atol=1e-8)


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("change", [lambda model: model.tie_weights(), lambda m: m.resize_token_embeddings(80)])
def test_a_head_stays_frozen(tmp_path, is_tied, change):
    model = quantized_from(saved_to(tmp_path, seeded_llama(tie_word_embeddings=is_tied)), include="*")
    before = logits_of(model)
    change(model)
    assert model.lm_head.frozen
    assert logits_of(model).shape[-1] == len(model.get_input_embeddings().weight)
    assert relative_error(logits_of(model)[..., :64], before) < 0.01


def test_the_footprint_counts_codes(source):
    model = quantized_from(source, weights="qint4")
    size = sum(tensor.nbytes for tensor in model.state_dict().values())
    assert size <= model.get_memory_footprint() < 1.05 * size


def test_layerwise_casting_leaves_quantized_layers_alone():
    model = qrepack.quantize(architectures.build("FluxTransformer2DModel"), "qint8")
    expected = architectures.output_of(model, torch.float32)
    model.enable_layerwise_casting(storage_dtype=torch.float8_e4m3fn, compute_dtype=torch.float32)
    assert torch.equal(architectures.output_of(model, torch.float32), expected)


def test_a_lora_on_a_convolution():
    model = qrepack.quantize(nn.Sequential(nn.Conv2d(4, 6, 3)), "qint8")
    expected = model(images := torch.randn(2, 4, 7, 7))
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=["0"]))
    (output := adapted(images)).sum().backward()
    assert torch.equal(output, expected)
    assert adapted.base_model.model[0].lora_B["default"].weight.grad.any()
