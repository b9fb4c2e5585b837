"""Groups other than those that quanto's layers choose, on every way in and out."""

import copy
import json
import pickle

import peft
import pytest
import torch
from optimum import quanto
from safetensors.torch import load_file
from torch import nn
from transformers import AutoModelForCausalLM

import qrepack
from qrepack._cli.main import main
from tests.support import architectures
from tests.support.adapters import tuned
from tests.support.foreign_files import assert_values, values_in, write_compressed
from tests.support.libraries import IS_VERSION_5, logits_of, relative_error, saved_to, tiny_llama
from tests.support.models import mlp, on_meta, output_of


def groups_in(model):
    """The module and its weight must agree, since quanto's own code asks the module."""
    layers = [layer for layer in model.modules() if isinstance(layer, quanto.nn.QModuleMixin)]
    sizes = [getattr(layer.weight, "_group_size", None) for layer in layers]
    assert [layer.weight_group_size for layer in layers] == sizes
    return sizes


def ours(folder, **options):
    return qrepack.from_pretrained(AutoModelForCausalLM, folder, **options)


@pytest.fixture(scope="module")
def floats(tmp_path_factory):
    return saved_to(tmp_path_factory.mktemp("float"), tiny_llama())


@pytest.mark.parametrize("qtype", ["qint4", "qint2"])
@pytest.mark.parametrize(
    ("size", "expected"),
    [(32, [32, 32, 32, None, 32]), (64, [64, 64, 32, None, 32]), (128, [128, 64, None, None, 32])],
)
def test_each_layer_has_quantos_bits_for_its_groups(qtype, size, expected):
    layers = [*(nn.Linear(width, 16) for width in (256, 576, 96, 200)), nn.Conv2d(32, 16, 3)]
    model = qrepack.quantize(copy.deepcopy(nn.Sequential(*layers)), qtype, group_size=size)
    assert groups_in(model) == expected
    for dense, layer, group_size in zip(layers, model, expected, strict=True):
        weight, kind = dense.weight.detach(), quanto.qtypes[qtype]
        scale, shift = quanto.MaxOptimizer()(weight, kind, axis=0, group_size=group_size)
        stock = quanto.quantize_weight(weight, kind, 0, scale, shift, group_size, optimized=False)
        assert torch.equal(layer.weight.dequantize(), stock.dequantize())


def test_smaller_groups_come_closer_to_the_float_model(floats):
    expected = logits_of(AutoModelForCausalLM.from_pretrained(floats))
    models = [ours(floats, weights="qint4", group_size=size) for size in (32, 64, 128)]
    errors = [relative_error(logits_of(model), expected) for model in models]
    assert errors[0] < errors[1] < errors[2]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("size", [32, 64])
def test_the_groups_survive_every_way(floats, tmp_path, size, dtype):
    model = ours(floats, weights="qint4", group_size=size, dtype=dtype)
    qrepack.save(model, tmp_path / "saved")
    qrepack.convert(floats, tmp_path / "converted", weights="qint4", group_size=size, dtype=dtype)
    qrepack.convert(tmp_path / "saved", tmp_path / "again", weights="qint4")
    in_memory = qrepack.quantize(
        AutoModelForCausalLM.from_pretrained(floats, torch_dtype=dtype), "qint4", group_size=size
    )
    others = [ours(tmp_path / name) for name in ("saved", "converted", "again")]
    others += [in_memory, ours(tmp_path / "saved", mmap=True), ours(tmp_path / "saved", weights="qint4")]
    others += [ours(saved_to(tmp_path / "library", model), weights="qint4", group_size=size)]
    others += [pickle.loads(pickle.dumps(model)), copy.deepcopy(model)]
    others += [qrepack.to_device(copy.deepcopy(model), "cpu", layout="plain")]
    for other in others:
        assert groups_in(other) == [size] * 7
        assert_values(other, values_in(model))
    expected = logits_of(model)
    with qrepack.offload(model, "cpu"):
        assert torch.equal(logits_of(model), expected)
    assert torch.equal(logits_of(ours(tmp_path / "saved", device_map="disk")), expected)
    assert main(["verify", str(tmp_path / "saved")]) == main(["inspect", str(tmp_path / "saved")]) == 0
    qrepack.convert(tmp_path / "saved", tmp_path / "float", to="float")
    assert_values(AutoModelForCausalLM.from_pretrained(tmp_path / "float", torch_dtype=dtype), values_in(model))


@pytest.mark.parametrize(("stored", "held"), [(32, None), (None, 32), (64, 32)])
def test_the_scales_decide_whatever_the_map_or_the_model_has(tmp_path, stored, held):
    model = qrepack.quantize(mlp(), "qint4", group_size=stored)
    qrepack.save(model, tmp_path)
    next(tmp_path.glob("*qmap.json")).unlink()
    ways = [
        lambda other: qrepack.requantize(other, model.state_dict(), quanto.quantization_map(model)),
        lambda other: qrepack.load(other, tmp_path),
        lambda other: other.load_state_dict(model.state_dict()),
        lambda other: other.load_state_dict(model.state_dict(), assign=True),
        lambda other: other.load_state_dict({**dict(model.named_parameters()), **dict(model.named_buffers())}),
    ]
    for load in ways:
        load(other := qrepack.quantize(mlp(), "qint4", group_size=held))
        assert groups_in(other) == groups_in(model)
        assert_values(other, values_in(model))
        assert relative_error(output_of(other), output_of(model)) < 0.02
    for load in ways[:2]:
        load(other := on_meta(mlp))
        assert groups_in(other) == groups_in(model)
    (dense := mlp()).load_state_dict(model.state_dict())
    assert_values(dense, values_in(model))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_quanto_alone_raises(floats, tmp_path, dtype):
    qrepack.save(model := ours(floats, weights="qint4", group_size=64, dtype=dtype), tmp_path)
    with pytest.raises(ValueError, match="No quantization map"):
        quanto.QuantizedModelForCausalLM.from_pretrained(tmp_path)
    stock = tiny_llama().to(dtype)
    entries = json.loads((tmp_path / "qrepack_qmap.json").read_text())
    state = load_file(tmp_path / "model.safetensors")
    with pytest.raises(RuntimeError, match=r"size|shape"):  # A weight raises when quanto first unpacks it.
        (quanto.requantize(stock, state, entries), logits_of(stock))
    with qrepack.patch():
        assert_values(quanto.QuantizedModelForCausalLM.from_pretrained(tmp_path)._wrapped, values_in(model))


def test_quantos_own_size_gives_quantos_own_checkpoint(tmp_path):
    qrepack.save(model := qrepack.quantize(mlp(), "qint4", group_size=128), tmp_path)
    assert json.loads((tmp_path / "quanto_qmap.json").read_text()) == quanto.quantization_map(model)


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("size", [32, 64, None])
def test_compressed_tensors_keep_their_codes(tmp_path, size, symmetric):
    scheme = {"num_bits": 4, "strategy": "group" if size else "channel", "group_size": size, "symmetric": symmetric}
    values = write_compressed(source := tmp_path / "source", tiny_llama(), scheme)
    qrepack.convert(source, tmp_path / "quanto")
    qrepack.convert(tmp_path / "quanto", tmp_path / "back", to="compressed-tensors")
    models = [ours(source), ours(source, weights="qint4"), ours(source, weights="qint4", exclude="lm_head")]
    for model in (*models, ours(tmp_path / "quanto"), ours(tmp_path / "back")):
        assert groups_in(model) == [size] * 7
        assert_values(model, values)
    assert groups_in(ours(source, weights="qint4", group_size=128)) == [128] * 7


@pytest.mark.parametrize("to", ["quanto", "compressed-tensors"])
def test_the_command_line_sets_and_changes_the_groups(floats, tmp_path, to):
    first, second = str(tmp_path / "first"), str(tmp_path / "second")
    assert main(["quantize", "--weights", "qint4", str(floats), first, "--to", to, "--group-size", "32"]) == 0
    assert main(["convert", first, second, "--weights", "qint4", "--to", to, "--group-size", "64"]) == 0
    assert (groups_in(ours(first)), groups_in(ours(second))) == ([32] * 7, [64] * 7)


@pytest.mark.parametrize("name", ["gpt2", "mixtral" if IS_VERSION_5 else "llama4_text"])
def test_experts_and_conv1d_take_the_groups(tmp_path, name):
    dense = architectures.build(name)
    model = qrepack.from_pretrained(type(dense), saved_to(tmp_path / "float", dense), weights="qint4", group_size=32)
    assert set(groups_in(model)) - {None} == {32}
    qrepack.save(model, tmp_path / "saved")
    reloaded = qrepack.from_pretrained(type(dense), tmp_path / "saved", weights="qint4", group_size=32)
    for other in (reloaded, qrepack.quantize(dense, "qint4", group_size=32)):
        assert groups_in(other) == groups_in(model)
        assert torch.equal(logits_of(other), logits_of(model))


@pytest.mark.filterwarnings("ignore:.*into qint8, about")
@pytest.mark.parametrize("method", ["LORA", "pissa"])
def test_an_adapter_gets_its_bases_groups_back_and_a_merge_keeps_the_others(floats, tmp_path, method):
    model = tuned(ours(floats, weights="qint4", group_size=32), method, task_type="CAUSAL_LM")
    assert torch.equal(logits_of(ours(saved_to(tmp_path / "adapter", model))), logits_of(model))
    merged = peft.PeftModel.from_pretrained(ours(floats, weights="qint4", group_size=32), tmp_path / "adapter")
    qrepack.save(merged := merged.merge_and_unload(), tmp_path / "merged")
    assert groups_in(ours(tmp_path / "merged")) == groups_in(merged) == [None, 32, 32, 32, 32, 32, None]


def test_other_groups_than_those_asked_for_are_refused(tmp_path):
    qrepack.save(model := qrepack.quantize(mlp(), "qint4", group_size=32), tmp_path)
    with pytest.raises(qrepack.CheckpointError, match=r"0\.weight in other groups than 64"):
        qrepack.load(on_meta(mlp), tmp_path, weights="qint4", group_size=64)
    with pytest.raises(qrepack.QRepackError, match="0 is qint4 already, in other groups than 64"):
        qrepack.quantize(model, "qint4", group_size=64)


def test_a_layer_that_quanto_has_set_up_takes_the_groups():
    quanto.quantize(model := mlp(), weights="qint4")
    assert groups_in(qrepack.quantize(model, "qint4", group_size=32)) == [32] * 3


@pytest.mark.parametrize(
    ("weights", "size", "message"),
    [
        ("qint4", 96, r"group_size is 96. Pass one of \[32, 64, 128\]"),
        ("qint4", 64.0, "group_size is 64.0"),
        ("qint8", 64, "applies to the qint4 and qint2 layers"),
        (None, 64, "applies to the qint4 and qint2 layers"),
    ],
)
def test_a_wrong_size(floats, weights, size, message):
    with pytest.raises(qrepack.QRepackError, match=message):
        ours(floats, weights=weights, group_size=size)
