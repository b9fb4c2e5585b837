"""transformers 4 and 5 record in different ways that a T5 does not scale its outputs."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file

import qrepack
from tests.support.architectures import output_of
from tests.support.checkpoints import write_json
from tests.support.libraries import IS_VERSION_5, relative_error, saved_to

SIZES = {"vocab_size": 64, "d_model": 64, "d_ff": 64, "d_kv": 16, "num_layers": 1, "num_heads": 2}
pytestmark = pytest.mark.parametrize("name", ["T5", "MT5"])


def untied(name):
    torch.manual_seed(0)
    cls = getattr(transformers, f"{name}ForConditionalGeneration")
    model = cls(cls.config_class(tie_word_embeddings=False, decoder_start_token_id=0, **SIZES))
    model.lm_head.weight = torch.nn.Parameter(torch.randn(64, 64))
    return model.eval()


def error_of(folder, dense, **options):
    model = qrepack.from_pretrained(type(dense), folder, **options)
    return relative_error(*(output_of(each, torch.float32) for each in (model, dense)))


def test_a_config_of_version_5_loads_in_either_version(tmp_path, name):
    path = saved_to(tmp_path, dense := untied(name)) / "config.json"
    fields = {"tie_word_embeddings": True, "transformers_version": "5.27.0"}
    fields |= {"scale_decoder_outputs": False} if name == "T5" else {}
    write_json(path, json.loads(path.read_text()) | fields)
    assert error_of(tmp_path, dense, weights="qint8") < 0.1


@pytest.mark.parametrize("save", [qrepack.save, saved_to], ids=["save", "save_pretrained"])
def test_a_save_writes_what_both_versions_read(tmp_path, name, save):
    model = qrepack.quantize(untied(name), "qint8")
    save(*((model, tmp_path) if save is qrepack.save else (tmp_path, model)))
    assert json.loads((tmp_path / "config.json").read_text())["tie_word_embeddings"] is False
    assert error_of(tmp_path, untied(name)) < 0.1


def test_the_embedding_beside_an_untied_head_is_stored_once(tmp_path, name):
    model = qrepack.quantize(untied(name), "qint8")
    qrepack.save(model, tmp_path)
    keys = load_file(tmp_path / "model.safetensors").keys()
    assert [key for key in keys if "shared" in key or "embed_tokens" in key] == ["shared.weight"]
    if IS_VERSION_5:  # Its config declares the head tied, which would mislead quanto.
        assert not (tmp_path / "quanto_qmap.json").exists()
    with qrepack.patch():
        patched = type(model).from_pretrained(tmp_path)
    for found in (qrepack.from_pretrained(type(model), tmp_path), patched):
        assert found.encoder.embed_tokens.weight is found.decoder.embed_tokens.weight is found.shared.weight
        assert torch.equal(output_of(found, torch.float32), output_of(model, torch.float32))


@pytest.mark.skipif(not IS_VERSION_5, reason="version 4 declares no ties for it, so each name is written")
def test_a_conversion_to_floats_stores_the_embedding_once(tmp_path, name):
    model = qrepack.quantize(untied(name), "qint8")
    qrepack.save(model, tmp_path / "source")
    qrepack.convert(tmp_path / "source", tmp_path / "floats", to="float")
    keys = load_file(tmp_path / "floats/model.safetensors").keys()
    assert [key for key in keys if "shared" in key or "embed_tokens" in key] == ["shared.weight"]
    found = type(model).from_pretrained(tmp_path / "floats")
    assert relative_error(output_of(found, torch.float32), output_of(model, torch.float32)) < 1e-4


def test_a_quantized_embedding_that_version_4_saved_loads_in_either_version(tmp_path, name):
    model = qrepack.quantize(untied(name), "qint8", include="*")
    model.encoder.embed_tokens = model.decoder.embed_tokens = model.shared  # Version 4 has one module for all three.
    qrepack.save(model, tmp_path)
    found = qrepack.from_pretrained(type(model), tmp_path)
    assert torch.equal(output_of(found, torch.float32), output_of(model, torch.float32))
    assert found.encoder.embed_tokens.weight is found.shared.weight
