import pytest
import torch

from qrepack._matmul.layout_choice import choose_packing
from qrepack._matmul.table import why_not_run
from qrepack._runtime import native
from qrepack._weight import capabilities
from qrepack._weight.first_use import DeviceTraits
from qrepack._weight.packings import MARLIN, MARLIN8, TINYGEMM_CPU, TINYGEMM_CUDA
from qrepack._weight.scheme import Scheme, WeightTraits


def like(weight, shape=None, dtype=None, **scheme):
    return WeightTraits(weight.scheme._replace(**scheme), shape or weight.shape, dtype or weight.dtype)


CPU = DeviceTraits("cpu", TINYGEMM_CPU["avx2"])
AMPERE = capabilities.expected_of_nvidia((8, 6), "12.8", "linux")
WINDOWS = capabilities.expected_of_nvidia((8, 9), "12.8", "win32")
NO_COMPILER = AMPERE._replace(why_no_toolchain="there is no nvcc")
BF16 = WeightTraits(Scheme("qint4", 128), (3072, 3072), torch.bfloat16)
FP16 = like(BF16, dtype=torch.float16)
FP8 = WeightTraits(Scheme("qfloat8_e4m3fn"), (3072, 3072), torch.bfloat16)


@pytest.mark.parametrize(
    ("weight", "device", "layout"),
    [
        (BF16, CPU, "tinygemm_cpu"),
        (like(BF16, shape=(1000, 3072)), CPU, "plain"),
        (like(BF16, shape=(1000, 3072)), AMPERE, "tinygemm_cuda"),
        (like(BF16, shape=(1004, 3072)), AMPERE, "plain"),
        (like(BF16, shape=(64, 128), group_size=None), AMPERE, "plain"),
        (like(BF16, shape=(64, 64, 4, 4)), AMPERE, "plain"),
        (like(BF16, group_size=64), AMPERE, "plain"),
        (like(BF16, has_zero_points=True), AMPERE, "plain"),
        (like(BF16, qtype="qint2"), AMPERE, "plain"),
        (like(BF16, dtype=torch.float32), CPU, "plain"),
        (BF16, WINDOWS, "tinygemm_cuda"),
        (BF16, AMPERE._replace(has_qrepack_kernels=False), "tinygemm_cuda"),
        (BF16, capabilities.expected_of_nvidia((8, 0), "11.8", "linux"), "plain"),
        (like(BF16, shape=(2**16, 2**15 - 128)), CPU, "tinygemm_cpu"),
        (like(BF16, shape=(2**16, 2**15 + 128)), CPU, "plain"),
        (like(BF16, shape=(2**16, 2**15 + 128)), AMPERE, "plain"),
        (BF16, NO_COMPILER, "tinygemm_cuda"),
        (FP16, NO_COMPILER, "plain"),
        (FP8, NO_COMPILER, "plain"),
        (FP16, CPU, "plain"),
        (FP16, AMPERE, "awq"),
        (like(FP16, has_zero_points=True), AMPERE, "awq"),
        (like(FP16, shape=(192, 1024)), AMPERE, "plain"),
        (like(FP16, shape=(128, 896)), AMPERE, "plain"),
        (FP16, WINDOWS, "plain"),
        (FP8, AMPERE, "marlin8"),
        (like(FP8, shape=(64, 128)), AMPERE, "marlin8"),
        (like(FP8, shape=(128, 64)), AMPERE, "marlin8"),
        (like(FP8, shape=(64, 64)), AMPERE, "plain"),
        (like(FP8, activation_qtype="qint8"), AMPERE, "plain"),
        (like(FP8, dtype=torch.float32), AMPERE, "plain"),
        (like(FP8, qtype="qfloat8_e5m2"), AMPERE, "plain"),
        (like(FP8, qtype="qint8"), AMPERE, "plain"),
        (FP8, CPU, "plain"),
    ],
)
@pytest.mark.usefixtures("quantos_layouts")
def test_the_choice(weight, device, layout):
    assert choose_packing(weight, device).layout == layout


def test_the_fastest_matmul_changes_only_the_cpus_choice():
    assert [choose_packing(BF16, device).layout for device in (CPU, AMPERE)] == ["plain", "tinygemm_cuda"]


@pytest.mark.parametrize("weight", [BF16, FP16, FP8])
def test_other_accelerators_get_plain(weight, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(capabilities, "_described", {})
    others = [capabilities.describe(torch.device(kind, 0)) for kind in ("cuda", "mps", "xpu")]
    assert others[0].kind == "rocm"
    for device in [*others, capabilities.expected_of_nvidia((7, 5), "12.8", "linux")]:
        assert choose_packing(weight, device).layout == "plain"


@pytest.mark.parametrize(
    ("format", "weight", "reason"),
    [
        (MARLIN, BF16, "torch.float16"),
        (MARLIN, like(FP16, shape=(128, 256)), "multiple of 256 output features"),
        (MARLIN, like(FP16, group_size=64), "groups of 128"),
        (MARLIN, like(FP16, shape=(256, 128)), "ignores the shifts"),
        (MARLIN8["qint8"], like(FP8, qtype="qint8"), "only qfloat8_e4m3fn"),
        (TINYGEMM_CUDA[8], FP16, "torch.bfloat16"),
        (TINYGEMM_CPU["avx2"], BF16, "on a CPU"),
        (TINYGEMM_CUDA[2], like(BF16, shape=(2**16, 2**16)), "under 2^31 codes"),
    ],
)
def test_what_quanto_cannot_run(format, weight, reason):
    assert reason in why_not_run(format, weight, AMPERE)


def test_the_gpus_check_waits_until_a_capture_is_over(monkeypatch):
    checked, capturing = [], [True]
    monkeypatch.setattr(capabilities, "_described", {})
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: capturing[0])
    monkeypatch.setattr(capabilities, "check_cuda", lambda device, traits: checked.append(device) or traits)
    gpu = torch.device("cuda", 0)
    assert not capabilities.describe(gpu).has_qrepack_kernels
    capturing[0] = False
    with torch._subclasses.FakeTensorMode():
        assert not capabilities.describe(gpu).has_qrepack_kernels
    assert checked == []
    assert capabilities.describe(gpu).has_qrepack_kernels
    assert capabilities.describe(gpu).has_qrepack_kernels
    assert checked == [gpu]


@pytest.mark.skipif(torch.cuda.is_available(), reason="this is about machines without a GPU")
def test_without_a_driver_the_kernels_give_a_reason():
    assert ("did not load" if native.lib.has_cuda else "without nvcc") in native.lib.why_cuda_unavailable(0)
