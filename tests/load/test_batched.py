"""Loads in one native pass. They must give what the general way gives, and notice what it notices."""

import gc
import os
import sys

import pytest
import torch
from torch import nn

import qrepack
from qrepack._files import reading
from qrepack._files.stored_tensors import StoredTensors
from tests.files.test_reading import CHANGES
from tests.support.checkpoints import assert_holds, write_folder, write_shards, write_weights
from tests.support.models import QTYPES, checkpoint_of, loaded, on_meta
from tests.support.weights import assert_same_bits, assert_same_state

SHAPES = [(640, 384), (128, 1152), (96, 256), (130, 192), (7, 256), (1, 256), (2, 33)]


def layers(dtype=torch.bfloat16):
    linears = (nn.Linear(inputs, outputs) for outputs, inputs in SHAPES)
    return nn.Sequential(*linears, nn.Conv2d(32, 8, 3), nn.Conv2d(4, 6, 3), nn.BatchNorm2d(6)).to(dtype)


@pytest.fixture
def batches(monkeypatch):
    """The number of tensors and of weights in each batch. Batches are small here."""
    seen, read_batch = [], reading.lib.read_batch
    monkeypatch.setattr(reading, "_BATCH_BYTES", 100_000)
    monkeypatch.setattr(
        reading.lib, "read_batch", lambda *args: seen.append([*map(len, args[:2])]) or read_batch(*args)
    )
    return seen


@pytest.mark.parametrize("qtype", QTYPES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("is_float", [False, True])
@pytest.mark.usefixtures("quantos_layouts")
def test_a_batch_gives_what_the_general_way_gives(tmp_path, monkeypatch, batches, isa, qtype, dtype, is_float):
    if is_float:
        source, options = write_weights(tmp_path / "a.safetensors", layers(dtype).state_dict()), {"weights": qtype}
    else:
        source, options = write_shards(tmp_path, checkpoint_of(layers(dtype), qtype)), {}
    report = qrepack.load(found := on_meta(layers), source, **options)
    tensors, weights = map(sum, zip(*batches, strict=True))
    assert (len(batches) > 1, tensors > 5, weights > 0) == (
        True,
        True,
        is_float or "tinygemm_cpu" in report.layouts.values(),
    )
    monkeypatch.setattr(StoredTensors, "allows_batches", False)
    general = qrepack.load(expected := on_meta(layers), source, **options)
    assert (report.layouts, report.bytes) == (general.layouts, general.bytes)
    assert_same_state(found.state_dict(), expected.state_dict())
    for name in report.layouts:
        pair = [qrepack.PackedWeight.from_quanto(model.get_submodule(name).weight) for model in (found, expected)]
        assert_same_bits(pair[0].data, pair[1].data)
        assert_same_bits(pair[0].scale, pair[1].scale)


@pytest.mark.parametrize("qtype", ["qint4", "qint8"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_is_refused_by_name(tmp_path, qtype, value):
    (state := layers().state_dict())["1.weight"][100, 7] = value
    with pytest.raises(qrepack.LayoutError, match=r"Cannot quantize 1\. .*NaN or infinite"):
        qrepack.load(model := on_meta(layers), write_weights(tmp_path / "a.safetensors", state), weights=qtype)
    assert (type(model[0]), model[0].weight.is_meta, gc.isenabled()) == (nn.Linear, True, True)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows removes no open file")
@pytest.mark.parametrize("qtype", ["qint4", "qint8"])
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("moment", [0, 1])
def test_a_file_that_changes_between_two_batches(tmp_path, monkeypatch, batches, qtype, change, moment):
    path, other = (write_folder(tmp_path / name, checkpoint_of(layers(), qtype)) / "model.safetensors" for name in "ab")
    model, flush = loaded(before := checkpoint_of(layers()), layers), reading.Batch.flush
    monkeypatch.setattr(
        reading.Batch, "flush", lambda batch: (len(batches) == moment and CHANGES[change](path, other), flush(batch))
    )
    with pytest.raises(qrepack.CheckpointError, match="changed while it was read"):
        qrepack.load(model, path)
    assert_holds(model, before)


@pytest.mark.skipif(sys.platform != "linux", reason="it lists /proc")
def test_many_shards_need_few_open_files(tmp_path, monkeypatch):
    def build():
        return nn.Sequential(*(nn.Linear(32, 32) for _ in range(100)))

    qrepack.save(model := qrepack.quantize(build(), "qint8"), tmp_path, max_shard_size=1500)
    counts, flush = [len(os.listdir("/proc/self/fd"))], reading.Batch.flush
    monkeypatch.setattr(
        reading.Batch, "flush", lambda batch: counts.append(len(os.listdir("/proc/self/fd"))) or flush(batch)
    )
    qrepack.load(found := on_meta(build), tmp_path)
    assert_same_state(found.state_dict(), model.state_dict())
    assert max(counts) - counts[0] < 40 < len(os.listdir(tmp_path))
    assert len(os.listdir("/proc/self/fd")) == counts[0]
