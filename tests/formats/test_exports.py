"""What `convert` writes for other tools, from sources with tied heads, embeddings and configs beside them."""

import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import qrepack
from tests.support import architectures, single_files
from tests.support.checkpoints import write_json, write_weights
from tests.support.foreign_files import assert_values, net, values_in, write_comfy
from tests.support.libraries import IS_VERSION_5, relative_error, saved_to, seeded_llama, tiny_llama


@pytest.fixture(autouse=True)
def _inside(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.skipif(not IS_VERSION_5, reason="transformers 4.54 cannot load with this version of compressed-tensors")
@pytest.mark.parametrize("qtype", ["qint8", "qfloat8"])
def test_transformers_loads_an_encoder_decoder_whose_tied_head_was_quantized(qtype):
    pytest.importorskip("compressed_tensors")
    qrepack.save(model := qrepack.quantize(architectures.build("bart"), qtype, include="*"), "./source")
    report = qrepack.convert("./source", "./out", to="compressed-tensors")
    assert "now floats: lm_head.weight" in report.notes[0]
    theirs = type(model).from_pretrained("./out")
    assert relative_error(*(architectures.output_of(each, torch.float32) for each in (theirs, model))) < 1e-4


@pytest.mark.skipif(not IS_VERSION_5, reason="transformers 4.54 cannot load with this version of compressed-tensors")
@pytest.mark.parametrize(("name", "qtype"), [("t5", "qfloat8"), ("bart", "qint8"), ("bart", "qint4")])
def test_an_exported_encoder_decoder_generates_before_any_forward(name, qtype):
    pytest.importorskip("compressed_tensors")
    saved_to("./source", floats := architectures.build(name))
    qrepack.convert(
        "./source", "./out", to="compressed-tensors", weights=qtype, group_size=32 if qtype == "qint4" else None
    )
    options = {"max_new_tokens": 1, "decoder_start_token_id": 0, "output_logits": True, "return_dict_in_generate": True}
    models = type(floats).from_pretrained("./out"), qrepack.from_pretrained(type(floats), "./out")
    logits = [model.generate(torch.tensor([[5, 6, 7]]), **options).logits[0] for model in models]
    assert relative_error(*logits) < 1e-4


def test_an_encoder_decoder_with_several_schemes_is_not_decoded_by_one():
    saved_to("./source", architectures.build("bart"))
    report = qrepack.convert("./source", "./out", to="compressed-tensors", weights={"*.fc1": "qint8", "*": "qint4"})
    assert any("once before `generate`" in note for note in report.notes)
    assert "dequantize" not in Path("out/config.json").read_text()


def test_a_qint4_text_encoder_gets_its_shapes_from_its_config():
    qrepack.save(model := qrepack.quantize(tiny_llama(), "qint4"), "./source")
    qrepack.convert("./source", "out.safetensors", to="comfy", weights="qint8")
    assert_values(qrepack.from_pretrained(type(model), "out.safetensors", config="./source"), values_in(model), 0.02)


def test_comfy_is_given_no_quantized_embedding():
    names = ("shared", "embed_tokens", "x_embedder", "patch_embed", "q")
    model = nn.ModuleDict({name: nn.Linear(8, 8, bias=name == "patch_embed") for name in names})
    write_weights("source.safetensors", qrepack.quantize(model, "qint8").state_dict())
    report = qrepack.convert("source.safetensors", "out.safetensors", to="comfy")
    assert report.layouts.keys() == set(names[2:])
    assert torch.equal(load_file("out.safetensors")["shared.weight"], model["shared"].weight.dequantize())


def test_an_original_file_converts_to_comfy_beside_a_config_of_diffusers():
    model, state = single_files.wan()
    model.save_pretrained(".")
    write_weights("wan.safetensors", state)
    assert qrepack.convert("wan.safetensors", "out.safetensors", to="comfy", weights="qint8").layouts
    with pytest.raises(qrepack.CheckpointError, match="ComfyUI would not read"):
        qrepack.convert("diffusion_pytorch_model.safetensors", "out.safetensors", to="comfy", weights="qint8")


def test_a_comfy_file_does_not_hide_a_sharded_model(tmp_path):
    folder = saved_to(tmp_path / "float", tiny_llama(), max_shard_size="100KB")
    before = sorted(os.listdir(folder))
    with pytest.raises(qrepack.CheckpointError, match="in place of model-00001"):
        qrepack.convert(folder, "float/model.safetensors", to="comfy", weights="qint8")
    assert sorted(os.listdir(folder)) == before


def test_keys_that_the_config_has_no_place_for_are_reported(tmp_path):
    source = saved_to(tmp_path / "float", model := seeded_llama())
    write_weights(tmp_path / "float/model.safetensors", model.state_dict() | {"extra.bias": torch.ones(2)})
    report = qrepack.convert(source, "./out", to="float")
    assert report.unexpected_keys == ["extra.bias"]
    assert "extra.bias" in report.notes[0]


def test_a_quantized_file_of_another_model_is_not_called_float(tmp_path):
    write_comfy(tmp_path / "comfy.safetensors", net().state_dict())
    write_json(tmp_path / "config.json", tiny_llama().config.to_dict() | {"architectures": ["LlamaForCausalLM"]})
    with pytest.raises(qrepack.CheckpointError, match="no Linear or Conv2d layer of this LlamaForCausalLM"):
        qrepack.convert("comfy.safetensors", "./out")


@pytest.mark.parametrize(
    ("destination", "options", "message"),
    [
        ("out.gguf", {}, "writes a folder"),
        ("out.bin", {"to": "float"}, "writes a folder"),
        ("out.safetensors", {"to": "comfy"}, "float or 8-bit file instead"),
    ],
)
def test_a_refusal_names_a_remedy_that_works(destination, options, message):
    qrepack.save(qrepack.quantize(net(), "qint4"), "./source")
    with pytest.raises(qrepack.CheckpointError, match=message):
        qrepack.convert("./source", destination, **options)
    assert os.listdir() == ["source"]


@pytest.mark.parametrize(
    ("name", "qtype", "message"),
    [("llama", "qint2", "cannot hold qint2.*weights='qint8'.*instead"), ("gpt2", "qint8", "Conv1D.*'quanto'")],
)
def test_what_compressed_tensors_cannot_hold(tmp_path, name, qtype, message):
    source = saved_to(tmp_path / "float", architectures.build(name))
    with pytest.raises(qrepack.CheckpointError, match=message):
        qrepack.convert(source, "./out", to="compressed-tensors", weights=qtype)


@pytest.mark.parametrize(
    ("destination", "to", "remedy"), [("out.safetensors", "comfy", "to 'quanto'"), ("./out", "quanto", "`config`")]
)
def test_a_conv1d_is_not_guessed_to_be_a_linear(tmp_path, destination, to, remedy):
    folder = saved_to(tmp_path / "float", architectures.build("gpt2"))
    os.rename(folder / "model.safetensors", "gpt2.safetensors")
    include = "*.c_attn" if to == "comfy" else None
    with pytest.raises(qrepack.CheckpointError, match=f"Conv1D.*{remedy}"):
        qrepack.convert("gpt2.safetensors", destination, to=to, weights="qint8", include=include)
    assert qrepack.convert("gpt2.safetensors", "./out", weights="qint8", config=folder).layouts


@pytest.mark.parametrize("options", [{"to": "float"}, {"weights": "qint8"}])
def test_integers_without_scales_do_not_pass_for_floats(options):
    write_weights("bare.safetensors", net().state_dict() | {"0.weight": torch.ones(512, 256, dtype=torch.int8)})
    with pytest.raises(qrepack.CheckpointError, match=r"0\.weight as integers without a scale"):
        qrepack.convert("bare.safetensors", "./out", **options)


def test_an_adapter_that_a_comfy_file_would_leave_out_is_refused(tmp_path):
    folder = saved_to(tmp_path / "float", tiny_llama())
    write_json(folder / "adapter_config.json", {})
    with pytest.raises(qrepack.CheckpointError, match="adapter beside its weights"):
        qrepack.convert(folder, "out.safetensors", to="comfy", weights="qint8")
