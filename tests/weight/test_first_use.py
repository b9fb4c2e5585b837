import pytest
import torch
from torch._subclasses import FakeTensorMode

from qrepack import LayoutError, QRepackWarning
from qrepack._runtime import devices, native
from qrepack._weight import capabilities, first_use, ops
from tests.support import reference
from tests.support.models import checkpoint_of, layout_of, loaded, mlp
from tests.support.weights import assert_same_state, sample


@pytest.fixture(autouse=True)
def _first_use():
    isa = native.current_isa()
    capabilities._described.clear()
    yield
    capabilities._described.clear()
    native.set_default_isa(isa)


def test_the_check_leaves_the_random_generator_alone():
    state = torch.get_rng_state()
    assert capabilities.describe(devices.CPU).tinygemm
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("context", [FakeTensorMode, lambda: torch.device("meta"), torch.inference_mode])
def test_the_check_uses_real_tensors_wherever_it_runs(context):
    with context():
        assert capabilities.describe(devices.CPU).tinygemm


def test_a_wrong_guess_warns_once_and_takes_the_variant_that_matches(monkeypatch):
    wrong = "avx2" if first_use._expected_variant() == "avx512_msvc" else "avx512_msvc"
    monkeypatch.setattr(first_use, "_expected_variant", lambda: wrong)
    source = sample((128, 256))
    with pytest.warns(QRepackWarning, match="do not match torch") as caught:
        weights = [source.weight.repack("tinygemm_cpu") for _ in range(2)]
    assert len(caught) == 1
    assert torch.equal(weights[1].data, torch._convert_weight_to_int4pack_for_cpu(source.codes.int(), 2))


@pytest.mark.skipif(len(native.lib.supported_isas()) < 2, reason="this CPU has only the portable kernels")
def test_a_faulty_vector_kernel_gives_way_to_the_portable_one(monkeypatch):
    repack = ops.repack
    monkeypatch.setattr(ops, "repack", lambda *arguments: repack(*arguments) + (native.current_isa() != "portable"))
    with pytest.warns(QRepackWarning, match="Using the portable kernels"):
        weight = sample().weight.repack("tinygemm_cpu")
    assert torch.equal(weight.data, reference.pack_tinygemm_cpu(sample().codes, weight.variant))


@pytest.mark.parametrize("operator", ["_convert_weight_to_int4pack_for_cpu", "_weight_int4pack_mm_for_cpu"])
@pytest.mark.usefixtures("quantos_layouts")
def test_an_unknown_torch_layout_keeps_weights_plain(monkeypatch, operator):
    original = getattr(torch, operator)
    monkeypatch.setattr(torch, operator, lambda *arguments: original(*arguments).flip(0))
    with pytest.warns(QRepackWarning, match="stay in the plain layout"):
        assert capabilities.describe(devices.CPU).tinygemm is None
    checkpoint = checkpoint_of(mlp())
    model = loaded(checkpoint)
    assert layout_of(model[0].weight) == "plain"
    assert_same_state(model.state_dict(), checkpoint.state)
    with pytest.raises(LayoutError, match="No variant"):
        sample().weight.repack("tinygemm_cpu")


def test_the_warning_quotes_what_a_check_raised(monkeypatch):
    monkeypatch.setattr(torch, "_weight_int4pack_mm_for_cpu", lambda *_: torch.ones(2).view(3))
    with pytest.warns(QRepackWarning, match="RuntimeError: shape .* is invalid"):
        assert capabilities.describe(devices.CPU).tinygemm is None
