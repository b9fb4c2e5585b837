"""These tests need an NVIDIA GPU, and skip without one. QREPACK_TEST_GPU changes that:

- `required`: they fail without one.
- `simulated`: those that can, run on tests/support/simulated_gpu.py. That checks the Python, and is not a GPU run.
"""

import os

import pytest
import torch

from tests.support import simulated_gpu

MODE = os.environ.get("QREPACK_TEST_GPU")
# Before the first backward pass, which counts the devices.
SIMULATED = simulated_gpu.install() if MODE == "simulated" else None


@pytest.fixture
def real_gpu():
    if SIMULATED or not torch.cuda.is_available():
        (pytest.fail if MODE == "required" else pytest.skip)("there is no CUDA device")
    return torch.device("cuda", torch.cuda.current_device())


@pytest.fixture
def gpu(request):
    return SIMULATED or request.getfixturevalue("real_gpu")


@pytest.fixture
def simulated():
    return SIMULATED or pytest.skip("this test looks inside the simulated GPU")
