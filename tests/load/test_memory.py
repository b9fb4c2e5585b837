"""Where the weights of a load lie. They are large here, since small ones are left to torch's allocator."""

import copy
import io
import weakref

import pytest
import torch
from optimum.quanto import quantization_map
from torch import nn

import qrepack
from qrepack._runtime import memory, scratch
from tests.support.checkpoints import assert_holds, write_folder, write_weights
from tests.support.models import QTYPES, Checkpoint, on_meta, output_of, quantized_by_quanto

WAYS = ["load", "requantize", "quantize"]


def layers():
    return nn.Sequential(nn.Linear(1024, 1280), nn.Linear(1280, 1024), nn.Linear(1024, 256)).bfloat16()


def filled(way, qtype, folder):
    """Gives a model whose last layer is float, and the checkpoint that it should equal."""
    floats, model = layers(), on_meta(layers)
    path = write_weights(folder / "floats.safetensors", floats.state_dict())
    quantized_by_quanto(floats, qtype, exclude="2")
    checkpoint = Checkpoint(floats.state_dict(), quantization_map(floats))
    if way == "quantize":
        qrepack.load(model, path, weights=qtype, exclude="2")
    elif way == "load":
        qrepack.load(model, write_folder(folder / "quantized", checkpoint))
    else:
        qrepack.requantize(model, *checkpoint[:2])
    return model, checkpoint


def codes_of(layer):
    return qrepack.PackedWeight.from_quanto(layer.weight).data


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("qtype", QTYPES)
def test_each_weight_is_freed_alone(tmp_path, way, qtype):
    model, checkpoint = filled(way, qtype, tmp_path)
    assert codes_of(model[0]).untyped_storage().resizable()
    assert_holds(model, checkpoint)
    storage, before = weakref.ref(codes_of(model[0]).untyped_storage()), model[1].weight.dequantize()
    assert codes_of(model[0]).untyped_storage().nbytes() == codes_of(model[0]).nbytes
    model[0].weight = None
    assert storage() is None
    assert torch.equal(model[1].weight.dequantize(), before)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("qtype", ["qint4", "qint8"])
def test_such_a_model_is_an_ordinary_one(tmp_path, way, qtype):
    model, checkpoint = filled(way, qtype, tmp_path)
    expected = output_of(model.requires_grad_(False))
    torch.save(model, file := io.BytesIO())
    for twin in (copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert_holds(twin, checkpoint)
    with qrepack.offload(model, "cpu", max_pinned=0):
        assert torch.equal(output_of(model), expected)
    assert model.share_memory()[0].weight.is_shared()
    assert torch.equal(output_of(model), expected)


def test_a_copy_keeps_its_strides():
    for shape in ([512, 256, 1, 1], [64, 256, 3, 3]):
        codes = torch.randint(99, shape, dtype=torch.int8).to(memory_format=torch.channels_last)
        with memory.taken_from(scratch.Scratch()):
            found = memory.copy_to(codes, codes.device)
        assert (found.stride(), torch.equal(found, codes)) == (codes.stride(), True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("qtype", QTYPES)
def test_temporaries_are_reused_and_do_not_outlast_the_load(tmp_path, monkeypatch, qtype, dtype):
    def equal_layers():
        return nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(4)))

    floats = equal_layers().to(dtype)
    path = write_weights(tmp_path / "floats.safetensors", floats.state_dict())
    quantized_by_quanto(floats.bfloat16(), qtype, exclude="3")
    lend, loans = scratch.Scratch.empty, []

    def recorded(self, size, dtype):
        tensor = lend(self, size, dtype)
        loans.append((tensor.data_ptr(), weakref.ref(tensor.untyped_storage())))
        return tensor

    monkeypatch.setattr(scratch.Scratch, "empty", recorded)
    model = on_meta(equal_layers)
    layout = qrepack.load(model, path, weights=qtype, exclude="3", dtype=torch.bfloat16).layouts["0"]
    assert_holds(model, Checkpoint(floats.state_dict(), quantization_map(floats)))
    per_layer = (dtype != torch.bfloat16) * (1 + 3 * (layout != "plain"))  # The cast, and codes, scales and shifts.
    assert len(loans) == 3 * per_layer
    addresses = [address for address, _ in loans]
    assert addresses[per_layer : 2 * per_layer] == addresses[2 * per_layer :]
    assert not any(storage() is not None for _, storage in loans)


def test_scratch_memory_that_is_held_is_not_lent_again():
    lender = scratch.Scratch()
    held = [lender.empty([size, 1000], torch.int16).fill_(size)[1:] for size in (70, 40, 300, 41, 42, 900)]
    assert [tensor.unique().tolist() for tensor in held] == [[70], [40], [300], [41], [42], [900]]
