import json
import os
import sys

import pytest
import torch

import qrepack
from qrepack._cli.main import main
from qrepack._files import json_files
from tests.support.checkpoints import assert_holds, write_folder, write_json, write_shards, write_weights
from tests.support.models import checkpoint_of, loaded, mlp

SHARD, INDEX, MAP = "model-00002-of-00003.safetensors", "model.safetensors.index.json", "quanto_qmap.json"
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"


def point_index_at(name):
    def damage(folder):
        index = json.loads((folder / INDEX).read_text())
        index["weight_map"]["0.bias"] = name
        write_json(folder / INDEX, index)

    return damage


def replace_weights(write):
    def damage(folder):
        for path in folder.glob("model*"):
            path.unlink()
        write(folder)

    return damage


def truncated_pickle(folder):
    torch.save({"a": torch.ones(999)}, folder / "model.pt")
    os.truncate(folder / "model.pt", 2000)


def foreign(*keys):
    return replace_weights(lambda f: write_weights(f / "model.safetensors", {key: torch.ones(1) for key in keys}))


DAMAGES = {
    "truncated": (lambda f: os.truncate(f / SHARD, (f / SHARD).stat().st_size - 1), f"{SHARD} is truncated"),
    "empty": (lambda f: os.truncate(f / SHARD, 0), f"{SHARD} is truncated"),
    "LFS weights": (lambda f: (f / SHARD).write_text(LFS_POINTER), f"{SHARD} is a Git LFS pointer.*git lfs pull"),
    "LFS index": (lambda f: (f / INDEX).write_text(LFS_POINTER), "LFS pointer"),
    "missing shard": (lambda f: (f / SHARD).unlink(), f"missing: {SHARD}"),
    "missing index": (lambda f: (f / INDEX).unlink(), "no index"),
    "wrong shard": (point_index_at(SHARD), "shards lack: 0.bias"),
    "shard above": (point_index_at(f"../{SHARD}"), "not a file name inside its folder"),
    "absolute shard": (point_index_at(f"/{SHARD}"), "not a file name inside its folder"),
    "shard above, on Windows": (point_index_at(f"..\\{SHARD}"), "not a file name inside its folder"),
    "shard is a number": (point_index_at(3), "not a file name"),
    "no weight_map": (lambda f: write_json(f / INDEX, {}), "weight_map"),
    "malformed": (lambda f: (f / MAP).write_text('{"0": '), f"{MAP} is not valid JSON.*line 1"),
    "not Unicode": (lambda f: (f / MAP).write_bytes('{"é": 1}'.encode("cp1252")), "UTF-8"),
    "a list": (lambda f: write_json(f / MAP, []), "expected a JSON object"),
    "key twice": (lambda f: (f / MAP).write_text('{"0": 1, "0": 2}'), "'0' has two different values"),
    "deep": (lambda f: (f / MAP).write_text('{"a":' * 40 + "1" + "}" * 40), "limit of 32 levels"),
    "very deep": (lambda f: (f / INDEX).write_text("[" * 10**6), "limit of 32 levels"),
    "huge": (lambda f: os.truncate(f / MAP, 100 * json_files.MAX_BYTES), "limit of 64 MB"),
    "crowded": (lambda f: (f / MAP).write_text("{" + '"0":{},' * 10**6 + '"0":{}}'), "limit of 1,048,576 values"),
    "bytes after the end": (lambda f: os.truncate(f / SHARD, (f / SHARD).stat().st_size + 1), "header describes"),
    "qtype": (lambda f: write_json(f / MAP, {"0": {"weights": "q3", "activations": "none"}}), f"{MAP}.*'0'.*'q3'"),
    "two checkpoints": (lambda f: write_weights(f / "model.safetensors", {}), "several checkpoints"),
    "no weights": (replace_weights(lambda f: None), "holds no safetensors"),
    "pipeline": (replace_weights(lambda f: write_json(f / "model_index.json", {})), "subfolder 'transformer'"),
    "float": (foreign("0.weight"), "no quantized weights.*freeze"),
    "GPTQ": (foreign("0.qweight", "0.scales"), "GPTQ.*0.qweight"),
    "bitsandbytes": (foreign("0.weight", "0.weight.absmax"), "bitsandbytes"),
    "pickled code": (replace_weights(lambda f: torch.save(mlp(), f / "model.pt")), "could run code"),
    "pickled list": (replace_weights(lambda f: torch.save([1], f / "model.pt")), "expected a state dict"),
    "truncated pickle": (replace_weights(truncated_pickle), "model.pt is truncated"),
}


@pytest.mark.parametrize("name", DAMAGES)
def test_a_damaged_checkpoint_is_refused(tmp_path, checkpoint, capsys, name):
    damage, message = DAMAGES[name]
    model = loaded(before := checkpoint_of(mlp(), "qint8"))
    write_shards(tmp_path, checkpoint)
    damage(tmp_path)
    with pytest.raises(qrepack.CheckpointError, match=message):
        qrepack.load(model, tmp_path)
    assert_holds(model, before)
    status = 0 if name == "float" else 1  # Floats are no quantized checkpoint, but a sound one.
    for command in ("inspect", "verify"):
        assert main([command, str(tmp_path)]) == status
        assert len(capsys.readouterr().err.splitlines()) == status


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device_map": {"0": "cpu", "1": "cpu"}}, "no device for 2.weight"),
        ({"device_map": {"": "cpu", "9": "cpu"}}, "names '9'"),
        ({"device_map": {"": "cpu", "2": "cuda:99"}}, "entry '2'.*cuda:99"),
        ({"device_map": "automatic"}, "automatic"),
        ({"device_map": "auto", "max_memory": {99: "1GB"}}, "max_memory.*99"),
        ({"device_map": "auto", "max_memory": {"cpu": "plenty"}}, "max_memory"),
        ({"device_map": "auto", "max_memory": "1GB"}, "per device"),
        ({"device_map": "auto", "device": "cpu"}, "Pass one"),
        ({"max_memory": {"cpu": "1GB"}}, "needs a device_map"),
        ({"variant": "fp16"}, "no variant 'fp16'"),
        ({"subfolder": "vae"}, "vae"),
        ({"quantization_map": "absent.json"}, "absent.json"),
    ],
)
def test_bad_options(tmp_path, checkpoint, skeleton, options, message):
    with pytest.raises(qrepack.CheckpointError, match=message):
        qrepack.load(skeleton, write_folder(tmp_path, checkpoint), **options)
    assert type(skeleton[0]) is torch.nn.Linear
    assert skeleton[0].weight.shape == (384, 256)


@pytest.mark.parametrize("name", ["absent", "absent.safetensors"])
def test_an_absent_path(tmp_path, skeleton, name):
    with pytest.raises(qrepack.CheckpointError, match=f"{name} does not exist"):
        qrepack.load(skeleton, str(tmp_path / name))


def test_a_file_that_is_replaced_during_the_load(tmp_path, checkpoint, skeleton):
    write_folder(tmp_path, checkpoint)
    other = write_weights(tmp_path / "other", checkpoint_of(mlp()).state)
    skeleton[1]._register_load_state_dict_pre_hook(lambda *_: other.replace(tmp_path / "model.safetensors"))
    with pytest.raises(qrepack.CheckpointError, match="changed while it was read"):
        qrepack.load(skeleton, tmp_path)


def test_one_device_needs_no_accelerate(tmp_path, monkeypatch, checkpoint, skeleton):
    monkeypatch.setitem(sys.modules, "accelerate", None)
    qrepack.load(skeleton, write_folder(tmp_path, checkpoint), device_map={"": "cpu"})
    assert_holds(skeleton, checkpoint)
    with pytest.raises(qrepack.QRepackError, match="pip install accelerate"):
        qrepack.load(skeleton, tmp_path, device_map="auto")
