"""An adapter gets back the base that it was trained on."""

import json
import warnings

import peft
import pytest
import torch
from optimum import quanto
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, LlamaForCausalLM

import qrepack
from tests.support import architectures, calibration
from tests.support.adapters import base_model, config_for, nudge, tuned
from tests.support.libraries import IS_VERSION_5, logits_of, saved_to
from tests.support.weights import assert_same_bits

pytestmark = pytest.mark.filterwarnings("ignore:.*into qint8, about")


@pytest.fixture
def floats(tmp_path):
    return str(saved_to(tmp_path / "float", base_model(tie_word_embeddings=True)))


def assert_comes_back(folder, model, classes=(AutoModelForCausalLM, LlamaForCausalLM)):
    assert_same_bits(logits_of(qrepack.from_pretrained(AutoModelForCausalLM, folder)), logits_of(model))
    for cls in classes:
        with qrepack.patch():
            assert_same_bits(logits_of(cls.from_pretrained(folder)), logits_of(model))


@pytest.mark.parametrize("method", ["LORA", "dora", "pissa", "head"])
@pytest.mark.parametrize("options", [{}, {"dtype": torch.bfloat16, "exclude": "*.mlp.*"}])
def test_every_loader_quantizes_the_base_again(tmp_path, floats, method, options):
    base = qrepack.from_pretrained(AutoModelForCausalLM, floats, weights="qint4", **options)
    model = tuned(base, method, task_type="CAUSAL_LM")
    classes = AutoModelForCausalLM, LlamaForCausalLM, peft.AutoPeftModelForCausalLM
    assert_comes_back(saved_to(tmp_path / "adapter", model), model, classes)


def test_a_config_without_a_task_keeps_pefts_own_mapping(tmp_path, floats):
    model = tuned(qrepack.from_pretrained(AutoModelForCausalLM, floats, weights="qint4"))
    assert_comes_back(saved_to(tmp_path / "adapter", model), model, [peft.AutoPeftModel])


def test_transformers_own_adapter_methods_record_the_base(tmp_path, floats):
    model = qrepack.from_pretrained(AutoModelForCausalLM, floats, weights="qint4")
    model.add_adapter(config_for("LORA"))
    assert_comes_back(saved_to(tmp_path / "adapter", nudge(model)), model)


def test_a_model_that_was_quantized_later_and_in_two_qtypes_is_recorded(tmp_path, floats):
    model = tuned(AutoModelForCausalLM.from_pretrained(floats))
    qrepack.quantize(model, "qint4", include="*.mlp.*")
    qrepack.quantize(model, "qfloat8", include="*.self_attn.*")
    assert_comes_back(saved_to(tmp_path / "adapter", model), model)


@pytest.mark.parametrize(("kind", "target"), [("gpt2", "c_attn"), ("mixtral", "q_proj")])
def test_unfolded_layers_are_recorded(tmp_path, kind, target):
    floats = saved_to(tmp_path / "float", architectures.build(kind))
    model = tuned(qrepack.from_pretrained(AutoModelForCausalLM, floats, weights="qint4"), target_modules=[target])
    assert_comes_back(saved_to(tmp_path / "adapter", model), model, [AutoModelForCausalLM])


@pytest.mark.skipif(not IS_VERSION_5, reason="version 4 has no stacks")
@pytest.mark.filterwarnings("ignore:PEFT adapts only float stacks")
def test_an_adapter_on_stacks_gets_their_rounded_values_back(tmp_path):
    floats = saved_to(tmp_path / "float", architectures.build("mixtral"))
    base = qrepack.from_pretrained(AutoModelForCausalLM, floats, weights="qint4")
    model = tuned(base, target_modules=["q_proj"], target_parameters=["experts.down_proj", "experts.gate_up_proj"])
    assert_comes_back(saved_to(tmp_path / "adapter", model), model, [AutoModelForCausalLM])
    qrepack.save(model, tmp_path / "out")
    assert_comes_back(tmp_path / "out", model, [])


def test_an_adapter_that_is_saved_while_merged_records_the_first_qtype(tmp_path, floats):
    model = tuned(qrepack.from_pretrained(AutoModelForCausalLM, floats, weights="qint4"))
    model.merge_adapter()
    model.save_pretrained(tmp_path / "adapter")
    model.unmerge_adapter()
    assert_comes_back(tmp_path / "adapter", model)


def test_a_folder_with_its_own_base_is_not_left_for_the_adapters(tmp_path, floats):
    model = tuned(qrepack.from_pretrained(AutoModelForCausalLM, floats, weights="qint4"))
    with torch.no_grad():
        model.base_model.model.model.norm.weight.mul_(2)
    qrepack.save(model, tmp_path / "out")
    assert_comes_back(tmp_path / "out", model)


def test_the_callers_choice_wins_and_other_tools_see_no_change(tmp_path, floats):
    model = tuned(qrepack.from_pretrained(AutoModelForCausalLM, floats, weights="qint4"))
    folder = saved_to(tmp_path / "adapter", model)
    wider = qrepack.from_pretrained(AutoModelForCausalLM, folder, weights="qint8")
    assert {entry["weights"] for entry in quanto.quantization_map(wider).values()} == {"qint8"}
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        on_floats = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(floats), folder)
    on_floats.save_pretrained(tmp_path / "again")
    with qrepack.patch():
        assert quanto.quantization_map(AutoModelForCausalLM.from_pretrained(tmp_path / "again")) == {}


def test_a_record_that_cannot_be_read_is_refused(tmp_path, floats):
    folder = saved_to(tmp_path / "adapter", tuned(qrepack.from_pretrained(LlamaForCausalLM, floats, weights="qint4")))
    config = json.loads((file := folder / "adapter_config.json").read_text())
    config["auto_mapping"]["qrepack_base"]["weights"] = {"qint5": ["lm_head"]}
    file.write_text(json.dumps(config))
    with qrepack.patch(), pytest.raises(qrepack.CheckpointError, match="Upgrade qrepack"):
        AutoModelForCausalLM.from_pretrained(folder)


@pytest.mark.parametrize("is_loaded", [False, True])
def test_a_calibrated_base_needs_its_recipe(tmp_path, is_loaded):
    floats = saved_to(tmp_path / "float", calibration.llama(num_hidden_layers=1))
    base = AutoModelForCausalLM.from_pretrained(floats)
    recipe = qrepack.calibrate(base, calibration.texts(8, length=96), include="*_proj", group_size=64)
    assert "fitted" in recipe.method
    if is_loaded:
        base = qrepack.from_pretrained(AutoModelForCausalLM, floats, weights=recipe)
    model = tuned(base if is_loaded else qrepack.quantize(base, recipe))
    adapter = saved_to(tmp_path / "adapter", model)
    with pytest.raises(qrepack.CheckpointError, match="Pass that recipe"):
        qrepack.from_pretrained(AutoModelForCausalLM, adapter)
    again = qrepack.from_pretrained(AutoModelForCausalLM, adapter, weights=recipe)
    assert_same_bits(logits_of(again), logits_of(model))


@pytest.mark.parametrize("weights", [None, "qint4"])
def test_a_base_of_another_format_is_quantized_again_as_in_training(tmp_path, floats, weights):
    qrepack.convert(floats, tmp_path / "foreign", to="compressed-tensors", weights="qint8")
    model = tuned(qrepack.from_pretrained(AutoModelForCausalLM, str(tmp_path / "foreign"), weights=weights))
    assert_comes_back(saved_to(tmp_path / "adapter", model), model, classes=())


@pytest.mark.filterwarnings("ignore::qrepack.QRepackWarning")
def test_a_new_head_comes_from_the_adapter(tmp_path, floats):
    cls = AutoModelForSequenceClassification
    model = tuned(qrepack.from_pretrained(cls, floats, weights="qint4", strict=False), task_type="SEQ_CLS")
    adapter = saved_to(tmp_path / "adapter", model)
    with qrepack.patch():
        patched = peft.AutoPeftModelForSequenceClassification.from_pretrained(adapter)
    tokens = torch.arange(3, 9)[None]
    for again in (qrepack.from_pretrained(cls, adapter), patched):
        assert_same_bits(again(tokens).logits.detach(), model(tokens).logits.detach())
