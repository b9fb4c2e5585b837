import json
import os
from functools import partial

import pytest
import torch
from optimum import quanto
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import qrepack
from qrepack._cli.main import main
from qrepack._formats.comfy import ComfyFormat
from tests.support import architectures
from tests.support.checkpoints import write_weights
from tests.support.foreign_files import assert_values, net, qtypes_in, values_in, write_comfy
from tests.support.libraries import IS_VERSION_5, logits_of, saved_to, tiny_llama


@pytest.fixture(autouse=True)
def _inside(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def ours(folder, **options):
    return qrepack.from_pretrained(AutoModelForCausalLM, folder, **options)


def theirs(folder):
    return AutoModelForCausalLM.from_pretrained(folder, torch_dtype="auto")


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("exclude", [None, "lm_head"])
@pytest.mark.parametrize("qtype", ["qint4", "qfloat8"])
def test_quanto_to_floats_and_to_another_qtype(qtype, exclude):
    qrepack.save(model := qrepack.quantize(tiny_llama(), qtype, exclude=exclude), "./source")
    qrepack.convert("./source", "./float", to="float")
    assert_values(model, values_in(floats := theirs("./float")))
    assert qrepack.convert("./source", "./copy").largest_added_error is None
    assert_values(ours("./copy"), values_in(model))
    report = qrepack.convert("./source", "./wider", weights="qint8")
    assert_values(found := ours("./wider"), values_in(qrepack.quantize(floats, "qint8", exclude=exclude)))
    assert report.layouts.keys() == qtypes_in(found).keys() == qtypes_in(model).keys()
    assert 0 < report.largest_added_error < 0.02


def test_floats_to_quanto_and_to_another_dtype():
    saved_to("./float", tiny_llama())
    with pytest.raises(qrepack.CheckpointError, match="Pass `weights`"):
        qrepack.convert("./float", "./out")
    qrepack.convert("./float", "./out", weights="qint4", exclude="lm_head")
    assert_values(ours("./out"), values_in(ours("./float", weights="qint4", exclude="lm_head")))
    qrepack.convert("./out", "./half", to="float", dtype="float16")
    assert {tensor.dtype for tensor in load_file("half/model.safetensors").values()} == {torch.float16}
    assert theirs("./half").dtype == torch.float16


def test_unpatched_quanto_reads_a_converted_comfy_file(tmp_path, capsys):
    _, values = write_comfy("comfy.safetensors", net(torch.float32).state_dict())
    assert main(["convert", "comfy.safetensors", "out"]) == 0
    assert "2 quantized layers" in capsys.readouterr().out
    quantization_map = json.loads((tmp_path / "out/quanto_qmap.json").read_text())
    quanto.requantize(model := net(torch.float32), load_file("out/model.safetensors"), quantization_map)
    assert_values(model, values)


@pytest.mark.parametrize(
    ("qtype", "options", "message"),
    [
        ("qfloat8", {"to": "comfy"}, "one scale for a whole float8 weight"),
        ("qint8", {"to": "comfy", "weights": "qfloat8"}, "one scale for a whole float8 weight"),
        ("qint4", {"to": "float"}, "do not show its shape"),
        ("qint8", {"to": "compressed-tensors"}, "names a model of transformers"),
        ("qint8", {"to": "gguf"}, "Pass one of"),
        ("qint8", {"to": "float", "weights": "qint8"}, "quantizes nothing"),
    ],
)
def test_refusals(qtype, options, message):
    qrepack.save(qrepack.quantize(net(), qtype), "./source")
    with pytest.raises(qrepack.QRepackError, match=message):
        qrepack.convert("./source", "out.safetensors" if options["to"] == "comfy" else "out", **options)
    assert os.listdir() == ["source"]


def test_quantized_activations_are_dropped_only_if_asked():
    quanto.quantize(model := net(), quanto.qint8, quanto.qint8)
    quanto.freeze(model)
    qrepack.save(model, "./source")
    with pytest.raises(qrepack.CheckpointError, match="quantizes its activations"):
        qrepack.convert("./source", "out.safetensors", to="comfy")
    report = qrepack.convert("./source", "out.safetensors", to="comfy", weights="qint8")
    assert "Activation quantization is not applied" in report.notes[0]


@pytest.mark.parametrize("to", ["quanto", "compressed-tensors", "float", "comfy"])
def test_neither_the_source_nor_a_float_checkpoint_is_replaced(tmp_path, to):
    qrepack.save(tiny_llama(), "./float")
    qrepack.save(qrepack.quantize(tiny_llama(), "qint8"), "./source")
    before, name = files_in(tmp_path), "/model.safetensors" * (to == "comfy")
    for folder in ("./float", "./source"):
        with pytest.raises(qrepack.CheckpointError, match="overwrite=True"):
            qrepack.convert("./source", folder + name, to=to)
    assert files_in(tmp_path) == before
    expected = values_in(ours("./source"))
    qrepack.convert("./source", "./source" + name, to=to, overwrite=True)
    assert_values(theirs("./source") if to == "float" else ours("./source"), expected)


@pytest.mark.parametrize("to", ["quanto", "float"])
def test_a_damaged_source_gets_no_new_checksums(tmp_path, to):
    qrepack.save(qrepack.quantize(net(), "qint8"), "./source")
    content = bytearray((file := tmp_path / "source/model.safetensors").read_bytes())
    content[-1] ^= 1
    file.write_bytes(content)
    with pytest.raises(qrepack.CheckpointError, match="checksums differ"):
        qrepack.convert("./source", "./out", to=to)
    assert os.listdir() == ["source"]


def test_keys_that_are_left_out_are_reported(tmp_path):
    saved_to("./float", model := architectures.build("llama"))
    write_weights("float/model.safetensors", model.state_dict() | {"extra.bias": torch.ones(2)})
    with pytest.warns(qrepack.QRepackWarning, match="extra.bias"):
        assert qrepack.convert("./float", "./out", weights="qint8").unexpected_keys == ["extra.bias"]


def test_an_interrupted_conversion_leaves_the_old_file(tmp_path, monkeypatch):
    write_weights("float.safetensors", net().state_dict())
    for _ in range(2):
        qrepack.convert("float.safetensors", "out.safetensors", to="comfy", weights="qint8", include="*")
    before, write = files_in(tmp_path), ComfyFormat.write

    def interrupted(key, weight):
        if key == "3.weight":
            raise KeyboardInterrupt
        return write(key, weight)

    monkeypatch.setattr(ComfyFormat, "write", interrupted)
    options = ["--to", "comfy", "--weights", "qint8", "--include", "*"]
    assert main(["convert", "float.safetensors", "out.safetensors", *options]) == 130
    assert files_in(tmp_path) == before


@pytest.mark.parametrize("qtype", ["qint8", "qint4"])
@pytest.mark.parametrize("name", ["gpt2", "llama4_text", *["mixtral", "gpt_oss"] * IS_VERSION_5])
def test_layers_that_are_stored_in_another_form(tmp_path, name, qtype):
    qrepack.save(model := qrepack.quantize(architectures.build(name), qtype, exclude="lm_head"), "./source")
    load = partial(qrepack.from_pretrained, type(model))
    qrepack.convert("./source", "./wider", weights="qfloat8")
    qrepack.convert("./source", "./mixed", weights=qtype, exclude=["*.c_proj"] * (name == "gpt2") or "*.down_proj.*")
    with pytest.raises(qrepack.CheckpointError, match=r"no Linear layer|stored fused"):
        qrepack.convert("./source", "./out", to="compressed-tensors", weights="qint8")
    qrepack.convert("./source", "./float", to="float")
    qrepack.widen(model, "float")
    assert_values(floats := type(model).from_pretrained("./float"), values_in(model))
    torch.testing.assert_close(logits_of(load("./mixed")), logits_of(floats), atol=1e-4, rtol=1e-4)
    assert_values(load("./wider"), values_in(qrepack.quantize(floats, "qfloat8", exclude="lm_head")))
    (tmp_path / "source/config.json").unlink()
    with pytest.raises(qrepack.CheckpointError, match="only its model explains"):
        qrepack.convert("./source", "./out", to="float")


def test_the_table_of_a_float8_file_is_not_taken_for_a_layer():
    state = {key: torch.randn(8, 8).to(torch.float8_e4m3fn) for key in ("shared.weight", "block.0.q.weight")}
    write_weights("fp8.safetensors", state)
    report = qrepack.convert("fp8.safetensors", "out.safetensors", to="comfy", weights="qint8")
    assert (list(report.layouts), report.quantized_share) == (["block.0.q"], 0.5)
    assert torch.equal(load_file("out.safetensors")["shared.weight"], state["shared.weight"].bfloat16())
