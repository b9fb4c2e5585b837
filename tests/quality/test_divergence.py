import copy
import math

import numpy
import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional

import qrepack
from qrepack._quality import divergence
from qrepack._quality.divergence import measure


def language_model():
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=96, hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=2
    )
    config.initializer_range = 0.2
    return transformers.LlamaForCausalLM(config).eval()


def with_quantized(model, weights="qint4", **options):
    return model, qrepack.quantize(copy.deepcopy(model), weights, **options)


def tokens(*shape):
    return torch.randint(1, 96, shape, generator=torch.Generator().manual_seed(sum(shape)))


@pytest.mark.parametrize("chunk", [1 << 21, 500])
@torch.no_grad()
def test_logits_give_torchs_kl_and_transformers_perplexity(chunk, monkeypatch):
    monkeypatch.setattr(divergence, "_CHUNK", chunk)
    reference, model = with_quantized(language_model())
    batch = tokens(3, 17)
    expected, actual = reference(batch, labels=batch), model(batch, labels=batch)
    kl = functional.kl_div(
        actual.logits.log_softmax(-1), expected.logits.log_softmax(-1), log_target=True, reduction="sum"
    )
    for samples in ([batch], list(batch), [{"input_ids": row[None]} for row in batch], iter(batch), batch):
        found = measure(reference, model, samples)
        assert found.mean == pytest.approx(float(kl) / batch.numel(), rel=1e-3)
        assert found.agreement == pytest.approx((expected.logits.argmax(-1) == actual.logits.argmax(-1)).float().mean())
        assert found.reference_perplexity == pytest.approx(float(expected.loss.exp()), rel=1e-4)
        assert found.perplexity == pytest.approx(float(actual.loss.exp()), rel=1e-4)
        assert 0 < found.uncertainty < found.mean
        assert found.psnr is found.relative_error is None
    assert measure(reference, model, lambda model: model(batch).logits).mean == pytest.approx(found.mean, rel=1e-3)


@pytest.mark.parametrize("padding", [(0, 5), (5, 0)])
def test_padding_is_not_counted(padding):
    reference, model = with_quantized(language_model())
    text = tokens(1, 12)
    mask = functional.pad(torch.ones_like(text), padding)
    padded = measure(reference, model, [{"input_ids": functional.pad(text, padding), "attention_mask": mask}])
    bare = measure(reference, model, [text])
    assert padded.positions == 12
    assert (padded.mean, padded.perplexity) == pytest.approx((bare.mean, bare.perplexity), rel=1e-3)


@torch.no_grad()
def test_an_encoder_decoder_takes_tokens_alone_or_with_labels():
    config = transformers.T5Config(vocab_size=96, d_model=64, d_ff=64, num_layers=1, decoder_start_token_id=0)
    reference, model = with_quantized(transformers.T5ForConditionalGeneration(config).eval())
    assert measure(reference, model, [tokens(2, 9)]).mean > 0
    sample = {"input_ids": tokens(2, 9), "labels": functional.pad(tokens(2, 4), (0, 2), value=-100)}
    found = measure(reference, model, [sample])
    assert found.positions == 8
    assert found.perplexity == pytest.approx(float(model(**sample).loss.exp()), rel=1e-3)


@torch.no_grad()
def test_other_outputs_give_a_relative_error_and_psnr():
    reference, model = with_quantized(nn.Sequential(nn.Linear(64, 32)))
    inputs = torch.randn(2, 5, 64)
    expected, actual = reference(inputs), model(inputs)
    error = float(functional.mse_loss(actual, expected))
    for samples in ([inputs], lambda model: model(inputs).numpy(), lambda model: list(model(inputs).numpy())):
        found = measure(reference, model, samples)
        assert found.mean == pytest.approx(error, rel=1e-4)
        assert found.relative_error == pytest.approx(float((actual - expected).norm() / expected.norm()), rel=1e-4)
        assert found.psnr == pytest.approx(10 * math.log10((expected.max() - expected.min()) ** 2 / error), rel=1e-4)
        assert found.agreement is found.perplexity is None


def test_both_models_see_the_same_noise_and_keep_their_state():
    reference = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.5), nn.BatchNorm1d(8))
    model = copy.deepcopy(reference)
    random_state = torch.get_rng_state()
    found = measure(reference, model, lambda model: model(torch.randn(4, 8)))
    assert (found.mean, found.relative_error, found.psnr) == (0, 0, math.inf)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert model[1].training
    assert model[2].num_batches_tracked == 0


def test_a_model_that_gives_nan_is_infinitely_far_and_such_a_reference_is_refused():
    sound, broken = language_model(), language_model()
    broken.model.norm.weight.data[0] = math.nan
    found = measure(sound, broken, [tokens(1, 4)])
    assert found.mean == found.perplexity == math.inf
    with pytest.raises(qrepack.QRepackError, match="reference model gives NaN"):
        measure(broken, sound, [tokens(1, 4)])


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        ([], "no samples"),
        ("Some text", "Tokenize"),
        ([{"input_ids": [1, 2]}], "Tokenize"),
        ([numpy.zeros(3)], "is a ndarray"),
        (None, "is a NoneType"),
        ([tokens(1, 0)], "is empty"),
        ([{"input_ids": tokens(1, 2), "attention_mask": torch.zeros(1, 2)}], "only padding"),
        (lambda model: None, "without values"),
    ],
)
def test_bad_samples_are_refused(samples, message):
    model = language_model()
    with pytest.raises(qrepack.QRepackError, match=message):
        _ = measure(model, model, samples).mean
