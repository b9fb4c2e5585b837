"""`layout=`, wherever it is taken."""

from types import SimpleNamespace

import diffusers
import pytest
import torch
import transformers
from torch import nn

import qrepack
from tests.support.checkpoints import assert_holds, write_folder, write_weights
from tests.support.libraries import tiny_llama
from tests.support.models import checkpoint_of, layout_of, loaded, mlp, on_meta, output_of
from tests.support.pipelines import tiny_flux_pipeline
from tests.support.weight_behaviour import assert_near


def layouts_in(model):
    return [layout_of(module.weight) for module in model.modules() if isinstance(module, nn.Linear)]


def load(checkpoint, folder, layout):
    qrepack.load(model := on_meta(mlp), write_folder(folder, checkpoint), layout=layout)
    return model


def offload(checkpoint, folder, layout):
    qrepack.offload(model := loaded(checkpoint).requires_grad_(False), "cpu", layout=layout)
    return model


def move(checkpoint, folder, layout):
    return qrepack.to_device(loaded(checkpoint), "cpu", layout=layout)


@pytest.mark.parametrize("call", [load, offload, move])
@pytest.mark.usefixtures("quantos_layouts")
def test_every_weight_that_can_gets_the_layout(tmp_path, call):
    checkpoint = checkpoint_of(mlp())
    assert layouts_in(loaded(checkpoint)) == ["tinygemm_cpu", "tinygemm_cpu", "plain"]
    model = call(checkpoint, tmp_path, "plain")
    assert layouts_in(model) == ["plain"] * 3
    assert_holds(model, checkpoint)
    with qrepack.disable_optimizations():
        assert torch.equal(output_of(model), output_of(loaded(checkpoint)))
    with pytest.raises(qrepack.LayoutError, match="no layout 'gguf'"):
        call(checkpoint, tmp_path, "gguf")


def test_the_report_says_which_weights_could_not_and_why(tmp_path):
    def build():
        return nn.Sequential(nn.Linear(192, 64), nn.Linear(64, 10)).bfloat16()

    write_folder(tmp_path, checkpoint_of(build()))
    assert set(qrepack.load(build(), tmp_path).layouts.values()) == {"plain"}
    path = write_weights(tmp_path / "floats.safetensors", mlp().state_dict())
    report = qrepack.load(mlp(), path, weights="qint8", layout="marlin")
    assert report.layout_refusals == dict.fromkeys("023", "it does not hold qint8")
    report = qrepack.load(build(), tmp_path / "model.safetensors", layout="tinygemm_cpu")
    assert "groups of [32, 64, 128, 256]" in report.layout_refusals["0"]
    assert "multiple of 16" in report.layout_refusals["1"]


def test_a_layout_that_is_not_the_default_runs():
    model = nn.Sequential(nn.Linear(320, 16, dtype=torch.bfloat16))
    expected = output_of(qrepack.quantize(model, "qint4"))
    assert layouts_in(model) == ["plain"]
    assert layouts_in(qrepack.to_device(model, "cpu", layout="tinygemm_cpu")) == ["tinygemm_cpu"]
    assert_near(output_of(model), expected)


@pytest.mark.parametrize("call", [offload, move])
@pytest.mark.usefixtures("quantos_layouts")
def test_a_call_without_a_report_warns(tmp_path, call):
    with pytest.warns(qrepack.QRepackWarning, match=r"awq layout cannot run 0, 2.*needs NVIDIA") as caught:
        model = call(checkpoint_of(mlp()), tmp_path, "awq")
    assert (len(caught), layouts_in(model)[0]) == (1, "tinygemm_cpu")


@pytest.mark.usefixtures("quantos_layouts")
def test_from_pretrained_and_single_weights(tmp_path):
    qrepack.save(qrepack.quantize(tiny_llama(), "qint4", include="*"), tmp_path)
    model = qrepack.from_pretrained(transformers.AutoModelForCausalLM, tmp_path, layout="plain")
    assert set(layouts_in(model)) == {"plain"}
    weight = qrepack.to_device(model.lm_head.weight, "cpu")
    assert layout_of(qrepack.to_device(weight, "cpu", layout="plain")) == "plain" != layout_of(weight)
    with pytest.warns(qrepack.QRepackWarning, match="needs NVIDIA"):
        assert qrepack.to_device(qrepack.PackedWeight.from_quanto(weight), "cpu", layout="awq").layout == "tinygemm_cpu"


@pytest.mark.usefixtures("quantos_layouts")
def test_pipelines(tmp_path):
    tiny_flux_pipeline().save_pretrained(tmp_path)
    options = {"weights": {"transformer": "qint4"}, "include": "*", "dtype": torch.bfloat16}
    pipeline = qrepack.from_pretrained(diffusers.FluxPipeline, tmp_path, layout="plain", **options)
    assert set(layouts_in(pipeline.transformer)) == {"plain"}
    assert "tinygemm_cpu" in layouts_in(qrepack.to_device(pipeline, "cpu").transformer)
    assert set(layouts_in(qrepack.to_device(pipeline, "cpu", layout="plain").transformer)) == {"plain"}


@pytest.mark.parametrize("call", [qrepack.to_device, qrepack.offload])
def test_the_warning_tells_the_components_of_a_pipeline_apart(call):
    first, second = (qrepack.quantize(mlp()[:1], "qint8").requires_grad_(False) for _ in range(2))
    with pytest.warns(qrepack.QRepackWarning, match=r"cannot run unet\.0, vae\.0 "):
        call(SimpleNamespace(components={"unet": first, "vae": second}), "cpu", layout="awq")
