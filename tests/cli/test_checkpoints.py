import json

import pytest
import torch
from torch import nn

import qrepack
from qrepack._cli.main import main
from qrepack._files.places import Place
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


@pytest.mark.parametrize("command", ["inspect", "verify"])
def test_a_float_checkpoint_is_answered_with_a_command(tmp_path, capsys, command):
    assert main([command, str(write_weights(tmp_path / "model.safetensors", mlp().state_dict()))]) == 1
    assert "no quantized weights. Run `qrepack quantize`" in "".join(capsys.readouterr())


def test_quantize_says_why_layers_stay_float(tmp_path, run):
    seeded_llama(vocab_size=800).save_pretrained(tmp_path / "float")
    printed = run("quantize", tmp_path / "float", tmp_path / "out", "--weights", "qint8", "--exclude", "lm_head")[1]
    assert "Left as floats: lm_head.weight, 0.2 MB (the patterns or the map leave it out" in printed
    assert "Left as floats: model.embed_tokens.weight, 0.2 MB (Embedding is quantized only if include" in printed
