"""Whatever is in another format's declarations or headers, each use of it succeeds or raises CheckpointError."""

import json
import shutil
import warnings
from contextlib import suppress

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import qrepack
from qrepack._files.sources import Source
from qrepack._formats.checkpoint import Checkpoint
from qrepack._save.survey import inspect
from qrepack._save.verify import verify
from tests.support.checkpoints import write_json, write_weights
from tests.support.foreign_files import comfy_state, net, write_compressed, write_gguf
from tests.support.libraries import seeded_llama

WORDS = st.sampled_from(
    [
        "0",
        "2",
        "layers",
        "format",
        "params",
        "convrot",
        "convrot_groupsize",
        "int8_tensorwise",
        "float8_e4m3fn",
        "weights",
        "num_bits",
        "group_size",
        "strategy",
        "block_structure",
        "symmetric",
        "type",
        "float",
        "group",
        "channel",
        "tensor",
        "block",
        "config_groups",
    ]
)
SCALARS = st.none() | st.booleans() | st.integers() | st.sampled_from([2, 4, 8, 16, 64]) | st.floats() | WORDS
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=3))
EDITS = st.tuples(st.lists(st.integers(0, 30), max_size=4), st.none() | WORDS, VALUES)
TENSORS = st.none() | st.builds(
    torch.ones,
    st.lists(st.sampled_from([0, 1, 2, 8, 64, 256, 512]), max_size=2),
    dtype=st.sampled_from([torch.float32, torch.float8_e4m3fn, torch.int8, torch.uint8, torch.int32, torch.int64]),
)
SUFFIXES = [
    "weight",
    "comfy_quant",
    *(f"weight_{name}" for name in ("scale", "packed", "shape", "zero_point", "g_idx")),
]


def edited(content, edit):
    (path, key, value), child = edit, ""
    parent = root = {"": json.loads(json.dumps(content))}
    for step in path:
        if isinstance(parent[child], dict) and parent[child]:
            parent, child = parent[child], list(parent[child])[step % len(parent[child])]
    parent[child if key is None else key] = value
    return root[""]


def with_tensor(state, key, tensor):
    return {name: value for name, value in (state | {key: tensor}).items() if value is not None}


def use(source, model):
    for step in (
        lambda: inspect(Checkpoint(Source(source).locate())),
        lambda: verify(Checkpoint(Source(source).locate())),
        lambda: qrepack.load(model, source),
        lambda: qrepack.load(model, source, weights="qfloat8"),
    ):
        # Damaged scales may decode to values that cannot be quantized.
        with warnings.catch_warnings(), suppress(qrepack.CheckpointError, qrepack.LayoutError):
            warnings.simplefilter("ignore")
            step()


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz")


@pytest.fixture(scope="module")
def comfy():
    return comfy_state(net().state_dict(), ["0", "2"], "rotated")[0]


@pytest.fixture(scope="module")
def gguf_bytes(root):
    write_gguf(root / "sound.gguf", net().state_dict(), reshaped=["2.weight"])
    return (root / "sound.gguf").read_bytes()


@pytest.fixture(scope="module")
def compressed(root):
    scheme = {"num_bits": 4, "strategy": "group", "group_size": 32, "symmetric": False}
    write_compressed(root / "sound", seeded_llama(), scheme)

    def attempt(damage):
        damage(folder := shutil.copytree(root / "sound", root / "damaged", dirs_exist_ok=True))
        use(folder, AutoModelForCausalLM.from_config(seeded_llama().config))

    return attempt


@given(edit=EDITS)
def test_comfys_declarations(root, comfy, edit):
    layers = {"layers": {name: {"format": "int8_tensorwise", "convrot": True} for name in "02"}}
    notes = {"_quantization_metadata": json.dumps(edited(layers, edit))}
    use(write_weights(root / "comfy.safetensors", comfy, notes), net(device="meta"))


@given(suffix=st.sampled_from(SUFFIXES[:3]), tensor=TENSORS)
def test_comfys_tensors(root, comfy, suffix, tensor):
    use(write_weights(root / "comfy.safetensors", with_tensor(comfy, f"0.{suffix}", tensor)), net(device="meta"))


@settings(max_examples=300)
@given(start=st.integers(0, 450), insert=st.binary(min_size=1, max_size=4), shift=st.sampled_from([0, 0, 0, 1, -1]))
def test_a_gguf_header(root, gguf_bytes, start, insert, shift):
    (root / "damaged.gguf").write_bytes(gguf_bytes[:start] + insert + gguf_bytes[start + len(insert) + shift :])
    use(root / "damaged.gguf", net(device="meta"))


@given(edit=EDITS, is_inside=st.booleans())
def test_the_config_of_compressed_tensors(compressed, edit, is_inside):
    def damage(folder):
        config = json.loads((folder / "config.json").read_text())
        group = config["quantization_config"]["config_groups"]["group_0"]
        parent, name = (group, "weights") if is_inside else (config, "quantization_config")
        parent[name] = edited(parent[name], edit)
        write_json(folder / "config.json", config)

    compressed(damage)


@given(suffix=st.sampled_from(SUFFIXES), tensor=TENSORS)
def test_the_tensors_of_compressed_tensors(compressed, suffix, tensor):
    def damage(folder):
        state = load_file(file := folder / "model.safetensors")
        write_weights(file, with_tensor(state, f"model.layers.0.self_attn.q_proj.{suffix}", tensor))

    compressed(damage)
