import errno
import json
import os
import shutil
import signal
import sys
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import peft
import pytest
import torch
from optimum import quanto
from safetensors.torch import load_file
from torch import nn

import qrepack
from qrepack._files.weight_files import open_weight_file
from qrepack._save import safetensors_writing as writing
from qrepack._save import shards as saving
from qrepack._weight.weight import Weight
from tests.support.checkpoints import assert_holds, write_folder, write_json, write_shards
from tests.support.models import checkpoint_of, loaded, mlp, on_meta, output_of
from tests.support.weights import assert_same_state


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def stored_state(folder):
    return {key: tensor for path in folder.glob("*.safetensors") for key, tensor in load_file(path).items()}


@pytest.mark.parametrize("qtype", ["qint2", "qint4", "qint8", "qfloat8"])
@pytest.mark.parametrize("max_shard_size", ["5GB", "20 kB"])
@pytest.mark.usefixtures("quantos_matmul")
def test_unpatched_quanto_loads_the_result(tmp_path, skeleton, qtype, max_shard_size):
    model = loaded(checkpoint := checkpoint_of(mlp(), qtype))
    qrepack.save(model, tmp_path, max_shard_size=max_shard_size)
    assert_same_state(stored_state(tmp_path), checkpoint.state)
    assert ("model.safetensors.index.json" in names_in(tmp_path)) == (max_shard_size != "5GB")
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1
    quanto.requantize(skeleton, stored_state(tmp_path), json.loads((tmp_path / "quanto_qmap.json").read_text()))
    assert torch.equal(output_of(skeleton), output_of(model))


def test_a_stock_model_saves_what_its_state_dict_has(tmp_path, checkpoint):
    model = loaded(checkpoint, requantize=quanto.requantize)
    qrepack.save(model, tmp_path)
    assert_same_state(stored_state(tmp_path), model.state_dict())


@pytest.mark.usefixtures("quantos_layouts")
def test_weights_are_converted_shard_by_shard(tmp_path, monkeypatch):
    def build():
        return nn.Sequential(*(nn.Linear(256, 64) for _ in range(3))).bfloat16()

    model, events, repack, write = loaded(checkpoint_of(build()), build), [], Weight._repacked, saving.save_file
    monkeypatch.setattr(
        Weight, "_repacked", lambda old, to: (old.data.is_cpu and events.append("repack")) or repack(old, to)
    )
    monkeypatch.setattr(saving, "save_file", lambda *args: write(*args) or events.append("write"))
    qrepack.save(model, tmp_path, max_shard_size=10_000)
    assert events == ["repack", "write"] * 3


@pytest.mark.usefixtures("quantos_layouts")
def test_a_weight_is_let_go_once_it_is_written(tmp_path, monkeypatch):
    def build():
        return nn.Sequential(*(nn.Linear(256, 64) for _ in range(8))).bfloat16()

    def counted(*args):
        if (weight := repack(*args)).data.is_cpu:
            alive.append(sum(codes() is not None for codes in converted))
            converted.append(weakref.ref(weight.data.untyped_storage()))
        return weight

    model, repack, converted, alive = loaded(checkpoint_of(build()), build), Weight._repacked, [], []
    monkeypatch.setattr(Weight, "_repacked", counted)
    monkeypatch.setattr(writing, "_WAITING_BYTES", 1)
    qrepack.save(model, tmp_path)
    assert len(alive) == 8
    assert max(alive) <= 1


def test_tensors_of_every_kind_are_saved_and_aligned(tmp_path):
    model, base = frozen(mlp()), torch.randn(6, 16)
    extras = {"turned": base.T, "row": base[1], "none": base[:0], "flags": base[0, :3] > 0, "count": torch.tensor(7)}
    for name, tensor in (extras | {"conjugate": torch.randn(2, dtype=torch.complex64).conj()}).items():
        model.register_buffer(name, tensor)
    qrepack.save(model, tmp_path)
    assert_same_state(stored_state(tmp_path), {k: v.resolve_conj().contiguous() for k, v in model.state_dict().items()})
    extents = open_weight_file(tmp_path / "model.safetensors").extents.values()
    assert {extent.offset % 64 for extent in extents if extent.nbytes % 64 == 0} == {0}


def test_wrappers_leave_no_prefix(tmp_path, checkpoint):
    model = peft.get_peft_model(loaded(checkpoint), peft.LoraConfig(target_modules=["0"], init_lora_weights=False))
    with pytest.warns(qrepack.QRepackWarning, match="has adapters"):
        qrepack.save(nn.DataParallel(torch.compile(model)), tmp_path)
    assert stored_state(tmp_path).keys() == {*checkpoint.state, "0.lora_A.default.weight", "0.lora_B.default.weight"}
    assert json.loads((tmp_path / "qrepack_qmap.json").read_text()) == checkpoint.map
    qrepack.load(again := peft.get_peft_model(mlp(), peft.LoraConfig(target_modules=["0"])), tmp_path)
    assert torch.equal(output_of(again), output_of(model))


@pytest.mark.usefixtures("quantos_layouts")
@pytest.mark.parametrize("is_skeleton_tied", [True, False])
@pytest.mark.usefixtures("quantos_matmul")
def test_ties_that_no_config_declares_are_stored_under_both_names(tmp_path, is_skeleton_tied):
    def build(tied=True):
        model = nn.Sequential(nn.Linear(256, 256), nn.Linear(256, 256)).bfloat16()
        if tied:
            model[1].weight, model[1].bias = model[0].weight, model[0].bias
        return model

    model = loaded(checkpoint := checkpoint_of(build()), build)
    qrepack.save(model, tmp_path, max_shard_size=1000)
    quanto.requantize(stock := on_meta(build), stored_state(tmp_path), checkpoint.map)
    assert torch.equal(output_of(stock), output_of(model))
    qrepack.load(again := build(is_skeleton_tied), tmp_path)
    assert_holds(again, checkpoint)
    assert (again[0].weight is again[1].weight) == is_skeleton_tied


class Stateful(nn.Module):
    _version = 5

    def __init__(self, state=None):
        super().__init__()
        self.layer, self.state = nn.Linear(256, 16, dtype=torch.bfloat16), state
        self.register_load_state_dict_pre_hook(lambda module, _, __, metadata, *___: setattr(module, "seen", metadata))

    def get_extra_state(self):
        return self.state

    def set_extra_state(self, state):
        self.state = state


def frozen(model):
    checkpoint_of(model)
    return model


@pytest.mark.parametrize("state", [None, torch.tensor(3), {"steps": (1, 2.5), "mean": torch.tensor(3)}])
def test_metadata_and_extra_state_survive(tmp_path, state):
    qrepack.save(nn.DataParallel(frozen(Stateful(state))), tmp_path, max_shard_size=100)
    qrepack.load(model := Stateful("unset"), tmp_path)
    assert (model.seen["version"], model.state) == (5, state)


def test_the_first_format_still_opens():
    qrepack.load(model := Stateful(), Path(__file__).parents[1] / "stored" / "format_1")
    assert (model.seen["version"], model.state) == (5, {"steps": 3})
    assert torch.equal(model.layer.weight.dequantize(), (torch.arange(256) % 16).expand(16, -1).bfloat16())


def test_a_replaced_state_dict_is_not_what_is_saved(tmp_path, checkpoint):
    model = loaded(checkpoint)
    floats = {name: value.detach().dequantize() for name, value in model.named_parameters()}
    model.state_dict = model[0].state_dict = lambda *args, **kwargs: floats
    qrepack.save(model, tmp_path)
    assert_same_state(stored_state(tmp_path), checkpoint.state)


def test_an_error_in_a_hook_reaches_the_caller(tmp_path, checkpoint):
    def fail_once(*_):
        handle.remove()
        raise RuntimeError("from the hook")

    handle = (model := loaded(checkpoint)).register_state_dict_post_hook(fail_once)
    with pytest.raises(RuntimeError, match="from the hook"):
        qrepack.save(model, tmp_path)


def test_a_hook_that_computes_with_the_weights(tmp_path, checkpoint):
    model = loaded(checkpoint)
    model.register_state_dict_post_hook(
        lambda _, state, *__: state.update({k: v.cpu().clone() for k, v in state.items()})
    )
    qrepack.save(model, tmp_path)
    assert_same_state(stored_state(tmp_path), checkpoint.state)


@pytest.mark.parametrize(
    ("build", "options", "message"),
    [
        (lambda: frozen(mlp()).to("meta"), {}, "meta device"),
        (lambda: frozen(Stateful(print)), {}, "_extra_state cannot be saved"),
        (lambda: frozen(mlp()), {"max_shard_size": "big"}, "max_shard_size is 'big'"),
    ],
)
def test_what_cannot_be_saved_changes_nothing(tmp_path, build, options, message):
    with pytest.raises(qrepack.QRepackError, match=message):
        qrepack.save(build(), tmp_path, **options)
    assert names_in(tmp_path) == []


def test_saving_over_the_loaded_folder(tmp_path, checkpoint, skeleton):
    write_shards(tmp_path, checkpoint)
    bystanders = ["README.md", "model.fp16.safetensors", "model_notes.safetensors", "optimizer.bin", "tokenizer.json"]
    for name in bystanders:
        (tmp_path / name).write_text(name)
    qrepack.load(skeleton, tmp_path)
    qrepack.save(skeleton, tmp_path)
    assert names_in(tmp_path) == sorted([*bystanders, "model.safetensors", "quanto_qmap.json"])
    assert all((tmp_path / name).read_text() == name for name in bystanders)
    qrepack.load(again := on_meta(mlp), tmp_path)
    assert_holds(skeleton, checkpoint)
    assert_holds(again, checkpoint)


def test_an_old_map_goes_with_its_checkpoint(tmp_path, checkpoint):
    qrepack.save(loaded(checkpoint), write_folder(tmp_path, checkpoint_of(mlp(), "qint8"), map_name="model_map.json"))
    assert names_in(tmp_path) == ["model.safetensors", "quanto_qmap.json"]


@pytest.mark.parametrize(
    ("name", "map_name"),
    [
        ("flux.safetensors", "quantization_map.json"),
        ("flux.safetensors", "flux_quantization_map.json"),
        ("flux.safetensors", None),
        ("model.q8.safetensors", "quanto_qmap.json"),
        ("diffusion_pytorch_model.safetensors", "quanto_qmap.json"),
    ],
)
def test_another_checkpoint_in_the_folder_is_not_spoiled(tmp_path, checkpoint, skeleton, name, map_name):
    write_folder(tmp_path, other := checkpoint_of(mlp(), "qint8"), name, map_name)
    with pytest.raises(qrepack.CheckpointError, match=r"another .*checkpoint.*another folder"):
        qrepack.save(loaded(checkpoint), tmp_path)
    qrepack.load(skeleton, tmp_path / name)
    assert_holds(skeleton, other)


@pytest.mark.parametrize("content", [{"cat": 0}, {"t5": {"weights": "qint8", "activations": "none"}}])
def test_a_stranger_with_a_maps_name_is_not_deleted(tmp_path, checkpoint, content):
    path = write_json(write_folder(tmp_path, checkpoint) / "model_map.json", content)
    with pytest.raises(qrepack.CheckpointError, match=r"model_map\.json would be taken"):
        qrepack.save(loaded(checkpoint), tmp_path)
    assert json.loads(path.read_text()) == content


def test_a_forged_list_of_changes_removes_nothing_outside(tmp_path, checkpoint):
    (written := tmp_path / "folder" / ".qrepack-written").mkdir(parents=True)
    write_json(written / "changes.json", {"added": [], "removed": ["../precious"]})
    (tmp_path / "precious").touch()
    with pytest.raises(qrepack.CheckpointError, match="damaged"):
        qrepack.save(loaded(checkpoint), tmp_path / "folder")
    assert (tmp_path / "precious").exists()


def test_saves_into_one_folder_take_turns(tmp_path, checkpoint, skeleton):
    model = loaded(checkpoint)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda size: qrepack.save(model, tmp_path, max_shard_size=size), [10**4, 10**9] * 4))
    qrepack.load(skeleton, tmp_path)
    assert_holds(skeleton, checkpoint)


def save_until(step, how, model, folder):
    """In a child process, which is stopped at its `step`th change to the disk. Returns whether the save got through."""
    if pid := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        assert status in (0, -signal.SIGKILL if how == "killed" else 1)
        return status == 0
    steps, status = iter(range(10**6)), 2

    def count(event, arguments):
        is_write = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if (is_write or event in ("shard", "os.rename", "os.remove", "os.rmdir", "os.chmod")) and next(steps) == step:
            if how == "killed":
                os.kill(os.getpid(), signal.SIGKILL)
            raise OSError(errno.ENOSPC, "No space left on device")

    try:
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
        write = saving.save_file
        saving.save_file = lambda tensors, path, *rest: (
            path.write_text("half"),
            count("shard", ()),
            write(tensors, path, *rest),
        )
        sys.addaudithook(count)
        qrepack.save(model, folder, max_shard_size=20_000)
        status = 0
    except qrepack.CheckpointError:
        status = 1
    finally:
        os._exit(status)


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
@pytest.mark.parametrize("how", ["killed", "disk full"])
@pytest.mark.parametrize(("old_qtype", "old_shard_size"), [("qint4", 20_000), ("qint8", 10**9), ("qint8", 1000)])
def test_a_save_that_stops_at_any_step(tmp_path, checkpoint, how, old_qtype, old_shard_size):
    old, model, outcomes = checkpoint_of(mlp(), old_qtype), loaded(checkpoint), []
    qrepack.save(loaded(old), tmp_path / "old", max_shard_size=old_shard_size)
    qrepack.save(model, tmp_path / "new", max_shard_size=20_000)
    for step in range(200):
        folder = shutil.copytree(tmp_path / "old", tmp_path / str(step))
        finished = save_until(step, how, model, folder)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The last save")
            qrepack.load(found := on_meta(mlp), folder)
        outcomes.append(torch.equal(found[0].bias, model[0].bias))
        assert_holds(found, checkpoint if outcomes[-1] else old)
        qrepack.save(model, folder, max_shard_size=20_000)
        assert names_in(folder) == names_in(tmp_path / "new")
        if finished:
            break
    assert finished
    assert outcomes == sorted(outcomes)
    assert min(outcomes.count(True), outcomes.count(False)) > 5
