"""Whatever is fixed when a process starts: torch's CPU dispatch and what gets imported."""

import platform

import pytest
import torch

from .support.processes import assert_succeeds, run_python


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="these are x86 dispatches")
@pytest.mark.parametrize("capability", ["avx2", "default"])
def test_against_torch_under_another_dispatch(capability):
    if capability == "avx2" and torch.backends.cpu.get_cpu_capability() == "DEFAULT":
        pytest.skip("this CPU has no AVX2")
    assert_succeeds("-m", "pytest", "-q", "tests/weight/test_against_torch.py", ATEN_CPU_CAPABILITY=capability)


def test_the_gpu_tests_fail_when_a_gpu_is_required_and_absent():
    result = run_python("-m", "pytest", "-qx", "tests/gpu", QREPACK_TEST_GPU="required", CUDA_VISIBLE_DEVICES="")
    assert result.returncode == 1
    assert "no CUDA device" in result.stdout


def test_the_environment_can_force_the_portable_kernels():
    code = "from qrepack._runtime import native; print(native.current_isa())"
    assert assert_succeeds("-c", code, QREPACK_CPU_ISA="portable").strip() == "portable"
    assert "QREPACK_CPU_ISA is 'mmx'" in run_python("-c", code, QREPACK_CPU_ISA="mmx").stderr


def test_importing_changes_nothing_in_quanto():
    code = """
from tests.support.quanto_state import quanto_state
before = quanto_state()
from qrepack import *
assert quanto_state() == before
"""
    assert_succeeds("-c", code)


def test_a_missing_native_module_is_explained():
    code = "import sys; sys.modules['qrepack._native'] = None; import qrepack._runtime.native"
    assert "pip install ." in run_python("-c", code).stderr
