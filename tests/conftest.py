import os

import ninja
import pytest
import torch
from hypothesis import settings

import qrepack
from qrepack._runtime import native
from tests.support.models import checkpoint_of, mlp, on_meta

pytest.register_assert_rewrite("tests.support")

# quanto, the oracle of these tests, compiles its unpacking code with ninja.
os.environ["PATH"] = os.pathsep.join([ninja.BIN_DIR, os.environ["PATH"]])

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _isolated():
    torch.manual_seed(0)
    with qrepack.use_matmul("fastest"):
        yield
    qrepack.unpatch()


@pytest.fixture(scope="module", params=native.lib.supported_isas())
def isa(request):
    with native.forced_isa(request.param):
        yield request.param


@pytest.fixture
def checkpoint():
    return checkpoint_of(mlp())


@pytest.fixture
def skeleton():
    return on_meta(mlp)


@pytest.fixture
def quantos_matmul(_isolated):
    """For the tests of bit identity with quanto's outputs."""
    qrepack.use_matmul("quanto")
