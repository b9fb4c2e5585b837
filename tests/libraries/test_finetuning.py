import sys
from concurrent.futures import ThreadPoolExecutor

import accelerate
import diffusers
import peft
import pytest
import torch
from optimum import quanto
from safetensors.torch import save_file

import qrepack
from tests.support.libraries import IS_VERSION_5
from tests.support.models import checkpoint_of
from tests.support.processes import assert_succeeds
from tests.support.training import BUILDERS, adapters_of, base_from, output, train, trainee, with_adapters
from tests.support.weights import assert_same_bits, assert_same_state


@pytest.fixture
def bases(tmp_path):
    for kind, build in BUILDERS.items():
        checkpoint_of(model := build(), exclude="lm_head")
        qrepack.save(model, tmp_path / kind / "base")
    return tmp_path


def load_adapter(model, path):
    with pytest.warns(qrepack.QRepackWarning, match="keeps the values"):
        assert qrepack.load(model, path, strict=False).unexpected_keys == []


def test_a_run_resumes_in_a_new_process(bases):
    expected = {}
    for kind in BUILDERS:
        model, optimizer = trainee(bases / kind, kind)
        accelerator = accelerate.Accelerator(cpu=True)
        model, optimizer = accelerator.prepare(model, optimizer)
        train(model, optimizer, kind, [0, 1])
        accelerator.save_state(bases / kind / "accelerate")
        (bases / kind / "peft").mkdir()
        save_file(peft.get_peft_model_state_dict(model), bases / kind / "peft/adapter.safetensors")
        torch.save(optimizer.state_dict(), bases / kind / "peft/optimizer.pt")
        halfway = output(model, kind)
        train(model, optimizer, kind, [2, 3])
        assert not torch.equal(output(model, kind), halfway)
        expected[kind] = model.state_dict()
    assert_succeeds("-m", "tests.support.training", "resume", str(bases))
    for kind, state in expected.items():
        for way in ("accelerate", "peft"):
            assert_same_state(torch.load(bases / kind / way / "resumed.pt"), state)


def test_two_processes_under_ddp(bases):
    def run(rank):
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        assert_succeeds("-m", "tests.support.training", "parallel", str(bases), rank, GLOO_SOCKET_IFNAME=loopback)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(run, "01"))
    for kind in BUILDERS:
        (first, expected), (second, _) = (torch.load(bases / kind / f"whole{rank}.pt") for rank in "01")
        assert_same_state(first, second)
        model, _ = trainee(bases / kind, kind, seed=5)
        assert not torch.equal(output(model, kind), expected)
        load_adapter(model, bases / kind / "adapter1.safetensors")
        assert_same_state(model.state_dict(), first)
        assert_same_bits(output(model, kind), expected)


@pytest.mark.parametrize("kind", BUILDERS)
def test_a_compiled_model_trains(bases, kind):
    if kind == "llama" and torch.__version__ < "2.7":
        pytest.skip("transformers 5 does not compile on this torch")
    torch.compiler.reset()
    model, optimizer = trainee(bases / kind, kind)
    # Older versions of Dynamo cannot trace PEFT's own wrapper.
    is_one_graph = torch.__version__ >= "2.13" and (IS_VERSION_5 or kind != "llama")  # Nor transformers 4's decorators.
    # inductor takes most of a minute for a model, and sees the same operators of qrepack's in each.
    backend = "inductor" if kind == "llama" else "aot_eager"
    untrained = output(model, kind)
    compiled = torch.compile(model, fullgraph=is_one_graph, backend=backend)
    train(compiled, optimizer, kind, [0, 0])
    assert output(model, kind).float().norm() < untrained.float().norm()
    save_file(adapters := adapters_of(compiled), bases / "adapter.safetensors")
    assert all(key.startswith("_orig_mod.") for key in adapters)
    bare, optimizer = trainee(bases / kind, kind, seed=5)
    load_adapter(bare, bases / "adapter.safetensors")
    assert_same_state(bare.state_dict(), model.state_dict())
    train(bare, optimizer, kind, [1])  # The optimizer still holds the model's parameters.
    assert not torch.equal(output(bare, kind), output(model, kind))


@pytest.mark.parametrize("kind", BUILDERS)
def test_gradient_checkpointing_changes_nothing(bases, kind):
    (model, optimizer), (plain, plain_optimizer) = trainee(bases / kind, kind), trainee(bases / kind, kind)
    model.enable_gradient_checkpointing() if kind == "flux" else model.gradient_checkpointing_enable(
        {"use_reentrant": False}
    )
    train(model.train(), optimizer, kind, [0, 1])
    train(plain, plain_optimizer, kind, [0, 1])
    assert_same_state(model.state_dict(), plain.state_dict())


@pytest.mark.parametrize("kind", BUILDERS)
@pytest.mark.parametrize("qtype", ["qint4", "qint8"])
def test_both_orders_train_alike(kind, qtype):
    def quantize(model):
        quanto.quantize(model, weights=qtype, exclude="*lora_*")
        quanto.freeze(model)
        return model

    def adapt(model):
        torch.manual_seed(1)
        return with_adapters(model, kind)

    qrepack.patch()
    states = []
    for first, second in ((quantize, adapt), (adapt, quantize)):
        torch.manual_seed(0)
        model = second(first(BUILDERS[kind]()))
        assert all(parameter.requires_grad == ("lora_" in name) for name, parameter in model.named_parameters())
        train(model, torch.optim.SGD(model.parameters(), lr=1), kind, [0])
        states.append(adapters_of(model))
    assert_same_state(*states)
    assert all(tensor.any() for tensor in states[0].values())


@pytest.mark.parametrize("kind", BUILDERS)
def test_adapters_that_are_frozen_by_mistake_warn_once(kind):
    quanto.quantize(model := with_adapters(BUILDERS[kind](), kind), weights="qint4")
    with qrepack.patch(), pytest.warns(qrepack.QRepackWarning, match=r"exclude='\*lora_\*'") as caught:
        quanto.freeze(model)
    assert len(caught) == 1


def adapted(bases, kind, share, **options):
    """Each adapter changes its weight by this share of its norm. Also returns the weights before and after."""
    model, weights = with_adapters(base_from(bases / kind, kind), kind, init_lora_weights=False, **options), {}
    for layer in model.modules():
        if isinstance(layer, peft.tuners.lora.Linear):
            base = layer.base_layer.weight.dequantize().detach().float()
            layer.lora_B["default"].weight.data *= share * base.norm() / layer.get_delta_weight("default").norm()
            weights[layer.base_layer] = base, layer.get_delta_weight("default").detach().float()
    return model, weights


def merge(model, kind, safe=False):
    if kind == "llama":
        return model.merge_and_unload(safe_merge=safe)
    model.fuse_lora(safe_fusing=safe)
    model.unload_lora()
    return model


def survival(weights):
    shares = [
        ((layer.weight.dequantize() - base) * change).sum() / change.square().sum()
        for layer, (base, change) in weights.items()
    ]
    return float(torch.stack(shares).mean().detach())


@pytest.mark.parametrize("kind", BUILDERS)
@pytest.mark.parametrize("safe", [False, True])
@pytest.mark.parametrize("share", [0.005, 0.3])
def test_an_update_merges_from_four_bits_into_eight(bases, kind, safe, share):
    model, weights = adapted(bases, kind, share)
    with pytest.warns(qrepack.QRepackWarning, match="into qint8"):
        merge(model, kind, safe)
    assert all(layer.weight.qtype == quanto.qint8 for layer in weights)
    assert 0.95 < survival(weights) < 1.05


@pytest.mark.filterwarnings("ignore:.*into qint8, about")
def test_a_flux_pipeline_loads_and_fuses_a_lora(bases):
    model = base_from(bases / "flux", "flux")
    pipeline = diffusers.FluxPipeline(None, None, None, None, None, None, model)
    layer = "transformer.transformer_blocks.0.attn.to_out.0"
    lora = {f"{layer}.lora_A.weight": torch.randn(4, 256) / 4, f"{layer}.lora_B.weight": torch.randn(256, 4) / 4}
    base = output(model, "flux").float()
    pipeline.load_lora_weights(lora)
    expected = output(model, "flux").float()
    pipeline.fuse_lora()
    pipeline.unload_lora_weights()
    assert (output(model, "flux") - expected).norm() < (base - expected).norm() / 3


@pytest.mark.filterwarnings("ignore:.*into qint8, about")
def test_dora_merges(bases):
    model, _ = adapted(bases, "llama", 0.5, use_dora=True)
    expected = output(model, "llama").float()
    with model.disable_adapter():
        distance = (output(model, "llama") - expected).norm()
    assert (output(merge(model, "llama"), "llama") - expected).norm() < distance / 3


@pytest.mark.parametrize("kind", BUILDERS)
@pytest.mark.parametrize("to", ["qint8", "float"])
def test_widening_keeps_a_small_update(bases, kind, to):
    model, weights = adapted(bases, kind, 0.02)
    layers = [model.get_submodule(name) for name in qrepack.widen(model, to)]
    weights = dict(zip(layers, weights.values(), strict=True))
    merged = merge(model, kind)
    assert survival(weights) > 0.8
    assert {type(layer) for layer in weights} == {quanto.nn.QLinear if to == "qint8" else torch.nn.Linear}
    qrepack.save(merged, bases / "merged" / "base")
    assert_same_bits(output(base_from(bases / "merged", kind), kind), output(merged, kind))


def test_widen_refuses_what_cannot_run():
    checkpoint_of(model := BUILDERS["flux"](), activations="qint8")
    for to, message in (("qint4", "Pass one of"), ("float", "activations")):
        with pytest.raises(qrepack.QRepackError, match=message):
            qrepack.widen(model, to)
