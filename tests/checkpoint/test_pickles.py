"""Pickles that format 1 wrote: a module, its weight and a `PackedWeight` in each layout, beside quanto's state dict."""

import copy
from pathlib import Path

import pytest
import torch
from optimum import quanto
from torch import nn

import qrepack
from qrepack._core.formats import LAYOUTS
from tests.support.models import output_of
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
