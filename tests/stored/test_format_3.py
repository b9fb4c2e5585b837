"""What commit 73c35d4 saved. Its weights have checksums, but no record of the files that were copied with them."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import qrepack
from qrepack._cli.main import main
from tests.support.libraries import IS_VERSION_5, logits_of, saved_to, seeded_llama
from tests.support.pipelines import tiny_tokenizer

FOLDER, IDS = Path(__file__).parent / "format_3", torch.arange(8)[None]
EXPECTED = load_file(FOLDER / "expected.safetensors")
QUANTO_FORMAT = [
    *("shards", "variant", "adapter", "conv1d"),
    pytest.param("experts", marks=pytest.mark.skipif(not IS_VERSION_5, reason="transformers 4 has no fused experts")),
]


@torch.no_grad()
def assert_is_sample(model, name):
    torch.testing.assert_close(model.eval()(IDS).logits, EXPECTED[f"{name}/logits"], atol=1e-4, rtol=0)


def options_of(name):
    return {"variant": "fp8"} if name == "variant" else {}


@pytest.mark.parametrize("name", [*QUANTO_FORMAT, "compressed_tensors"])
def test_a_model_opens_whole(name):
    assert_is_sample(qrepack.from_pretrained(AutoModelForCausalLM, FOLDER / name, **options_of(name)), name)


def test_a_conversion_to_floats_opens_in_its_library():
    assert_is_sample(AutoModelForCausalLM.from_pretrained(FOLDER / "float"), "float")


@pytest.mark.parametrize("name", QUANTO_FORMAT)
def test_a_model_opens_under_the_patch(name):
    qrepack.patch()
    assert_is_sample(AutoModelForCausalLM.from_pretrained(FOLDER / name, **options_of(name)), name)


@pytest.mark.parametrize("name", ["shards", "adapter", "conv1d"])
def test_the_checksums_still_hold(name):
    assert main(["verify", str(FOLDER / name)]) == 0


@pytest.mark.parametrize("is_in_place", [False, True])
@pytest.mark.parametrize("name", ["shards", "adapter", "conv1d"])
def test_a_model_is_saved_over_itself(tmp_path, name, is_in_place):
    folder = shutil.copytree(FOLDER / name, tmp_path / name)
    qrepack.save(qrepack.from_pretrained(AutoModelForCausalLM, folder if is_in_place else FOLDER / name), folder)
    assert_is_sample(qrepack.from_pretrained(AutoModelForCausalLM, folder), name)


def test_another_model_does_not_get_its_tokenizer(tmp_path):
    """Without a record, the tokenizer may be the user's, so the save must ask."""
    folder = shutil.copytree(FOLDER / "shards", tmp_path / "out")
    source = saved_to(saved_to(tmp_path / "source", seeded_llama()), tiny_tokenizer(["dog", "a"]))
    model = qrepack.from_pretrained(AutoModelForCausalLM, source, weights="qint8")
    with pytest.raises(qrepack.CheckpointError, match=r"tokenizer\.json.*overwrite"):
        qrepack.save(model, folder)
    qrepack.save(model, folder, overwrite=True)
    assert AutoTokenizer.from_pretrained(folder)("a dog").input_ids == [3, 2]
    assert torch.equal(logits_of(qrepack.from_pretrained(AutoModelForCausalLM, folder)), logits_of(model))
