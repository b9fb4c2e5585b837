"""Quantizing while loading, and `qrepack quantize`. The library's own load and unpatched quanto are the reference."""

import json

import diffusers
import peft
import pytest
import torch
import transformers
from optimum import quanto
from torch import nn

import qrepack
from qrepack import CheckpointError, LayoutError, QRepackError
from qrepack._cli.main import main
from qrepack._files.file_access import FileReader
from tests.support.checkpoints import write_folder, write_weights
from tests.support.libraries import from_hub, tiny_flux, tiny_llama
from tests.support.models import QTYPES, checkpoint_of, layout_of, mlp, on_meta, output_of, quantized_by_quanto
from tests.support.weights import assert_same_bits, assert_same_state


def tiny_t5():
    sizes = {"d_model": 256, "d_ff": 256, "d_kv": 32, "num_layers": 1, "num_heads": 2, "vocab_size": 64}
    return transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes))


def tiny_mixtral():
    sizes = {"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 1, "num_local_experts": 2}
    config = transformers.MixtralConfig(vocab_size=64, num_attention_heads=2, num_key_value_heads=2, **sizes)
    return transformers.MixtralForCausalLM(config)


def tiny_wan():
    sizes = {"num_attention_heads": 2, "attention_head_dim": 12, "text_dim": 32, "freq_dim": 32, "ffn_dim": 32}
    return diffusers.WanTransformer3DModel(num_layers=1, rope_max_seq_len=8, **sizes)


def assert_like(model, expected):
    assert_same_state(model.state_dict(), expected.state_dict())
    assert quanto.quantization_map(model) == quanto.quantization_map(expected)


@pytest.fixture
def floats(tmp_path):
    """A float model, and its checkpoint."""
    return (model := mlp(torch.float32)), write_weights(tmp_path / "model.safetensors", model.state_dict())


@pytest.mark.parametrize("qtype", QTYPES)
@pytest.mark.parametrize("dtype", [None, torch.bfloat16, "float16"])
def test_a_float_checkpoint_loads_as_quanto_would_quantize_it(floats, qtype, dtype):
    source, path = floats
    report = qrepack.load(model := on_meta(mlp), path, weights=qtype, exclude=["3"], dtype=dtype)
    expected = quantized_by_quanto(
        source.to(getattr(torch, dtype) if dtype == "float16" else dtype), qtype, exclude="3"
    )
    assert_like(model, expected)
    assert (report.missing_keys, list(report.layouts)) == ([], ["0", "2"])
    assert layout_of(model[0].weight) == layout_of(qrepack.to_device(expected, "cpu")[0].weight)
    assert_same_bits(output_of(model), output_of(expected))


@pytest.mark.parametrize("name", ["model.pt", "model.safetensors"])
@pytest.mark.parametrize("mmap", [False, True])
def test_a_map_says_what_to_quantize(floats, tmp_path, name, mmap):
    source, path = floats[0], tmp_path / name
    if name == "model.pt":
        torch.save(source.state_dict(), path)
    entries = {"0": {"weights": "qint4", "activations": "none"}, "3": {"weights": "qfloat8", "activations": "none"}}
    qrepack.load(model := mlp(), path, quantization_map=entries, mmap=mmap)
    assert_like(model, quantized_by_quanto(quantized_by_quanto(source, "qint4", include="0"), "qfloat8", include="3"))


@pytest.mark.parametrize(
    ("build", "dtype"),
    [
        (tiny_llama, None),  # Its head is tied to its embedding.
        (tiny_t5, torch.float16),  # It keeps some layers in float32.
        (tiny_mixtral, torch.bfloat16),  # Its experts are saved apart, under other names.
        (tiny_flux, torch.bfloat16),
        (tiny_wan, torch.bfloat16),  # It keeps some layers in float32.
    ],
)
@pytest.mark.parametrize("qtype", ["qint8", "qint4"])
def test_library_models_equal_the_librarys_load_and_quantos_freeze(tmp_path, capsys, build, dtype, qtype):
    (original := build()).save_pretrained(tmp_path / "float", max_shard_size="200KB")
    cls = type(original)
    expected = quantized_by_quanto(cls.from_pretrained(tmp_path / "float", torch_dtype=dtype or "auto"), qtype)
    # quanto knows no fused experts, and quantizes a router that is a Linear.
    has_stacks, has_routers = (
        any(part in key for key in expected.state_dict()) for part in ("gate_up_proj", ".gate.weight._")
    )
    patterns = {"exclude": ["*.experts"]} if has_stacks else {"include": ["*", "*.gate"] if has_routers else ["*"]}
    assert_like(qrepack.from_pretrained(cls, tmp_path / "float", weights=qtype, dtype=dtype, **patterns), expected)
    cast = [] if dtype is None else ["--dtype", str(dtype).removeprefix("torch.")]
    cast += [f"--{option}={pattern}" for option, listed in patterns.items() for pattern in listed]
    assert main(["quantize", str(tmp_path / "float"), str(tmp_path / "out"), "--weights", qtype, *cast]) == 0
    assert f"Quantized {len(quanto.quantization_map(expected))} layers to {qtype}" in capsys.readouterr().out
    assert_like(qrepack.from_pretrained(cls, tmp_path / "out"), expected)


@pytest.mark.parametrize(
    ("name", "cls", "qtype"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", transformers.AutoModelForCausalLM, "qint8"),
        ("google/flan-t5-small", transformers.AutoModelForSeq2SeqLM, "qfloat8"),
        ("facebook/dinov2-small", transformers.AutoModel, "qint4"),
    ],
)
def test_real_models(name, cls, qtype):
    expected = quantized_by_quanto(from_hub(cls, name, torch_dtype="auto"), qtype)
    assert_like(qrepack.from_pretrained(cls, name, weights=qtype, include="*"), expected)


def test_a_checkpoint_that_is_quantized_that_way_just_loads(tmp_path):
    write_folder(tmp_path, checkpoint := checkpoint_of(mlp(), "qint8", exclude="3"))
    for patterns in ({}, {"exclude": "3"}):
        qrepack.load(model := on_meta(mlp), tmp_path, weights="qint8", **patterns)
        assert_same_state(model.state_dict(), checkpoint.state)
    for options, message in (({"weights": "qint4"}, "0 as qint8, not as qint4"), ({"include": "*"}, "3 as floats")):
        with pytest.raises(CheckpointError, match=f"quantized already, and holds {message}"):
            qrepack.load(on_meta(mlp), tmp_path, **{"weights": "qint8"} | options)


@pytest.mark.parametrize("qtype", ["qint4", "qint8"])
def test_dtype_casts_a_quantized_checkpoint(tmp_path, qtype):
    write_folder(tmp_path, checkpoint := checkpoint_of(mlp(), qtype))
    qrepack.load(model := on_meta(mlp), tmp_path, dtype=torch.float32)
    cast = {key: value.float() if value.is_floating_point() else value for key, value in checkpoint.state.items()}
    assert_same_state(model.state_dict(), cast)


@pytest.mark.usefixtures("quantos_matmul")
def test_a_device_map_is_planned_from_the_packed_sizes(tmp_path):
    def build():
        return nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(6)))

    path = write_weights(tmp_path / "model.safetensors", (source := build()).state_dict())
    options = {"weights": "qint8", "device_map": "sequential", "max_memory": {"cpu": 4 * 70_000}}
    with pytest.raises(CheckpointError, match="Pass an offload_folder"):
        qrepack.load(on_meta(build), path, **options)
    qrepack.load(model := on_meta(build), path, offload_folder=tmp_path / "offload", **options)
    assert [layer.weight.is_meta for layer in model] == [False] * 3 + [True] * 3
    inputs = torch.randn(2, 256)
    assert_same_bits(output_of(model, inputs), output_of(quantized_by_quanto(source, "qint8"), inputs))


@pytest.mark.parametrize("value", [torch.nan, 1e6])
def test_a_weight_that_is_not_finite_is_named_and_the_model_is_kept(floats, value):
    source, path = floats
    source[2].weight.data[0, 0] = value
    write_weights(path, source.state_dict())
    model = mlp()
    before = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    with pytest.raises(LayoutError, match=r"Cannot quantize 2\..*float16"):
        qrepack.load(model, path, weights="qint8", dtype=torch.float16)
    assert_same_state(model.state_dict(), before)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "weights='qint8'"),
        ({"weights": "nf4"}, "'nf4'.*qint8"),
        ({"exclude": "0"}, "Pass that too"),
        ({"weights": "qint8", "quantization_map": {}}, "Pass one of them"),
        ({"weights": "qint8", "dtype": torch.int8}, "dtype is torch.int8"),
        ({"weights": "qint8", "include": "attn"}, "matches no layer"),
    ],
)
def test_bad_arguments(floats, options, message):
    with pytest.raises(QRepackError, match=message):
        qrepack.load(mlp(), floats[1], **options)


def test_floats_that_another_library_scaled_are_refused(floats):
    source, path = floats
    write_weights(path, source.state_dict() | {"0.weight_scale": torch.full((1,), 0.5)})
    with pytest.raises(CheckpointError, match="scaled float8"):
        qrepack.load(mlp(), path, weights="qint8")


@pytest.mark.parametrize("weights", [None, "qint8"])
def test_floats_with_a_scale_of_one_are_floats(floats, weights):
    source, path = floats
    write_weights(path, source.state_dict() | {"0.weight_scale": torch.ones(1)})
    qrepack.load(model := mlp(), path, weights=weights)
    assert_same_state(model.state_dict(), (qrepack.quantize(source, weights) if weights else source).state_dict())


@pytest.mark.parametrize("patterns", [["--exclude", "3"], ["--include", "0", "--include", "2"]])
def test_the_command_reports_and_needs_no_config(floats, patterns, tmp_path, capsys):
    source, path = floats
    command = ["quantize", str(path), str(tmp_path / "out"), "--weights", "qint4", "--max-shard-size", "40KB"]
    assert main([*command, *patterns]) == 0
    weights = [source[index].weight.detach().clone() for index in (0, 2)]
    quantized_by_quanto(source, "qint4", include=["0", "2"])
    worst = max(float((source[i].weight.detach() - w).norm() / w.norm()) for i, w in zip((0, 2), weights, strict=True))
    printed = capsys.readouterr().out
    assert "Left as floats: 3.weight" in printed
    assert f"The largest relative error is {worst:.2%}" in printed
    assert len(set(json.loads((tmp_path / "out/model.safetensors.index.json").read_text())["weight_map"].values())) > 1
    qrepack.load(model := on_meta(mlp), tmp_path / "out")
    assert_like(model, source)


def test_the_command_reads_each_byte_once(floats, tmp_path, monkeypatch):
    (source, path), sizes, read_into = floats, [], FileReader.read_into

    def recorded(reader, memory, *place):
        sizes.append(len(memory))
        read_into(reader, memory, *place)

    monkeypatch.setattr(FileReader, "read_into", recorded)
    assert main(["quantize", str(path), str(tmp_path / "out"), "--weights", "qint8", "--include", "0"]) == 0
    assert sum(sizes) == sum(tensor.nbytes for tensor in source.state_dict().values())


def test_the_command_keeps_its_source_and_refuses_a_quantized_one(floats, tmp_path, capsys):
    assert main(["quantize", str(floats[1]), str(tmp_path), "--weights", "qint8", "--include", "*"]) == 1
    assert "--overwrite" in capsys.readouterr().err
    write_folder(tmp_path / "done", checkpoint_of(mlp()))
    assert main(["quantize", str(tmp_path / "done"), str(tmp_path / "out"), "--weights", "qint8"]) == 1
    assert "quantized already" in capsys.readouterr().err


@pytest.mark.parametrize("has_head", [False, True])
def test_a_base_model_and_one_with_a_head_load_each_others_checkpoint(tmp_path, has_head):
    saved = tiny_llama()
    (saved.model if has_head else saved).save_pretrained(tmp_path)
    cls = transformers.AutoModelForCausalLM if has_head else transformers.AutoModel
    expected = quantized_by_quanto(cls.from_pretrained(tmp_path, torch_dtype="auto"), "qint8")
    assert_like(qrepack.from_pretrained(cls, tmp_path, weights="qint8", include="*"), expected)


def test_a_peft_model_takes_the_bare_models_patterns(tmp_path):
    (saved := tiny_llama()).save_pretrained(tmp_path)
    model = peft.get_peft_model(tiny_llama(), peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"]))
    report = qrepack.load(
        model, tmp_path, weights="qint8", include=["*q_proj", "*k_proj", "lm_head"], exclude="lm_head"
    )
    assert [name.partition("self_attn.")[2] for name in report.layouts] == ["q_proj.base_layer", "k_proj"]
    assert_same_bits(model.lm_head.modules_to_save.default.weight, saved.lm_head.weight)
