"""Running out of device memory or pinned memory, of which the stand-in leaves as little as a test asks."""

import re

import pytest
import torch
from torch import nn

import qrepack
from qrepack._bench.presets import random_layer
from qrepack._bench.stand_in import Layer
from qrepack._weight.capabilities import describe
from tests.support.checkpoints import assert_holds
from tests.support.models import Checkpoint, loaded, output_of
from tests.support.weights import assert_same_bits

# torch takes device memory for small tensors in steps of 2 MiB. The model has about 9 MiB.
DEPTH, WIDTH, LITTLE = 16, 1024, 6 << 20


def build():
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH, dtype=torch.bfloat16) for _ in range(DEPTH)))


@pytest.fixture
def checkpoint(gpu):
    describe(gpu)
    names, layer = list(map(str, range(DEPTH))), Layer((WIDTH, WIDTH), True, "qint4")
    state = {key: tensor for name in names for key, tensor in random_layer(name, layer).items()}
    return Checkpoint(state, {name: {"weights": "qint4", "activations": "none"} for name in names})


def test_a_load_that_does_not_fit_leaves_the_model_as_it_was(gpu, stand_in, checkpoint):
    with torch.device("meta"):
        model = build()
    before = stand_in.memory_in_use()
    with stand_in.only_free(gpu.index, LITTLE), pytest.raises(torch.OutOfMemoryError):
        qrepack.requantize(model, *checkpoint, gpu)
    assert all(type(layer) is nn.Linear and layer.weight.is_meta for layer in model)
    assert stand_in.memory_in_use() == before
    qrepack.requantize(model, *checkpoint, gpu)
    assert_holds(model, checkpoint)


@pytest.mark.parametrize("move", [nn.Module.to, qrepack.to_device], ids=["to", "to_device"])
def test_a_move_that_does_not_fit_loses_nothing(gpu, stand_in, checkpoint, move):
    model = loaded(checkpoint, build)
    with stand_in.only_free(gpu.index, LITTLE), pytest.raises(torch.OutOfMemoryError):
        move(model, gpu)
    assert_holds(move(model, "cpu"), checkpoint)


def test_floats_that_do_not_fit_are_quantized_on_the_cpu(gpu, stand_in):
    describe(gpu)
    model = nn.Sequential(nn.Linear(2048, 960))  # Its floats take 7.5 MiB, and its codes under 1 MiB.
    values = model[0].weight.detach().clone()
    with stand_in.only_free(gpu.index, LITTLE):
        weight = qrepack.quantize(model, "qint4", device=gpu)[0].weight
    assert weight.device == gpu
    assert (weight.dequantize().cpu() - values).norm() < 0.1 * values.norm()


def test_a_model_that_does_not_fit_is_offloaded(gpu, stand_in, checkpoint):
    model = loaded(checkpoint, build).requires_grad_(False)
    with stand_in.only_free(gpu.index, LITTLE), qrepack.offload(model, gpu, max_memory=2 << 20):
        output = output_of(model).cpu()
    assert_same_bits(output, output_of(loaded(checkpoint, build, gpu)))


def test_offloading_that_does_not_fit_leaves_the_model_whole(gpu, stand_in, checkpoint):
    model = loaded(checkpoint, build).requires_grad_(False)
    with stand_in.only_free(gpu.index, LITTLE), pytest.raises(torch.OutOfMemoryError):
        qrepack.offload(model, gpu, max_memory=64 << 20)
    assert all(parameter.is_cpu for parameter in model.parameters())
    assert_holds(model, checkpoint)


@pytest.mark.parametrize("max_pinned", [0, "1GB"])
def test_an_upload_that_does_not_fit_names_a_size_that_does(gpu, stand_in, checkpoint, max_pinned):
    expected = output_of(loaded(checkpoint, build, gpu)).cpu()
    model = loaded(checkpoint, build).requires_grad_(False)
    handle = qrepack.offload(model, gpu, max_memory=64 << 20, max_pinned=max_pinned)
    handle.sleep()
    with stand_in.only_free(gpu.index, LITTLE):
        with pytest.raises(torch.OutOfMemoryError) as caught:
            output_of(model)
        (size,) = re.findall(r"handle\.resize\((\w+)\)", str(caught.value))
        del caught
        handle.resize(int(size))
        assert_same_bits(output_of(model).cpu(), expected)


@pytest.mark.parametrize("count", [1, 2])
def test_our_own_budget_is_lowered_until_the_uploads_fit(gpu, stand_in, checkpoint, monkeypatch, count):
    expected = output_of(loaded(checkpoint, build, gpu)).cpu()
    models = [loaded(checkpoint, build).requires_grad_(False) for _ in range(count)]
    monkeypatch.setattr("qrepack._offload.residency.free_memory", lambda *_: 12 << 20)  # Someone takes half of it.
    with stand_in.only_free(gpu.index, LITTLE), qrepack.offload(models, gpu) as handle:
        for _ in range(2):
            assert_same_bits(output_of(models[-1]).cpu(), expected)
            assert 1 << 20 < handle.bytes_held["device"] < LITTLE
            handle.sleep()


def test_sleep_gives_the_memory_back_to_the_driver(gpu, stand_in, checkpoint):
    model = loaded(checkpoint, build).requires_grad_(False)
    with stand_in.only_free(gpu.index, 64 << 20):
        before = torch.cuda.memory_reserved(), torch.cuda.mem_get_info()[0]
        handle = qrepack.offload(model, gpu, max_memory=LITTLE)
        output_of(model)
        assert torch.cuda.mem_get_info()[0] < before[1] - (4 << 20)
        handle.sleep()
        assert (torch.cuda.memory_reserved(), torch.cuda.mem_get_info()[0]) == before


def test_loading_and_offloading_go_on_without_pinned_memory(gpu, stand_in, checkpoint):
    model = loaded(checkpoint, build).requires_grad_(False)
    with stand_in.only_free(stand_in.PINNED, 0):
        resident = loaded(checkpoint, build, gpu)
        with pytest.warns(qrepack.QRepackWarning, match="pinned"):
            qrepack.offload(model, gpu, max_memory=2 << 20)
        assert_same_bits(output_of(model[:4]), output_of(resident[:4]))
    assert_holds(resident, checkpoint)


def test_the_first_use_check_is_repeated_if_it_ran_out_of_memory(second_gpu, stand_in, monkeypatch):
    monkeypatch.setattr("qrepack._weight.capabilities._described", {})
    with stand_in.only_free(second_gpu.index, 0), pytest.raises(torch.OutOfMemoryError):
        describe(second_gpu)
    assert describe(second_gpu).has_qrepack_kernels
