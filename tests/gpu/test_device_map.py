import pytest
import torch
import transformers
from torch import nn

import qrepack
from qrepack._weight.capabilities import describe
from tests.support.checkpoints import assert_holds, write_folder, write_shards
from tests.support.libraries import tiny_llama
from tests.support.models import checkpoint_of, loaded, on_meta, output_of

FIRST, SECOND = torch.device("cuda", 0), torch.device("cuda", 1)

pytestmark = pytest.mark.usefixtures("second_gpu")


def stack():
    return nn.Sequential(*(nn.Linear(256, 256) for _ in range(8))).bfloat16()


def devices_of(model):
    return [layer.weight.device.index for layer in model]


@pytest.mark.parametrize("write", [write_folder, write_shards])
@pytest.mark.parametrize("qtype", ["qint4", "qint8"])
def test_each_tensor_goes_straight_to_its_device(stand_in, tmp_path, write, qtype):
    checkpoint, model = checkpoint_of(stack(), qtype), on_meta(stack)
    describe(FIRST), describe(SECOND)  # Their first-use checks copy too.
    with stand_in.traffic() as moved:
        qrepack.load(model, write(tmp_path, checkpoint), device_map={str(n): n % 2 for n in range(8)})
    half = sum(tensor.nbytes for tensor in checkpoint.state.values()) // 2
    assert {route: size for route, size in moved.items() if route[0] != route[1]} == {
        ("cpu", "cuda:0"): half,
        ("cpu", "cuda:1"): half,
    }
    assert devices_of(model) == [0, 1] * 4
    assert torch.equal(output_of(model).cpu(), output_of(loaded(checkpoint, stack, FIRST)).cpu())
    assert_holds(model, checkpoint)


@pytest.mark.parametrize("strategy", ["auto", "balanced", "sequential"])
def test_plans_use_the_packed_sizes(tmp_path, strategy):
    checkpoint, model = checkpoint_of(stack()), on_meta(stack)
    budget = 256 * 256 * 2 * 2  # Two float layers.
    qrepack.load(model, write_folder(tmp_path, checkpoint), device_map=strategy, max_memory={0: budget, 1: budget})
    assert set(devices_of(model)) == {0, 1}
    assert torch.equal(output_of(model).cpu(), output_of(loaded(checkpoint, stack, FIRST)).cpu())


def test_a_tied_quantized_weight_is_not_taken_for_the_others(tmp_path):
    def build():
        model = stack()
        model[1].weight = model[0].weight
        return model

    checkpoint, model = checkpoint_of(build()), on_meta(build)
    qrepack.load(model, write_folder(tmp_path, checkpoint), device_map={str(n): n // 4 for n in range(8)})
    assert model[0].weight is model[1].weight
    assert_holds(model, checkpoint)


def test_a_tie_across_devices_and_a_second_load(tmp_path):
    checkpoint = checkpoint_of(original := tiny_llama(), exclude="lm_head")
    qrepack.save(original, tmp_path)
    model = qrepack.from_pretrained(transformers.AutoModelForCausalLM, tmp_path, device_map={"model": 0, "lm_head": 1})
    tokens = torch.arange(6)[None].to(FIRST)
    expected = output_of(loaded(checkpoint, tiny_llama, FIRST), tokens).logits.cpu()
    assert torch.equal(output_of(model, tokens).logits.cpu(), expected)
    qrepack.load(model, tmp_path)
    assert model.lm_head.weight.device == SECOND
    assert torch.equal(output_of(model, tokens).logits.cpu(), expected)
