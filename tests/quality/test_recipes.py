"""A recipe on each way into a model or a file."""

import copy

import peft
import pytest
import torch
import transformers
from safetensors.torch import save_file

import qrepack
from tests.support.calibration import (
    assert_same_state,
    biased,
    divergence,
    images,
    llama,
    mixture,
    stored_bytes,
    texts,
    with_outliers,
)
from tests.support.libraries import saved_to

CAUSAL = transformers.AutoModelForCausalLM
GPT2 = transformers.GPT2Config(vocab_size=96, n_positions=96, n_embd=64, n_layer=2, n_head=2)
MODELS = {
    "llama": lambda: llama(dtype=torch.bfloat16, attention_bias=True),
    "gpt2": lambda: with_outliers(CAUSAL.from_config(GPT2)),
    "mixture": mixture,
}


@pytest.fixture(scope="module", params=MODELS)
def case(request, tmp_path_factory):
    model = MODELS[request.param]()
    recipe = qrepack.calibrate(model, texts(12, length=96))
    assert "fitted" in recipe.method
    return model, saved_to(tmp_path_factory.mktemp("float"), model), recipe


@pytest.fixture(scope="module")
def recipe():
    return qrepack.calibrate(llama(), texts())


def test_every_way_gives_the_same_bits(case, tmp_path):
    model, folder, recipe = case
    expected = qrepack.quantize(copy.deepcopy(model), recipe)
    path = tmp_path / "recipe.safetensors"
    recipe.save(path)
    assert path.stat().st_size < recipe.bytes / 2
    assert_same_state(qrepack.from_pretrained(CAUSAL, folder, weights=str(path)), expected)
    assert_same_state(qrepack.quantize(copy.deepcopy(model), path), expected)
    skeleton = copy.deepcopy(model).to("meta")
    qrepack.load(skeleton, folder, weights=recipe)
    assert_same_state(skeleton, expected)
    qrepack.convert(folder, tmp_path / "converted", weights=path)
    qrepack.save(expected, tmp_path / "saved")
    for name, weights in (("converted", None), ("saved", None), ("saved", recipe)):
        loaded = qrepack.from_pretrained(CAUSAL, tmp_path / name, weights=weights)
        assert_same_state(loaded, expected)
        assert stored_bytes(loaded) == recipe.bytes


def test_a_qint8_checkpoint_is_converted_by_a_recipe(case, tmp_path):
    model, folder, recipe = case
    qrepack.convert(folder, tmp_path / "qint8", weights="qint8")
    with pytest.raises(qrepack.CheckpointError, match="quantized already"):
        qrepack.from_pretrained(CAUSAL, tmp_path / "qint8", weights=recipe)
    qrepack.convert(tmp_path / "qint8", tmp_path / "small", weights=recipe)
    found = qrepack.from_pretrained(CAUSAL, tmp_path / "small")
    assert stored_bytes(found) == recipe.bytes
    direct = qrepack.quantize(copy.deepcopy(model), recipe)
    assert divergence(model, found, texts(8, seed=1)) < 1.5 * divergence(model, direct, texts(8, seed=1))


def test_biases_are_corrected_on_every_way(tmp_path):
    model = biased()
    recipe = qrepack.calibrate(model, images())
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    loaded = biased().to("meta")
    qrepack.load(loaded, tmp_path, weights=recipe)
    assert not torch.equal(loaded[5].bias, model[5].bias)
    assert_same_state(loaded, qrepack.quantize(model, recipe))


@pytest.mark.parametrize("to", ["compressed-tensors", "quanto"])
def test_an_export_is_fitted_with_zero_points_and_not_rounded_twice(to, tmp_path):
    model = llama(intermediate_size=256)
    folder = saved_to(tmp_path / "float", model)
    recipe = qrepack.calibrate(model, texts(), to=to, max_size=300_000 if to != "quanto" else 230_000)
    notes = qrepack.convert(folder, tmp_path / "calibrated", to="compressed-tensors", weights=recipe).notes
    qrepack.convert(folder, tmp_path / "plain", to="compressed-tensors", weights="qint4")
    calibrated, plain = (CAUSAL.from_pretrained(tmp_path / name) for name in ("calibrated", "plain"))
    assert divergence(model, calibrated, texts(seed=1)) < 0.8 * divergence(model, plain, texts(seed=1))
    assert any("larger than its recipe" in note for note in notes) == (to == "quanto")
    if to != "quanto":
        assert divergence(model, calibrated, texts()[2:3]) == pytest.approx(recipe.divergence, rel=0.01)
        assert (tmp_path / "calibrated" / "model.safetensors").stat().st_size <= 300_000


def test_the_experts_of_an_export_are_calibrated(tmp_path):
    model = mixture()
    folder = saved_to(tmp_path / "float", model)
    recipe = qrepack.calibrate(model, texts(8), to="compressed-tensors")
    assert "fitted" in recipe.method
    qrepack.convert(folder, tmp_path / "calibrated", to="compressed-tensors", weights=recipe)
    found = qrepack.from_pretrained(CAUSAL, tmp_path / "calibrated")
    assert divergence(model, found, texts(8)[2::4]) == pytest.approx(recipe.divergence, rel=0.02)


def test_a_recipe_for_a_size_brings_its_dtype(tmp_path):
    recipe = qrepack.calibrate(llama().bfloat16(), texts(), max_size=200_000)
    folder = saved_to(tmp_path, llama())
    assert stored_bytes(qrepack.from_pretrained(CAUSAL, folder, weights=recipe)) == recipe.bytes
    assert qrepack.from_pretrained(CAUSAL, folder, weights=recipe, dtype="float32").dtype == torch.float32
    with pytest.warns(qrepack.QRepackWarning, match="Cast the model first"):
        qrepack.quantize(llama(), recipe)


def test_adapters_and_fine_tuning_do_not_make_another_model(recipe):
    adapted = peft.get_peft_model(llama(), peft.LoraConfig(target_modules=["q_proj"]))
    assert qrepack.calibrate(adapted, texts()).layers.keys() == recipe.layers.keys()
    with torch.no_grad():
        for parameter in adapted.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.005)
    quantized = [name for name, layer in qrepack.quantize(adapted, recipe).named_modules() if hasattr(layer, "qweight")]
    assert len(quantized) == len(recipe.qtypes)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"seed": 1}, "had other weights"),
        ({"num_hidden_layers": 1}, "has the layer model.layers.1"),
        ({"num_hidden_layers": 3}, "lacks the layer model.layers.2"),
        ({"intermediate_size": 256}, "had the shape"),
    ],
)
def test_a_recipe_for_another_model_is_refused(recipe, changes, words, tmp_path):
    other = llama(**changes)
    folder = saved_to(tmp_path / "float", other)
    for apply in (
        lambda: qrepack.quantize(other, recipe),
        lambda: qrepack.load(other, folder, weights=recipe),
        lambda: qrepack.convert(folder, tmp_path / "new", weights=recipe),
        lambda: qrepack.convert(folder, tmp_path / "new", weights=recipe, to="compressed-tensors"),
    ):
        with pytest.raises(qrepack.CheckpointError, match=f"another model: .*{words}"):
            apply()
    assert_same_state(other, llama(**changes))
    assert not (tmp_path / "new").exists()


def test_files_that_are_no_whole_recipe_are_refused(recipe, tmp_path):
    folder = saved_to(tmp_path / "float", llama())
    recipe.save(tmp_path / "good.safetensors")
    good = (tmp_path / "good.safetensors").read_bytes()
    contents = {
        "damaged": [good[:-9], good[:-1] + bytes([good[-1] ^ 1]), good.replace(b"qint4", b"qint2"), b"", b"text"],
        "is no recipe": [(folder / "model.safetensors").read_bytes()],
        "newer version": [good.replace(rb"version\": 1", rb"version\": 2")],
    }
    for words, files in contents.items():
        for content in files:
            (tmp_path / "bad.safetensors").write_bytes(content)
            with pytest.raises(qrepack.CheckpointError, match=words):
                qrepack.from_pretrained(CAUSAL, folder, weights=tmp_path / "bad.safetensors")
    with pytest.raises(qrepack.CheckpointError, match="no recipe at"):
        qrepack.from_pretrained(CAUSAL, folder, weights="absent.safetensors")
    with pytest.raises(qrepack.QRepackError, match=r"Pass exclude to qrepack\.calibrate"):
        qrepack.from_pretrained(CAUSAL, folder, weights=recipe, exclude="lm_head")


def test_a_recipe_replaces_no_checkpoint_and_may_lie_beside_one(recipe, tmp_path):
    folder = saved_to(tmp_path / "float", llama())
    for path, words in ((folder / "model.safetensors", "is no recipe"), (folder, "is a folder")):
        with pytest.raises(qrepack.CheckpointError, match=words):
            recipe.save(path)
    for _ in range(2):
        recipe.save(folder / "recipe.safetensors")
    model = qrepack.from_pretrained(CAUSAL, folder, weights=folder / "recipe.safetensors")
    recipe.save(tmp_path / "small" / "recipe.safetensors")
    for _ in range(2):
        qrepack.save(model, tmp_path / "small")
    assert (tmp_path / "small" / "recipe.safetensors").exists()
    assert_same_state(qrepack.from_pretrained(CAUSAL, tmp_path / "small"), model)
