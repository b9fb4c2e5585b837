"""Pickles that format 1 wrote: a module, its weight and a `PackedWeight` in each layout, beside quanto's state dict."""

import copy
import pickle
import pickletools
from pathlib import Path

import pytest
import torch
from optimum import quanto
from torch import nn

import qrepack
from qrepack._weight.packings import LAYOUTS
from tests.support.models import output_of
from tests.support.processes import assert_succeeds
from tests.support.weights import assert_same_bits, assert_same_state

FILES = sorted((Path(__file__).parent / "format_1_pickles").glob("*.pt"))


def test_every_layout_has_a_pickle():
    assert {path.stem.partition("-")[2] for path in FILES} == set(LAYOUTS)


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
@pytest.mark.parametrize("is_patched", [False, True])
def test_format_1_pickles_open_whole(path, is_patched):
    if is_patched:
        qrepack.patch()
    saved = torch.load(path, weights_only=False)
    module, state, packed = saved["module"], saved["state"], saved["packed"]
    assert_same_state(module.state_dict(), state)
    assert (type(module[0]), isinstance(module[0].weight, nn.Parameter)) == (quanto.nn.QLinear, True)
    assert (type(packed), packed.layout) == (qrepack.PackedWeight, path.stem.partition("-")[2])
    stored = [tensor for key, tensor in state.items() if "weight" in key]
    for weight in (packed, qrepack.PackedWeight.from_quanto(saved["weight"])):
        plain = weight.repack("plain")
        for found, expected in zip((plain.data, plain.scale, plain.shift), stored, strict=False):
            assert_same_bits(found, expected)

    before, twin = output_of(module), copy.deepcopy(module)
    twin[0].weight.data.zero_()
    twin.load_state_dict(state)
    quanto.freeze(twin)
    assert_same_bits(output_of(twin), before)


def test_new_pickles_name_only_public_paths():
    embedding = type("Scaled", (nn.Embedding,), {"__module__": __name__})
    globals()["Scaled"] = embedding
    model = nn.Sequential(embedding(8, 256), nn.Embedding(8, 256), nn.Linear(256, 32)).bfloat16()
    entries = {name: {"weights": "qint4", "activations": "none"} for name in "012"}
    scales = {f"{name}.{side}_scale": torch.ones(()) for name in entries for side in ("input", "output")}
    qrepack.requantize(model, model.state_dict() | scales, entries)
    quanto.freeze(model)
    content = pickle.dumps([model, packed := qrepack.PackedWeight.from_quanto(model[2].weight)], protocol=2)
    named = {name.split()[0] for code, name, _ in pickletools.genops(content) if code.name == "GLOBAL"}
    assert {name for name in named if name.startswith("qrepack")} == {"qrepack", "qrepack.pickles"}
    again, weight = pickle.loads(content)
    assert_same_state(again.state_dict(), model.state_dict())
    assert (weight.layout, weight.group_size) == (packed.layout, 128)
    assert_same_bits(weight.dequantize(), packed.dequantize())


@pytest.mark.parametrize("name", ["format_1_pickles/qint4-awq.pt", "format_2/pickles.pt"])
def test_an_old_pickle_opens_in_a_process_that_has_not_imported_qrepack(name):
    assert_succeeds("-c", f"import torch; torch.load({str(Path(__file__).parent / name)!r}, weights_only=False)")
