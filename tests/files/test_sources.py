import base64
import io
import json
import os
import sys

import pytest
import torch
from optimum import quanto
from torch import nn

import qrepack
from tests.support.checkpoints import assert_holds, write_folder, write_json, write_shards, write_weights
from tests.support.models import checkpoint_of, loaded, mlp, on_meta, output_of


@pytest.mark.parametrize(
    "name", ["model.safetensors", "diffusion_pytorch_model.safetensors", "flux é.sft", "pytorch_model.bin", "any.pt"]
)
@pytest.mark.parametrize("by", ["file", "folder"])
@pytest.mark.usefixtures("quantos_matmul")
def test_single_files(tmp_path, checkpoint, skeleton, name, by):
    folder = write_folder(tmp_path / "mes modèles [1]", checkpoint, name)
    (folder / f"._{name}").write_text("from macOS")
    report = qrepack.load(skeleton, str(folder / name) if by == "file" else folder)
    assert_holds(skeleton, checkpoint)
    assert report.layouts["0"] == "tinygemm_cpu"
    assert torch.equal(output_of(skeleton), output_of(loaded(checkpoint, requantize=quanto.requantize)))


@pytest.mark.parametrize(
    ("stem", "suffix"), [("model", "safetensors"), ("diffusion_pytorch_model", "safetensors"), ("pytorch_model", "bin")]
)
def test_shards(tmp_path, checkpoint, stem, suffix):
    for source in (write_shards(tmp_path, checkpoint, stem, suffix), tmp_path):
        qrepack.load(model := on_meta(mlp), source)
        assert_holds(model, checkpoint)


def test_extensions_in_upper_case(tmp_path, checkpoint):
    index = write_shards(tmp_path, checkpoint, index="model.safetensors.index.JSON")
    for source in (index, tmp_path):
        qrepack.load(model := on_meta(mlp), source)
        assert_holds(model, checkpoint)
    qrepack.save(model, tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.safetensors", "quanto_qmap.json"]


@pytest.mark.parametrize("index", ["model.safetensors.index.bf16.json", "model.safetensors.bf16.index.json", None])
def test_variant_and_subfolder(tmp_path, checkpoint, index):
    other, folder = checkpoint_of(mlp()), tmp_path / "transformer"
    write_folder(folder, other)
    write_shards(folder, checkpoint, "model.bf16", index=index)
    for variant, expected in ((None, other), ("bf16", checkpoint)):
        qrepack.load(model := on_meta(mlp), tmp_path, subfolder="transformer", variant=variant)
        assert_holds(model, expected)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pickle_with_its_map_inside(tmp_path, skeleton, zipped):
    if not zipped and torch.__version__ >= "2.14":
        pytest.skip("newer versions of torch refuse this format with weights_only")
    checkpoint = checkpoint_of(mlp(), freeze=False)
    content = {"state_dict": checkpoint.state, "quantization_map": checkpoint.map, "epoch": 3}
    torch.save(content, tmp_path / "run.pt", _use_new_zipfile_serialization=zipped)
    qrepack.load(skeleton, tmp_path / "run.pt")
    assert quanto.quantization_map(skeleton) == checkpoint.map
    assert_holds(skeleton, checkpoint)


@pytest.mark.parametrize("name", ["model.safetensors", "model.pt"])
def test_the_model_does_not_depend_on_the_file(tmp_path, skeleton, name):
    checkpoint = checkpoint_of(mlp(), "qint8")
    qrepack.load(skeleton, path := write_folder(tmp_path, checkpoint, name) / name)
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    os.truncate(path, 0)
    assert_holds(skeleton, checkpoint)


def test_a_wrapped_model_takes_a_device_map_with_bare_names(tmp_path, checkpoint, skeleton):
    device_map = dict.fromkeys("0123", "cpu")
    qrepack.load(nn.DataParallel(skeleton), write_folder(tmp_path, checkpoint), device_map=device_map)
    assert_holds(skeleton, checkpoint)


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_shows_only_on_a_terminal(tmp_path, monkeypatch, checkpoint, skeleton, is_terminal):
    monkeypatch.setattr(sys, "stderr", screen := io.StringIO())
    screen.isatty = lambda: is_terminal
    qrepack.load(skeleton, write_folder(tmp_path, checkpoint))
    assert ("Loading" in screen.getvalue()) == is_terminal


@pytest.mark.parametrize(
    "name", ["quanto_qmap.json", "quantization_map.json", "x_quantization_map.json", "flux_map.json", "flux_map.JSON"]
)
def test_the_map_is_found_by_name(tmp_path, skeleton, name):
    checkpoint = checkpoint_of(mlp(), "qint8", activations="qint8")  # No derived map has activations.
    qrepack.load(skeleton, write_folder(tmp_path, checkpoint, "flux.safetensors", name))
    assert quanto.quantization_map(skeleton) == checkpoint.map


def test_the_map_is_found_in_the_header(tmp_path, skeleton):
    checkpoint = checkpoint_of(mlp(), "qint8", activations="qint8")
    notes = {"quantization_map_base64": base64.b64encode(json.dumps(checkpoint.map).encode()).decode()}
    qrepack.load(skeleton, write_weights(tmp_path / "a.safetensors", checkpoint.state, notes))
    assert quanto.quantization_map(skeleton) == checkpoint.map


def test_maps_must_agree_unless_one_is_named(tmp_path, checkpoint, skeleton):
    write_folder(tmp_path, checkpoint)
    write_json(tmp_path / "model_map.json", {f"module.{name}": entry for name, entry in checkpoint.map.items()})
    qrepack.load(on_meta(mlp), tmp_path)
    write_json(tmp_path / "quantization_map.json", checkpoint_of(mlp(), "qint8").map)
    with pytest.raises(qrepack.CheckpointError, match=r"disagree on '0'.*model_map\.json.*quantization_map\.json"):
        qrepack.load(skeleton, tmp_path)
    for given in (checkpoint.map, tmp_path / "quanto_qmap.json"):
        qrepack.load(model := on_meta(mlp), tmp_path, quantization_map=given)
        assert_holds(model, checkpoint)


def test_another_files_map_is_no_candidate(tmp_path, checkpoint, skeleton):
    write_folder(tmp_path, checkpoint, "flux.safetensors", "flux_quantization_map.json")
    write_folder(tmp_path, checkpoint_of(mlp(), "qint8"), "t5.safetensors", "t5_quantization_map.json")
    qrepack.load(skeleton, tmp_path / "flux.safetensors")
    assert_holds(skeleton, checkpoint)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_json_from_windows(tmp_path, checkpoint, skeleton, encoding):
    write_shards(tmp_path, checkpoint)
    for path in tmp_path.glob("*.json"):
        path.write_bytes(json.dumps(json.loads(path.read_text()), indent=1).replace("\n", "\r\n").encode(encoding))
    qrepack.load(skeleton, tmp_path)
    assert_holds(skeleton, checkpoint)


@pytest.mark.parametrize("qtype", ["qint2", "qint4", "qint8", "qfloat8", "qfloat8_e5m2", "qfloat8_e4m3fnuz"])
def test_the_map_is_derived(tmp_path, qtype):
    def build():
        return nn.Sequential(*mlp(), nn.Conv2d(4, 6, 3), nn.Linear(8, 8))

    checkpoint = checkpoint_of(build(), qtype, exclude="5")
    qrepack.load(model := on_meta(build), write_folder(tmp_path, checkpoint, map_name=None))
    assert quanto.quantization_map(model) == checkpoint.map
    assert_holds(model, checkpoint)


@pytest.mark.parametrize("reason", ["qint4 and qint2", "activations", "no frozen weight"])
def test_an_ambiguous_map_is_not_guessed(tmp_path, reason):
    def build():
        return nn.Sequential(nn.Linear(32, 2 if "qint2" in reason else 8))

    checkpoint = checkpoint_of(build(), freeze="frozen" not in reason)
    if reason == "activations":
        checkpoint.state["0.output_scale"] = torch.tensor(0.25)
    with pytest.raises(qrepack.CheckpointError, match=f"derived for '0'.*{reason}"):
        qrepack.load(on_meta(build), write_folder(tmp_path, checkpoint, map_name=None))
