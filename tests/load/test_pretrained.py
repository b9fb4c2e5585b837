import json

import diffusers
import pytest
import torch
import transformers
from optimum import quanto
from torch import nn

import qrepack
from qrepack._cli.main import main
from tests.support.libraries import flux_output, from_hub, tiny_flux, tiny_llama
from tests.support.models import checkpoint_of, layout_of, output_of
from tests.support.weights import assert_same_state

TOKENS = torch.arange(6)[None]
SMOL, VIT = "HuggingFaceTB/SmolLM2-135M-Instruct", "google/vit-base-patch16-224"


class QuantizedFlux(quanto.QuantizedDiffusersModel):
    base_class = diffusers.FluxTransformer2DModel


@pytest.mark.parametrize("exclude", [None, "lm_head"])
@pytest.mark.parametrize(
    "cls", [transformers.AutoModelForCausalLM, transformers.LlamaForCausalLM, quanto.QuantizedModelForCausalLM]
)
@pytest.mark.usefixtures("quantos_matmul")
def test_what_quantos_language_wrapper_saved(tmp_path, cls, exclude):
    quanto.QuantizedModelForCausalLM.quantize(tiny_llama(), "qint4", exclude=exclude).save_pretrained(tmp_path)
    model = qrepack.from_pretrained(cls, tmp_path)
    assert (type(model), model.training, model.dtype) == (transformers.LlamaForCausalLM, False, torch.bfloat16)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == bool(exclude)
    expected = quanto.QuantizedModelForCausalLM.from_pretrained(str(tmp_path))
    assert torch.equal(output_of(model, TOKENS).logits, output_of(expected, TOKENS).logits)


@pytest.mark.parametrize("exclude", [None, "lm_head"])
@pytest.mark.parametrize("max_shard_size", ["5GB", "100KB"])
@pytest.mark.usefixtures("quantos_matmul")
def test_quantos_language_wrapper_opens_what_save_wrote(tmp_path, exclude, max_shard_size):
    checkpoint_of(model := tiny_llama(), exclude=exclude)
    model.generation_config.max_new_tokens = 3
    qrepack.save(qrepack.to_device(model, "cpu"), tmp_path, max_shard_size=max_shard_size)
    assert model.config.tie_word_embeddings
    again = qrepack.from_pretrained(transformers.AutoModelForCausalLM, tmp_path, device_map="auto")
    assert again.generation_config.max_new_tokens == 3
    for other in (again, quanto.QuantizedModelForCausalLM.from_pretrained(str(tmp_path))):
        assert torch.equal(output_of(other, TOKENS).logits, output_of(model, TOKENS).logits)


@pytest.mark.parametrize("cls", [diffusers.FluxTransformer2DModel, diffusers.AutoModel, QuantizedFlux])
@pytest.mark.usefixtures("quantos_matmul")
def test_what_quantos_diffusers_wrapper_saved(tmp_path, cls):
    original = QuantizedFlux.quantize(tiny_flux(), "qint8")
    original.save_pretrained(tmp_path / "transformer")
    model = qrepack.from_pretrained(cls, tmp_path, subfolder="transformer")
    assert (type(model), model.training) == (diffusers.FluxTransformer2DModel, False)
    assert torch.equal(flux_output(model), flux_output(original))


def test_quantos_diffusers_wrapper_opens_what_save_wrote(tmp_path):
    checkpoint_of(model := tiny_flux().float(), "qint4")  # The wrapper builds in float32.
    qrepack.save(model, tmp_path, max_shard_size="1MB")
    assert (tmp_path / "diffusion_pytorch_model.safetensors.index.json").exists()
    assert torch.equal(flux_output(QuantizedFlux.from_pretrained(str(tmp_path))), flux_output(model))


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_what_diffusers_quanto_config_saved(tmp_path):
    tiny_flux().save_pretrained(tmp_path / "float")
    original = diffusers.FluxTransformer2DModel.from_pretrained(
        tmp_path / "float", quantization_config=diffusers.QuantoConfig("int4"), torch_dtype=torch.bfloat16
    )
    original.save_pretrained(tmp_path / "quantized", max_shard_size="1MB")
    model = qrepack.from_pretrained(diffusers.FluxTransformer2DModel, tmp_path / "quantized")
    assert quanto.quantization_map(model) == quanto.quantization_map(original)
    assert_same_state(model.state_dict(), original.state_dict())


def test_the_checkpoints_dtype_wins_over_the_configs(tmp_path):
    checkpoint_of(model := tiny_llama(), "qint8")
    qrepack.save(model, tmp_path)
    config = json.loads((tmp_path / "config.json").read_text()) | {"dtype": "float32"}
    (tmp_path / "config.json").write_text(json.dumps(config), encoding="utf-16")
    again = qrepack.from_pretrained(transformers.AutoModelForCausalLM, tmp_path)
    assert again.config.torch_dtype == torch.bfloat16
    assert torch.equal(output_of(again, TOKENS).logits, output_of(model, TOKENS).logits)


class QuantizedMaskedLM(quanto.QuantizedTransformersModel):
    auto_class = transformers.AutoModelForMaskedLM


@pytest.mark.usefixtures("quantos_matmul")
def test_a_bias_that_stays_tied_under_a_quantized_head(tmp_path):
    config = transformers.BertConfig(vocab_size=64, hidden_size=32, num_hidden_layers=1, num_attention_heads=2)
    checkpoint_of(model := transformers.BertForMaskedLM(config).eval(), "qint8")
    nn.init.normal_(model.cls.predictions.bias)
    qrepack.save(model, tmp_path / "ours")
    QuantizedMaskedLM(model).save_pretrained(tmp_path / "theirs")
    for other in (
        QuantizedMaskedLM.from_pretrained(str(tmp_path / "ours")),
        *(qrepack.from_pretrained(transformers.BertForMaskedLM, tmp_path / name) for name in ("ours", "theirs")),
    ):
        assert torch.equal(output_of(other, TOKENS).logits, output_of(model, TOKENS).logits)


def test_experts_that_transformers_saves_apart(tmp_path):
    config = transformers.MixtralConfig(
        vocab_size=64, hidden_size=64, intermediate_size=32, num_hidden_layers=1, num_local_experts=12
    )
    original = quanto.QuantizedModelForCausalLM.quantize(transformers.MixtralForCausalLM(config), "qint8")
    original.save_pretrained(tmp_path)
    model = qrepack.from_pretrained(transformers.AutoModelForCausalLM, tmp_path)
    assert_same_state(model.state_dict(), original.state_dict())


def test_a_config_with_an_infinity_and_a_class_of_another_family(tmp_path):
    checkpoint_of(model := tiny_llama())
    model.config.limits = [0, float("inf")]
    qrepack.save(model, tmp_path)
    assert qrepack.from_pretrained(transformers.LlamaForCausalLM, tmp_path).config.limits == [0, float("inf")]
    with pytest.raises(qrepack.CheckpointError, match="that of a llama model"):
        qrepack.from_pretrained(transformers.GemmaForCausalLM, tmp_path)


def test_a_wrong_class_or_no_config(tmp_path):
    checkpoint_of(model := tiny_flux())
    qrepack.save(model, tmp_path)
    with pytest.raises(TypeError, match=r"qrepack\.load"):
        qrepack.from_pretrained(nn.Linear, tmp_path)
    with pytest.raises(qrepack.CheckpointError, match="Cannot build a AutoModel"):
        qrepack.from_pretrained(transformers.AutoModel, tmp_path)
    (tmp_path / "config.json").unlink()
    with pytest.raises(qrepack.CheckpointError, match=r"no config\.json"):
        qrepack.from_pretrained(diffusers.FluxTransformer2DModel, tmp_path)


@pytest.mark.usefixtures("quantos_matmul")
def test_smollm_runs_in_a_pipeline(tmp_path):
    original, tokenizer = from_hub(transformers.AutoModelForCausalLM, SMOL), from_hub(transformers.AutoTokenizer, SMOL)
    quanto.quantize(original, weights="qint8", exclude="lm_head")
    quanto.freeze(original)
    qrepack.save(original, tmp_path, max_shard_size="50MB")
    model = qrepack.from_pretrained(transformers.AutoModelForCausalLM, tmp_path)
    assert torch.equal(output_of(model, TOKENS).logits, output_of(original, TOKENS).logits)
    generate = transformers.pipeline("text-generation", model, tokenizer=tokenizer)
    assert "Paris" in generate("The capital of France is", max_new_tokens=3, do_sample=False)[0]["generated_text"]
    with pytest.raises(qrepack.CheckpointError, match="no quantized weights"):
        qrepack.from_pretrained(transformers.AutoModelForCausalLM, SMOL)


def test_vit_under_the_names_that_save_pretrained_gives(tmp_path):
    original = from_hub(transformers.AutoModelForImageClassification, VIT).bfloat16()
    checkpoint = checkpoint_of(original)
    original.save_pretrained(tmp_path)
    (tmp_path / "quanto_qmap.json").write_text(json.dumps(checkpoint.map))
    model = qrepack.from_pretrained(transformers.AutoModelForImageClassification, tmp_path)
    assert_same_state(model.state_dict(), checkpoint.state)
    assert layout_of(model.classifier.weight) == "plain"
    assert main(["verify", str(tmp_path)]) == 0
