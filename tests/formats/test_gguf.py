import os
import sys

import pytest
import torch
from safetensors import safe_open

import qrepack
from qrepack._cli.main import main
from tests.support.foreign_files import assert_values, net, qtypes_in, values_in, write_gguf


@pytest.fixture
def file(tmp_path):
    return tmp_path / "model.gguf"


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0", "Q4_1", "Q5_1"])
def test_the_decoded_values_are_quantized(file, kind):
    values = write_gguf(file, net().state_dict(), kind=kind, reshaped=["2.weight"])
    with pytest.raises(qrepack.CheckpointError, match=f"GGUF {kind}.*Pass `weights`"):
        qrepack.load(net(device="meta"), file)
    report = qrepack.load(model := net(device="meta"), file, weights="qint8")
    (expected := net(torch.float32)).load_state_dict(values)
    assert_values(model, values_in(qrepack.quantize(expected, "qint8", exclude="3")))
    assert list(qtypes_in(model)) == ["0", "2"]
    assert 0 < report.largest_added_error < 0.01


def test_it_converts_to_its_own_values(file, tmp_path, capsys):
    from safetensors.torch import load_file

    values = write_gguf(file, net().state_dict())
    qrepack.convert(file, tmp_path / "float", to="float")
    torch.testing.assert_close(load_file(tmp_path / "float/model.safetensors"), values, rtol=0, atol=0)
    assert main(["inspect", str(file)]) == main(["verify", str(file)]) == 0
    assert "GGUF Q8_0" in capsys.readouterr().out


def test_refusals(file, monkeypatch):
    def refused(message):
        with pytest.raises(qrepack.CheckpointError, match=message):
            qrepack.load(net(device="meta"), file, weights="qint8")

    write_gguf(file, {"token_embd.weight": torch.ones(4, 32)})
    refused("llama.cpp")
    write_gguf(file, net().state_dict())
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "gguf", None)
        refused("pip install gguf")
    for size in (file.stat().st_size - 100, 100, 2):
        os.truncate(file, size)
        refused("truncated")


def test_the_config_field_reaches_comfys_header(file, tmp_path, monkeypatch):
    gguf = pytest.importorskip("gguf")
    monkeypatch.setattr(gguf.GGUFWriter, "add_architecture", lambda writer: writer.add_string("config", "{}"))
    write_gguf(file, net().state_dict())
    qrepack.convert(file, out := tmp_path / "out.safetensors", to="comfy", weights="qint8")
    with safe_open(out, "pt") as opened:
        assert opened.metadata()["config"] == "{}"
