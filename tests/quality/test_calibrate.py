import copy
import re

import pytest
import torch
import transformers
from torch import nn

import qrepack
from qrepack._quality import allocation
from qrepack._quality.layers import Matrix
from qrepack._quality.statistics import gather
from tests.support import architectures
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
from tests.support.libraries import IS_VERSION_5
from tests.support.pipelines import image_of, tiny_flux_pipeline

CAUSAL = transformers.AutoModelForCausalLM


def quantized(model, weights, **options):
    return qrepack.quantize(copy.deepcopy(model), weights, **options)


def snapshot(model):
    tables = "_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks"
    modules = [(m, m.training, [*vars(m)], [[*map(id, vars(m)[t].values())] for t in tables]) for m in model.modules()]
    return modules, [(parameter.requires_grad, parameter.grad) for parameter in model.parameters()]


def test_a_recipe_halves_the_loss_on_other_text_at_no_more_size():
    model = llama().train()
    before, original, random_state = snapshot(model), copy.deepcopy(model), torch.get_rng_state()
    recipe = qrepack.calibrate(model, texts())
    assert snapshot(model) == before
    assert_same_state(model, original)
    assert torch.equal(torch.get_rng_state(), random_state)
    plain, calibrated = quantized(model, "qint4"), quantized(model, recipe)
    assert divergence(model, calibrated, texts(seed=1)) < 0.5 * divergence(model, plain, texts(seed=1))
    assert stored_bytes(calibrated) == recipe.bytes <= recipe.plain_bytes == stored_bytes(plain)
    assert calibrated.lm_head.weight is calibrated.model.embed_tokens.weight
    # The trials measured the very model that the recipe gives.
    assert divergence(model, calibrated, texts()[2:3]) == pytest.approx(recipe.divergence, rel=0.01)
    assert divergence(model, plain, texts()[2:3]) == pytest.approx(recipe.plain_divergence, rel=0.01)
    assert "fitted scales" in repr(recipe)


def test_the_model_fits_max_size_or_the_error_names_the_least(tmp_path):
    model = llama(dtype=torch.bfloat16)
    with pytest.raises(qrepack.QRepackError, match="least size") as refusal:
        qrepack.calibrate(model, texts(), max_size="1kB")
    least = int(re.search(r"is ([\d,]+) bytes \(", str(refusal.value))[1].replace(",", ""))
    recipes = [qrepack.calibrate(model, texts(), max_size=size) for size in (least, 200_000, "1GB")]
    assert stored_bytes(quantized(model, recipes[0])) == least
    qrepack.save(quantized(model, recipes[1]), tmp_path)
    assert 180_000 < (tmp_path / "model.safetensors").stat().st_size <= 200_000
    assert recipes[0].divergence > recipes[1].divergence > recipes[2].divergence
    assert set(recipes[2].qtypes.values()) == {"qint8"}


def test_the_size_goes_to_the_layer_that_the_output_depends_on():
    class Branches(nn.Module):
        def __init__(self):
            super().__init__()
            self.faint, self.strong = nn.Linear(256, 256, bias=False), nn.Linear(256, 256, bias=False)
            self.faint.weight.data *= 10

        def forward(self, values):
            return self.faint(values) / 1000 + self.strong(values)

    recipe = qrepack.calibrate(Branches(), list(torch.randn(4, 16, 256)), max_size=110_000)
    assert recipe.qtypes == {"faint": "qint4", "strong": "qint8"}


def test_mean_errors_move_into_the_biases():
    model = biased()
    recipe = qrepack.calibrate(model, images())
    assert "corrected biases" in recipe.method
    calibrated = quantized(model, recipe)
    assert divergence(model, calibrated, images(seed=1)) < 0.05 * divergence(model, quantized(model, "qint4"), images())
    assert divergence(model, calibrated, images()[2:3]) == pytest.approx(recipe.divergence, rel=0.01)
    inputs = model[:2](torch.cat([images()[number] for number in (0, 1, 3)]))
    means = nn.functional.unfold(inputs, 3, padding=1, stride=2).mean((0, 2)).view(2, -1)
    torch.testing.assert_close(recipe.layers["2"].guide.input_means, means, atol=0.05, rtol=0)


def test_one_sensitive_step_does_not_decide_the_means():
    class Denoiser(nn.Linear):
        def forward(self, values, sensitivity):
            output = super().forward(values)
            return output + sensitivity * (output - output.detach())  # Only the gradient grows.

    def steps(model):
        noise = torch.randn(64, 128) / 100
        return model(noise + 1, 0) + model(noise + 1, 0) + model(noise - 1, 30)

    model = Denoiser(128, 128)
    layer = Matrix({"layer": model})
    with torch.no_grad():
        found = gather(model, [layer], [steps], lambda: None)
    torch.testing.assert_close(found[layer].input_means, torch.full((1, 128), 1 / 3), atol=0.01, rtol=0)


def test_a_method_that_measures_worse_is_dropped(monkeypatch):
    def misleading(unit, *_, **__):
        costs = {option: 1.0 if option == unit.plain else float(size) for option, size in unit.sizes.items()}
        return costs, costs

    monkeypatch.setattr("qrepack._quality.calibrate.costs_of", misleading)
    model = nn.Sequential(nn.Linear(256, 64))
    narrow = torch.zeros(4, 64, 256)
    narrow[..., ::32] = 5 + torch.randn(4, 64, 8)
    narrow[2] = torch.randn(64, 256)  # This one is held back.
    recipe = qrepack.calibrate(model, list(narrow))
    assert (recipe.method, recipe.divergence) == ("plain rounding", recipe.plain_divergence)
    assert_same_state(quantized(model, recipe), quantized(model, "qint4"))


def test_the_same_samples_give_the_same_file(tmp_path):
    model = llama()
    for seed in range(2):
        torch.manual_seed(seed)
        with torch.inference_mode(bool(seed)):
            qrepack.calibrate(model, texts()).save(tmp_path / f"{seed}.safetensors")
    assert (tmp_path / "0.safetensors").read_bytes() == (tmp_path / "1.safetensors").read_bytes()


@pytest.mark.parametrize("kind", ["qint8", "mapped", "offloaded", "floats offloaded", "disk", "compiled"])
def test_a_model_that_barely_fits_stands_in_for_the_floats(kind, tmp_path):
    model = llama(dtype=torch.bfloat16)
    qrepack.save(quantized(model, "qint8"), tmp_path / "qint8")
    places = {"model.layers": "disk", "model.embed_tokens": "cpu", "model.norm": "cpu", "lm_head": "cpu"}
    options = {"mapped": {"mmap": True}, "disk": {"device_map": places | {"model.rotary_emb": "cpu"}}}
    stand_in = qrepack.from_pretrained(CAUSAL, tmp_path / "qint8", **options.get(kind, {}))
    if kind == "floats offloaded":
        stand_in = copy.deepcopy(model).requires_grad_(False)
    if "offloaded" in kind:
        qrepack.offload(stand_in.requires_grad_(False), "cpu", max_memory=stored_bytes(stand_in) * 9 // 10)
    if kind == "compiled":
        stand_in = torch.compile(stand_in, backend=lambda *_: pytest.fail("It was compiled."))
    recipes = [qrepack.calibrate(source, texts(), max_size=200_000) for source in (model, stand_in)]
    assert recipes[0].plain_bytes == recipes[1].plain_bytes
    from_floats, found = (divergence(model, quantized(model, recipe), texts(8, seed=1)) for recipe in recipes)
    assert found < 1.15 * from_floats


@pytest.mark.parametrize("source", ["float", "qint8"])
def test_idle_experts_get_plain_rounding(source):
    model = mixture()
    few = [torch.full((1, 40), 5)] * 4  # One token, again and again, takes the same two experts.
    subject = model if source == "float" else quantized(model, "qint8")
    before = snapshot(subject)
    recipe = qrepack.calibrate(subject, few, include="*experts*")
    assert snapshot(subject) == before
    idle = [name for name in recipe.qtypes if recipe.layers[name].guide is None]
    assert 2 * len(idle) == len(recipe.qtypes) == (8 if IS_VERSION_5 else 12)
    calibrated, plain = quantized(model, recipe), quantized(model, "qint4", include="*experts*")
    for name in recipe.qtypes:
        ours, theirs = (each.get_submodule(name).weight.dequantize() for each in (calibrated, plain))
        assert torch.equal(ours, theirs) == (name in idle)


@pytest.mark.parametrize("name", ["gpt2", "t5", "bert", "falcon", "gemma2", "whisper", "UNet2DModel"])
def test_other_architectures(name):
    model = with_outliers(architectures.build(name))

    def run(subject):
        with torch.inference_mode():
            return architectures.output_of(subject, torch.float32)

    recipe = qrepack.calibrate(model, run)
    calibrated, plain = quantized(model, recipe), quantized(model, "qint4")
    assert stored_bytes(calibrated) == recipe.bytes <= stored_bytes(plain)
    assert divergence(model, calibrated, run) == pytest.approx(recipe.divergence, rel=0.05, abs=2e-7)
    assert recipe.divergence < 0.95 * divergence(model, plain, run)


def test_a_denoiser_is_calibrated_through_its_pipeline_and_loaded_by_component(tmp_path):
    pipeline = tiny_flux_pipeline(torch.float32)
    pipeline.save_pretrained(tmp_path / "float")
    recipe = qrepack.calibrate(pipeline.transformer, lambda _: image_of(pipeline))
    assert recipe.divergence < recipe.plain_divergence
    assert recipe.layers["proj_out"].quantization is None
    recipe.save(tmp_path / "recipe.safetensors")
    weights = {"transformer": str(tmp_path / "recipe.safetensors"), "text_encoder_2": "qint8"}
    loaded = qrepack.from_pretrained(type(pipeline), tmp_path / "float", weights=weights)
    qrepack.convert(tmp_path / "float", tmp_path / "converted", weights={"transformer": recipe})
    qrepack.quantize(pipeline.transformer, recipe)
    assert_same_state(loaded.transformer, pipeline.transformer)
    assert_same_state(qrepack.from_pretrained(type(pipeline), tmp_path / "converted").transformer, pipeline.transformer)


def test_generating_with_a_cache_has_gradients():
    def generate(model):
        options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0}
        return model.generate(texts()[0], **options).logits[0]

    recipe = qrepack.calibrate(llama(), generate)
    assert recipe.divergence < recipe.plain_divergence


def test_an_embedding_that_is_used_outside_its_layer_stays_float():
    class Tied(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.inner = nn.Embedding(96, 256), nn.Linear(256, 256)

        def forward(self, ids):
            return self.inner(self.table(ids)) @ self.table.weight.T

    assert list(qrepack.calibrate(Tied(), texts()).qtypes) == ["inner"]


def test_patterns_and_the_group_size_bound_the_choices():
    weights = {"*.v_proj": "qint8", "*.o_proj": None, "*": "qint2"}
    recipe = qrepack.calibrate(llama(), texts(), weights, group_size=32, exclude="*.0.mlp.*", max_size=620_000)
    assert not [name for name in recipe.qtypes if re.search("o_proj|0.mlp|embed|head", name)]
    assert {qtype for name, qtype in recipe.qtypes.items() if "v_proj" in name} == {"qint8"}
    assert {layer.quantization.group_size for layer in recipe.layers.values() if layer.guide} == {32}


def test_without_a_backward_pass_the_layers_are_ranked_by_their_own_errors():
    class Blocked(nn.Sequential):
        def forward(self, values):
            return torch.from_numpy(super().forward(values).numpy())

    with pytest.warns(qrepack.QRepackWarning, match="without gradients"):
        recipe = qrepack.calibrate(Blocked(*biased()), images())
    assert recipe.divergence < 0.1 * recipe.plain_divergence


def test_one_sample_is_cut_in_two_where_that_is_possible():
    for model, sample in ((llama(), texts(length=96)[0]), (biased(), images()[0])):
        recipe = qrepack.calibrate(model, [sample])
        held_back = sample[:, 72:] if sample.ndim == 2 else sample[6:]
        assert divergence(model, quantized(model, recipe), [held_back]) == pytest.approx(recipe.divergence, rel=0.01)
    with pytest.warns(qrepack.QRepackWarning, match="nothing to hold back"):
        qrepack.calibrate(biased(), [images()[0][:1]])


@pytest.mark.parametrize(
    ("samples", "options", "words"),
    [
        ([], {}, "no samples"),
        ([torch.empty(0, 4, 4, 4)], {}, "is empty"),
        (["some text"], {}, "Tokenize"),
        ([images()[0] * torch.nan, *images()], {}, "NaN"),
        ([*images()[:2], images()[0] * torch.nan, images()[3]], {}, "NaN"),
        (lambda model: torch.ones(3), {}, "none of the model's layers"),
        (images(), {"max_size": "small"}, "max_size"),
        (images(), {"weights": "recipe.safetensors"}, "takes none"),
        (images(), {"to": "gguf"}, "to is"),
        (images(), {"weights": "qint2", "to": "compressed-tensors"}, "cannot hold qint2"),
    ],
)
def test_bad_input_is_refused_and_leaves_the_model_alone(samples, options, words):
    model = biased()
    before = snapshot(model)
    with pytest.raises(qrepack.QRepackError, match=words):
        qrepack.calibrate(model, samples, **options)
    assert snapshot(model) == before
    assert torch.is_grad_enabled()


def test_a_model_without_values_is_refused():
    with pytest.raises(qrepack.QRepackError, match="meta device"):
        qrepack.calibrate(biased().to("meta"), images())


def test_sampled_rows_estimate_the_cost_of_all():
    values, shares = torch.randn(2000, 128) * torch.randn(2000, 1).exp(), torch.rand(2000)
    rows, sampled_shares = allocation._sampled_rows(values, shares)
    assert len(rows) < 300
    assert float(sampled_shares @ rows.var(1)) == pytest.approx(float(shares @ values.var(1)), rel=0.1)
