import json
import sys

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import qrepack
from qrepack._cli.main import main
from qrepack._entries.lazy import LazyTensor
from qrepack._formats import recoding
from tests.support import architectures
from tests.support.checkpoints import write_json, write_weights
from tests.support.foreign_files import assert_values, qtypes_in, values_in, write_compressed
from tests.support.libraries import IS_VERSION_5, from_hub, logits_of, saved_to, seeded_llama, tiny_llama

pytest.importorskip("compressed_tensors")

INT4 = {"num_bits": 4, "strategy": "group", "group_size": 128}
BY_ROW = {"num_bits": 8, "strategy": "channel"}
TOKENS = {"num_bits": 8, "strategy": "token", "dynamic": True}
EXACT = {
    "packed int8": ("qint8", BY_ROW, None),
    "int8 with activations": ("qint8", BY_ROW, TOKENS),
    "int8 by tensor": ("qint8", {"num_bits": 8, "strategy": "tensor"}, TOKENS),
    "float8": ("qfloat8_e4m3fn", BY_ROW | {"type": "float"}, None),
    "float8 with activations": ("qfloat8_e4m3fn", BY_ROW | {"type": "float"}, TOKENS | {"type": "float"}),
    "int4": ("qint4", INT4, None),
    "int4 with zero-points": ("qint4", INT4 | {"symmetric": False}, None),
    "groups of 32": ("qint4", INT4 | {"group_size": 32, "symmetric": False}, None),
    "int4 by row": ("qint4", {"num_bits": 4, "strategy": "channel"}, None),
}
INEXACT = {
    "groups of 16": (INT4 | {"group_size": 16, "symmetric": False}, None),
    "int2": (INT4 | {"num_bits": 2}, None),
    "int8 in groups": (INT4 | {"num_bits": 8}, None),
    "int8 with zero-points": (BY_ROW | {"symmetric": False}, TOKENS),
    "float8 in blocks": ({"type": "float", "strategy": "block", "block_structure": [64, 128]}, None),
}


def ours(folder, **options):
    return qrepack.from_pretrained(AutoModelForCausalLM, folder, **options)


def theirs(folder):
    if not IS_VERSION_5:
        pytest.skip("transformers 4.54 cannot load with this version of compressed-tensors, not even its own files")
    model = AutoModelForCausalLM.from_pretrained(folder)
    logits_of(model)  # The first call decompresses it.
    return model


def edit_config(folder, edit):
    edit((config := json.loads((folder / "config.json").read_text()))["quantization_config"])
    write_json(folder / "config.json", config)


@pytest.mark.parametrize("name", EXACT)
def test_an_exact_import_has_the_librarys_values(tmp_path, name, monkeypatch, caplog):
    qtype, weights, activations = EXACT[name]
    values = write_compressed(tmp_path, tiny_llama(), weights, activations)
    for module in [module for module in sys.modules if module.startswith("compressed_tensors")]:
        monkeypatch.setitem(sys.modules, module, None)
    for mmap in (False, True):
        assert_values(model := ours(tmp_path, mmap=mmap), values)
        assert list(qtypes_in(model).values()) == [qtype] * 7
    expected = logits_of(model)
    with qrepack.offload(model, "cpu"):
        assert torch.equal(logits_of(model), expected)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert ("Activation quantization is not applied" in caplog.text) == bool(activations)
    assert main(["verify", str(tmp_path)]) == main(["inspect", str(tmp_path)]) == 0


@pytest.mark.parametrize("name", INEXACT)
def test_another_scheme_is_decoded(tmp_path, name):
    values = write_compressed(source := tmp_path / "source", tiny_llama(), *INEXACT[name])
    with pytest.raises(qrepack.CheckpointError, match=r"no exact form.*Pass `weights`"):
        ours(source)
    assert_values(ours(source, weights="qint8"), values, 0.02)
    qrepack.convert(source, tmp_path / "float", to="float")
    assert_values(AutoModelForCausalLM.from_pretrained(tmp_path / "float"), values)


def test_reordered_groups_are_decoded(tmp_path):
    values = write_compressed(source := tmp_path / "source", tiny_llama(), INT4)
    state, key = load_file(source / "model.safetensors"), "model.layers.0.mlp.up_proj.weight"
    state[f"{key}_g_idx"] = (torch.arange(256) // 128).flip(0).int()
    state[f"{key}_scale"] = state[f"{key}_scale"].flip(1)
    write_weights(source / "model.safetensors", state)
    with pytest.raises(qrepack.CheckpointError, match="reordered"):
        ours(source)
    qrepack.convert(source, tmp_path / "float", to="float")
    assert torch.equal(load_file(tmp_path / "float/model.safetensors")[key], values[key])


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda c: c["config_groups"]["group_0"]["weights"].update(num_bits=8), "fit none of the schemes"),
        (lambda c: c["config_groups"]["group_0"]["weights"].update(group_size=64), "fit none of the schemes"),
        (lambda c: c["config_groups"]["group_0"]["weights"].update(symmetric=False), "fit none of the schemes"),
        (lambda c: c.update(format="nvfp4-pack-quantized"), "NVFP4"),
        (lambda c: c.update(transform_config={"config_groups": {"u": {}}}), "transform_config"),
        (lambda c: c.update(sparsity_config={"format": "sparse-24-bitmask"}), "sparsity_config"),
        (lambda c: c.clear(), "quantization_config of its config.json"),
    ],
)
def test_a_config_that_does_not_describe_the_tensors(tmp_path, edit, message):
    write_compressed(tmp_path, tiny_llama(), INT4)
    edit_config(tmp_path, edit)
    with pytest.raises(qrepack.CheckpointError, match=message):
        ours(tmp_path, weights="qint8")


@pytest.mark.parametrize("exclude", [None, "lm_head"])
@pytest.mark.parametrize("qtype", ["qint8", "qfloat8"])
def test_transformers_loads_an_exact_export(tmp_path, qtype, exclude):
    qrepack.save(model := qrepack.quantize(tiny_llama(), qtype, exclude=exclude), tmp_path / "quanto")
    report = qrepack.convert(tmp_path / "quanto", tmp_path / "out", to="compressed-tensors", max_shard_size="300kB")
    assert (report.notes, report.largest_added_error) == ([], None)
    found = dict(theirs(tmp_path / "out").named_parameters(remove_duplicate=False))
    assert_values(model, found)
    assert_values(ours(tmp_path / "out"), found)


@pytest.mark.parametrize(
    "build", [tiny_llama, lambda: seeded_llama(hidden_size=320, intermediate_size=100, vocab_size=67)]
)
def test_qint4_is_exported_only_with_zero_points(tmp_path, build):
    qrepack.save(model := qrepack.quantize(build(), "qint4"), tmp_path / "quanto")
    with pytest.raises(qrepack.CheckpointError, match=r"float shifts.*Pass `weights`"):
        qrepack.convert(tmp_path / "quanto", tmp_path / "out", to="compressed-tensors")
    assert not (tmp_path / "out").exists()
    report = qrepack.convert(tmp_path / "quanto", tmp_path / "out", to="compressed-tensors", weights="qint4")
    found = dict(theirs(tmp_path / "out").named_parameters())
    assert_values(model, found, report.largest_added_error * 1.01)
    assert report.largest_added_error < 0.12
    qrepack.convert(tmp_path / "out", tmp_path / "back")
    assert_values(ours(tmp_path / "back"), found)
    assert qrepack.convert(tmp_path / "back", tmp_path / "again", to="compressed-tensors").notes == []
    assert_values(ours(tmp_path / "again"), found)


def test_nibbles_cross_several_slabs():
    codes = torch.randint(16, (2 * 1100, 1024), dtype=torch.uint8)
    stored = codes[:, ::2] | codes[:, 1::2] << 4
    plain = recoding.read_as_plain(LazyTensor(tuple(stored.shape), torch.uint8, stored.clone))
    assert torch.equal(plain, (codes[:1100] | codes[1100:] << 4).flatten())
    assert torch.equal(recoding.with_neighbours(plain), stored.flatten())


def test_groups_that_vllm_lacks_are_avoided(tmp_path):
    source = saved_to(tmp_path / "float", model := seeded_llama(hidden_size=192, intermediate_size=288))
    qrepack.convert(source, tmp_path / "out", to="compressed-tensors", weights="qint4")
    groups = json.loads((tmp_path / "out/config.json").read_text())["quantization_config"]["config_groups"]
    assert {group["weights"]["group_size"] for group in groups.values()} == {32, 64}
    assert_values(model, values_in(theirs(tmp_path / "out")), 0.12)


def test_a_float_model_is_quantized_on_its_way_out(tmp_path):
    source = saved_to(tmp_path / "float", tiny_llama())
    qrepack.convert(source, tmp_path / "out", to="compressed-tensors", weights="qint8", exclude="*.down_proj")
    expected = ours(source, weights="qint8", exclude=["lm_head", "*.down_proj"])
    assert_values(expected, values_in(theirs(tmp_path / "out")))


def test_smollm_generates_the_same_text_in_transformers(tmp_path):
    from_hub(AutoTokenizer, name := "HuggingFaceTB/SmolLM2-135M-Instruct")
    qrepack.save(model := ours(name, weights="qint8", exclude="lm_head", dtype="float32"), tmp_path / "quanto")
    qrepack.convert(tmp_path / "quanto", tmp_path / "out", to="compressed-tensors")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out")
    prompt = tokenizer("The capital of France is", return_tensors="pt")
    texts = [
        tokenizer.decode(each.generate(**prompt, max_new_tokens=16, do_sample=False)[0])
        for each in (model, theirs(tmp_path / "out"))
    ]
    assert texts[0] == texts[1]
    assert "Paris" in texts[0]


@pytest.mark.parametrize("qtype", ["qint8", "qint4"])
def test_a_mixture_goes_out_and_comes_back_expert_by_expert(tmp_path, qtype):
    source, out = saved_to(tmp_path / "float", architectures.build("mixtral")), tmp_path / "out"
    report = qrepack.convert(source, out, to="compressed-tensors", weights=qtype, exclude="lm_head")
    assert any(".experts.0.w1" in name for name in report.layouts)
    model = ours(out)
    assert any(".experts." in name for name in qtypes_in(model))
    assert any(".experts." in name for name in qtypes_in(ours(out, weights="qfloat8")))
    qrepack.widen(model, "float")
    assert_values(model, values_in(theirs(out)))
