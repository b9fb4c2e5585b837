"""A merge keeps the update, unmerging restores the base, and a start that rewrites the base keeps the outputs."""

import copy
import gc
import pickle
import warnings
import weakref
from contextlib import nullcontext

import accelerate
import peft
import pytest
import torch
from optimum import quanto
from torch import nn

import qrepack
from tests.support.adapters import METHODS, base_model, config_for, nudge, tuned
from tests.support.libraries import flux_output, logits_of, relative_error, tiny_flux
from tests.support.weights import assert_same_bits, assert_same_state

pytestmark = pytest.mark.filterwarnings("ignore:.*into qint8, about")
QTYPES = ["qint2", "qint4", "qint8", "qfloat8"]


def layer_with_lora(qtype, dtype=torch.float32, step=5e-4, **options):
    """By default, the update is about a tenth of an 8-bit step."""
    base = qrepack.quantize(nn.Sequential(nn.Linear(512, 256, dtype=dtype)), qtype)
    return tuned(base, step=step, target_modules=["0"], **options), base[0]


def values_of(layer):
    return layer.base_layer.weight.detach().float().dequantize()


def kept_share(before, update, after):
    return float(((after - before) * update).sum() / update.square().sum())


@pytest.mark.parametrize("qtype", QTYPES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("step", [5e-4, 2e-2])
@pytest.mark.parametrize("safe", [False, True])
def test_a_merge_keeps_the_update(qtype, dtype, step, safe):
    model, layer = layer_with_lora(qtype, dtype, step)
    before, update = values_of(layer), layer.get_delta_weight("default").detach()
    model.merge_adapter(safe_merge=safe)
    assert kept_share(before, update, values_of(layer)) == pytest.approx(1, abs=0.05)
    assert relative_error(values_of(layer), before + update) < 0.01
    assert (layer.base_layer.weight.qtype, layer.base_layer.weight.dtype) == (quanto.qint8, dtype)
    assert quanto.quantization_map(model)["base_model.model.0.base_layer"]["weights"] == "qint8"


def float8_layer_with_outliers(qtype="qfloat8", dtype=torch.float32, step=5e-4):
    base = nn.Sequential(nn.Linear(512, 256, dtype=dtype))
    base[0].weight.data[:, 0] = 1
    return tuned(qrepack.quantize(base, qtype), step=step, target_modules=["0"]), base[0]


@pytest.mark.parametrize("qtype", ["qfloat8_e4m3fn", "qfloat8_e4m3fnuz", "qfloat8_e5m2"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_float8_layer_with_outliers_keeps_its_qtype_and_the_update(qtype, dtype):
    model, layer = float8_layer_with_outliers(qtype, dtype)
    old_state = copy.deepcopy(model.state_dict())
    before, update = values_of(layer), layer.get_delta_weight("default").detach()
    model.merge_adapter()
    after = values_of(layer)
    assert layer.base_layer.weight.qtype.name == qtype
    assert kept_share(before, update, after) == pytest.approx(1, abs=0.1)
    assert relative_error(after[:, 1:], (before + update)[:, 1:]) < 0.02  # qint8 would give 0.09.
    model.unmerge_adapter()
    assert_same_state(model.state_dict(), old_state)
    assert_same_bits(model.merge_and_unload()[0].weight.detach().float().dequantize(), after)


def test_a_float8_layer_with_outliers_keeps_an_addition_by_hand():
    _, layer = float8_layer_with_outliers()
    before, update = values_of(layer), layer.get_delta_weight("default").detach()
    layer.base_layer.weight.data += update
    assert layer.base_layer.weight.qtype == quanto.qfloat8
    assert kept_share(before, update, values_of(layer)) == pytest.approx(1, abs=0.1)


def test_a_float8_row_that_outgrows_its_scale_is_not_clipped():
    model, layer = float8_layer_with_outliers()
    layer.lora_B["default"].weight.data[0] = 10
    wanted = values_of(layer) + layer.get_delta_weight("default").detach()
    model.merge_adapter()
    assert relative_error(values_of(layer)[0], wanted[0]) < 0.02


def test_a_float8_layer_that_becomes_qint8_gets_the_nearest_codes():
    model, layer = layer_with_lora("qfloat8", step=1e-3)
    wanted = values_of(layer) + layer.get_delta_weight("default").detach()
    model.merge_adapter()
    assert ((values_of(layer) - wanted) / layer.base_layer.weight._scale).abs().max() < 0.501


@pytest.mark.parametrize("is_patched", [False, True])
def test_a_model_that_quanto_froze_keeps_the_update(is_patched):
    with qrepack.patch() if is_patched else nullcontext():
        quanto.quantize(base := nn.Sequential(nn.Linear(512, 256)), weights="qint8")
        quanto.freeze(base)
        before = base[0].weight.dequantize().detach()
        model = tuned(base, step=5e-4, target_modules=["0"])
        update = base[0].get_delta_weight("default").detach()
        after = model.merge_and_unload()[0].weight.dequantize().detach()
    assert kept_share(before, update, after) == pytest.approx(1, abs=0.05)


def test_a_merge_is_repeatable_and_leaves_the_global_generator_alone():
    model, layer = layer_with_lora("qint8")
    twin, state = copy.deepcopy(model), torch.get_rng_state()
    model.merge_adapter()
    assert torch.equal(torch.get_rng_state(), state)
    torch.manual_seed(5)
    assert_same_bits(twin.merge_and_unload()[0].weight.dequantize(), values_of(layer))


def test_the_errors_of_many_merges_do_not_line_up():
    model, layer = layer_with_lora("qint8")
    before, update = values_of(layer), layer.get_delta_weight("default").detach()
    errors = []
    for count in range(1, 17):
        model.merge_adapter()
        layer.merged_adapters.clear()
        errors.append(relative_error(values_of(layer), before + count * update))
    assert errors[-1] < 5 * errors[0]


@pytest.mark.parametrize("qtype", QTYPES)
def test_a_merge_says_when_the_model_grows(qtype):
    model, _ = layer_with_lora(qtype)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model.merge_and_unload()
    assert ["times their size" in str(found.message) for found in caught] == [True] * (qtype in ("qint2", "qint4"))


def test_an_untrained_adapter_changes_no_code():
    model, layer = layer_with_lora("qint4", step=0)
    before = layer.base_layer.state_dict()
    assert_same_state(model.merge_and_unload()[0].state_dict(), before)


@pytest.mark.parametrize("method", METHODS)
def test_every_method_merges_as_into_floats_and_unmerges_exactly(method):
    model = tuned(qrepack.quantize(base_model(), "qint4", include=["*", "*.embed_tokens"]), method)
    before, wanted = copy.deepcopy(model.state_dict()), logits_of(model)
    if method in ("LILY",):
        with pytest.raises(NotImplementedError):
            model.merge_adapter()
        return
    model.merge_adapter()
    assert relative_error(logits_of(model), wanted) < 0.02
    if method != "OSF":  # PEFT cannot unmerge it.
        model.unmerge_adapter()
        assert_same_state(model.state_dict(), before)
    assert relative_error(logits_of(model.merge_and_unload()), wanted) < 0.02


# FRoD trains the signs of singular vectors, which the last bit of a weight can flip.
@pytest.mark.parametrize("method", [method for method in METHODS if method != "FROD"])
def test_every_method_runs_and_learns_as_on_the_dequantized_model(method):
    base = qrepack.quantize(base_model(), "qint4")
    qrepack.widen(dense := copy.deepcopy(base), "float")
    results = []
    for model in (base, dense):
        torch.manual_seed(1)
        model = tuned(model, method)
        before = copy.deepcopy(model.state_dict())
        (logits := model(torch.arange(3, 19)[None]).logits).square().mean().backward()
        gradients = [parameter.grad.flatten() for parameter in model.parameters() if parameter.grad is not None]
        results.append((logits.detach(), torch.cat(gradients)))
        assert_same_state(model.state_dict(), before)
    rewrites_base = method in ("pissa", "fast pissa", "olora", "kasa")
    assert max(map(relative_error, *results)) < (0.03 if rewrites_base else 1e-3)


def test_a_convolution_merges():
    base = qrepack.quantize(nn.Sequential(nn.Conv2d(32, 32, 3)), "qint4")
    model, image = tuned(base, step=0.01, target_modules=["0"]), torch.randn(2, 32, 8, 8)
    with torch.no_grad():
        wanted = model(image)
        assert relative_error(model.merge_and_unload()(image), wanted) < 0.01


def test_a_layer_class_that_is_defined_later_merges_too():
    class Doubled(peft.tuners.lora.Linear):
        def merge(self, **options):
            self.base_layer.weight.data += 2 * self.get_delta_weight("default")
            self.merged_adapters.append("default")

    model, layer = layer_with_lora("qint8")
    before, update = values_of(layer), layer.get_delta_weight("default").detach()
    layer.__class__ = Doubled
    model.merge_adapter()
    assert kept_share(before, update, values_of(layer)) == pytest.approx(2, abs=0.1)


@pytest.mark.parametrize("qtype", QTYPES)
def test_fusing_and_unfusing_restores_every_bit(qtype):
    model = qrepack.quantize(tiny_flux(), qtype)
    for name in "ab":
        model.add_adapter(config_for("LORA", target_modules=["to_q", "proj_mlp"], lora_bias=True), name)
        nudge(model)
    model.set_adapters(["a", "b"])
    before, wanted = copy.deepcopy(model.state_dict()), flux_output(model)
    for _ in range(2):
        model.fuse_lora(adapter_names=["a"])
        model.fuse_lora(adapter_names=["b"])
        assert relative_error(flux_output(model), wanted) < 0.03
        model.unfuse_lora()
    assert_same_state(model.state_dict(), before)
    assert_same_bits(flux_output(model), wanted)
    model.load_state_dict(before)


@pytest.mark.parametrize("carry", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), nn.Module.half])
def test_the_old_base_follows_a_copy_or_a_cast(carry):
    model, _ = layer_with_lora("qint4", step=0.02)
    wanted = carry(copy.deepcopy(model)).state_dict()
    model.merge_adapter()
    model = carry(model)
    model.unmerge_adapter()
    assert_same_state(model.state_dict(), wanted)


def test_a_weight_that_was_loaded_after_the_merge_is_not_replaced_by_the_old_base():
    (model, layer), (other, other_layer) = (layer_with_lora("qint8", step=0.02) for _ in range(2))
    wanted = values_of(other_layer)
    model.merge_adapter()
    other.merge_adapter()
    model.load_state_dict(other.state_dict())
    model.unmerge_adapter()
    assert relative_error(values_of(layer), wanted) < 0.015


def test_unloading_frees_the_old_codes():
    model, layer = layer_with_lora("qint8")
    codes = weakref.ref(layer.base_layer.weight._data)
    del layer
    model.merge_adapter()
    assert codes() is not None
    model.unload()
    gc.collect()
    assert codes() is None


@pytest.mark.parametrize("safe", [False, True])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_broken_adapter_changes_nothing(safe, value):
    model, layer = layer_with_lora("qint4", lora_bias=True)
    layer.lora_B["default"].weight.data[0, 0] = value
    before = copy.deepcopy(layer.base_layer.state_dict())
    with pytest.raises(ValueError, match="NaN"):
        model.merge_adapter(safe_merge=safe)
    assert not layer.merged
    assert_same_state(layer.base_layer.state_dict(), before)


def test_an_offloaded_qint8_model_merges_and_unmerges():
    model = tuned(qrepack.quantize(base_model(), "qint8"))
    handle = qrepack.offload(model, "cpu")
    wanted = logits_of(model)
    model.merge_adapter()
    assert relative_error(logits_of(model), wanted) < 0.02
    model.unmerge_adapter()
    assert_same_bits(logits_of(model), wanted)
    merged = model.merge_and_unload()
    handle.remove()
    assert relative_error(logits_of(merged), wanted) < 0.02


def test_another_offloaded_model_says_what_to_do_first():
    model = qrepack.quantize(tiny_flux(), "qfloat8")
    model.add_adapter(config_for("LORA", target_modules=["to_q"]))
    handle, wanted = qrepack.offload(nudge(model), "cpu"), flux_output(model)
    with pytest.raises(qrepack.QRepackError, match=r"remove\(\)"):
        model.fuse_lora(lora_scale=5)
    assert_same_bits(flux_output(model), wanted)
    handle.remove()
    model.fuse_lora()
    assert relative_error(flux_output(model), wanted) < 0.03


def test_a_model_that_accelerate_offloads_is_refused():
    model = accelerate.cpu_offload(tuned(qrepack.quantize(base_model(), "qint8")), "cpu")
    wanted = logits_of(model)
    with pytest.raises(qrepack.QRepackError, match="without a device_map"):
        model.merge_and_unload()
    assert_same_bits(logits_of(model), wanted)


@pytest.mark.parametrize("qtype", QTYPES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("method", ["pissa", "fast pissa", "olora"])
def test_a_start_that_rewrites_the_base_keeps_the_outputs(qtype, dtype, method):
    before = logits_of(base := qrepack.quantize(base_model(dtype), qtype))
    model = peft.get_peft_model(base, config_for(method, target_modules="all-linear"))
    assert relative_error(logits_of(model), before) < 0.025
    model.load_state_dict(model.state_dict())


def test_other_starts_leave_the_base_alone():
    before = (base := qrepack.quantize(base_model(), "qint4")).state_dict()
    assert_same_state(tuned(base, "dora").unload().state_dict(), before)


@pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|no longer tied)")
@pytest.mark.parametrize("targets", [["lm_head"], ["embed_tokens"], ["lm_head", "embed_tokens"]], ids="+".join)
@pytest.mark.parametrize("include", [None, ["*", "*embed_tokens"]])
def test_a_merge_reaches_no_layer_through_a_tie(tmp_path, targets, include):
    base = qrepack.quantize(base_model(tie_word_embeddings=True), "qint8", include=include)
    assert base.lm_head.weight is base.model.embed_tokens.weight
    model = tuned(base, target_modules=targets)
    expected = logits_of(model)
    model.merge_adapter()
    assert relative_error(logits_of(model), expected) < 0.03
    model.unmerge_adapter()
    assert relative_error(logits_of(model), expected) < 1e-4
    qrepack.save(model.merge_and_unload(), tmp_path)
    assert relative_error(logits_of(qrepack.from_pretrained(type(base), tmp_path)), expected) < 0.03
