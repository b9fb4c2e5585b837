"""A folder whose JSON was saved by Notepad or PowerShell gives the same model, and what is saved from it is plain."""

import json
import os

import diffusers
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import qrepack
from tests.support.folders import by_command, contents, with_lora
from tests.support.libraries import logits_of, relative_error, saved_to, seeded_llama
from tests.support.pipelines import image_of, tiny_flux_pipeline, tiny_tokenizer

every_encoding = pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])


def recode(folder, encoding):
    for file in folder.rglob("*.json"):
        file.write_text(file.read_text(encoding="utf-8"), encoding=encoding, newline="\r\n")


def assert_is_plain(folder):
    for file in folder.rglob("*.json"):
        json.loads(file.read_text(encoding="utf-8"))


def under_patch(cls, folder):
    with qrepack.patch():
        return cls.from_pretrained(folder)


every_loader = pytest.mark.parametrize("load", [qrepack.from_pretrained, under_patch])


@pytest.fixture
def source(tmp_path):
    folder = saved_to(tmp_path / "source", seeded_llama(), max_shard_size="30KB")
    return saved_to(saved_to(folder, tiny_tokenizer(["é", "猫"])), with_lora(seeded_llama()))


@every_encoding
@every_loader
def test_a_model_loads_with_its_adapter(tmp_path, source, encoding, load):
    qrepack.convert(source, folder := tmp_path / "quantized", weights="qint8", max_shard_size="30KB")
    expected = logits_of(qrepack.from_pretrained(AutoModelForCausalLM, folder))
    recode(folder, encoding)
    before = contents(folder)
    assert torch.equal(logits_of(load(AutoModelForCausalLM, folder)), expected)
    assert contents(folder) == before


SAVES = {
    "command": by_command,
    "save": lambda source, out: qrepack.save(
        qrepack.from_pretrained(AutoModelForCausalLM, source, weights="qint8"), out
    ),
    "floats": lambda source, out: qrepack.convert(source, out, to="float"),
}


@every_encoding
@pytest.mark.parametrize("way", SAVES)
def test_the_libraries_read_what_is_saved(tmp_path, source, encoding, way):
    recode(source, encoding)
    SAVES[way](source, out := tmp_path / "out")
    assert_is_plain(out)
    assert AutoTokenizer.from_pretrained(out)("猫 é").input_ids == [3, 2]
    if way != "floats":
        found = logits_of(under_patch(AutoModelForCausalLM, out))
        assert relative_error(found, logits_of(with_lora(seeded_llama()))) < 0.03


def test_a_save_in_place_makes_the_copied_files_plain(tmp_path, source):
    by_command(source, folder := tmp_path / "quantized")
    recode(folder, "utf-8-sig")
    qrepack.save(qrepack.from_pretrained(AutoModelForCausalLM, folder), folder)
    assert_is_plain(folder)


def test_a_config_that_is_passed_in_is_read(tmp_path, source):
    by_command(source, folder := tmp_path / "quantized")
    recode(source, "utf-8-sig")
    for config in (source, source / "config.json"):
        model = qrepack.from_pretrained(AutoModelForCausalLM, folder, config=str(config))
        assert torch.equal(logits_of(model), logits_of(qrepack.from_pretrained(AutoModelForCausalLM, folder)))


@every_loader
@pytest.mark.parametrize(("encoding", "has_links"), [("utf-8-sig", True), ("utf-16", False)])
def test_a_pipeline_loads_and_saves(tmp_path, monkeypatch, encoding, has_links, load):
    def refuse(*_):
        raise OSError("A required privilege is not held by the client")

    pipeline = tiny_flux_pipeline(torch.float32)
    qrepack.quantize(pipeline.transformer, "qint8")
    qrepack.save(pipeline, folder := tmp_path / "pipeline", max_shard_size="100KB")
    recode(folder, encoding)
    for name in () if has_links else ("symlink", "link"):
        monkeypatch.setattr(os, name, refuse)
    loaded = load(diffusers.DiffusionPipeline, folder)
    assert torch.equal(image_of(loaded), image_of(pipeline))
    assert (loaded.name_or_path, loaded.vae.config._name_or_path) == (str(folder), str(folder / "vae"))
    qrepack.save(loaded, folder)
    assert_is_plain(folder)


@pytest.mark.parametrize("damage", [('"r": 4', '"r": "4"'), ('"LORA"', '"lora "'), ("}", ",}")])
def test_a_mistake_in_an_adapters_config_names_the_file(source, damage):
    file = source / "adapter_config.json"
    file.write_text(file.read_text().replace(*damage))
    with pytest.raises(qrepack.CheckpointError, match=r"adapter_config\.json"):
        qrepack.from_pretrained(AutoModelForCausalLM, source, weights="qint8")
