"""A saved model comes back as it was trained, or the save refuses it."""

import json

import diffusers
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, LlamaForCausalLM

import qrepack
from tests.support.adapters import METHODS, base_model, config_for, nudge, tuned
from tests.support.libraries import flux_output, logits_of, relative_error, saved_to, tiny_flux
from tests.support.pipelines import image_of, tiny_flux_pipeline
from tests.support.weights import assert_same_bits, assert_same_state

pytestmark = pytest.mark.filterwarnings("ignore:.*into qint8, about")
REFUSED = ("kasa", "ADAMSS", "FROD", "OSF", "PSOFT")
SHARED = ("PVERA", "RANDLORA", "TINYLORA", "UNILORA", "VBLORA", "VERA")


def quantized_base(dtype=torch.float32, **options):
    return qrepack.quantize(base_model(dtype), "qint4", **options)


def reloaded(model, folder, cls=AutoModelForCausalLM):
    qrepack.save(model, folder)
    torch.manual_seed(7)  # Nothing may depend on drawing the same initial values again.
    return qrepack.from_pretrained(cls, folder)


@pytest.mark.parametrize("method", METHODS)
def test_every_method_comes_back_or_is_refused(tmp_path, method):
    """PEFT gives a bfloat16 base float32 adapters."""
    model = tuned(quantized_base(torch.bfloat16), method)
    if method in REFUSED:
        with pytest.raises(qrepack.CheckpointError, match="merge and unload it first"):
            qrepack.save(model, tmp_path)
        assert list(tmp_path.iterdir()) == []
        return
    assert_same_bits(logits_of(again := reloaded(model, tmp_path / "once")), logits_of(model))
    if method in SHARED:
        with pytest.raises(qrepack.CheckpointError, match="only from a PeftModel"):
            qrepack.save(again, tmp_path / "twice")
    else:
        assert_same_bits(logits_of(reloaded(again, tmp_path / "twice")), logits_of(model))


@pytest.mark.parametrize("method", ["tokens", "embeddings", "head"])
@pytest.mark.parametrize("include", [None, ["*", "*.embed_tokens", "lm_head"]])
def test_adapters_on_tied_embeddings_come_back(tmp_path, method, include):
    model = tuned(qrepack.quantize(base_model(tie_word_embeddings=True), "qint8", include=include), method)
    assert_same_bits(logits_of(reloaded(reloaded(model, tmp_path / "a"), tmp_path / "b")), logits_of(model))


@pytest.mark.parametrize("method", ["dora", "pissa", "tokens", "OFT"])
def test_load_fills_a_model_with_the_same_adapters_and_refuses_one_without(tmp_path, method):
    qrepack.save(model := tuned(quantized_base(), method), tmp_path)
    qrepack.load(again := tuned(base_model(), method), tmp_path)
    assert_same_bits(logits_of(again), logits_of(model))
    with pytest.raises(qrepack.CheckpointError, match="has adapters"):
        qrepack.load(base_model(), tmp_path)


def rescale(model):
    for layer in model.modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            layer.scale_layer(0.3)


def add_second(model):
    model.add_adapter("second", config_for("dora", target_modules=["v_proj", "q_proj"]))
    model.base_model.set_adapter(["default", "second"])
    nudge(model)


def add_idle(model):
    model.add_adapter("idle", config_for("LORA", init_lora_weights=False, modules_to_save=["lm_head"]))


CHANGES = [rescale, add_second, add_idle, lambda m: m.merge_adapter(), lambda m: m.base_model.disable_adapter_layers()]


@pytest.mark.parametrize("change", CHANGES)
def test_what_pefts_files_cannot_hold_comes_back_too(tmp_path, change):
    qrepack.save(model := tuned(quantized_base(torch.bfloat16)), tmp_path)
    change(model)
    assert_same_bits(logits_of(reloaded(model, tmp_path)), logits_of(model))
    with qrepack.patch():
        assert_same_bits(logits_of(AutoModelForCausalLM.from_pretrained(tmp_path)), logits_of(model))


def test_a_merged_model_can_be_unmerged_after_a_reload(tmp_path):
    with (model := tuned(quantized_base())).disable_adapter():
        wanted = logits_of(model)
    model.merge_adapter()
    (again := reloaded(model, tmp_path)).disable_adapters()
    assert relative_error(logits_of(again), wanted) < 0.02


def test_a_float_model_keeps_its_rewritten_base(tmp_path):
    model = tuned(base_model(), "pissa")
    assert_same_bits(logits_of(reloaded(model, tmp_path)), logits_of(model))


def test_pefts_files_beside_a_rewritten_base_do_not_rewrite_it_again(tmp_path):
    """Earlier versions saved PiSSA like this."""
    qrepack.save(model := tuned(quantized_base(), "pissa"), tmp_path)
    model.save_pretrained(tmp_path)
    assert_same_bits(logits_of(qrepack.from_pretrained(AutoModelForCausalLM, tmp_path)), logits_of(model))


@pytest.mark.parametrize(
    "config",
    [
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
        peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
        peft.AdaptionPromptConfig(task_type="CAUSAL_LM", adapter_len=2, adapter_layers=1),
        peft.PolyConfig(target_modules=["q_proj"]),
        peft.LoraConfig(target_modules=["q_proj"], layer_replication=[(0, 1), (0, 1)]),
    ],
    ids=lambda config: config.peft_type.value,
)
def test_what_a_load_cannot_build_is_refused(tmp_path, config):
    with pytest.raises(qrepack.CheckpointError, match="PEFT's save_pretrained"):
        qrepack.save(peft.get_peft_model(quantized_base(), config), tmp_path)


@pytest.mark.parametrize("method", ["LORA", "dora", "pissa", "LOKR", "LOHA", "OFT", "IA3", "FOURIERFT"])
def test_a_diffusers_model_comes_back_or_is_refused(tmp_path, method):
    options = {"feedforward_modules": []} if method == "IA3" else {}
    model = tuned(qrepack.quantize(tiny_flux(), "qfloat8"), method, target_modules=["to_q"], **options)
    if method == "FOURIERFT":
        with pytest.raises(qrepack.CheckpointError, match="of a transformers model"):
            qrepack.save(model, tmp_path)
    else:
        assert_same_bits(flux_output(reloaded(model, tmp_path, diffusers.FluxTransformer2DModel)), flux_output(model))


def lora_for(pipeline, *paths):
    tensors = {}
    for path in paths:
        component, _, name = path.partition(".")
        rows, columns = getattr(pipeline, component).get_submodule(name).weight.shape
        tensors |= {f"{path}.lora_A.weight": torch.randn(4, columns) / 4, f"{path}.lora_B.weight": torch.randn(rows, 4)}
    return tensors


@pytest.mark.parametrize("is_fused", [False, True])
def test_a_pipeline_with_loras_comes_back(tmp_path, is_fused):
    pipeline = tiny_flux_pipeline()
    qrepack.quantize(pipeline.transformer, "qint8")
    attention = next(name for name, _ in pipeline.text_encoder.named_modules() if name.endswith("q_proj"))
    # As a pattern, the first name also matches the layer of that name in each single block.
    pipeline.load_lora_weights(lora_for(pipeline, "transformer.proj_out", f"text_encoder.{attention}"), "a")
    pipeline.load_lora_weights(lora_for(pipeline, "transformer.transformer_blocks.0.attn.to_v"), "b")
    pipeline.set_adapters(["a", "b"], [0.5, 1.5])
    if is_fused:
        pipeline.fuse_lora()
    pipeline.save_pretrained(tmp_path)
    again = qrepack.from_pretrained(diffusers.FluxPipeline, tmp_path)
    with qrepack.patch():
        patched = diffusers.FluxPipeline.from_pretrained(tmp_path)
    for each in (again, patched):
        assert each.get_list_adapters() == {"transformer": ["a", "b"], "text_encoder": ["a"]}
        assert_same_bits(image_of(each), image_of(pipeline))
    for each in (again, pipeline):
        each.set_adapters(["b"], [1.0])
    assert_same_state(again.transformer.state_dict(), pipeline.transformer.state_dict())
    assert_same_bits(image_of(again), image_of(pipeline))


def test_an_adapter_that_does_not_fit_is_refused(tmp_path):
    saved_to(tmp_path / "float", base_model())
    model = tuned(qrepack.from_pretrained(LlamaForCausalLM, tmp_path / "float", weights="qint8"))
    file = saved_to(folder := tmp_path / "adapter", model) / "adapter_model.safetensors"
    tensors = load_file(file)
    save_file(tensors | {"base_model.model.gone.lora_A.weight": torch.ones(2, 2)}, file)
    with pytest.raises(qrepack.CheckpointError, match=r"no layer: .*gone"):
        qrepack.from_pretrained(LlamaForCausalLM, folder)
    save_file({key: torch.ones(3, 3) for key in tensors}, file)
    with pytest.raises(qrepack.CheckpointError, match="does not fit"):
        qrepack.from_pretrained(LlamaForCausalLM, folder)
    file.unlink()
    with pytest.raises(qrepack.CheckpointError, match=r"no adapter_model\.safetensors"):
        qrepack.from_pretrained(LlamaForCausalLM, folder)
    (folder / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": str(tmp_path / "float")}))
    with pytest.raises(qrepack.CheckpointError):
        qrepack.from_pretrained(LlamaForCausalLM, folder, weights="qint8")


@pytest.mark.filterwarnings("error:The model has no place")
@pytest.mark.parametrize("method", ["LORA", "OFT"])
@pytest.mark.parametrize("options", [{}, {"weights": "qint8"}, {"to": "float"}], ids=str)
def test_a_conversion_takes_the_adapters_along_or_is_refused(tmp_path, method, options):
    model = tuned(quantized_base(), method)
    qrepack.save(model, tmp_path / "one")
    qrepack.convert(tmp_path / "one", tmp_path / "out", **options)
    assert not [key for key in load_file(tmp_path / "out" / "model.safetensors") if ".default" in key]
    again = qrepack.from_pretrained(AutoModelForCausalLM, tmp_path / "out")
    assert relative_error(logits_of(again), logits_of(model)) < 0.03

    model.add_adapter("second", config_for(method))
    qrepack.save(model, tmp_path / "two")
    with pytest.raises(qrepack.CheckpointError, match="has adapters"):
        qrepack.convert(tmp_path / "two", tmp_path / "refused", **options)


@pytest.mark.parametrize("weights", ["qint8", {"transformer": "qint8"}], ids=["quantized", "float"])
def test_a_text_encoders_one_lora_comes_back(tmp_path, weights):
    pipeline = qrepack.quantize(tiny_flux_pipeline(), weights)
    before = image_of(pipeline)
    attention = next(name for name, _ in pipeline.text_encoder.named_modules() if name.endswith("v_proj"))
    pipeline.load_lora_weights(lora_for(pipeline, "transformer.proj_out", f"text_encoder.{attention}"), "a")
    pipeline.transformer.disable_adapters()
    assert not torch.equal(image_of(pipeline), before)
    qrepack.save(pipeline, tmp_path)
    again = qrepack.from_pretrained(diffusers.FluxPipeline, tmp_path)
    with qrepack.patch():
        patched = diffusers.FluxPipeline.from_pretrained(tmp_path)
    for each in (again, patched):
        assert each.get_list_adapters() == pipeline.get_list_adapters()
        assert_same_bits(image_of(each), image_of(pipeline))


def test_pefts_files_are_not_added_to_a_base_that_has_them_merged(tmp_path):
    model = tuned(quantized_base())
    model.merge_adapter()
    qrepack.save(model, tmp_path)
    model.save_pretrained(tmp_path)
    with pytest.raises(qrepack.CheckpointError, match="saved with a merged adapter"):
        qrepack.from_pretrained(AutoModelForCausalLM, tmp_path)


def test_pefts_files_in_a_components_folder_are_not_dropped(tmp_path):
    pipeline = qrepack.quantize(tiny_flux_pipeline(), "qint8")
    qrepack.save(pipeline, folder := tmp_path / "pipeline")
    before = image_of(pipeline)
    pipeline.text_encoder.add_adapter(config_for("LORA", target_modules=["v_proj"]))
    qrepack.save(nudge(pipeline.text_encoder, 0.2), folder / "text_encoder")
    assert not torch.equal(image_of(pipeline), before)
    assert_same_bits(image_of(qrepack.from_pretrained(diffusers.FluxPipeline, folder)), image_of(pipeline))
    with pytest.raises(qrepack.CheckpointError, match="would leave out"):
        qrepack.convert(folder, tmp_path / "out", to="float")
