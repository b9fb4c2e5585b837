"""Conv1D, embeddings, Conv1d and Conv3d, what a report says of the rest, and the libraries' versions."""

import copy
import pickle

import diffusers
import peft
import pytest
import torch
import transformers
from optimum import quanto
from safetensors.torch import load_file, save_file
from torch import nn

import qrepack
from qrepack._cli.main import main
from tests.support import architectures
from tests.support.libraries import tiny_flux, tiny_llama

IDS = torch.arange(3, 15)[None]


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    (model := architectures.build("gpt2")).save_pretrained(folder := tmp_path_factory.mktemp("float"))
    return type(model), folder


@torch.no_grad()
def logits(model):
    return model(IDS).logits


def error(found, expected):
    return float((found - expected).norm() / expected.norm())


def quantized_in(model):
    return [name for name, module in model.named_modules() if isinstance(module, quanto.nn.QModuleMixin)]


@pytest.mark.parametrize(("qtype", "allowed"), [("qint8", 0.02), ("qint4", 0.25)])
def test_conv1d_is_quantized_saved_and_widened(gpt2, qtype, allowed, tmp_path):
    cls, folder = gpt2
    model, dense = qrepack.from_pretrained(cls, folder, weights=qtype), cls.from_pretrained(folder)
    assert len(quantized_in(model)) == 4 * model.config.n_layer
    assert error(expected := logits(model), logits(dense)) < allowed
    assert torch.equal(logits(qrepack.quantize(dense, qtype)), expected)
    assert torch.equal(logits(pickle.loads(pickle.dumps(model))), expected)
    model.save_pretrained(tmp_path / "quantized")
    assert torch.equal(logits(qrepack.from_pretrained(cls, tmp_path / "quantized")), expected)
    with pytest.raises(ValueError, match="No quantization map"):
        quanto.QuantizedModelForCausalLM.from_pretrained(str(tmp_path / "quantized"))
    qrepack.widen(model, "float")
    qrepack.save(model, tmp_path / "float")
    assert error(logits(cls.from_pretrained(tmp_path / "float")), expected) < 1e-5


def test_floats_go_into_a_square_conv1d_the_right_way_round(gpt2):
    options = {"weights": "qint8", "include": "*.attn.c_proj"}
    dense, model = gpt2[0].from_pretrained(gpt2[1]), qrepack.from_pretrained(*gpt2, **options)
    expected, entries = logits(model), quanto.quantization_map(model)
    model.load_state_dict(dense.state_dict())
    assert error(logits(model), expected) < 1e-3
    scales = {key: value for key, value in model.state_dict().items() if key.endswith("put_scale")}
    qrepack.requantize(new := copy.deepcopy(dense), dense.state_dict() | scales, entries)
    assert torch.equal(logits(new), expected)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("use_dora", [False, True])
@pytest.mark.parametrize("is_quantized_first", [False, True])
def test_an_adapter_on_conv1d_merges_the_right_way_round(gpt2, is_quantized_first, use_dora):
    model = gpt2[0].from_pretrained(gpt2[1])
    config = peft.LoraConfig(target_modules=["c_proj"], init_lora_weights=False, use_dora=use_dora)
    if is_quantized_first:
        qrepack.quantize(model, "qint8", include="*.c_proj")
    expected = logits(model := peft.get_peft_model(model, config).eval())
    assert error(logits(qrepack.quantize(model, "qint8", include="*.c_proj")), expected) < 0.02
    qrepack.widen(model, "float")
    assert error(logits(model.merge_and_unload()), expected) < 0.02


def test_quantos_own_calls_keep_quantos_choice(gpt2):
    model = gpt2[0].from_pretrained(gpt2[1])
    with qrepack.patch():
        quanto.quantize(model, "qint8")
    assert quantized_in(model) == ["lm_head"]


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.ModuleDict({"linear": nn.Linear(64, 64), "table": nn.Embedding(50, 64)})
        self.convs = nn.Sequential(nn.Conv1d(64, 64, 4, padding=2, padding_mode="reflect"), nn.Conv3d(32, 16, 2))

    def forward(self, ids):
        hidden = self.convs[0](self.body.linear(self.body.table(ids)).transpose(1, 2))
        return self.convs[1](hidden[..., :12].reshape(1, 32, 2, 3, 4))


@pytest.mark.parametrize(
    ("include", "expected"),
    [
        (None, ["body.linear"]),
        ("*", ["body.linear"]),
        ("body.*", ["body.linear"]),
        ("*table", ["body.table"]),
        ("convs.*", ["convs.0", "convs.1"]),
        (["*", "*.table", "convs.1"], ["body.linear", "body.table", "convs.1"]),
    ],
)
def test_rare_layers_are_quantized_where_a_pattern_names_them(include, expected):
    assert quantized_in(qrepack.quantize(Mixed(), "qint8", include=include)) == expected


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("qtype", ["qint8", "qfloat8", "qint4"])
def test_rare_layers_load_run_and_save(qtype, dtype, tmp_path):
    dense, include = Mixed().to(dtype), ["*.table", "convs.*"]
    save_file(dense.state_dict(), tmp_path / "float.safetensors")
    qrepack.load(model := Mixed(), tmp_path / "float.safetensors", weights=qtype, include=include)
    assert torch.equal(qrepack.quantize(copy.deepcopy(dense), qtype, include=include)(IDS), output := model(IDS))
    for name in quantized_in(model):
        values = model.get_submodule(name).weight.dequantize()
        assert error(values.detach().float(), dense.get_submodule(name).weight.detach().float()) < 0.12
        dense.get_submodule(name).weight.data = values
    assert error(output.detach().float(), dense(IDS).detach().float()) < (1e-5 if dtype.itemsize == 4 else 1e-2)
    qrepack.save(model, tmp_path / "saved")
    assert not (tmp_path / "saved/quanto_qmap.json").exists()
    qrepack.load(again := Mixed(), tmp_path / "saved")
    assert torch.equal(again(IDS), output)
    torch.save(model, tmp_path / "model.pt")
    assert torch.equal(torch.load(tmp_path / "model.pt", weights_only=False)(IDS), output)


def test_the_report_says_what_stayed_float_and_why(tmp_path):
    save_file((dense := Mixed()).state_dict(), tmp_path / "float.safetensors")
    report = qrepack.load(Mixed(), tmp_path, weights="qint8", include="convs.0")
    assert report.quantized_share == dense.convs[0].weight.nbytes / sum(p.nbytes for p in dense.parameters())
    assert report.largest_floats[:4] == [
        ("body.linear.weight", 16384, "the patterns or the map leave it out, or it is to be trained"),
        ("convs.1.weight", 16384, "Conv3d is quantized only if include names it"),
        ("body.table.weight", 12800, "Embedding is quantized only if include names it"),
        ("body.linear.bias", 256, "biases and norms stay float"),
    ]
    assert "58.7% of the parameters' bytes" in repr(report)
    assert "Left as floats: body.linear.weight" in repr(report)


@pytest.mark.parametrize(
    ("library", "version", "build"), [(transformers, "4.53.3", tiny_llama), (diffusers, "0.35.2", tiny_flux)]
)
def test_an_old_library_gets_one_clear_error(library, version, build, monkeypatch, tmp_path):
    (model := build()).save_pretrained(tmp_path)
    monkeypatch.setattr(f"{library.__name__}.__version__", version)
    for call in (
        lambda: qrepack.quantize(model, "qint8"),
        lambda: qrepack.load(model, tmp_path, weights="qint8"),
        lambda: qrepack.from_pretrained(type(model), tmp_path, weights="qint8"),
    ):
        with pytest.raises(qrepack.QRepackError, match=f"needs {library.__name__} .* and this is {version}"):
            call()
    assert quantized_in(qrepack.quantize(Mixed(), "qint8"))


def test_berts_old_names_for_a_norm_load_and_reload(tmp_path):
    (dense := architectures.build("bert")).save_pretrained(tmp_path)
    state = load_file(tmp_path / "model.safetensors")
    state = {k.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): v for k, v in state.items()}
    save_file(state, tmp_path / "old.safetensors")
    model = qrepack.from_pretrained(type(dense), tmp_path / "old.safetensors", weights="qint8")
    assert error(logits(model), logits(dense)) < 0.02
    qrepack.save(model, tmp_path / "saved")
    assert torch.equal(logits(qrepack.from_pretrained(type(dense), tmp_path / "saved")), logits(model))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, []),
        ({"include": "*"}, []),
        ({"include": ["*", "lm_head"]}, ["lm_head"]),
        ({"exclude": "*.c_*"}, ["lm_head"]),
        ({"include": ["*", "*.wte"]}, ["transformer.wte", "lm_head"]),
        ({"include": "*.wte", "exclude": "lm_head"}, ["transformer.wte"]),
    ],
    ids=str,
)
def test_gpt2s_tied_head_is_quantized_only_on_request(gpt2, options, expected):
    in_memory = qrepack.quantize(gpt2[0].from_pretrained(gpt2[1]), "qint8", **options)
    for model in qrepack.from_pretrained(*gpt2, weights="qint8", **options), in_memory:
        assert [name for name in quantized_in(model) if ".h." not in name] == expected
        assert (model.lm_head.weight is model.transformer.wte.weight) == (len(expected) != 1)


def test_naming_one_of_several_tied_embeddings_makes_the_model_smaller(tmp_path):
    (dense := architectures.build("t5")).save_pretrained(tmp_path / "float")
    model = qrepack.from_pretrained(type(dense), tmp_path / "float", weights="qint8", include="shared")
    assert dense.get_memory_footprint() - model.get_memory_footprint() > 0.7 * dense.shared.weight.nbytes
    expected = architectures.output_of(model, torch.float32)
    assert error(expected, architectures.output_of(dense, torch.float32)) < 0.02
    qrepack.save(model, tmp_path / "saved")
    again = qrepack.from_pretrained(type(dense), tmp_path / "saved")
    assert torch.equal(architectures.output_of(again, torch.float32), expected)


def test_a_speech_model_needs_no_mask_embedding(tmp_path):
    (dense := architectures.build("wav2vec2").base_model).save_pretrained(folder := tmp_path / "float")
    state = {key: value for key, value in load_file(folder / "model.safetensors").items() if "masked_spec" not in key}
    save_file(state, folder / "model.safetensors", {"format": "pt"})
    assert not main(["quantize", str(folder), str(tmp_path / "saved"), "--weights", "qint8"])
    for source in folder, tmp_path / "saved":
        model = qrepack.from_pretrained(type(dense), source, weights="qint8")
        assert error(*(architectures.output_of(each, torch.float32) for each in (model, dense))) < 0.05
        assert model.masked_spec_embed.isfinite().all()


def test_an_adapter_is_refused_for_a_base_on_the_disk(gpt2, tmp_path):
    config = peft.LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True, init_lora_weights=False)
    peft.get_peft_model(gpt2[0].from_pretrained(gpt2[1]), config).save_pretrained(tmp_path)
    with pytest.raises(qrepack.CheckpointError, match="a device_map offloads"):
        qrepack.from_pretrained(gpt2[0], tmp_path, weights="qint8", device_map="disk", offload_folder=tmp_path / "disk")


def test_a_stored_buffer_that_the_model_computes_is_skipped_without_a_word(tmp_path):
    config = transformers.GPT2Config(vocab_size=64, n_embd=64, n_layer=1, n_head=2, n_positions=8)
    model = transformers.GPT2LMHeadModel(config)
    state = model.transformer.state_dict() | {"h.0.attn.mask": torch.ones(8, 8), "h.0.attn.stray": torch.ones(1)}
    model.transformer.h[0].attn.register_buffer("mask", torch.ones(8, 8), persistent=False)
    save_file(state, tmp_path / "model.safetensors")
    with pytest.warns(qrepack.QRepackWarning, match="stray"):
        report = qrepack.load(model, tmp_path, weights="qint8")
    assert report.unexpected_keys == ["h.0.attn.stray"]
