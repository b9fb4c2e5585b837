"""Where bytes travel and where they are repacked, and the first-use check's fallbacks."""

import pytest
import torch

from qrepack import QRepackWarning
from qrepack._runtime import native
from qrepack._weight import capabilities, first_use, ops
from tests.support.weights import assert_packs_sample, sample


@pytest.fixture
def traits(gpu):
    return capabilities.describe(gpu)


@pytest.mark.parametrize("has_kernels", [True, False])
@pytest.mark.usefixtures("quantos_layouts")
def test_bytes_cross_once_and_the_gpu_repacks_if_it_can(gpu, stand_in, traits, monkeypatch, has_kernels):
    monkeypatch.setitem(capabilities._described, gpu, traits._replace(has_qrepack_kernels=has_kernels))
    source = sample()
    weight = source.weight.to("cpu")
    for device, layout in [(gpu, "tinygemm_cuda"), ("cpu", "tinygemm_cpu")]:
        launches = stand_in.count("repack")
        with stand_in.traffic() as moved:
            weight = weight.to(device)
        crossed = sum(size for (start, end), size in moved.items() if start != end)
        assert weight.layout == layout
        assert crossed == weight.nbytes <= 1.03 * source.weight.nbytes
        assert stand_in.count("repack") - launches == has_kernels
        assert_packs_sample(weight, source)


@pytest.mark.parametrize("has_kernels", [True, False])
@pytest.mark.usefixtures("quantos_layouts")
def test_a_download_that_cpu_kernels_will_read_blocks(gpu, traits, monkeypatch, has_kernels):
    monkeypatch.setitem(capabilities._described, gpu, traits._replace(has_qrepack_kernels=has_kernels))
    source = sample()
    downloaded = source.weight.to(gpu).to("cpu", non_blocking=True)
    torch.cuda.synchronize()
    assert_packs_sample(downloaded, source)


@pytest.fixture
def check(gpu, traits):
    return lambda: first_use.check_cuda(gpu, traits)


def test_a_sound_device_passes(check, traits):
    state = torch.get_rng_state()
    assert check() == traits
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("name", ["repack", "convert_scales", "dequantize"])
@pytest.mark.parametrize("format", ["marlin/qint4", "marlin8/qint8"])
def test_a_wrong_kernel_hands_over_to_the_cpu(check, traits, monkeypatch, name, format):
    original = getattr(ops, name)

    def faulty(first, *arguments):
        is_hit = not first.is_cpu and any(argument == format for argument in arguments if isinstance(argument, str))
        return original(first.cpu().flip(0).to(first.device) if is_hit else first, *arguments)

    monkeypatch.setattr(ops, name, faulty)
    with pytest.warns(QRepackWarning, match="wrong results"):
        assert check() == traits._replace(has_qrepack_kernels=False)


def test_a_runtime_that_does_not_start_hands_over_to_the_cpu(check, traits, monkeypatch):
    monkeypatch.setattr(native, "why_cuda_unavailable", lambda device: "the driver is too old")
    monkeypatch.setattr(native.lib, "has_cuda", True)
    with pytest.warns(QRepackWarning, match="driver is too old"):
        assert check() == traits._replace(has_qrepack_kernels=False)


def test_an_unknown_torch_layout_keeps_weights_plain(check, traits, monkeypatch):
    original = torch._convert_weight_to_int4pack
    monkeypatch.setattr(torch, "_convert_weight_to_int4pack", lambda *arguments: original(*arguments).flip(0))
    with pytest.warns(QRepackWarning, match="plain layout"):
        assert check() == traits._replace(tinygemm=None)


def test_the_drivers_refusal_is_given_in_its_own_words(gpu):
    assert "invalid device ordinal" in native.lib.why_cuda_unavailable(99)


@pytest.mark.parametrize(("owner", "name"), [(torch, "_weight_int4pack_mm"), (native, "cuda_launch")])
def test_the_warning_quotes_what_a_check_raised(check, monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, lambda *_: torch.ones(2).view(3))
    with pytest.warns(QRepackWarning, match="RuntimeError: shape .* is invalid"):
        check()
