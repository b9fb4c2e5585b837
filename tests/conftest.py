import gc
import os
import sys
from contextlib import nullcontext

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


def pytest_collection_finish():
    """The libraries' objects live for good, and every full collection would walk them again."""
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_fixture_setup(fixturedef):
    """A shared fixture is built before `_isolated`, and would draw its values wherever the last test stopped."""
    if fixturedef.scope != "function":
        torch.manual_seed(0)
    return (yield)


@pytest.fixture(autouse=True)
def _isolated(request):
    torch.manual_seed(0)
    # `isa` outlives its tests, so it is forced here, where it cannot reach the module's other tests.
    forced = native.forced_isa(request.getfixturevalue("isa")) if "isa" in request.fixturenames else nullcontext()
    with qrepack.use_matmul("fastest"), forced:
        yield
    qrepack.unpatch()
    # Dynamo stops compiling a function after a few graphs, and would count those of earlier tests.
    counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", None)
    if counters:
        torch.compiler.reset()
        counters.clear()


@pytest.fixture(scope="module", params=native.lib.supported_isas())
def isa(request):
    return request.param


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


@pytest.fixture
def quantos_layouts(quantos_matmul):
    """For the tests that need the CPU to choose a layout other than plain, which it does only for quanto's matmul."""
