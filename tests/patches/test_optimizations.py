import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
from optimum import quanto

import qrepack
from qrepack import disable_optimizations
from tests.support.models import checkpoint_of, layout_of, loaded, mlp
from tests.support.quanto_state import quanto_state
from tests.support.weights import assert_same_state

pytestmark = pytest.mark.usefixtures("quantos_layouts")
PACKED = "tinygemm_cpu"


@pytest.fixture(autouse=True, params=["unpatched", "patched"])
def _with_and_without_patch(request):
    if request.param == "patched":
        qrepack.patch()


def frozen_layout():
    model = mlp()
    quanto.quantize(model, weights=quanto.qint4)
    quanto.freeze(model)
    return layout_of(model[0].weight)


def test_it_nests_and_restores_quanto():
    before, block = quanto_state(), disable_optimizations()
    with block:
        with block:
            assert frozen_layout() == "plain"
        assert frozen_layout() == "plain"
    assert frozen_layout() == PACKED
    assert quanto_state() == before


def test_it_ends_with_an_exception():
    with pytest.raises(KeyError), disable_optimizations():
        raise KeyError
    assert frozen_layout() == PACKED


@pytest.mark.parametrize("requantize", [quanto.requantize, qrepack.requantize])
def test_loads_stay_plain_and_own_their_codes(requantize):
    checkpoint = checkpoint_of(mlp())
    with disable_optimizations():
        model = loaded(checkpoint, requantize=requantize)
        assert layout_of(model[0].weight.to("cpu", copy=True)) == "plain"
    assert model[0].weight._data._data.data_ptr() != checkpoint.state["0.weight._data._data"].data_ptr()
    assert_same_state(model.state_dict(), checkpoint.state)


def test_other_threads_are_not_affected():
    with disable_optimizations(), ThreadPoolExecutor(1) as pool:
        assert pool.submit(frozen_layout).result() == PACKED


def test_tasks_do_not_affect_each_other():
    @disable_optimizations()
    async def plain_task(barrier):
        await barrier.wait()
        return frozen_layout()

    async def other_task(barrier):
        layout = frozen_layout()
        barrier.set()
        return layout

    async def both():
        barrier = asyncio.Event()
        return await asyncio.gather(plain_task(barrier), other_task(barrier))

    assert asyncio.run(both()) == ["plain", PACKED]


def test_as_a_decorator():
    @disable_optimizations()
    def generator():
        yield frozen_layout()
        yield frozen_layout()

    assert disable_optimizations()(frozen_layout)() == "plain"
    assert [(inside, frozen_layout()) for inside in generator()] == [("plain", PACKED)] * 2


def test_patching_inside_a_block_in_any_order():
    qrepack.unpatch()
    before = quanto_state()
    with disable_optimizations():
        qrepack.patch()
        assert frozen_layout() == "plain"
        qrepack.unpatch()
        assert frozen_layout() == "plain"
        qrepack.patch()
    assert frozen_layout() == PACKED
    qrepack.unpatch()
    assert quanto_state() == before
