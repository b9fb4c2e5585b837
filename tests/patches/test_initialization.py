"""What transformers does to a model's weights after they are loaded: it initialises some, and ties others."""

from contextlib import nullcontext

import pytest
import torch
import transformers
from optimum import quanto

import qrepack
from tests.support.models import quantized_by_quanto
from tests.support.weights import assert_same_state

_SIZES = {"vocab_size": 64, "hidden_size": 256, "num_hidden_layers": 1, "num_attention_heads": 2}
_T5 = transformers.T5Config(vocab_size=64, d_model=256, d_ff=256, d_kv=32, num_layers=1, num_heads=2)
# Each of these has a module that initialises the layers inside it.
MODELS = {
    "t5": (transformers.T5ForConditionalGeneration, _T5),
    "t5_encoder": (transformers.T5EncoderModel, _T5),
    "clip": (transformers.CLIPTextModel, transformers.CLIPTextConfig(**_SIZES, intermediate_size=256)),
    "siglip": (transformers.SiglipTextModel, transformers.SiglipTextConfig(**_SIZES, intermediate_size=256)),
}


class Seq2Seq(quanto.QuantizedTransformersModel):
    auto_class = transformers.AutoModelForSeq2SeqLM


def state_of(model):
    return {key: tensor.clone() for key, tensor in model.state_dict().items()}


@pytest.mark.parametrize("weights", ["int8", "float8", "int4", "int2"])
@pytest.mark.parametrize("name", MODELS)
def test_a_quanto_config_gives_the_same_weights_under_the_patch(tmp_path, name, weights):
    cls, config = MODELS[name]
    cls(config).save_pretrained(tmp_path)
    expected = cls.from_pretrained(tmp_path, quantization_config=transformers.QuantoConfig(weights)).state_dict()
    with qrepack.patch():
        model = cls.from_pretrained(tmp_path, quantization_config=transformers.QuantoConfig(weights))
    assert any(key.endswith("._scale") for key in expected)
    assert_same_state(model.state_dict(), expected)


@pytest.mark.parametrize("qtype", ["qint8", "qint4"])
@pytest.mark.parametrize("way", ["qrepack", "patched", "patched later", "offloaded"])
def test_a_model_that_is_initialised_again_keeps_its_quantized_weights(qtype, way):
    model = transformers.T5EncoderModel(_T5).eval()
    with qrepack.patch() if way == "patched" else nullcontext():
        quantized_by_quanto(model, qtype) if "patched" in way else qrepack.quantize(model, qtype)
    expected = {key: tensor for key, tensor in state_of(model).items() if ".weight._" in key}
    for module in model.modules():  # A model that was built on `meta` has no marks.
        vars(module).pop("_is_hf_initialized", None)
    if way == "offloaded":
        qrepack.offload(model, "cpu")
    with qrepack.patch() if "patched" in way else nullcontext():
        model.init_weights()
    assert_same_state({key: model.state_dict()[key] for key in expected}, expected)


@pytest.mark.parametrize("exclude", [None, "lm_head"])
@pytest.mark.parametrize("has_own_head", [True, False])
def test_quantos_wrapper_keeps_the_head_of_the_checkpoint(tmp_path, exclude, has_own_head):
    model = transformers.T5ForConditionalGeneration(_T5)
    if has_own_head:  # As flan-T5 has.
        model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.shared.weight))
    qrepack.quantize(model, "qint8", include="*", exclude=exclude)
    qrepack.save(model, tmp_path)
    with qrepack.patch():
        again = Seq2Seq.from_pretrained(tmp_path)._wrapped
    assert_same_state(again.state_dict(), model.state_dict())
    assert again.encoder.embed_tokens.weight is again.shared.weight
    assert (again.lm_head.weight is again.shared.weight) == (exclude is not None and not has_own_head)
    assert "tie_weights" not in vars(again)
