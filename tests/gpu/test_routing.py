"""Where bytes travel and where they are repacked, and the first-use check's fallbacks. Only the simulation can tell."""

import pytest
import torch

from qrepack import QRepackWarning
from qrepack._core import devices, first_use, native, ops
from tests.support import host_device
from tests.support.simulated_gpu import TRAITS
from tests.support.weights import assert_packs_sample, sample


@pytest.mark.parametrize("has_kernels", [True, False])
def test_bytes_cross_once_and_the_gpu_repacks_if_it_can(simulated, monkeypatch, has_kernels):
    monkeypatch.setitem(devices._described, simulated, TRAITS._replace(has_qrepack_kernels=has_kernels))
    source = sample()
    weight = source.weight.to("cpu")
    for device, layout in [(simulated, "tinygemm_cuda"), ("cpu", "tinygemm_cpu")]:
        host_device.traffic.clear()
        host_device.kernel_calls.clear()
        weight = weight.to(device)
        crossed = sum(size for (start, end), size in host_device.traffic.items() if start != end)
        assert weight.layout == layout
        assert crossed == weight.nbytes <= 1.03 * source.weight.nbytes
        assert host_device.kernel_calls["qrepack::repack"] == has_kernels
        assert_packs_sample(weight, source)


def test_a_download_that_cpu_kernels_will_read_blocks(simulated):
    """The simulated device cannot download without blocking, and raises if asked to."""
    source = sample()
    assert_packs_sample(source.weight.to(simulated).to("cpu", non_blocking=True), source)


@pytest.fixture
def check(simulated, monkeypatch):
    monkeypatch.setattr(native, "why_cuda_unavailable", lambda device: "")
    return lambda: first_use.check_cuda(simulated, TRAITS)


def test_a_sound_device_passes(check):
    state = torch.get_rng_state()
    assert check() == TRAITS
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("name", ["repack", "convert_scales", "dequantize"])
@pytest.mark.parametrize("format", ["marlin/qint4", "marlin8/qint8"])
def test_a_wrong_kernel_hands_over_to_the_cpu(check, monkeypatch, name, format):
    original = getattr(ops, name)

    def faulty(first, *arguments):
        is_hit = not first.is_cpu and any(argument == format for argument in arguments if isinstance(argument, str))
        return original(first.cpu().flip(0).to(first.device) if is_hit else first, *arguments)

    monkeypatch.setattr(ops, name, faulty)
    with pytest.warns(QRepackWarning, match="wrong results"):
        assert check() == TRAITS._replace(has_qrepack_kernels=False)


def test_a_runtime_that_does_not_start_hands_over_to_the_cpu(check, monkeypatch):
    monkeypatch.setattr(native, "why_cuda_unavailable", lambda device: "the driver is too old")
    monkeypatch.setattr(native.lib, "has_cuda", True)
    with pytest.warns(QRepackWarning, match="driver is too old"):
        assert check() == TRAITS._replace(has_qrepack_kernels=False)


def test_an_unknown_torch_layout_keeps_weights_plain(check, monkeypatch):
    original = torch._convert_weight_to_int4pack
    monkeypatch.setattr(torch, "_convert_weight_to_int4pack", lambda *arguments: original(*arguments).flip(0))
    with pytest.warns(QRepackWarning, match="plain layout"):
        assert check() == TRAITS._replace(tinygemm=None)
