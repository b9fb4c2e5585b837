"""A file that has changed since its save is refused by whatever reads it, and never gets new checksums."""

import json
from functools import partial

import pytest
import torch
from torch import nn

import qrepack
from qrepack._cli.main import main
from qrepack._files import checksums
from tests.support.foreign_files import assert_values, values_in


def layers():
    return nn.Sequential(nn.Linear(1024, 512), nn.LayerNorm(512), nn.Linear(512, 8)).bfloat16()


def damage(folder, key):
    """Zero a few of a tensor's bytes, as an unfinished download leaves them."""
    file = folder / "model.safetensors"
    content = bytearray(file.read_bytes())
    length = int.from_bytes(content[:8], "little")
    end = 8 + length + json.loads(content[8 : 8 + length])[key]["data_offsets"][1]
    assert any(content[end - 4 : end])
    content[end - 4 : end] = bytes(4)
    file.write_bytes(content)
    return folder


CODES = {"qint8": "0.weight._data", "qint4": "0.weight._data._data"}


@pytest.mark.parametrize("options", [{}, {"dtype": "float32"}, {"layout": "tinygemm_cpu"}], ids=str)
@pytest.mark.parametrize("part", ["codes", "0.weight._scale", "1.weight", "2.bias"])
@pytest.mark.parametrize("qtype", CODES)
def test_a_load_names_the_damaged_tensor(tmp_path, qtype, part, options):
    qrepack.save(qrepack.quantize(layers(), qtype), tmp_path)
    key = CODES[qtype] if part == "codes" else part
    model = layers()
    before = {key: value.clone() for key, value in values_in(model).items()}
    with pytest.raises(qrepack.CheckpointError, match=f"checksums differ for {key}.*checksums=False"):
        qrepack.load(model, damage(tmp_path, key), **options)
    assert_values(model, before)


@pytest.mark.parametrize("threads", [1, 7])
def test_a_tensor_of_many_bands_is_hashed_in_order_while_it_is_read(tmp_path, monkeypatch, request, threads):
    def build():
        return nn.Sequential(*(nn.Linear(4000, rows, bias=False) for rows in (2500, 131, 1049)))

    qrepack.save(saved := qrepack.quantize(build(), "qint8"), tmp_path)
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(threads)
    monkeypatch.setattr(checksums, "_CHUNK_BYTES", 1)
    monkeypatch.delattr(checksums, "checksum_of")
    qrepack.load(model := build(), tmp_path)
    assert_values(model, values_in(saved))
    with pytest.raises(qrepack.CheckpointError, match=r"checksums differ for 0\.weight\._data\."):
        qrepack.load(build(), damage(tmp_path, CODES["qint8"]))


@pytest.mark.parametrize("dtype", [None, "float32"])
@pytest.mark.parametrize("qtype", CODES)
def test_floats_are_checked_while_they_are_quantized(tmp_path, qtype, dtype):
    qrepack.save(layers(), tmp_path)
    with pytest.raises(qrepack.CheckpointError, match=r"checksums differ for 0\.weight"):
        qrepack.load(layers(), damage(tmp_path, "0.weight"), weights=qtype, dtype=dtype)


@pytest.mark.parametrize("part", [slice(None), slice(1)], ids=["whole", "one layer"])
def test_a_mapped_model_is_checked_before_it_is_saved(tmp_path, part):
    qrepack.save(qrepack.quantize(layers(), "qint8"), tmp_path / "source")
    model = layers()
    qrepack.load(model, damage(tmp_path / "source", CODES["qint8"]), mmap=True)
    with pytest.raises(qrepack.CheckpointError, match="checksums differ"):
        qrepack.save(model[part], tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_an_edited_file_loads_and_converts_when_asked(tmp_path, capsys):
    source, out = tmp_path / "source", tmp_path / "out"
    qrepack.save(qrepack.quantize(layers(), "qint8"), source)
    damage(source, "2.bias")
    assert main(["convert", str(source), str(out)]) == 1
    assert "--no-checksums" in capsys.readouterr().err
    assert main(["convert", str(source), str(out), "--no-checksums"]) == 0
    edited, converted = layers(), layers()
    qrepack.load(edited, source, checksums=False)
    qrepack.load(converted, out)
    assert torch.equal(edited[2].bias[-2:], torch.zeros(2, dtype=torch.bfloat16))
    assert_values(converted, values_in(edited))
