"""`merge=` gives what PEFT's and diffusers' own merges give, followed by quantizing."""

import peft
import pytest
import torch
from diffusers import FluxPipeline, FluxTransformer2DModel, StableDiffusionXLPipeline, WanPipeline
from optimum import quanto
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import qrepack
from qrepack._cli.main import main
from tests.support import architectures
from tests.support.adapters import METHODS, base_model, nudge, tuned
from tests.support.folders import contents
from tests.support.libraries import IS_VERSION_5, logits_of, relative_error
from tests.support.pipelines import tiny_flux_pipeline, tiny_sdxl_pipeline
from tests.support.single_files import wan
from tests.support.weights import assert_same_bits, assert_same_state

pytestmark = pytest.mark.filterwarnings("ignore:.*into qint8, about")
NO_PLAIN_UPDATE = ("pissa", "fast pissa", "olora", "kasa", "ADAMSS", "FROD", "OSF", "PSOFT")
NOT_MERGED_BY_PEFT = ("ADAPTION_PROMPT", "LILY")


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def loaded(source="float", **options):
    return qrepack.from_pretrained(AutoModelForCausalLM, source, **options)


def trained(method="LORA", base=None, **options):
    """Save a base as "float" and an adapter for it as "adapter"."""
    base = base_model() if base is None else base
    base.save_pretrained("float")
    base.name_or_path = "float"
    model = tuned(base, method, **options)
    model.save_pretrained("adapter")
    return model


def qtypes_of(model):
    return {name: entry["weights"] for name, entry in quanto.quantization_map(model).items()}


@pytest.mark.parametrize("qtype", ["qint4", "qint8", "qfloat8"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_floats_get_the_codes_of_merging_and_then_quantizing(qtype, dtype):
    model = trained(base=base_model(dtype))
    wanted = qrepack.quantize(model.merge_and_unload(), qtype).state_dict()
    assert_same_state(loaded(weights=qtype, merge="adapter").state_dict(), wanted)
    qrepack.convert("float", "out", weights=qtype, merge={"adapter": 1})
    assert_same_state(loaded("out").state_dict(), wanted)
    qrepack.load(own := base_model(dtype), "float", weights=qtype, merge=["adapter"])
    assert_same_state(own.state_dict(), wanted)


@pytest.mark.parametrize("method", METHODS)
def test_every_method_is_merged_or_refused(method):
    wanted = logits_of(trained(method))
    if method in NO_PLAIN_UPDATE + NOT_MERGED_BY_PEFT:
        with pytest.raises(qrepack.CheckpointError, match="adapter"):
            loaded(merge="adapter")
    else:
        assert relative_error(logits_of(loaded(merge="adapter")), wanted) < 1e-4


@pytest.mark.parametrize("method", ["embeddings", "head", "tokens"])
@pytest.mark.filterwarnings("ignore:.*tie")
def test_a_tied_head_is_as_in_training(method):
    wanted = logits_of(trained(method, base_model(tie_word_embeddings=True)))
    qrepack.save(model := loaded(merge="adapter"), "saved")
    qrepack.convert("float", "converted", to="float", merge="adapter")
    qrepack.convert("float", "quantized", weights="qint8", exclude="lm_head", merge="adapter")
    for found in (model, *map(AutoModelForCausalLM.from_pretrained, ("saved", "converted"))):
        assert relative_error(logits_of(found), wanted) < 1e-4
    assert relative_error(logits_of(loaded("quantized")), wanted) < 0.02


def test_several_adapters_have_their_strengths_and_the_generator_is_left_alone():
    first = trained().base_model.model.model.layers[0].self_attn.q_proj
    second = tuned(base_model(), r=3)
    second.save_pretrained("a:b")
    second = second.base_model.model.model.layers[0].self_attn.q_proj
    wanted = first.weight + 0.5 * first.get_delta_weight("default") - 2 * second.get_delta_weight("default")
    state = torch.get_rng_state()
    model = loaded(merge={"adapter": 0.5, "a:b": -2})
    assert torch.equal(torch.get_rng_state(), state)
    torch.testing.assert_close(model.model.layers[0].self_attn.q_proj.weight, wanted)
    assert main(["convert", "float", "out", "--to", "float", "--merge", "adapter:0.5", "--merge", "a:b:-2"]) == 0
    assert_same_state(AutoModelForCausalLM.from_pretrained("out").state_dict(), model.state_dict())
    assert main(["quantize", "float", "small", "--weights", "qint8", "--merge", "a:b"]) == 0
    assert_same_state(loaded("small").state_dict(), loaded(weights="qint8", merge="a:b").state_dict())


@pytest.mark.parametrize("method", ["LORA", "dora", "head"])
def test_a_strength_of_zero_gives_the_base(method):
    trained(method)
    assert_same_bits(logits_of(loaded(merge={"adapter": 0})), logits_of(base_model()))


@pytest.mark.parametrize("qtype", ["qint2", "qint4", "qint8", "qfloat8"])
def test_a_quantized_source_gets_the_bits_of_a_merge_in_memory(qtype):
    qrepack.save(qrepack.quantize(base_model(), qtype), "base")
    (model := tuned(loaded("base"), step=0.005)).save_pretrained("adapter")
    wanted = model.merge_and_unload()
    qrepack.convert("base", "out", merge="adapter")
    for found in (loaded("base", merge="adapter"), loaded("base", merge="adapter", mmap=True), loaded("out")):
        assert qtypes_of(found) == qtypes_of(wanted)
        assert_same_state(found.state_dict(), wanted.state_dict())
    assert qtypes_of(wanted)["model.layers.0.self_attn.q_proj"] == "qint8"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_float8_source_keeps_the_qtype_of_layers_with_outliers(dtype):
    base = base_model()
    base.model.layers[0].self_attn.q_proj.weight.data[:, 0] = 5
    qrepack.save(qrepack.quantize(base, "qfloat8"), "base")
    model = tuned(loaded("base", dtype=dtype), step=0.005)
    model.base_model.model.model.layers[0].mlp.down_proj.lora_B["default"].weight.data *= 20
    model.save_pretrained("adapter")
    wanted = model.merge_and_unload()
    assert qtypes_of(wanted)["model.layers.0.self_attn.q_proj"] == "qfloat8_e4m3fn"
    assert qtypes_of(wanted)["model.layers.0.mlp.down_proj"] == "qint8"
    qrepack.convert("base", "out", merge="adapter", dtype=dtype)
    for found in (loaded("base", merge="adapter", dtype=dtype), loaded("out")):
        assert qtypes_of(found) == qtypes_of(wanted)
        assert_same_state(found.state_dict(), wanted.state_dict())


def test_a_quantized_source_is_merged_on_the_way_to_another_form():
    qrepack.save(qrepack.quantize(base_model(), "qint4"), "base")
    (model := tuned(loaded("base"), step=0.15)).save_pretrained("adapter")
    qrepack.convert("base", "floats", to="float", merge="adapter")
    assert relative_error(logits_of(AutoModelForCausalLM.from_pretrained("floats")), logits_of(model)) < 1e-4
    for to, qtype, tolerance in (("quanto", "qint8", 0.02), ("compressed-tensors", "qfloat8", 0.08)):
        qrepack.convert("base", to, to=to, weights=qtype, merge="adapter")
        assert relative_error(logits_of(loaded(to)), logits_of(model)) < tolerance
    assert relative_error(logits_of(loaded("base")), logits_of(model)) > 0.2
    with pytest.raises(qrepack.CheckpointError, match="would lose the adapter"):
        qrepack.convert("base", "out", weights="qint4", merge="adapter")


def test_another_formats_codes_take_an_adapter():
    base_model().save_pretrained("float")
    qrepack.convert("float", "base", to="compressed-tensors", weights="qfloat8")
    (model := tuned(loaded("base"))).save_pretrained("adapter")
    assert relative_error(logits_of(loaded("base", merge="adapter")), logits_of(model)) < 0.02


@pytest.mark.filterwarnings("ignore:fan_in_fan_out", "ignore:PEFT adapts only float stacks")
@pytest.mark.parametrize("kind", ["gpt2", "mixtral"])
def test_transposed_and_stacked_layers_take_an_adapter(kind):
    options = {"target_modules": ["c_attn" if kind == "gpt2" else "q_proj"]}
    if kind == "mixtral" and IS_VERSION_5:
        options["target_parameters"] = ["experts.down_proj", "experts.gate_up_proj"]
    model = trained(base=architectures.build(kind), **options)
    qrepack.convert("float", "base", weights="qint8")
    qrepack.convert("float", "floats", to="float", merge="adapter")
    qrepack.convert("base", "widened", to="float", merge="adapter")
    assert relative_error(logits_of(AutoModelForCausalLM.from_pretrained("floats")), logits_of(model)) < 1e-4
    for found in (loaded("base", merge="adapter"), AutoModelForCausalLM.from_pretrained("widened")):
        assert relative_error(logits_of(found), logits_of(model)) < 0.03
    wanted = qrepack.quantize(model.merge_and_unload(), "qint8")
    assert_same_state(loaded(weights="qint8", merge="adapter").state_dict(), wanted.state_dict())


@pytest.mark.parametrize("wrap", [lambda model: model, torch.nn.DataParallel], ids=["bare", "wrapped"])
def test_a_model_of_your_own_takes_an_adapter(wrap):
    def build():
        return torch.nn.Sequential(torch.nn.Conv2d(8, 16, 3), torch.nn.Flatten(), torch.nn.Linear(16, 4))

    save_file((floats := build()).state_dict(), "float.safetensors")
    (model := tuned(floats, target_modules=["0", "2"])).save_pretrained("adapter")
    wanted = qrepack.quantize(model.merge_and_unload(), "qint8")
    qrepack.load(wrap(own := build()), "float.safetensors", weights="qint8", merge="adapter")
    assert_same_state(own.state_dict(), wanted.state_dict())
    with pytest.raises(qrepack.CheckpointError, match="Build a new one"):
        qrepack.load(own, "float.safetensors", weights="qint8", merge="adapter")


def test_an_adapter_beside_the_source_is_applied_once():
    qrepack.save(qrepack.quantize(base_model(), "qint8"), "base")
    qrepack.save(model := tuned(loaded("base"), task_type="CAUSAL_LM"), "tuned")
    model.save_pretrained("adapter")
    wanted = logits_of(model.merge_and_unload())
    qrepack.convert("tuned", "out", merge="tuned")
    qrepack.convert("tuned", "floats", to="float", merge="tuned")
    for found in (loaded("tuned", merge="tuned"), loaded("adapter", merge="adapter"), loaded("out")):
        assert_same_bits(logits_of(found), wanted)
    assert relative_error(logits_of(AutoModelForCausalLM.from_pretrained("floats")), wanted) < 0.02
    with pytest.raises(qrepack.CheckpointError, match="one file cannot hold"):
        qrepack.convert("tuned", "one.safetensors", to="comfy")
    qrepack.convert("tuned", "one.safetensors", to="comfy", merge="tuned")
    qrepack.load(own := base_model(), "one.safetensors")
    assert relative_error(logits_of(own), wanted) < 1e-4


@pytest.mark.parametrize("is_merged_in_memory", [False, True])
def test_a_later_adapter_does_not_name_the_unmerged_source_as_its_base(is_merged_in_memory):
    trained()
    if is_merged_in_memory:
        merged = tuned(loaded(weights="qint8")).merge_and_unload()
    else:
        merged = loaded(weights="qint8", merge="adapter")
    tuned(merged).save_pretrained("second")
    with pytest.raises(qrepack.CheckpointError, match="names no base"):
        loaded("second")


def test_a_merge_goes_to_the_disk_and_never_over_its_adapter(tmp_path):
    trained()
    options = {"weights": "qint8", "merge": "adapter"}
    on_disk = loaded(device_map={"model": "disk", "lm_head": "cpu"}, offload_folder="disk", **options)
    assert_same_bits(logits_of(on_disk), logits_of(loaded(**options)))
    before = contents(tmp_path / "adapter")
    with pytest.raises(qrepack.CheckpointError, match="adapter"):
        qrepack.convert("float", "adapter", **options)
    assert contents(tmp_path / "adapter") == before


LAYER = "base_model.model.model.layers.0.self_attn.q_proj"
FAULTS = {
    "no layer": lambda state: state.update({LAYER.replace(".0.", ".7.") + ".lora_A.weight": torch.ones(8, 64)}),
    "lacks": lambda state: state.pop(f"{LAYER}.lora_A.weight"),
    "does not fit": lambda state: state.update({f"{LAYER}.lora_A.weight": torch.ones(8, 32)}),
    "infinite or NaN": lambda state: state[f"{LAYER}.lora_A.weight"].fill_(torch.nan),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_faulty_adapter_is_refused_and_the_model_stays(message):
    trained()
    state = {key: value.clone() for key, value in load_file("adapter/adapter_model.safetensors").items()}
    FAULTS[message](state)
    save_file(state, "adapter/adapter_model.safetensors")
    with pytest.raises(qrepack.CheckpointError, match=message):
        qrepack.load(model := base_model(), "float", weights="qint8", merge="adapter")
    assert_same_state(model.state_dict(), base_model().state_dict())


@pytest.mark.parametrize(
    ("merge", "error", "message"),
    [
        (3, TypeError, "Pass a path"),
        ({"adapter": "strong"}, qrepack.QRepackError, "finite number"),
        ({"adapter": float("inf")}, qrepack.QRepackError, "finite number"),
        ("./no/such/folder", qrepack.CheckpointError, "folder"),
        ("float", qrepack.CheckpointError, "adapter_config.json"),
    ],
)
def test_a_bad_argument_is_named(merge, error, message):
    trained()
    with pytest.raises(error, match=message):
        loaded(weights="qint8", merge=merge)


def pair(down, up, inputs=32, outputs=32):
    return {down: torch.randn(4, inputs) / 4, up: torch.randn(outputs, 4) / 4}


def plain(layer, **sizes):
    return pair(f"{layer}.lora_A.weight", f"{layer}.lora_B.weight", **sizes)


def kohyas(layer, **sizes):
    return pair(f"{layer}.lora_down.weight", f"{layer}.lora_up.weight", **sizes) | {f"{layer}.alpha": torch.tensor(2.0)}


def flux_lora():
    return plain("transformer.transformer_blocks.0.attn.to_q")


def kohyas_sdxl_lora():
    state = kohyas("lora_unet_mid_block_attentions_0_transformer_blocks_0_attn1_to_q", inputs=16, outputs=16)
    for name in ("q", "k", "v", "out"):
        state |= kohyas(f"lora_te2_text_model_encoder_layers_0_self_attn_{name}_proj")
    return state


LORAS = {
    "diffusers": (FluxPipeline, flux_lora),
    "kohya's FLUX": (FluxPipeline, lambda: kohyas("lora_unet_double_blocks_0_img_attn_proj")),
    "kohya's SDXL": (StableDiffusionXLPipeline, kohyas_sdxl_lora),
}


@pytest.mark.parametrize("name", LORAS)
def test_a_pipeline_takes_a_lora_file_as_diffusers_fuses_it(name):
    cls, lora = LORAS[name]
    pipeline = tiny_flux_pipeline(torch.float32) if cls is FluxPipeline else tiny_sdxl_pipeline()
    denoiser = "transformer" if cls is FluxPipeline else "unet"
    pipeline.save_pretrained("float")
    save_file(lora(), "lora.safetensors")
    pipeline.load_lora_weights(load_file("lora.safetensors"))
    pipeline.fuse_lora(lora_scale=0.5)
    pipeline.unload_lora_weights()
    qrepack.quantize(getattr(pipeline, denoiser), "qint8")
    options = {"weights": {denoiser: "qint8"}, "merge": {"lora.safetensors": 0.5}}
    qrepack.convert("float", "out", **options)
    for found in (qrepack.from_pretrained(cls, "float", **options), qrepack.from_pretrained(cls, "out")):
        for component, wanted in pipeline.components.items():
            if isinstance(wanted, torch.nn.Module):
                assert_same_state(getattr(found, component).state_dict(), wanted.state_dict())


def merged_flux(merge):
    return qrepack.from_pretrained(FluxTransformer2DModel, "float", merge=merge)


@pytest.mark.parametrize("writer", ["save_lora_adapter", "peft"])
def test_a_denoisers_adapter_keeps_its_alpha(writer):
    pipeline = tiny_flux_pipeline(torch.float32)
    pipeline.save_pretrained("pipeline")
    (model := pipeline.transformer).save_pretrained("float")
    config = peft.LoraConfig(r=4, lora_alpha=12, target_modules=["to_q"])
    if writer == "peft":
        nudge(wrapped := peft.get_peft_model(model, config)).save_pretrained("adapter")
        wrapped.merge_and_unload()
    else:
        model.add_adapter(config)
        nudge(model).save_lora_adapter("adapter")
        model.fuse_lora()
        model.unload_lora()
    assert_same_state(merged_flux("adapter").state_dict(), model.state_dict())
    found = qrepack.from_pretrained(FluxPipeline, "pipeline", merge="adapter")
    assert_same_state(found.transformer.state_dict(), model.state_dict())


def test_a_single_file_takes_a_lora_with_the_original_names():
    model, original = wan()
    model.save_config("config")
    save_file(original, "wan.safetensors")
    width = model.blocks[0].attn1.to_q.in_features
    lora = {}
    for layer in (f"{kind}_attn.{part}" for kind in ("self", "cross") for part in "qkvo"):
        lora |= plain(f"diffusion_model.blocks.0.{layer}", inputs=width, outputs=width)
    save_file(lora, "lora.safetensors")
    model.load_lora_adapter(WanPipeline.lora_state_dict(dict(lora)))
    model.fuse_lora()
    model.unload_lora()
    options = {"config": "config", "weights": "qint8", "merge": "lora.safetensors"}
    qrepack.convert("wan.safetensors", "out", **options)
    wanted = qrepack.quantize(model, "qint8").blocks[0].attn2.state_dict()
    found = qrepack.from_pretrained(type(model), "wan.safetensors", **options)
    assert_same_state(found.blocks[0].attn2.state_dict(), wanted)
    assert_same_state(qrepack.from_pretrained(type(model), "out").blocks[0].attn2.state_dict(), wanted)
    with pytest.raises(qrepack.CheckpointError, match="Pass `config`"):
        qrepack.convert("wan.safetensors", "one.safetensors", to="comfy", weights="qint8", merge="lora.safetensors")


STRANGERS = {
    "a block that the model lacks": lambda: flux_lora() | plain("transformer.transformer_blocks.5.attn.to_q"),
    "half a pair": lambda: (
        flux_lora() | {"transformer.transformer_blocks.0.attn.to_k.lora_A.weight": torch.ones(4, 32)}
    ),
    "a key that no converter knows": lambda: kohyas("lora_unet_double_blocks_0_img_attn_proj") | kohyas("lora_unet_x"),
    "a text encoder": lambda: flux_lora() | plain("text_encoder.text_model.encoder.layers.0.self_attn.q_proj"),
    "another width": lambda: plain("transformer.transformer_blocks.0.attn.to_q", inputs=48),
    "no LoRA": lambda: {"something.weight": torch.ones(4, 4)},
}


@pytest.mark.parametrize("name", STRANGERS)
def test_a_key_that_finds_no_layer_is_an_error(name):
    tiny_flux_pipeline().transformer.save_pretrained("float")
    save_file(STRANGERS[name](), "lora.safetensors")
    with pytest.raises(qrepack.CheckpointError, match=r"lora\.safetensors"):
        merged_flux("lora.safetensors")


def test_a_component_that_is_passed_in_cannot_take_its_part():
    (pipeline := tiny_flux_pipeline()).save_pretrained("float")
    save_file(flux_lora(), "lora.safetensors")
    with pytest.raises(qrepack.CheckpointError, match="Let the pipeline load"):
        qrepack.from_pretrained(FluxPipeline, "float", transformer=pipeline.transformer, merge="lora.safetensors")


@pytest.mark.parametrize(
    ("method", "part"), [("dora", "magnitude"), ("embeddings", "embedding_A"), ("LOHA", "w1_a"), ("IA3", "layers.0")]
)
def test_an_adapter_that_lacks_tensors_is_refused(method, part):
    trained(method)
    state = load_file("adapter/adapter_model.safetensors")
    rest = {key: value.clone() for key, value in state.items() if part not in key}
    save_file(rest, "adapter/adapter_model.safetensors")
    for source, merge in ("float", "adapter"), ("adapter", None):
        with pytest.raises(qrepack.CheckpointError, match="lacks"):
            loaded(source, weights="qint8", merge=merge)


@pytest.mark.parametrize("suffix", ["safetensors", "bin"])
@pytest.mark.parametrize("length", [0, 100, -100])
def test_an_adapter_that_is_cut_short_is_named(tmp_path, suffix, length):
    trained().save_pretrained("cut", safe_serialization=suffix != "bin")
    file = tmp_path / "cut" / f"adapter_model.{suffix}"
    file.write_bytes(file.read_bytes()[:length])
    with pytest.raises(qrepack.CheckpointError, match="Download it again"):
        loaded(merge="cut")


def test_an_adapter_that_reorders_the_layers_is_not_merged():
    trained(base=architectures.build("llama"), layer_replication=[[1, 2], [0, 1]])
    with pytest.raises(qrepack.CheckpointError, match="Load it unmerged"):
        loaded(merge="adapter")


@pytest.mark.parametrize(
    "options",
    [{"modules_to_save": ["embed_tokens", "lm_head"]}, {"trainable_token_indices": [3, 5]}, {}],
    ids=["trained", "tokens", "frozen"],
)
def test_an_adapter_that_was_saved_with_its_embeddings(options):
    """PEFT does this by itself after the vocabulary has been resized."""
    model = trained(**options)
    model.save_pretrained("whole", save_embedding_layers=True)
    assert relative_error(logits_of(loaded(merge="whole")), logits_of(model)) < 1e-4
    assert relative_error(logits_of(loaded("whole", weights="qint8", exclude="lm_head")), logits_of(model)) < 0.03
