import pytest

from tests.support.models import checkpoint_of, mlp, on_meta


@pytest.fixture
def checkpoint():
    return checkpoint_of(mlp())


@pytest.fixture
def skeleton():
    return on_meta(mlp)
