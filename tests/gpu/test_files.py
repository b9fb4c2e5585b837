"""From files to a GPU. The reader reuses its memory, so an upload that it does not wait for would get other bytes."""

import pytest
import torch
from torch import nn

import qrepack
from tests.support.checkpoints import assert_holds, write_shards, write_weights
from tests.support.models import checkpoint_of, on_meta, quantized_by_quanto
from tests.support.weights import assert_same_state


def stack(dtype=torch.bfloat16):
    return nn.Sequential(*(nn.Linear(256, 256, dtype=dtype) for _ in range(6)))


@pytest.fixture(params=["pinned", "pageable"])
def _staging(request, monkeypatch):
    """Slots so small that a load goes round them several times, or none at all."""
    monkeypatch.setattr("qrepack._runtime.transfer.StagedUpload.SLOT_BYTES", 32 << 10)
    if request.param == "pageable":
        monkeypatch.setattr("qrepack._runtime.transfer._pinned_slots", list)


@pytest.mark.usefixtures("_staging")
@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize(("qtype", "dtype"), [("qint4", torch.float16), ("qint8", torch.bfloat16)], ids=str)
def test_loading_and_saving_lose_nothing(gpu, tmp_path, qtype, dtype, mmap):
    checkpoint, model = checkpoint_of(stack(dtype), qtype), on_meta(stack, dtype)
    qrepack.load(model, write_shards(tmp_path, checkpoint), device=gpu, mmap=mmap)
    assert {parameter.device for parameter in model.parameters()} == {gpu}
    qrepack.save(model, tmp_path / "saved")
    qrepack.load(again := on_meta(stack, dtype), tmp_path / "saved")
    assert_holds(again, checkpoint)


@pytest.mark.usefixtures("_staging")
@pytest.mark.parametrize("qtype", ["qint2", "qint4", "qint8", "qfloat8"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_quantizing_gives_the_bits_that_quanto_gives_there(gpu, tmp_path, qtype, dtype):
    floats, loaded = stack(torch.float32), on_meta(stack, dtype)
    path = write_weights(tmp_path / "model.safetensors", floats.state_dict())
    expected = stack(dtype).to(gpu)
    expected.load_state_dict(floats.state_dict())
    expected = quantized_by_quanto(expected, qtype).state_dict()

    qrepack.load(loaded, path, weights=qtype, dtype=dtype, device=gpu)
    qrepack.quantize(floats.to(dtype), qtype, device=gpu)
    for model in (loaded, floats):
        assert {parameter.device for parameter in model.parameters()} == {gpu}
        assert_same_state(model.state_dict(), expected)
