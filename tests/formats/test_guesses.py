"""Inputs that look like something else, and inputs past the stated limits."""

import json

import pytest
import torch
from torch import nn

import qrepack
from tests.support.checkpoints import assert_holds, write_weights
from tests.support.children import forks, status_of
from tests.support.models import mlp, on_meta, output_of


@pytest.mark.parametrize("name", ["output_scale", "attn_output_scale", "input_scale"])
def test_a_float_parameter_with_a_name_of_quantos(tmp_path, name):
    def build():
        (model := mlp())[1].register_parameter(name, nn.Parameter(torch.full((1,), 3.0)))
        return model

    qrepack.load(model := on_meta(build), write_weights(tmp_path / "a.sft", build().state_dict()), weights="qint8")
    assert (model[0].frozen, getattr(model[1], name).item()) == (True, 3)


def test_a_note_whose_value_is_a_key(tmp_path, checkpoint, skeleton):
    path = write_weights(tmp_path / "a.sft", checkpoint.state, {"trained_last": "0.bias"})
    assert qrepack.load(skeleton, path, quantization_map=checkpoint.map).unexpected_keys == []
    assert_holds(skeleton, checkpoint)


@pytest.mark.parametrize(("key", "shape"), [("a", [2**62] * 65), ("a." * 513, [0])], ids=["rank", "key"])
def test_the_limits_of_a_header(tmp_path, skeleton, key, shape):
    header = json.dumps({key: {"dtype": "F32", "shape": shape, "data_offsets": [0, 0]}}).encode()
    (path := tmp_path / "a.sft").write_bytes(len(header).to_bytes(8, "little") + header)
    with pytest.raises(qrepack.CheckpointError, match="limits are 1,024 and 64"):
        qrepack.load(skeleton, path)


@forks
def test_an_offload_folder_keeps_one_file_open(tmp_path):
    import resource

    def build():
        return nn.Sequential(*(nn.Linear(16, 16) for _ in range(120)))

    def load():
        resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))
        qrepack.load(model := on_meta(build), path, weights="qint8", device_map="disk", offload_folder=tmp_path)
        assert torch.equal(
            output_of(model, torch.ones(1, 16)), output_of(qrepack.quantize(dense, "qint8"), torch.ones(1, 16))
        )

    path = write_weights(tmp_path / "a.sft", (dense := build()).state_dict())
    assert status_of(load) == 0
