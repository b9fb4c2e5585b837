import os
import struct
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


def text(content):
    return struct.pack("<Q", len(content)) + content


def header(tensors=0, fields=0):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, fields)


FIELD = header(fields=1) + text(b"name")
DAMAGED_HEADERS = {
    "tensors": (header(tensors=2**60), "tensors, and the limit"),
    "fields": (header(fields=2**60), "fields, and the limit"),
    "tensors that the file has room for": (header(tensors=2**27), "tensors, and the limit"),
    "a count that leads into zeros": (header(tensors=2**19), "without a name"),
    "a name": (header(fields=1) + struct.pack("<Q", 2**31), "bytes in a name"),
    "a string": (FIELD + struct.pack("<IQ", 8, 2**31), "bytes in a string"),
    "strings": (FIELD + struct.pack("<IIQ", 9, 8, 2**28), "items in an array"),
    "numbers": (FIELD + struct.pack("<IIQ", 9, 4, 2**29), "items in an array"),
    "nesting": (FIELD + struct.pack("<I", 9) + struct.pack("<IQ", 9, 1) * 5000, "nested"),
    "a rank": (header(tensors=1) + text(b"a") + struct.pack("<I", 2**28), "dimensions of a"),
    "an empty shape": (header(tensors=1) + text(b"a") + struct.pack("<IQQIQ", 2, 2**63, 0, 0, 0), "shape of a"),
}


@pytest.mark.parametrize("name", DAMAGED_HEADERS)
def test_a_damaged_count_is_refused_before_it_is_followed(file, name):
    pytest.importorskip("gguf")
    content, message = DAMAGED_HEADERS[name]
    file.write_bytes(content)
    os.truncate(file, 4 << 30)  # The file is sparse, and long enough for most of the counts.
    with pytest.raises(qrepack.CheckpointError, match=message):
        qrepack.load(net(device="meta"), file, weights="qint8")


@pytest.mark.parametrize(("version", "message"), [(b"\0\0\0\3", "big-endian"), (b"\1\0\0\0", "version 1")])
def test_another_version_is_named(file, version, message):
    file.write_bytes(b"GGUF" + version + bytes(16))
    with pytest.raises(qrepack.CheckpointError, match=f"is a .*{message}"):
        qrepack.load(net(device="meta"), file, weights="qint8")


@pytest.mark.parametrize("is_last", [False, True])
def test_empty_tensors_and_nested_arrays_are_sound(file, tmp_path, monkeypatch, is_last):
    from safetensors.torch import load_file

    gguf = pytest.importorskip("gguf")
    monkeypatch.setattr(gguf.GGUFWriter, "add_architecture", lambda writer: writer.add_array("a", [["b"], ["c", "d"]]))
    marker = {"__index_timestep_zero__": torch.zeros(0)}
    values = write_gguf(file, net().state_dict() | marker if is_last else marker | net().state_dict())
    qrepack.convert(file, tmp_path / "float", to="float")
    torch.testing.assert_close(load_file(tmp_path / "float/model.safetensors"), values, rtol=0, atol=0)
