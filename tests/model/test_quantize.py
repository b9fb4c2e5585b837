"""`qrepack.quantize`, and quanto's `quantize` and `freeze` under `patch()`. Unpatched quanto is the reference."""

import copy
import weakref
from fnmatch import fnmatch

import peft
import pytest
import torch
import transformers
from optimum import quanto
from safetensors.torch import save
from torch import nn

import qrepack
from qrepack import LayoutError, QRepackError
from qrepack._model import selection
from tests.support.libraries import tiny_llama
from tests.support.models import QTYPES, checkpoint_of, layout_of, mlp, on_meta, output_of, quantized_by_quanto
from tests.support.weights import assert_same_bits, assert_same_state


def under_patch(model, weights, **patterns):
    qrepack.patch()
    quanto.quantize(model, weights=weights, **patterns)
    quanto.freeze(model)
    return model


@pytest.fixture(params=[qrepack.quantize, under_patch])
def quantize(request):
    return request.param


def mixed(dtype):
    layers = [nn.Conv2d(32, 6, 3), nn.Conv2d(6, 1, 1), nn.Linear(130, 7), nn.Linear(256, 1), *mlp()]
    return nn.Sequential(*layers).to(dtype)


@pytest.mark.parametrize("qtype", QTYPES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_it_gives_quantos_bits_without_quantos_code(quantize, qtype, dtype, monkeypatch):
    expected = quantized_by_quanto(copy.deepcopy(model := mixed(dtype)), qtype, exclude="6")
    for optimizer in (quanto.AbsmaxOptimizer, quanto.MaxOptimizer):
        monkeypatch.setattr(optimizer, "optimize", lambda *_: pytest.fail("quanto found the scales"))
    assert quantize(model, qtype, exclude="6") is model
    assert_same_state(model.state_dict(), expected.state_dict())
    assert quanto.quantization_map(model) == quanto.quantization_map(expected)
    assert layout_of(model[4].weight) == layout_of(qrepack.to_device(expected, "cpu")[4].weight)


@pytest.mark.parametrize("qtype", QTYPES)
def test_a_zero_row_stays_zero(quantize, qtype):
    (model := mlp())[0].weight.data[3] = 0
    assert not quantize(model, qtype)[0].weight.dequantize()[3].any()
    assert output_of(model).isfinite().all()


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_weight_that_is_not_finite_is_named_and_kept(quantize, value):
    (model := mlp())[2].weight.data[3, 5] = value
    before = model[2].weight.clone()
    with pytest.raises(LayoutError, match=r"Cannot quantize 2\..*NaN or infinite"):
        quantize(model, "qint8")
    assert_same_bits(model[2].weight, before)
    model[2].weight.data[3, 5] = 0
    assert qrepack.quantize(model, "qint8")[2].frozen


def test_each_float_weight_is_freed_before_the_next_is_quantized(monkeypatch):
    model, alive = mlp(), []
    weights, stock = [weakref.ref(model[index].weight) for index in (0, 2, 3)], qrepack._model.freezing.quantized
    monkeypatch.setattr(
        "qrepack._model.freezing.quantized",
        lambda *args, **kwargs: alive.append([ref() is not None for ref in weights]) or stock(*args, **kwargs),
    )
    qrepack.quantize(model, "qint8")
    assert alive == [[True, True, True], [False, True, True], [False, False, True]]


def test_a_layer_that_is_registered_twice(quantize, tmp_path):
    def build():
        layer = nn.Conv2d(8, 8, 3, padding=1)
        return nn.Sequential(layer, nn.ReLU(), nn.Sequential(layer))

    model, inputs = build(), torch.randn(2, 8, 8, 8)
    expected = output_of(model, inputs)
    assert quantize(model, "qint8")[0] is model[2][0]
    assert torch.allclose(output_of(model, inputs), expected, atol=0.05)
    qrepack.save(model, tmp_path)
    qrepack.load(again := build(), tmp_path)
    assert_same_bits(output_of(again, inputs), output_of(model, inputs))


def test_tied_layers_stay_tied_and_a_head_leaves_its_embedding_float():
    model = nn.Sequential(nn.Embedding(16, 32), nn.Linear(32, 16), nn.Linear(32, 16))
    model[1].weight = model[2].weight = model[0].weight
    qrepack.quantize(model, "qint8", include="*")
    assert (model[1].weight is model[2].weight, type(model[0].weight)) == (True, nn.Parameter)


@pytest.mark.parametrize("include", [None, "*", "0*"])
def test_adapters_stay_float_and_resume(quantize, include):
    model = peft.inject_adapter_in_model(peft.LoraConfig(r=4, target_modules=["0"], modules_to_save=["3"]), mlp())
    saved = {key: torch.randn_like(value) for key, value in peft.get_peft_model_state_dict(model).items()}
    before = output_of(quantize(model, "qint8", include=include))
    assert not any(isinstance(p, quanto.QTensor) for p in model.parameters() if p.requires_grad)
    assert model[0].base_layer.frozen
    peft.set_peft_model_state_dict(model, saved)
    assert_same_bits(model[0].lora_B.default.weight, saved["0.lora_B.weight"])
    assert not torch.equal(output_of(model), before)


def test_a_pattern_that_names_adapters_includes_them():
    model = peft.inject_adapter_in_model(peft.LoraConfig(r=4, target_modules=["0"]), mlp())
    assert list(quanto.quantization_map(qrepack.quantize(model, "qint8", include="*lora_A*"))) == ["0.lora_A.default"]


def test_a_custom_optimizer_keeps_quantos_code():
    class Clipping(quanto.AbsmaxOptimizer):
        def optimize(self, *args):
            return super().optimize(*args) / 2

    expected = quantized_by_quanto(copy.deepcopy(model := mlp()), "qint8", optimizer=Clipping())
    assert_same_state(under_patch(model, "qint8", optimizer=Clipping()).state_dict(), expected.state_dict())


def test_transformers_quanto_config_goes_through_the_kernels(tmp_path, monkeypatch):
    def load():
        config = transformers.QuantoConfig(weights="int8")
        return transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config)

    tiny_llama().save_pretrained(tmp_path)
    expected = load().state_dict()
    qrepack.patch()
    monkeypatch.setattr(quanto.AbsmaxOptimizer, "optimize", lambda *_: pytest.fail("quanto found the scales"))
    assert_same_state(load().state_dict(), expected)


@pytest.mark.parametrize("streamline", [False, True])
def test_a_calibrated_model_comes_back_as_it_was(tmp_path, streamline):
    def build():
        return nn.Sequential(nn.Linear(256, 256), nn.GELU(), nn.LayerNorm(256), nn.Linear(256, 256))

    model, inputs = build(), torch.randn(32, 256)
    quanto.quantize(model, weights="qint8", activations="qint8")
    with torch.no_grad(), quanto.Calibration(streamline=streamline):
        model(inputs)
    qrepack.save(nn.DataParallel(qrepack.quantize(model, "qint8")), tmp_path / "first")
    qrepack.load(again := build(), tmp_path / "first")
    qrepack.save(again, tmp_path / "second")
    qrepack.load(again := build(), tmp_path / "second")
    assert isinstance(again(inputs), quanto.QTensor) != streamline
    assert_same_bits(output_of(again, inputs), output_of(model, inputs))


def test_a_layer_norm_without_weights_can_be_saved():
    model = nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64, elementwise_affine=False))
    state = under_patch(model, "qfloat8", activations="qfloat8").state_dict()
    assert "1.weight" not in state
    assert save(state)
    assert not model.load_state_dict(state).missing_keys


@pytest.mark.parametrize("build", [lambda: nn.Conv2d(8, 8, 3), lambda: nn.Linear(8, 8)])
def test_activations_alone(build):
    model, inputs = nn.Sequential(build()), torch.randn(2, 8, 8, 8)
    expected = output_of(model, inputs)
    under_patch(model, None, activations="qint8")
    with torch.no_grad(), quanto.Calibration():
        model(inputs)
    assert not model[0].frozen
    assert torch.allclose(output_of(model, inputs), expected, atol=0.05)


def test_the_rest_of_the_model_follows_to_the_device():
    assert all(tensor.is_meta for tensor in qrepack.quantize(mlp(), "qint4", device="meta").parameters())


def quantized_already():
    checkpoint_of(model := mlp(), "qint4")
    return model


def offloaded():
    qrepack.offload(model := mlp().requires_grad_(False), "cpu")
    return model


@pytest.mark.parametrize(
    ("build", "options", "message"),
    [
        (mlp, {"weights": "int8"}, "'int8'.*qint8"),
        (mlp, {"include": "attn"}, "'attn', which matches no layer.*'0'"),
        (mlp, {"exclude": "*"}, "leave no layer.*such as '0'"),
        (nn.ReLU, {}, "no Linear or Conv2d"),
        (lambda: nn.Linear(2, 2), {}, "Sequential"),
        (lambda: on_meta(mlp), {}, "qrepack.load"),
        (offloaded, {}, "before offloading"),
        (quantized_already, {}, "qint4 already"),
        (lambda: nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(2, 2))), {}, "parametrized"),
    ],
)
def test_what_is_refused_changes_nothing(build, options, message):
    classes = list(map(type, (model := build()).modules()))
    with pytest.raises(QRepackError, match=message):
        qrepack.quantize(model, **{"weights": "qint8"} | options)
    assert list(map(type, model.modules())) == classes


def test_plain_names_are_looked_up_and_not_tried_on_every_layer(monkeypatch):
    tried = []
    monkeypatch.setattr(selection, "fnmatch", lambda name, pattern: tried.append(pattern) or fnmatch(name, pattern))
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(30)))
    qrepack.quantize(model, "qint8", include=[*map(str, range(10)), "2?"], exclude=["3", "25"])
    assert [n for n, layer in enumerate(model) if hasattr(layer, "qweight")] == [
        n for n in (*range(10), *range(20, 30)) if n not in (3, 25)
    ]
    assert set(tried) <= {"2?", "*"}
