"""Saves over what is in a folder already: an interrupted save's files, permissions, and files that are in use."""

import json
import os
import shutil
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import qrepack
from qrepack._files import folder as folders
from qrepack._files import replacing
from tests.support.checkpoints import assert_holds, write_json
from tests.support.models import checkpoint_of, loaded, mlp, on_meta

SHARDED, WHOLE = 20_000, 10**9
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="it needs permissions, locks or the times of changes")


@pytest.fixture(scope="module")
def checkpoints():
    return {name: checkpoint_of(mlp()) for name in ("old", "cut", "backup")}


def saved(checkpoint, folder, shard_size=SHARDED):
    qrepack.save(loaded(checkpoint), folder, max_shard_size=shard_size)
    return folder


def cut_short(checkpoint, folder, moved):
    """Stops a save after its one step: at once if `moved` is None, or else once so many files are in."""
    owner, name = (replacing, "_publish") if moved is None else (Path, "replace")
    function, calls = getattr(owner, name), iter(range(99))

    def until_the_crash(*args):
        if next(calls) == (moved or 0):
            raise KeyboardInterrupt
        return function(*args)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(owner, name, until_the_crash)
        saved(checkpoint, folder)


def as_the_first_format(folder):
    changes = json.loads((path := folder / ".qrepack-written" / "changes.json").read_text())
    write_json(path, {"added": changes["added"], "removed": changes["removed"]})


def assert_loads(folder, checkpoint, warning=None):
    with pytest.warns(qrepack.QRepackWarning, match=warning) if warning else warnings.catch_warnings():
        qrepack.load(model := on_meta(mlp), folder)
    assert_holds(model, checkpoint)


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


@posix_only
@pytest.mark.parametrize(
    ("moved", "is_first_format"), [(None, False), (0, False), (2, False), (1, True), (2, True)], ids=str
)
@pytest.mark.parametrize(("backup", "shard_size"), [("backup", SHARDED), ("backup", WHOLE), ("old", SHARDED)])
def test_a_backup_is_not_mixed_with_an_interrupted_save(
    tmp_path, checkpoints, moved, is_first_format, backup, shard_size
):
    folder = saved(checkpoints["old"], tmp_path / "out")
    shutil.copytree(folder, tmp_path / "old")
    saved(checkpoints["backup"], tmp_path / "backup", shard_size)
    cut_short(checkpoints["cut"], folder, moved)
    if is_first_format:
        as_the_first_format(folder)
    if shard_size == WHOLE:
        (folder / "model.safetensors.index.json").unlink(missing_ok=True)
    shutil.copytree(tmp_path / backup, folder, dirs_exist_ok=True)
    has_remnants = (moved, is_first_format, shard_size) == (2, False, WHOLE)
    assert_loads(folder, checkpoints[backup], "has been put there since" if has_remnants else None)
    assert_loads(saved(checkpoints["cut"], folder), checkpoints["cut"])
    assert names_in(folder) == names_in(tmp_path / "old")


def test_one_shard_of_a_backup_over_one_that_was_moved_in(tmp_path, checkpoints):
    cut_short(checkpoints["cut"], tmp_path / "out", 2)
    (shard,) = (tmp_path / "out").glob("*.safetensors")
    shutil.copy(saved(checkpoints["backup"], tmp_path / "backup") / shard.name, shard)
    with pytest.raises(qrepack.CheckpointError, match=f"{shard.name} has been put there since"):
        qrepack.load(on_meta(mlp), tmp_path / "out")


@pytest.mark.parametrize("moved", [None, 2])
@pytest.mark.parametrize("since", ["first format", "copied", "strays"])
def test_an_interrupted_save_still_opens(tmp_path, checkpoints, moved, since):
    cut_short(checkpoints["cut"], folder := saved(checkpoints["old"], tmp_path / "out", WHOLE), moved)
    if since == "first format":
        as_the_first_format(folder)
    elif since == "copied":
        folder = shutil.copytree(folder, tmp_path / "copy", copy_function=shutil.copyfile)
    else:
        for place in (folder, folder / ".qrepack-written"):
            (place / ".DS_Store").touch()
    assert_loads(folder, checkpoints["cut"], "qrepack reads them")
    assert_loads(saved(checkpoints["backup"], folder), checkpoints["backup"])
    assert not list(folder.glob(".qrepack*"))


@posix_only
@pytest.mark.parametrize("mode", [0o600, 0o664, 0o444])
@pytest.mark.parametrize("shard_size", [WHOLE, SHARDED])
def test_files_keep_their_permissions(tmp_path, checkpoint, mode, shard_size):
    (saved(checkpoint, tmp_path, WHOLE) / "model.safetensors").chmod(mode)
    (tmp_path / "quanto_qmap.json").chmod(0o640)
    saved(checkpoint, tmp_path, shard_size)
    assert {path.stat().st_mode & 0o777 for path in tmp_path.glob("*.safetensors")} == {mode}
    assert (tmp_path / "quanto_qmap.json").stat().st_mode & 0o777 == 0o640


def test_a_file_in_use_is_refused_before_anything_changes(tmp_path, monkeypatch, checkpoints):
    """As on Windows."""
    before, replace = names_in(saved(checkpoints["old"], tmp_path, WHOLE)), os.replace

    def unless_in_use(source, target):
        if source == tmp_path / "model.safetensors":
            raise PermissionError(13, "The process cannot access the file")
        replace(source, target)

    monkeypatch.setattr(replacing, "_OPEN_FILES_STAY", True)
    monkeypatch.setattr(os, "replace", unless_in_use)
    with pytest.raises(qrepack.CheckpointError, match=r"model\.safetensors is in use.*another folder"):
        saved(checkpoints["cut"], tmp_path)
    assert names_in(tmp_path) == before
    assert_loads(tmp_path, checkpoints["old"])


def test_a_file_that_cannot_be_deleted_is_set_aside(tmp_path, monkeypatch, checkpoints):
    """As on Windows, where another library has mapped it."""
    before, unlink = names_in(saved(checkpoints["old"], tmp_path, WHOLE)), Path.unlink

    def unless_mapped(path, **options):
        if path == tmp_path / "model.safetensors":
            raise PermissionError(13, "Access is denied")
        unlink(path, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "unlink", unless_mapped)
        assert_loads(saved(checkpoints["cut"], tmp_path, WHOLE), checkpoints["cut"])
    assert names_in(saved(checkpoints["cut"], tmp_path, WHOLE)) == before


@posix_only
def test_a_load_waits_for_a_save_that_is_moving_its_files_in(tmp_path, monkeypatch, checkpoints):
    saved(checkpoints["old"], tmp_path)
    publish, wait, is_waiting, loads = replacing._publish, folders.between_saves, threading.Event(), []

    def publish_late(*args):
        loads.append(pool.submit(assert_loads, tmp_path, checkpoints["cut"]))
        assert is_waiting.wait(60)
        publish(*args)

    monkeypatch.setattr(replacing, "_publish", publish_late)
    monkeypatch.setattr(folders, "between_saves", lambda path: is_waiting.set() or wait(path))
    with ThreadPoolExecutor(1) as pool:
        saved(checkpoints["cut"], tmp_path)
        loads[0].result()


def test_a_save_that_format_1_left_half_moved_in_opens_and_is_finished(tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "stored" / "format_1_interrupted", tmp_path / "out")
    model = torch.nn.Sequential(torch.nn.Linear(16, 4, bias=False), torch.nn.Linear(4, 16, bias=False))
    with pytest.warns(qrepack.QRepackWarning, match="cut short once its files were written"):
        qrepack.load(model, folder)
    assert all((layer.weight.dequantize() == 254).all() for layer in model)
    qrepack.save(model, folder)
    assert names_in(folder) == ["model.safetensors", "quanto_qmap.json"]
