import json
import sys

import pytest
import torch

from tests.support.processes import assert_succeeds
from tests.support.sharded_training import CHECKS

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="the two processes are forked, and talk over `lo`"),
    pytest.mark.skipif(torch.__version__ < "2.7", reason="this torch's FSDP2 does not run on the CPU"),
]


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fsdp")
    assert_succeeds("-m", "tests.support.sharded_training", str(folder), OMP_NUM_THREADS="1")
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize("check", CHECKS)
def test_on_two_processes(failures, check):
    for of_rank in failures:
        assert of_rank[check] is None, of_rank[check]
