"""`mmap=True`."""

import copy
import sys

import pytest
import torch
import transformers
from torch import nn

import qrepack
from qrepack._files import file_access
from qrepack._files.file_access import is_mapped
from tests.support.checkpoints import assert_holds, write_folder, write_shards
from tests.support.libraries import tiny_llama
from tests.support.models import checkpoint_of, loaded, mlp, on_meta, output_of


def codes_of(layer):
    return qrepack.PackedWeight.from_quanto(layer.weight).data


@pytest.mark.parametrize("qtype", ["qint2", "qint4", "qint8", "qfloat8"])
@pytest.mark.usefixtures("quantos_layouts")
def test_what_needs_no_repack_stays_in_the_file(tmp_path, skeleton, qtype):
    report = qrepack.load(skeleton, write_shards(tmp_path, checkpoint := checkpoint_of(mlp(), qtype)), mmap=True)
    assert is_mapped(codes_of(skeleton[0])) == (report.layouts["0"] == "plain") == (qtype != "qint4")
    assert is_mapped(skeleton[0].bias)
    assert_holds(skeleton, checkpoint)
    assert torch.equal(output_of(skeleton), output_of(loaded(checkpoint)))
    assert not is_mapped(copy.deepcopy(skeleton)[0].bias)


@pytest.mark.parametrize("qtype", ["qint8", "qint4"])
@pytest.mark.parametrize("has_hook", [False, True])
def test_nothing_is_read(tmp_path, monkeypatch, skeleton, has_hook, qtype):
    write_folder(tmp_path, checkpoint_of(mlp(), qtype))
    if has_hook:
        skeleton._register_load_state_dict_pre_hook(lambda *_: None)
    monkeypatch.delattr(file_access.FileReader, "read_into")
    qrepack.load(skeleton, tmp_path, mmap=True)
    assert all(is_mapped(codes_of(skeleton[number])) for number in (0, 2))


@pytest.mark.parametrize("name", ["model.safetensors", "model.pt"])
def test_a_write_reaches_neither_the_file_nor_another_model(tmp_path, name):
    path = write_folder(tmp_path, checkpoint := checkpoint_of(mlp(), "qint8"), name) / name
    content, models = path.read_bytes(), [on_meta(mlp), on_meta(mlp)]
    for model in models:
        qrepack.load(model, path, mmap=True)
    with torch.no_grad():
        models[0][0].bias.fill_(3)
        codes_of(models[0][0]).zero_()
    assert models[0][0].bias.eq(3).all()
    assert not models[0][0].weight.dequantize().any()
    assert path.read_bytes() == content
    assert_holds(models[1], checkpoint)


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize("name", ["alias", "pickle"])
def test_tensors_that_share_stored_bytes_are_apart_in_the_model(tmp_path, name, mmap):
    def build():
        return nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64))

    checkpoint_of(tied := build(), "qint8")
    tied[1].bias = tied[0].bias
    qrepack.save(tied, tmp_path) if name == "alias" else torch.save(tied.state_dict(), tmp_path / "model.pt")
    qrepack.load(model := on_meta(build), tmp_path, mmap=mmap)
    model[0].bias.detach().zero_()
    assert torch.equal(model[1].bias, tied[1].bias)


def test_saving_over_the_mapped_folder(tmp_path, skeleton):
    write_folder(tmp_path, checkpoint := checkpoint_of(mlp(), "qint8"))
    qrepack.load(skeleton, tmp_path, mmap=True)
    if sys.platform == "win32":
        with pytest.raises(qrepack.CheckpointError, match=r"in use.*mmap=True"):
            qrepack.save(skeleton, tmp_path)
    else:
        qrepack.save(skeleton, tmp_path)
        qrepack.load(again := on_meta(mlp), tmp_path)
        assert_holds(again, checkpoint)
        qrepack.save(loaded(checkpoint_of(mlp())), tmp_path)
    assert_holds(skeleton, checkpoint)


def test_from_pretrained(tmp_path):
    checkpoint_of(model := tiny_llama(), "qint8")
    qrepack.save(model, tmp_path)
    mapped = qrepack.from_pretrained(transformers.LlamaForCausalLM, tmp_path, mmap=True, local_files_only=True)
    assert is_mapped(codes_of(mapped.lm_head))
    assert is_mapped(mapped.model.embed_tokens.weight)
    tokens = torch.arange(6)[None]
    assert torch.equal(output_of(mapped, tokens).logits, output_of(model, tokens).logits)
