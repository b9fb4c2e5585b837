"""The libraries' own `from_pretrained` and `save_pretrained`, and the options that qrepack's shares with them."""

import json
import shutil
import sys
import textwrap

import diffusers
import peft
import pytest
import torch
import transformers
from optimum import quanto
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import qrepack
from tests.support.libraries import flux_output, tiny_flux, tiny_llama
from tests.support.models import checkpoint_of, layout_of, output_of
from tests.support.pipelines import tiny_tokenizer
from tests.support.processes import assert_succeeds
from tests.support.weights import assert_same_state

Flux = diffusers.FluxTransformer2DModel


def logits(model):
    return output_of(model, torch.arange(6)[None]).logits


def quantized(build=tiny_llama, qtype="qint8", **options):
    checkpoint_of(model := build().eval(), qtype, **options)
    return model


def save(model, folder, writer, **options):
    if writer == "qrepack":
        return qrepack.save(model, folder, **options)
    if writer == "unpatched":
        return model.save_pretrained(folder, **options)
    with qrepack.patch():
        return model.save_pretrained(folder, **options)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    qrepack.save(model := quantized(exclude="lm_head"), folder := tmp_path_factory.mktemp("llama"))
    return model, folder


@pytest.fixture(params=["qrepack", "patched"])
def from_pretrained(request):
    if request.param == "qrepack":
        return qrepack.from_pretrained
    qrepack.patch()
    return lambda cls, source, **options: cls.from_pretrained(source, **options)


@pytest.mark.parametrize(
    ("writer", "qtype", "shard_size"),
    [
        ("qrepack", "qint4", "100KB"),
        ("qrepack", "qfloat8", "5GB"),
        ("patched", "qint4", "5GB"),
        ("patched", "qint2", "100KB"),
        ("unpatched", "qint8", "100KB"),
    ],
)
@pytest.mark.parametrize(
    ("build", "cls", "run"),
    [(tiny_llama, AutoModelForCausalLM, logits), (tiny_flux, diffusers.AutoModel, flux_output)],
    ids=["transformers", "diffusers"],
)
def test_the_library_returns_the_saved_model(tmp_path, build, cls, run, writer, qtype, shard_size):
    model = qrepack.to_device(quantized(build, qtype), "cpu")
    save(model, tmp_path / "part", writer, max_shard_size=shard_size)
    assert "quantization_config" not in (model.config if cls is diffusers.AutoModel else vars(model.config))
    if writer != "unpatched":
        with pytest.raises(ValueError, match=r"Call qrepack\.patch\(\) first"):
            cls.from_pretrained(tmp_path, subfolder="part")
        with pytest.raises(ValueError, match=r"(found|got) a quantized model that needs the qrepack package"):
            cls.from_pretrained(tmp_path, subfolder="part")
    with qrepack.patch():
        again = cls.from_pretrained(str(tmp_path), subfolder="part")
    assert (type(again), again.training) == (type(model), False)
    assert_same_state(again.state_dict(), model.state_dict())
    assert torch.equal(run(again), run(model))


def test_quantos_wrapper_opens_what_save_pretrained_wrote(tmp_path):
    save(model := quantized(), tmp_path, "patched")  # Its head is quantized, and so no longer tied.
    assert model.config.tie_word_embeddings
    assert torch.equal(logits(quanto.QuantizedModelForCausalLM.from_pretrained(str(tmp_path))), logits(model))


@pytest.mark.parametrize("options", [{"activations": "qint8"}, {"freeze": False}])
def test_what_only_the_map_records(tmp_path, options):
    model = quantized(include="*.down_proj", **options)
    model.model.layers[0].mlp.down_proj.input_scale.fill_(0.5)
    qrepack.patch()
    model.save_pretrained(tmp_path)
    again = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert quanto.quantization_map(again) == quanto.quantization_map(model)
    assert_same_state(again.state_dict(), model.state_dict())


@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_a_model_from_transformers_quanto_config(tmp_path, weights):
    tiny_llama().save_pretrained(tmp_path / "float")
    qrepack.patch()
    config = transformers.QuantoConfig(weights)
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "float", quantization_config=config)
    model.save_pretrained(tmp_path / "quantized")
    assert model.hf_quantizer is not None
    assert model.config.quantization_config.weights == weights
    with pytest.warns(qrepack.QRepackWarning, match="quantized already"):
        again = AutoModelForCausalLM.from_pretrained(tmp_path / "quantized", quantization_config=config)
    assert torch.equal(logits(again), logits(model))
    qrepack.unpatch()
    with pytest.raises(ValueError, match=r"qrepack\.patch"):
        AutoModelForCausalLM.from_pretrained(tmp_path / "quantized")


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("writer", ["qrepack", "patched"])
def test_diffusers_still_loads_what_its_quanto_config_made(tmp_path, writer):
    tiny_flux().save_pretrained(tmp_path / "float")
    config = diffusers.QuantoConfig("int8", modules_to_not_convert=["x_embedder"])
    model = Flux.from_pretrained(tmp_path / "float", quantization_config=config, torch_dtype=torch.bfloat16)
    save(model, tmp_path / "quantized", writer)
    # It is not run, since quanto's matmul crashes on mapped codes that are not aligned, where the CPU has AVX-512.
    assert_same_state(
        Flux.from_pretrained(tmp_path / "quantized", torch_dtype=model.dtype).state_dict(), model.state_dict()
    )
    checkpoint_of(model, "qint4", include="x_embedder")  # Its config no longer describes it.
    save(model, tmp_path / "quantized", writer)
    with pytest.raises(ValueError, match=r"qrepack\.patch"):
        Flux.from_pretrained(tmp_path / "quantized")
    with qrepack.patch():
        assert_same_state(Flux.from_pretrained(tmp_path / "quantized").state_dict(), model.state_dict())


@pytest.mark.usefixtures("quantos_layouts")
def test_transformers_pipeline(tmp_path):
    qrepack.save(model := quantized(qtype="qint4"), tmp_path)
    (tokenizer := tiny_tokenizer()).save_pretrained(tmp_path)
    qrepack.patch()
    generate = transformers.pipeline("text-generation", str(tmp_path), device="cpu")
    assert layout_of(generate.model.lm_head.weight) == "tinygemm_cpu"
    expected = transformers.pipeline("text-generation", qrepack.to_device(model, "cpu"), tokenizer=tokenizer)
    options = {"max_new_tokens": 3, "do_sample": False, "return_tensors": True}
    assert generate("a cat", **options) == expected("a cat", **options)


@pytest.mark.parametrize("cls", [AutoModelForCausalLM, transformers.LlamaForCausalLM, peft.AutoPeftModelForCausalLM])
def test_an_adapter_finds_its_quantized_base(tmp_path, llama, cls):
    qrepack.patch()
    config = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    base = AutoModelForCausalLM.from_pretrained(llama[1], dtype=torch.float32)
    without_adapter = logits(base)
    (model := peft.get_peft_model(base, config)).save_pretrained(tmp_path)
    again = cls.from_pretrained(str(tmp_path), dtype=torch.float32)
    assert torch.equal(logits(again), logits(model))
    assert not torch.equal(logits(again), without_adapter)
    again.save_pretrained(tmp_path / "again")
    assert not {"quanto_qmap.json", "config.json"} & {path.name for path in (tmp_path / "again").iterdir()}


@pytest.mark.parametrize("way", ["passed", "replaced"])
def test_floats_that_a_trainer_saves_stay_a_float_checkpoint(tmp_path, way):
    model = quantized(exclude="lm_head")
    floats = {name: value.detach().dequantize().to(model.dtype) for name, value in model.named_parameters()}
    if way == "replaced":
        model.state_dict = lambda: dict(floats)
    save(model, tmp_path, "patched", **({"state_dict": dict(floats)} if way == "passed" else {}))
    assert_same_state(
        dict(AutoModelForCausalLM.from_pretrained(tmp_path, torch_dtype="auto").named_parameters()), floats
    )


def test_quantized_variants_share_a_folder(tmp_path):
    models = {qtype: qrepack.quantize(tiny_flux(), qtype) for qtype in ("qint8", "qint4")}
    models["qint8"].save_pretrained(tmp_path)
    models["qint4"].save_pretrained(tmp_path, variant="int4", max_shard_size="1MB")
    models["qint8"].save_pretrained(tmp_path)
    for variant, model in zip((None, "int4"), models.values(), strict=True):
        with pytest.raises(ValueError, match=r"qrepack\.patch"):
            Flux.from_pretrained(tmp_path, variant=variant)
        with qrepack.patch():
            assert_same_state(Flux.from_pretrained(tmp_path, variant=variant).state_dict(), model.state_dict())


def test_other_checkpoints_go_the_librarys_way(tmp_path):
    (model := tiny_llama()).model.register_buffer("output_scale", torch.ones(()))  # Other formats have this key too.
    model.save_pretrained(tmp_path / "float")
    qrepack.patch()
    again, info = AutoModelForCausalLM.from_pretrained(tmp_path / "float", output_loading_info=True, torch_dtype="auto")
    assert (torch.equal(logits(again), logits(model)), list(info["unexpected_keys"])) == (True, ["model.output_scale"])
    (tmp_path / "float/model.safetensors").unlink()
    with pytest.raises(OSError, match="no file named"):
        AutoModelForCausalLM.from_pretrained(tmp_path / "float")


def test_what_the_patched_loader_cannot_do_is_refused(llama):
    qrepack.patch()
    _, info = AutoModelForCausalLM.from_pretrained(llama[1], output_loading_info=True, tp_plan=None, device_map="cpu")
    assert not any(info.values())
    with pytest.raises(TypeError, match="without tp_plan"):
        AutoModelForCausalLM.from_pretrained(llama[1], tp_plan="auto")
    with pytest.raises(qrepack.CheckpointError, match=r"qrepack\.requantize"):
        type(llama[0]).from_pretrained(None, config=llama[0].config, state_dict=llama[0].state_dict())
    with pytest.raises(qrepack.CheckpointError, match="gate_proj"):
        AutoModelForCausalLM.from_pretrained(llama[1], intermediate_size=512, ignore_mismatched_sizes=True)


def test_a_library_is_patched_when_it_is_imported_and_not_imported_for_that(llama):
    code = f"""
        import sys, qrepack
        sys.modules["diffusers"] = sys.modules["transformers"] = None  # Otherwise quanto imports them.
        from optimum import quanto
        del sys.modules["diffusers"], sys.modules["transformers"]
        qrepack.patch()
        assert not {{"diffusers", "transformers"}} & sys.modules.keys()
        from transformers import LlamaForCausalLM
        assert quanto.quantization_map(LlamaForCausalLM.from_pretrained({str(llama[1])!r}))
    """
    assert_succeeds("-c", textwrap.dedent(code))


@pytest.mark.parametrize("cls", [AutoModelForCausalLM, transformers.LlamaForCausalLM])
def test_transformers_options(from_pretrained, llama, cls):
    generation = transformers.GenerationConfig(max_new_tokens=7)
    options = {"attn_implementation": "eager", "use_cache": False, "rms_norm_eps": 0.5, "generation_config": generation}
    model = from_pretrained(cls, llama[1], local_files_only=True, dtype="auto", **options)
    assert (model.config._attn_implementation, model.config.use_cache) == ("eager", False)
    assert (model.model.norm.variance_epsilon, model.generation_config.max_new_tokens) == (0.5, 7)
    assert (model.dtype, model.name_or_path) == (torch.bfloat16, str(llama[1]))
    assert not hasattr(model.config, "quantization_config")
    config = transformers.AutoConfig.from_pretrained(llama[1], rms_norm_eps=0.25)
    assert from_pretrained(cls, llama[1], config=config).model.norm.variance_epsilon == 0.25
    with pytest.raises(TypeError, match=r"unexpected keyword argument: 'use_cash'"):
        from_pretrained(cls, llama[1], use_cash=False)


@pytest.mark.parametrize("options", [{"dtype": "float32"}, {"torch_dtype": torch.float32}])
def test_a_dtype_under_either_name(from_pretrained, llama, options):
    model = from_pretrained(AutoModelForCausalLM, llama[1], **options)
    assert {parameter.dtype for parameter in model.parameters()} == {model.config.torch_dtype} == {torch.float32}
    key = "model.layers.0.mlp.up_proj.weight._data"
    assert torch.equal(model.state_dict()[key], load_file(llama[1] / "model.safetensors")[key])
    with pytest.raises(TypeError, match="one option"):
        from_pretrained(AutoModelForCausalLM, llama[1], dtype=torch.float16, torch_dtype=torch.float32)


def test_an_argument_of_the_constructor(from_pretrained, tmp_path):
    config = transformers.BertConfig(vocab_size=64, hidden_size=32, num_hidden_layers=1, num_attention_heads=2)
    qrepack.save(quantized(lambda: transformers.BertModel(config, add_pooling_layer=False)), tmp_path)
    assert from_pretrained(transformers.AutoModel, tmp_path, add_pooling_layer=False).pooler is None


def test_diffusers_options(from_pretrained, tmp_path):
    qrepack.save(quantized(tiny_flux), tmp_path)
    assert from_pretrained(Flux, tmp_path, axes_dims_rope=(32, 48, 48)).pos_embed.axes_dim == (32, 48, 48)
    with pytest.raises(TypeError, match=r"'attn_implementation'.*FluxTransformer2DModel"):
        from_pretrained(Flux, tmp_path, attn_implementation="eager")


OWN_CODE = {
    "transformers": """
        import torch, transformers
        class OwnConfig(transformers.PretrainedConfig):
            model_type = "own"
        class Own(transformers.PreTrainedModel):
            config_class = OwnConfig
            def __init__(self, config):
                super().__init__(config)
                self.layer = torch.nn.Linear(8, 4)
                self.post_init()
    """,
    "diffusers": """
        import diffusers, torch
        class Own(diffusers.ModelMixin, diffusers.ConfigMixin):
            @diffusers.configuration_utils.register_to_config
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(8, 4)
    """,
}


@pytest.mark.parametrize("library", [transformers, diffusers], ids=lambda library: library.__name__)
def test_a_checkpoints_code_runs_only_if_it_is_trusted(tmp_path, monkeypatch, library):
    for module in (transformers.dynamic_module_utils, diffusers.utils.dynamic_modules_utils):
        monkeypatch.setattr(module, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    model = quantized(lambda: torch.nn.ModuleDict({"layer": torch.nn.Linear(8, 4)}))
    qrepack.save(model, folder := tmp_path / "own")
    has_run = tmp_path / "has_run"
    (folder / "own.py").write_text(textwrap.dedent(OWN_CODE[library.__name__]) + f"open({str(has_run)!r}, 'w').close()")
    auto_map = {"AutoConfig": "own.OwnConfig", "AutoModel": "own.Own"}
    (folder / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": auto_map}))
    for options in ({}, {"trust_remote_code": False}):
        with pytest.raises(qrepack.CheckpointError, match="trust_remote_code=True"):
            qrepack.from_pretrained(library.AutoModel, folder, **options)
    assert not has_run.exists()
    again = qrepack.from_pretrained(library.AutoModel, folder, trust_remote_code=True)
    assert has_run.exists()
    assert_same_state(again.state_dict(), model.state_dict())
    qrepack.save(again, tmp_path / "copy")
    if library is diffusers:  # Its own saves leave the code behind too.
        shutil.copy(folder / "own.py", tmp_path / "copy")
    with qrepack.patch():
        copy = library.AutoModel.from_pretrained(str(tmp_path / "copy"), trust_remote_code=True)
    assert_same_state(copy.state_dict(), model.state_dict())


@pytest.mark.parametrize("is_variant", [False, True])
def test_a_quantized_save_leaves_the_float_variant_beside_it_whole(tmp_path, is_variant):
    variants = ("q8", None) if is_variant else (None, "bf16")
    (floats := tiny_llama().eval()).save_pretrained(tmp_path, variant=variants[1])
    model = qrepack.from_pretrained(AutoModelForCausalLM, tmp_path, weights="qint8", variant=variants[1])
    with pytest.raises(qrepack.CheckpointError, match=r"share a config.*overwrite=True"):
        model.save_pretrained(tmp_path, variant=variants[0])
    assert torch.equal(
        logits(AutoModelForCausalLM.from_pretrained(tmp_path, variant=variants[1], torch_dtype="auto")), logits(floats)
    )
    model.save_pretrained(tmp_path, variant=variants[0], overwrite=True)
    with qrepack.patch():
        assert torch.equal(
            logits(AutoModelForCausalLM.from_pretrained(tmp_path, variant=variants[1], torch_dtype="auto")),
            logits(floats),
        )
    assert torch.equal(
        logits(qrepack.from_pretrained(AutoModelForCausalLM, tmp_path, variant=variants[0])), logits(model)
    )


def test_save_pretrained_keeps_a_calibration(tmp_path):
    quanto.quantize(model := tiny_llama().eval(), weights="qint8", activations="qint8", exclude="lm_head")
    with quanto.Calibration():
        logits(model)
    quanto.freeze(model)
    save(model, tmp_path, "patched")
    assert torch.equal(logits(qrepack.from_pretrained(AutoModelForCausalLM, tmp_path)), logits(model))
    save(model, tmp_path, "patched", variant="calibrated")
    found = qrepack.from_pretrained(AutoModelForCausalLM, tmp_path, variant="calibrated")
    assert torch.equal(logits(found), logits(model))


def test_save_pretrained_takes_a_model_on_disk(tmp_path, llama):
    model = qrepack.from_pretrained(AutoModelForCausalLM, llama[1], device_map={"model": "disk", "lm_head": "cpu"})
    save(model, tmp_path, "patched")
    assert torch.equal(logits(qrepack.from_pretrained(AutoModelForCausalLM, tmp_path)), logits(llama[0]))


@pytest.mark.parametrize("sizes", [("5GB", "200KB"), ("200KB", "5GB")])
def test_save_pretrained_leaves_no_stale_checkpoint(tmp_path, from_pretrained, sizes):
    for size in sizes:
        save(model := quantized(), tmp_path, "patched", max_shard_size=size)
    assert torch.equal(logits(from_pretrained(AutoModelForCausalLM, tmp_path)), logits(model))


def test_the_marker_does_not_follow_a_config_to_float_weights(tmp_path, llama):
    config = transformers.AutoConfig.from_pretrained(llama[1])
    save(floats := AutoModelForCausalLM.from_config(config).eval(), tmp_path, "patched")
    assert torch.equal(logits(AutoModelForCausalLM.from_pretrained(tmp_path, torch_dtype="auto")), logits(floats))
    qrepack.patch()
    again = AutoModelForCausalLM.from_pretrained(tmp_path, config=config, torch_dtype="auto")
    assert torch.equal(logits(again), logits(floats))


def test_the_marker_does_not_follow_a_diffusers_config_to_float_weights(tmp_path):
    qrepack.save(quantized(tiny_flux), tmp_path / "quantized")
    save(floats := Flux.from_config(Flux.load_config(tmp_path / "quantized")), tmp_path / "float", "patched")
    assert_same_state(Flux.from_pretrained(tmp_path / "float").state_dict(), floats.state_dict())


def test_a_model_that_was_loaded_in_inference_mode_trains(llama):
    with torch.inference_mode():
        model = qrepack.from_pretrained(AutoModelForCausalLM, llama[1], low_cpu_mem_usage=True, use_safetensors=True)
    model(torch.arange(6)[None]).logits.sum().backward()
    assert model.model.norm.weight.grad.any()
