"""`max_pinned`, with the CPU as the device. tests/gpu/test_host_memory.py has the same on a GPU."""

import pytest

from qrepack._offload import host_memory
from qrepack._offload.host_memory import default_pinned_budget, pinned_size
from qrepack._offload.planning import Demand, plan_pinning
from qrepack._runtime.devices import CPU
from tests.support.loose_blocks import LooseBlocks


class TestOnTheCpu(LooseBlocks):
    @pytest.fixture
    def device(self):
        return CPU


@pytest.mark.parametrize("budget", [0, 10**8, 10**9, 5 * 10**9, 10**11])
def test_pinning_keeps_to_its_budget_with_torchs_rounding(budget):
    demands = [Demand(340 * 10**6, 20)] * 19 + [Demand(141 * 10**6, 20)] * 38 + [Demand(193 * 10**6, 1)] * 24
    chosen = plan_pinning(demands, {0, 30}, budget)
    sizes = [demands[index].nbytes for index in chosen]
    assert sum(sizes) >= 0.8 * min(budget, sum(demand.nbytes for demand in demands)) - demands[0].nbytes
    assert pinned_size(sizes) <= budget
    assert {0, 30}.isdisjoint(chosen)
    assert sum(demands[index].uses == 1 for index in chosen) == (24 if budget == 10**11 else 0)


@pytest.mark.parametrize(("limit", "room"), [("max", 14), (f"{2**63 - 4096}", 14), ("6000", 6)])
def test_the_default_is_a_share_of_the_ram_that_the_process_may_have(tmp_path, monkeypatch, limit, room):
    (tmp_path / "limit").write_text(f"{limit}\n")
    memory = host_memory.psutil.virtual_memory()._replace(available=10_000)
    monkeypatch.setattr(host_memory.psutil, "virtual_memory", lambda: memory)
    monkeypatch.setattr(host_memory, "_CONTAINER_LIMITS", [tmp_path / "absent", tmp_path / "limit"])
    assert default_pinned_budget(4000) in (room * 500, room * 400)
