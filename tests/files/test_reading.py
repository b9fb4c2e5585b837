"""Where a load reads its tensors to, and what it does when the files change or the system refuses."""

import errno
import gc
import json
import os
import shutil
import sys
import threading
import zipfile

import pytest
import safetensors
import torch
from torch import nn

import qrepack
from qrepack._files import file_access, reading
from qrepack._files.places import Place
from qrepack._files.sources import Source
from qrepack._files.stored_tensors import StoredTensors
from qrepack._files.weight_files import open_weight_file
from tests.support.checkpoints import assert_holds, write_folder, write_json, write_shards, write_weights
from tests.support.models import checkpoint_of, loaded, mlp, on_meta

FILES = ["model.safetensors", "model.pt"]


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """Small models then take the paths of large ones."""
    monkeypatch.setattr(StoredTensors, "allows_batches", False)  # tests/load/test_batched.py has those.
    monkeypatch.setattr(reading, "_SMALL_BYTES", 2048)
    monkeypatch.setattr(reading, "_PIECE_BYTES", 4096)
    monkeypatch.setattr(reading, "_AHEAD_BYTES", (1, 1 << 20))


@pytest.fixture(params=["cached", "on disk", "cached in part"])
def cache(request, monkeypatch):
    """What the system says when it is asked for cached bytes. In part, it has every last byte and no whole tensor."""
    if request.param == "cached" and sys.platform != "linux":
        pytest.skip("only Linux tells what it has cached")

    def answered(reader, place, path, offset):
        return request.param == "cached in part" and place[1] == 1

    if request.param != "cached":
        monkeypatch.setattr(file_access.FileReader, "read_if_cached", answered)
    return request.param


@pytest.fixture
def reads(monkeypatch, cache):
    """The thread, the address and the size of each read of a tensor."""
    seen, read_into, read_if_cached = [], file_access.FileReader.read_into, file_access.FileReader.read_if_cached

    def recorded(reader, memory, path, offset):
        seen.append((threading.get_ident(), torch.frombuffer(memory, dtype=torch.uint8).data_ptr(), len(memory)))
        read_into(reader, memory, path, offset)

    def recorded_if_cached(reader, place, path, offset):
        if (is_done := read_if_cached(reader, place, path, offset)) and place[1] > 1:
            seen.append((threading.get_ident(), *place))
        elif not is_done and cache == "cached":
            pytest.skip("this file system does not tell what it has cached")
        return is_done

    monkeypatch.setattr(file_access.FileReader, "read_into", recorded)
    monkeypatch.setattr(file_access.FileReader, "read_if_cached", recorded_if_cached)
    return seen


def layers(dtype=torch.bfloat16):
    return nn.Sequential(*(nn.Linear(256, 64) for _ in range(6))).to(dtype)


def codes_of(layer):
    return qrepack.PackedWeight.from_quanto(layer.weight).data


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(
    ("qtype", "dtype"), [("qint8", torch.bfloat16), ("qfloat8", torch.float16), ("qint4", torch.float32)]
)
def test_what_needs_no_repack_is_read_once_into_its_final_memory(tmp_path, cache, reads, name, qtype, dtype):
    checkpoint = checkpoint_of(layers(dtype), qtype)
    qrepack.load(model := on_meta(layers), write_folder(tmp_path, checkpoint, name))
    assert_holds(model, checkpoint)
    threads = {address: thread for thread, address, _ in reads}
    for layer in model:
        assert (threads[codes_of(layer).data_ptr()] == threading.get_ident()) == (cache == "cached")
        assert layer.bias.data_ptr() in threads
    assert sum(size for *_, size in reads) == sum(tensor.nbytes for tensor in checkpoint.state.values())


@pytest.mark.usefixtures("quantos_layouts")
def test_what_is_repacked_passes_through_the_memory_of_one_layer(tmp_path, reads):
    checkpoint = checkpoint_of(layers())
    qrepack.load(model := on_meta(layers), write_folder(tmp_path, checkpoint))
    assert_holds(model, checkpoint)
    staged = {address for _, address, size in reads if size > reading._SMALL_BYTES}
    assert max(staged) - min(staged) < codes_of(model[0]).nbytes


@pytest.mark.parametrize("order", [range(6), [3, 0, 5, 4, 1, 2]])
@pytest.mark.parametrize("held", [0, 1, 6])
def test_staging_memory_is_not_reused_while_it_is_held(tmp_path, cache, monkeypatch, order, held):
    monkeypatch.setattr(reading, "_AHEAD_BYTES", (20_000, 1 << 20))
    state = {str(number): torch.randn(1000 + 700 * (number % 3)) for number in range(6)}
    tensors, views = StoredTensors(Source(write_weights(tmp_path / FILES[0], state)).locate()), {}
    with tensors.reading({tensors.place_of(key): "convert" for key in state}):
        for key in map(str, order):
            views[key] = tensors.take(tensors.place_of(key), "convert")[1:]
            views = dict(list(views.items())[-held - 1 :])
            assert all(torch.equal(view, state[name][1:]) for name, view in views.items())


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux drops a file from its cache")
@pytest.mark.parametrize("qtype", ["qint4", "qint8"])
@pytest.mark.parametrize("start", [0, 20_000, 50_000])
def test_a_file_that_really_left_the_cache(tmp_path, qtype, start):
    path = write_folder(tmp_path, checkpoint := checkpoint_of(layers(), qtype)) / FILES[0]
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), start, 0, os.POSIX_FADV_DONTNEED)
    qrepack.load(model := on_meta(layers), path)
    assert_holds(model, checkpoint)


def shrink(path, _):
    os.truncate(path, 100)


def rewrite_in_place(path, other):
    before = path.stat()
    with path.open("r+b") as file:
        file.write(other.read_bytes())
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))  # As `rsync --inplace` may.


CHANGES = {"shrinks": shrink, "rewritten": rewrite_in_place, "removed": lambda path, _: path.unlink()}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("qtype", ["qint4", "qint8"])
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("moment", [0, 12, 29])
def test_a_file_that_changes_in_the_middle_of_a_load(tmp_path, cache, monkeypatch, name, qtype, change, moment):
    if sys.platform == "win32" and change != "shrinks":
        pytest.skip("Windows removes no open file, and keeps no time of a change that a program cannot set")
    path, other = (write_folder(tmp_path / part, checkpoint_of(layers(), qtype), name) / name for part in "ab")
    model, take, count = loaded(before := checkpoint_of(layers()), layers), reading.ReadAhead.take, iter(range(99))

    def take_after_change(stream, key):
        if next(count) == moment:
            CHANGES[change](path, other)
        return take(stream, key)

    monkeypatch.setattr(reading.ReadAhead, "take", take_after_change)
    with pytest.raises(qrepack.CheckpointError, match=f"{name} changed while it was read"):
        qrepack.load(model, path)
    assert_holds(model, before)


@pytest.mark.parametrize("shard_sizes", [(10**9, 10**9), (20_000, 20_000), (20_000, 10**9), (10**9, 20_000)])
def test_a_save_at_any_step_of_a_load(tmp_path, monkeypatch, shard_sizes):
    """The load gives one whole checkpoint, or names the cause."""
    checkpoints = [checkpoint_of(layers()[:3], qtype) for qtype in ("qint4", "qint8")]
    old, new = (loaded(checkpoint, lambda: layers()[:3]) for checkpoint in checkpoints)
    qrepack.save(old, tmp_path / "old", max_shard_size=shard_sizes[0])
    countdown, outcomes = [-1], set()
    monkeypatch.setattr(os, "fsync", lambda _: None)

    def after_a_save(function):
        def call(*args, **kwargs):
            countdown[0] -= 1
            if countdown[0] == -1:
                qrepack.save(new, folder, max_shard_size=shard_sizes[1])
            return function(*args, **kwargs)

        return call

    monkeypatch.setattr(os, "scandir", after_a_save(os.scandir))
    monkeypatch.setattr(type(tmp_path), "open", after_a_save(type(tmp_path).open))
    for step in range(99):
        folder, model = shutil.copytree(tmp_path / "old", tmp_path / str(step)), on_meta(lambda: layers()[:3])
        countdown[0] = step
        try:
            qrepack.load(model, folder)
        except qrepack.CheckpointError as error:
            outcomes.add("changed" if "changed while it was read: a save" in str(error) else str(error))
        else:
            outcomes.add(is_new := countdown[0] < 0)
            assert_holds(model, checkpoints[is_new])
        if countdown[0] >= 0:
            break
    assert outcomes == {True, "changed", False}


def test_other_files_of_the_folder_may_change(tmp_path, checkpoint, skeleton):
    write_shards(tmp_path, checkpoint)
    skeleton[1]._register_load_state_dict_pre_hook(lambda *_: (tmp_path / "other.safetensors").write_text("half"))
    qrepack.load(skeleton, tmp_path)
    assert_holds(skeleton, checkpoint)


@pytest.mark.skipif(sys.platform != "linux", reason="it needs a sparse file, and memory that is not set aside")
@pytest.mark.parametrize("options", [{}, {"mmap": True}, {"device_map": "disk"}], ids=str)
def test_a_file_larger_than_ram(tmp_path, checkpoint, skeleton, options):
    path = write_folder(tmp_path, checkpoint) / FILES[0]
    content, extra = path.read_bytes(), 4 * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    start = 8 + int.from_bytes(content[:8], "little")
    header, end = json.loads(content[8:start]), len(content) - start
    header["spare"] = {"dtype": "U8", "shape": [extra], "data_offsets": [end, end + extra]}
    text = json.dumps(header).encode().ljust(8192 - 8)
    path.write_bytes(len(text).to_bytes(8, "little") + text + content[start:])
    os.truncate(path, 8192 + end + extra)
    with pytest.warns(qrepack.QRepackWarning, match="skipped: spare"):
        qrepack.load(skeleton, path, **options)
    inputs = torch.randn(2, 256, dtype=torch.bfloat16)
    assert torch.equal(skeleton(inputs), loaded(checkpoint)(inputs))
    path.unlink()


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize(("options", "expected"), [({}, []), ({"device_map": "disk"}, ["r--s"])], ids=str)
def test_what_a_loaded_model_maps(tmp_path, checkpoint, options, expected):
    def mappings():
        gc.collect()
        with open("/proc/self/maps") as lines:
            return [line.split()[1] for line in lines if str(tmp_path) in line]

    qrepack.load(model := on_meta(mlp), write_folder(tmp_path, checkpoint), **options)
    assert mappings() == expected
    del model
    assert mappings() == []


@pytest.mark.parametrize("is_too_large_to_map", [False, True])
def test_views_in_a_pickle(tmp_path, monkeypatch, is_too_large_to_map):
    def refuse(*_):
        raise RuntimeError("unable to mmap: Cannot allocate memory (12)")

    if is_too_large_to_map:
        monkeypatch.setattr(torch.UntypedStorage, "from_file", refuse)
    base = torch.randn(64, 96)
    state = {"all": base, "turned": base.T, "rows": base[3:40], "steps": base[::2, 1::3], "none": base[:0]}
    state |= {"spread": base[0].expand(64, -1), "own": nn.Parameter(base + 1), "nothing": torch.empty(0)}
    torch.save({"optimizer": [base - 1], "model": state}, tmp_path / "a.pt")
    tensors = StoredTensors(Source(tmp_path / "a.pt").locate())
    if not is_too_large_to_map or torch.__version__ >= "2.13":
        assert tensors.files["a.pt"].extents.keys() == state.keys()
    for use in ("keep", "convert", "leave"):
        places = {key: tensors.place_of(key) for key in state}
        with tensors.reading({place: use for place in places.values() if place}):
            found = {key: tensors.take(place, use) if place else tensors[key] for key, place in places.items()}
            assert all(torch.equal(found[key], value) for key, value in state.items())


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_pickle_that_was_zipped_again(tmp_path, checkpoint, skeleton, compression):
    path = write_folder(tmp_path, checkpoint, "model.pt") / "model.pt"
    with zipfile.ZipFile(path) as archive:
        records = {name: archive.read(name) for name in sorted(archive.namelist())}
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, content in records.items():
            archive.writestr(name, content)
    qrepack.load(skeleton, path)
    assert_holds(skeleton, checkpoint)


def test_safetensors_reader_is_not_needed(tmp_path, monkeypatch, checkpoint):
    """Importing mmgp replaces it."""
    write_folder(tmp_path, checkpoint)
    for module, name in [
        (safetensors, "safe_open"),
        (safetensors.torch, "safe_open"),
        (safetensors.torch, "load_file"),
    ]:
        monkeypatch.setattr(module, name, None)
    qrepack.load(model := on_meta(mlp), tmp_path, device_map="disk", offload_folder=tmp_path / "spill")
    inputs = torch.randn(2, 256, dtype=torch.bfloat16)
    assert torch.equal(model(inputs), loaded(checkpoint)(inputs))


def test_a_header_as_other_writers_leave_it(tmp_path):
    """Its tensors are not aligned, and its notes not all text."""
    values = torch.randn(3)
    header = {"__metadata__": {"config": {"a": 1}}, "x": {"dtype": "F32", "shape": [3], "data_offsets": [0, 12]}}
    text = write_json(tmp_path / "a.safetensors", header).read_bytes().ljust(201)
    (tmp_path / "a.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + values.numpy().tobytes())
    found = Place.of(open_weight_file(tmp_path / "a.safetensors"), "x").read()
    assert torch.equal(found, values)
    assert found.data_ptr() % 4 == 0


@pytest.mark.parametrize(
    ("name", "owner", "function", "error"),
    [
        ("model.safetensors", file_access.mmap, "mmap", OSError(errno.ENOMEM, "Cannot allocate memory")),
        ("model.pt", torch, "load", RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to")),
        ("model.pt", torch, "load", MemoryError()),
    ],
)
def test_no_memory_is_no_damage(tmp_path, monkeypatch, checkpoint, skeleton, name, owner, function, error):
    def refuse(*_, **__):
        raise error

    write_folder(tmp_path, checkpoint, name)
    monkeypatch.setattr(owner, function, refuse)
    with pytest.raises(qrepack.CheckpointError, match=r"out of memory.*not at fault"):
        qrepack.load(skeleton, tmp_path, mmap=True)
