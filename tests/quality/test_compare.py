import copy
import math

import pytest
import torch
from optimum import quanto
from torch import nn

import qrepack
from qrepack._quality.divergence import measure
from tests.quality.test_divergence import language_model, tokens, with_quantized
from tests.support import architectures
from tests.support.pipelines import image_of, tiny_flux_pipeline


def test_the_figures_are_those_of_the_plain_outputs():
    reference, model = with_quantized(language_model(), exclude="lm_head")
    samples = [tokens(2, 16), tokens(1, 9)]
    expected = measure(reference, model, samples)
    for rank_layers in (False, True):
        found = qrepack.compare(reference, model, samples, rank_layers=rank_layers)
        assert (found.divergence, found.perplexity) == pytest.approx((expected.mean, expected.perplexity), rel=1e-4)
        assert len(found.layers) == 14 * rank_layers
    assert found.reference_bytes == sum(weight.nbytes for weight in reference.parameters())
    stored = [tensor for key, tensor in model.state_dict().items() if not key.endswith("put_scale")]
    assert found.bytes == sum(tensor.nbytes for tensor in stored)
    for word in ("size", "KL divergence", "+/-", "41 positions", "same top token", "perplexity", found.layers[0].name):
        assert word in repr(found)


def test_each_layers_share_is_what_quantizing_it_alone_costs():
    reference, model = with_quantized(language_model(), "qint8")
    samples = [tokens(16, 64)]
    found = qrepack.compare(reference, model, samples)
    alone = {
        layer.name: measure(*with_quantized(reference, "qint8", include=layer.name), samples).mean
        for layer in found.layers
    }
    assert found.layers_ranked_by == "divergence"
    assert max(alone.values()) > 5 * min(alone.values())
    for layer in found.layers:
        assert layer.share == pytest.approx(alone[layer.name] / sum(alone.values()), abs=0.025)


class Branches(nn.Module):
    """The first branch has the larger error of its own, and hardly reaches the output."""

    def __init__(self):
        super().__init__()
        self.faint, self.loud = nn.Linear(64, 64), nn.Linear(64, 64)

    def forward(self, x):
        return self.faint(x) / 1000 + self.loud(x)


def test_layers_are_ranked_by_their_own_errors_only_without_gradients():
    reference, model = with_quantized(Branches(), "qint2", include="faint")
    qrepack.quantize(model, "qint8", include="loud")
    inputs = torch.randn(32, 64)
    found = qrepack.compare(reference, model, [inputs])
    assert [(layer.name, layer.qtype) for layer in found.layers] == [("loud", "qint8"), ("faint", "qint2")]
    assert "PSNR" in repr(found)
    for function in (torch.no_grad()(lambda model: model(inputs)), lambda model: model(inputs).numpy()):
        blind = qrepack.compare(reference, model, function)
        assert (blind.layers_ranked_by, blind.layers[0].name) == ("own error", "faint")
        assert blind.divergence == pytest.approx(found.divergence, rel=1e-4)


def test_the_models_are_left_as_they_were():
    reference, model = with_quantized(language_model().train())
    reference.lm_head.requires_grad_(False)
    with torch.inference_mode():
        assert qrepack.compare(reference, model, [tokens(1, 8)]).layers_ranked_by == "divergence"
    assert [name for name, weight in reference.named_parameters() if not weight.requires_grad] == ["lm_head.weight"]
    assert all(weight.grad is None for weight in reference.parameters())
    assert all(module.training and not module._forward_hooks for module in reference.modules())


@pytest.mark.parametrize("name", ["mixtral", "gpt2"])
@pytest.mark.parametrize("is_reference_quantized", [False, True])
def test_unfolded_layers_are_ranked(name, is_reference_quantized):
    reference, model = with_quantized(architectures.build(name).float())
    if is_reference_quantized:
        qrepack.quantize(reference, "qint8")
    found = qrepack.compare(reference, model, [tokens(2, 16) % 32])
    assert found.layers_ranked_by == "divergence"
    assert sum(layer.share for layer in found.layers if "experts" in layer.name or "c_fc" in layer.name) > 0


def offloaded(model):
    qrepack.offload(model.requires_grad_(False), "cpu")
    return model


def adapted(model):
    import peft

    return peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))


@pytest.mark.parametrize("change", [offloaded, adapted, lambda model: model.double()])
def test_either_model_may_be_offloaded_wrapped_or_in_another_dtype(change):
    samples = [tokens(2, 16)]
    expected = qrepack.compare(*with_quantized(language_model()), samples)
    for side in range(2):
        models = list(with_quantized(language_model()))
        models[side] = change(models[side])
        found = qrepack.compare(*models, samples)
        assert found.divergence == pytest.approx(expected.divergence, rel=1e-3)
        shares = {layer.name: layer.share for layer in found.layers}
        assert shares == pytest.approx({layer.name: layer.share for layer in expected.layers}, abs=1e-3)


def test_a_model_of_quantos_own():
    reference, ours = with_quantized(language_model(), "qint8")
    quanto.quantize(stock := copy.deepcopy(reference), weights="qint8")
    quanto.freeze(stock)
    found, expected = (qrepack.compare(reference, model, [tokens(1, 16)]) for model in (stock, ours))
    assert (found.bytes, found.layers[0].name) == (expected.bytes, expected.layers[0].name)


def test_the_layer_that_gives_nan_is_named():
    reference, model = with_quantized(Branches(), "qint8")
    model.faint.bias.data[0] = math.nan
    found = qrepack.compare(reference, model, [torch.randn(4, 64)])
    assert (found.divergence, found.layers[0].name, found.layers[0].share) == (math.inf, "faint", 1)
    assert "inf" in repr(found)


def test_pipelines():
    reference = tiny_flux_pipeline(torch.float32)
    pipeline = copy.deepcopy(reference)
    qrepack.quantize(pipeline.transformer, "qint4")
    found = qrepack.compare(reference, pipeline, image_of)
    assert found.divergence == pytest.approx(
        float((image_of(pipeline) - image_of(reference)).square().mean()), rel=1e-3
    )
    assert found.layers[0].name.startswith("transformer.")
    assert found.bytes < found.reference_bytes


def test_what_cannot_be_compared_is_refused():
    with pytest.raises(TypeError, match="two modules or two pipelines, not a str"):
        qrepack.compare("float", "quantized", [tokens(1, 4)])
    with pytest.raises(qrepack.QRepackError, match="two forms of one model"):
        qrepack.compare(nn.Linear(4, 3), nn.Linear(4, 5), [torch.randn(2, 4)])
