"""These tests need a CUDA device: an NVIDIA GPU, or the stand-in of `make gpu-rehearsal`.

Without one they skip, or fail if QREPACK_TEST_GPU is `required`.
"""

import os

import pytest
import torch
from optimum.quanto.library.extensions import get_extension

from qrepack._runtime.toolchain import why_no_toolchain
from tests import stand_in as rehearsal

if rehearsal.IS_ACTIVE:
    from tests.stand_in import controls


@pytest.fixture
def gpu():
    if not torch.cuda.is_available():
        (pytest.fail if os.environ.get("QREPACK_TEST_GPU") == "required" else pytest.skip)("there is no CUDA device")
    yield torch.device("cuda", torch.cuda.current_device())
    for index in range(torch.cuda.device_count()):  # What a test leaves in a stream must not be blamed on the next.
        torch.cuda.synchronize(index)
    if rehearsal.IS_ACTIVE:
        assert not set(controls.take_faults())


@pytest.fixture
def second_gpu(gpu):
    return torch.device("cuda", 1) if torch.cuda.device_count() > 1 else pytest.skip("there is only one GPU")


@pytest.fixture
def real_gpu(gpu):
    return pytest.skip("it needs real hardware") if rehearsal.IS_ACTIVE else gpu


@pytest.fixture
def stand_in(gpu):
    """The module tests/stand_in/controls.py."""
    return controls if rehearsal.IS_ACTIVE else pytest.skip("it looks inside the stand-in")


@pytest.fixture
def quanto_kernels(gpu):
    """quanto's CUDA extension, which it compiles on first use."""
    if missing := why_no_toolchain():
        pytest.skip(missing)
    return get_extension("quanto_cuda").lib


@pytest.fixture(autouse=True)
def _skip_what_needs_a_missing_compiler(request):
    """A case that is named after a layout of quanto's extension expects a device to choose it, and to run it."""
    case = request.node.callspec.id.split("-") if hasattr(request.node, "callspec") else ()
    if request.module.__name__.endswith(("models", "behaviour")) and {"awq", "marlin", "marlin8"} & set(case):
        request.getfixturevalue("quanto_kernels")
