import pytest
import torch
from diffusers import UNet2DModel
from hypothesis import given
from hypothesis import strategies as st

import qrepack
from qrepack._offload.host_memory import HostMemory, slabs_for
from qrepack._offload.planning import Demand, blocks_of, plan_device, plan_memory
from qrepack._sizes import parse_size
from tests.support.libraries import tiny_flux, tiny_llama
from tests.support.models import checkpoint_of, loaded, mlp, output_of

SIZES = st.lists(st.integers(1, 1000), min_size=1, max_size=30)


@given(sizes=SIZES, spare=st.integers(0, 10_000))
def test_a_plan_fits_and_leaves_no_room_for_another_block(sizes, spare):
    room = max(sizes) + spare
    plan = plan_memory([Demand(size, 1) for size in sizes], room)
    left = room - sum(plan.buffers) - sum(sizes[index] for index in plan.resident)
    assert left >= 0
    assert all(left < size <= min(plan.buffers) for index, size in enumerate(sizes) if index not in plan.resident)
    assert len(plan.buffers) == 2 or room < 2 * max(sizes) or room >= sum(sizes)


@given(
    demands=st.lists(
        st.builds(Demand, st.integers(1, 1000), st.integers(1, 3), st.booleans(), st.booleans()), min_size=1
    ),
    spare=st.integers(0, 5000),
    repack=st.integers(0, 100),
)
def test_a_plan_with_experts_fits_and_has_a_buffer_for_every_block(demands, spare, repack):
    room = max(demand.nbytes for demand in demands) + repack + spare
    plan = plan_device(demands, room, repack)
    streamed = [demand for index, demand in enumerate(demands) if index not in plan.resident]
    resident = sum(demands[index].nbytes for index in plan.resident)
    assert resident + sum(plan.buffers + plan.expert_buffers) + (repack if streamed else 0) <= room
    for demand in streamed:
        assert demand.nbytes <= min((demand.is_expert and plan.expert_buffers) or plan.buffers)


def test_a_plan_keeps_what_has_arrived_unless_that_wastes_room():
    arrived = [Demand(10, 1, has_arrived=index >= 6) for index in range(10)]
    assert plan_memory(arrived, 60).resident == {6, 7, 8, 9}
    demands = [*[Demand(10, 1)] * 8, Demand(1, 1, has_arrived=True), Demand(10, 1)]
    assert sum(demands[index].nbytes for index in plan_memory(demands, 60).resident) == 40


def test_resident_blocks_are_the_busy_ones_and_evenly_spread():
    plan = plan_memory([Demand(10, 1)] * 10 + [Demand(10, 20)] * 20, 120)
    assert len(plan.resident) == 10
    assert all(plan.resident & {start, start + 1, start + 2} for start in range(10, 28))
    assert min(plan.resident) >= 10


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (tiny_flux, {"transformer_blocks.0", "single_transformer_blocks.0", "time_text_embed", "proj_out"}),
        (tiny_llama, {"model.embed_tokens", "model.layers.0", "lm_head"}),
        (
            lambda: UNet2DModel(
                block_out_channels=(32,), down_block_types=["DownBlock2D"], up_block_types=["UpBlock2D"]
            ),
            {"down_blocks.0.resnets.1", "up_blocks.0.resnets.2"},
        ),
    ],
)
def test_blocks_are_whole_layers(build, expected):
    model = build()
    blocks = [set(block) for block in blocks_of(model)]
    assert sum(map(len, blocks)) == len(list(model.modules()))
    assert all(set(model.get_submodule(name).modules()) in blocks for name in expected)


def test_slabs_waste_little_of_a_power_of_two():
    sizes = [180 * 10**6] * 19 + [75 * 10**6] * 38
    slabs = list(slabs_for(sizes))
    assert sorted(index for _, members in slabs for index in members) == list(range(len(sizes)))
    assert sum(1 << (size - 1).bit_length() for size, _ in slabs) < 1.05 * sum(sizes)


def test_memory_that_cannot_be_pinned_is_used_as_it_is(monkeypatch):
    def empty(*args, pin_memory=False, allocate=torch.empty, **kwargs):
        if pin_memory:
            raise RuntimeError("out of pinned memory")
        return allocate(*args, **kwargs)

    monkeypatch.setattr(torch, "empty", empty)
    with pytest.warns(qrepack.QRepackWarning, match="could not be pinned") as caught:
        blocks = dict(HostMemory(pin=True).carve([256, 768, 512]))
    assert (len(caught), [len(blocks[index]) for index in range(3)]) == (1, [256, 768, 512])


@pytest.mark.parametrize(
    ("text", "size"), [("6GB", 6 * 10**9), ("1.5 gib", 3 << 29), ("300M", 3 * 10**8), (6e9, 6 * 10**9)]
)
def test_sizes(text, size):
    assert parse_size(text, "max_memory") == size


@pytest.mark.parametrize("qtype", ["qint2", "qint4", "qint8"])
def test_the_cpu_can_be_the_device(qtype):
    model = loaded(checkpoint_of(mlp(), qtype)).eval()
    expected = output_of(model)
    with qrepack.offload(model, "cpu", max_memory="110kB"):
        assert torch.equal(output_of(model), expected)
    assert torch.equal(output_of(model), expected)


def test_autocast_reaches_an_offloaded_matmul():
    model = loaded(checkpoint_of(mlp(torch.float32), "qint8"))[2:3].requires_grad_(False)
    with torch.autocast("cpu", torch.bfloat16):
        expected = output_of(model)
        with qrepack.offload(model, "cpu"):
            assert output_of(model).dtype == expected.dtype == torch.bfloat16


def test_a_small_block_does_not_keep_out_a_layer():
    plan = plan_memory([Demand(8, 1), *[Demand(1000, 1)] * 10], 7004)
    assert (len(plan.resident - {0}), plan.buffers) == (5, [1000, 1000])
