import json

import pytest
import torch
from torch import nn

import qrepack
from qrepack._cli import spellings
from qrepack._cli.main import main
from qrepack._files.places import Place
from qrepack._sizes import format_size
from qrepack._weight.scheme import QTYPE_NAMES
from tests.support.checkpoints import write_folder, write_json, write_shards, write_weights
from tests.support.libraries import seeded_llama, tiny_llama
from tests.support.models import checkpoint_of, loaded, mlp


@pytest.fixture
def run(capsys):
    def run(*arguments):
        status = main([*map(str, arguments)])
        printed = capsys.readouterr().out
        return status, json.loads(printed) if "--json" in arguments else printed

    return run


@pytest.mark.usefixtures("quantos_layouts")
def test_inspect_predicts_the_load_from_headers(tmp_path, monkeypatch, run):
    def build():
        shapes = [(256, 64), (256, 1000), (192, 64), (128, 64)]
        return nn.Sequential(*(nn.Linear(*shape) for shape in shapes), nn.Linear(256, 64, bias=False)).bfloat16()

    checkpoint = checkpoint_of(build())
    layouts = qrepack.load(build(), write_folder(tmp_path, checkpoint)).layouts
    monkeypatch.delattr(Place, "read_into")
    status, report = run("inspect", tmp_path, "--json")
    assert status == 0
    assert {layer["name"]: layer["layouts"]["cpu"]["layout"] for layer in report["layers"]} == layouts
    assert [layer["shape"] for layer in report["layers"]] == [[64, 256], [1000, 256], [64, 192], [64, 128], None]
    assert report["layers"][1]["layouts"]["cuda"] == {"layout": "tinygemm_cuda", "reason": "if it is a Linear"}
    assert report["bytes"] == sum(tensor.nbytes for tensor in checkpoint.state.values())
    assert report["qtypes"]["qint4"]["weights"] == sum(layer.weight.numel() for layer in build())
    printed = run("inspect", tmp_path)[1]
    assert "multiple of 16 output features, and the weight has 1000" in printed
    assert "whose shape, which is not stored, fits" in printed


def test_inspect_sums_up_the_rare_reasons(tmp_path, run):
    convolutions = nn.Sequential(*(nn.Conv2d(128, 9 + 2 * count, 2) for count in range(8))).bfloat16()
    qrepack.save(qrepack.quantize(convolutions, "qint4", include="*"), tmp_path)
    report = run("inspect", tmp_path, "--json")[1]
    reasons = {layer["layouts"]["cuda"]["reason"] for layer in report["layers"]}
    assert len(reasons) == 8
    assert "3 layers  for other reasons" in run("inspect", tmp_path)[1]


def test_the_config_gives_the_shapes(tmp_path, run):
    checkpoint_of(model := tiny_llama())
    qrepack.save(model, tmp_path)
    layers = run("inspect", tmp_path, "--json")[1]["layers"]
    assert all(layer["shape"] == list(model.get_submodule(layer["name"]).weight.shape) for layer in layers)
    assert run("verify", tmp_path, "--json")[1] | {"source": ""} == {
        "source": "",
        "ok": True,
        "layers": 8,
        "faults": [],
        "notes": [],
    }
    write_json(
        tmp_path / "config.json", json.loads((tmp_path / "config.json").read_text()) | {"intermediate_size": 512}
    )
    status, printed = run("verify", tmp_path)
    assert status == 1
    assert "gate_proj" in printed


@pytest.mark.parametrize("qtype", ["qint2", "qint4", "qint8", "qfloat8"])
@pytest.mark.parametrize("options", [{}, {"activations": "qint8"}, {"freeze": False}])
def test_verify_passes_sound_checkpoints(tmp_path, run, qtype, options):
    model = nn.Sequential(*mlp(), nn.Conv2d(4, 6, 3), nn.Linear(16, 1), nn.Linear(16, 3))
    write_shards(tmp_path, checkpoint_of(model, qtype, **options))
    assert run("verify", tmp_path, "--json")[1]["faults"] == []
    assert run("inspect", tmp_path)[0] == 0


FAULTS = {
    "0.weight._scale has 1 values that are not finite": lambda state, _: state["0.weight._scale"][5].fill_(torch.nan),
    "0.weight._shift has 1 values": lambda state, _: state["0.weight._shift"][5].fill_(torch.inf),
    "0.bias has 1 values": lambda state, _: state["0.bias"][5].fill_(torch.nan),
    "0.bias has 7 values": lambda state, _: state.update({"0.bias": torch.ones(7)}),
    "lacks 0.input_scale": lambda state, _: state.pop("0.input_scale"),
    "0.weight lacks 0.weight._shift": lambda state, _: state.pop("0.weight._shift"),
    "0.weight do not fit together": lambda state, _: state.update({"0.weight._shift": torch.ones(3, 1)}),
    "2.weight is qint4, but": lambda _, entries: entries["2"].update(weights="qint8"),
    "says None": lambda _, entries: entries.pop("2"),
    "entry for '7'": lambda _, entries: entries.update({"7": entries["0"]}),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_verify_finds(tmp_path, run, fault):
    FAULTS[fault](*(checkpoint := checkpoint_of(mlp())))
    status, report = run("verify", write_folder(tmp_path, checkpoint), "--json")
    assert (status, report["ok"], len(report["faults"])) == (1, False, 1)
    assert fault in report["faults"][0]


def test_verify_compares_shards_with_the_index(tmp_path, run):
    qrepack.save(loaded(checkpoint_of(mlp())), tmp_path, max_shard_size=1000)
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    del index["weight_map"]["0.input_scale"]
    write_json(tmp_path / "model.safetensors.index.json", index)
    assert "does not put there: 0.input_scale" in run("verify", tmp_path)[1]


def test_an_unreadable_file_is_a_fault_in_json_too(tmp_path, run):
    status, report = run("verify", write_weights(tmp_path / "a.safetensors", {}), "--json")
    assert (status, report["ok"]) == (1, False)


def test_inspect_takes_a_float_checkpoint(tmp_path, run):
    state = mlp().state_dict() | {"steps": torch.zeros(5, dtype=torch.int64)}
    file = write_weights(tmp_path / "model.safetensors", state)
    status, report = run("inspect", file, "--json")
    values = sum(weight.numel() for weight in mlp().parameters())
    assert (status, report["format"], report["layers"]) == (0, "float", [])
    assert report["dtypes"] == {
        "bfloat16": {"tensors": 7, "values": values, "bytes": 2 * values},
        "int64": {"tensors": 1, "values": 5, "bytes": 40},
    }
    assert f"7 tensors, {values:,} values" in run("inspect", file)[1]


FLOAT_FAULTS = {
    "lm_head.weight has 1 values": lambda state: state["lm_head.weight"][0, 0].fill_(torch.inf),
    "stack has 1 values": lambda state: state.update(stack=torch.tensor([[[-torch.inf, torch.nan]]])),
    "a.weight holds integers": lambda state: state.update({"a.weight": torch.ones(3, 3, dtype=torch.int8)}),
    "model.norm.weight": lambda state: state.pop("model.norm.weight"),
    "lm_head.weight": lambda state: state.update({"lm_head.weight": torch.ones(3, 3)}),
}


@pytest.mark.parametrize("fault", FLOAT_FAULTS)
def test_verify_takes_a_float_checkpoint(tmp_path, run, fault):
    (model := seeded_llama()).save_pretrained(tmp_path)
    assert run("verify", tmp_path, "--json")[1]["faults"] == []
    FLOAT_FAULTS[fault](state := model.state_dict())
    write_weights(tmp_path / "model.safetensors", state)
    status, report = run("verify", tmp_path, "--json")
    assert (status, len(report["faults"])) == (1, 1)
    assert fault in report["faults"][0]


def test_quantize_prints_the_sizes_and_no_small_floats(tmp_path, run):
    (model := seeded_llama()).save_pretrained(tmp_path / "float")
    options = ["--weights", "int4", "--max-shard-size", "100kB"]
    printed = run("quantize", tmp_path / "float", tmp_path / "out", *options)[1]
    before = sum(weight.nbytes for weight in model.parameters())
    after = sum(file.stat().st_size for file in tmp_path.glob("out/*.safetensors"))
    assert f"Size: {format_size(before)} -> {format_size(after)} ({after / before:.0%} of" in printed
    assert [line.split()[3] for line in printed.splitlines() if "Left as" in line] == ["model.embed_tokens.weight,"]


@pytest.mark.parametrize(
    ("options", "qtype", "dtype"),
    [
        ("--weights int4 --dtype fp16", "qint4", "float16"),
        ("--weights INT8 --dtype bf16", "qint8", "bfloat16"),
        ("--weights fp8 --dtype fp32", "qfloat8_e4m3fn", "float32"),
    ],
)
def test_short_names(tmp_path, run, options, qtype, dtype):
    file = write_weights(tmp_path / "float.safetensors", mlp().state_dict())
    assert run("quantize", file, tmp_path / "out", *options.split())[0] == 0
    layers = run("inspect", tmp_path / "out", "--json")[1]["layers"]
    assert {(layer["qtype"], layer["dtype"]) for layer in layers} == {(qtype, dtype)}


def test_the_command_line_knows_every_qtype():
    assert set(spellings.QTYPES) == set(QTYPE_NAMES)


@pytest.mark.parametrize("command", ["quantize", "convert"])
@pytest.mark.parametrize(
    ("name", "options", "reason"),
    [
        ("model.gguf", [], "writes no GGUF"),
        ("Model.GGUF", [], "writes no GGUF"),
        ("model.gguf", ["--to", "comfy"], "writes no GGUF"),
        ("model.safetensors", [], "writes a folder"),
    ],
)
def test_a_destination_that_names_another_kind_of_file_is_refused(tmp_path, capsys, command, name, options, reason):
    file = write_weights(tmp_path / "float.safetensors", mlp().state_dict())
    assert main([command, str(file), str(tmp_path / name), "--weights", "qint8", *options]) == 1
    assert reason in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [file]


@pytest.mark.parametrize("source", ["lora", "lora/adapter_model.safetensors", "bare.safetensors", "kohya.safetensors"])
def test_an_adapter_alone_is_refused(tmp_path, capsys, source):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(seeded_llama(), peft.LoraConfig(target_modules=["q_proj"]))
    model.save_pretrained(tmp_path / "lora")
    write_weights(tmp_path / "bare.safetensors", peft.get_peft_model_state_dict(model))
    kohya = {"lora_down.weight": torch.ones(16, 64), "lora_up.weight": torch.ones(64, 16), "alpha": torch.ones(())}
    write_weights(tmp_path / "kohya.safetensors", {f"lora_unet_to_q.{key}": value for key, value in kohya.items()})
    assert main(["quantize", str(tmp_path / source), str(tmp_path / "out"), "--weights", "qint8"]) == 1
    assert "only an adapter" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
    assert main(["verify", str(tmp_path / source)]) == main(["inspect", str(tmp_path / source)]) == 0


def test_quantize_says_why_layers_stay_float(tmp_path, run):
    seeded_llama(vocab_size=800).save_pretrained(tmp_path / "float")
    printed = run("quantize", tmp_path / "float", tmp_path / "out", "--weights", "qint8", "--exclude", "lm_head")[1]
    assert "Left as floats: lm_head.weight, 0.2 MB (the patterns or the map leave it out" in printed
    assert "Left as floats: model.embed_tokens.weight, 0.2 MB (Embedding is quantized only if include" in printed
