"""Whatever is in another format's declarations or headers, a load is refused or gives the right values."""

import json
import shutil
import warnings
from contextlib import suppress
from types import SimpleNamespace

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import qrepack
from qrepack._files.sources import Source
from qrepack._formats.checkpoint import Checkpoint
from qrepack._inspect.file_reports import inspect_files, verify_files
from tests.support.checkpoints import write_json, write_weights
from tests.support.foreign_files import assert_values, comfy_state, declaration, net, write_compressed, write_gguf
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


def use(source, build, expected):
    """Return whether a load succeeded. `expected` gives the right values, and raises if the file has none."""
    for command in (inspect_files, verify_files):
        with suppress(qrepack.CheckpointError):
            command(Checkpoint(Source(source).locate()))
    has_loaded = False
    for weights, tolerance in ((None, 1e-6), ("qint8", 0.02)):
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                qrepack.load(model := build(), source, weights=weights)
        except (qrepack.CheckpointError, qrepack.LayoutError):  # Damaged scales may give values that are not finite.
            continue
        assert_values(model.requires_grad_(False), expected(), tolerance)
        has_loaded = True
    return has_loaded


def empty_net():
    return net(torch.float32, "meta")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz")


ROTATED = {"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": 256}
NO_EDIT = ([], "unused", None)


@pytest.fixture(scope="module")
def comfy():
    state, values = comfy_state(net(torch.float32).state_dict(), ["0", "2"], "rotated")
    return state | {f"{name}.comfy_quant": declaration(**ROTATED) for name in "02"}, values


@given(edit=EDITS)
@example(edit=NO_EDIT)
def test_comfys_declarations(root, comfy, edit):
    """The tensors declare the layers too, so no note can change what they mean."""
    state, values = comfy
    notes = {"_quantization_metadata": json.dumps(edited({"layers": dict.fromkeys("02", ROTATED)}, edit))}
    has_loaded = use(write_weights(root / "comfy.safetensors", state, notes), empty_net, lambda: values)
    assert has_loaded or edit != NO_EDIT


@given(suffix=st.sampled_from(SUFFIXES[:3]), tensor=TENSORS)
@example(suffix="weight_scale", tensor=torch.ones(()))
@example(suffix="weight", tensor=torch.ones(512, 256, dtype=torch.int8))
def test_comfys_tensors(root, comfy, suffix, tensor):
    state = with_tensor(comfy[0], f"0.{suffix}", tensor)

    def expected():
        layout = pytest.importorskip("comfy_kitchen.tensor").TensorWiseINT8Layout
        codes, scale = state["0.weight"], state["0.weight_scale"]
        assert (codes.dtype, scale.dtype, suffix != "comfy_quant") == (torch.int8, torch.float32, True)
        params = layout.Params(scale=scale.view(-1, 1), orig_dtype=torch.float32, orig_shape=(512, 256), convrot=True)
        return comfy[1] | {"0.weight": layout.dequantize(codes, params)}

    use(write_weights(root / "comfy.safetensors", state), empty_net, expected)


@pytest.fixture(scope="module")
def float8():
    """Only its keys show that this file is scaled."""
    state, values = comfy_state(net(torch.float32).state_dict(), ["0", "2"], "e4m3")
    return {key: value for key, value in state.items() if not key.endswith("comfy_quant")}, values


@given(suffix=st.sampled_from([*SUFFIXES, "scale_weight", "input_scale"]), tensor=TENSORS)
@example(suffix="weight_scale", tensor=torch.ones(512))
@example(suffix="weight_scale", tensor=torch.ones(256))
@example(suffix="weight_scale", tensor=None)
@example(suffix="input_scale", tensor=None)
def test_the_tensors_of_undeclared_float8(root, float8, suffix, tensor):
    state = with_tensor(float8[0], f"0.{suffix}", tensor)

    def expected():
        assert suffix in ("weight", "weight_scale", "input_scale") or tensor is None
        return float8[1] | {"0.weight": state["0.weight"].float() * state["0.weight_scale"].view(-1, 1)}

    has_loaded = use(write_weights(root / "float8.safetensors", state), empty_net, expected)
    assert has_loaded or suffix != "input_scale"


@pytest.fixture(scope="module")
def gguf_file(root):
    values = write_gguf(root / "sound.gguf", net().state_dict(), reshaped=["2.weight"])
    data_start = pytest.importorskip("gguf").GGUFReader(root / "sound.gguf").data_offset
    content = (root / "sound.gguf").read_bytes()
    return SimpleNamespace(header=content[:data_start], data=content[data_start:], values=values)


@settings(max_examples=200)
@given(start=st.integers(0, 450), insert=st.binary(min_size=1, max_size=4), shift=st.sampled_from([0, 0, 0, 1, -1]))
@example(start=0, insert=b"G", shift=0)
def test_a_gguf_header(root, gguf_file, start, insert, shift):
    sound = gguf_file.header
    start %= len(sound) - len(insert)
    header = sound[:start] + insert + sound[start + len(insert) + shift :]
    (root / "damaged.gguf").write_bytes(header + gguf_file.data)
    assert use(root / "damaged.gguf", empty_net, lambda: gguf_file.values) or header != sound


@pytest.fixture(scope="module")
def compressed(root):
    scheme = {"num_bits": 4, "strategy": "group", "group_size": 32, "symmetric": False}
    values = write_compressed(root / "sound", seeded_llama(), scheme)
    config = seeded_llama().config

    def attempt(damage, changed=dict):
        damage(folder := shutil.copytree(root / "sound", root / "damaged", dirs_exist_ok=True))
        return use(folder, lambda: AutoModelForCausalLM.from_config(config), lambda: values | changed())

    return attempt


@given(edit=EDITS, is_inside=st.booleans())
@example(edit=NO_EDIT, is_inside=True)
def test_the_config_of_compressed_tensors(compressed, edit, is_inside):
    """The tensors' shapes allow only one scheme, so no config can change what they mean."""

    def damage(folder):
        config = json.loads((folder / "config.json").read_text())
        group = config["quantization_config"]["config_groups"]["group_0"]
        parent, name = (group, "weights") if is_inside else (config, "quantization_config")
        parent[name] = edited(parent[name], edit)
        write_json(folder / "config.json", config)

    assert compressed(damage) or edit != NO_EDIT


def nibbles(words):
    return torch.stack([(words >> shift) & 15 for shift in range(0, 32, 4)], dim=-1).flatten(1)


@given(suffix=st.sampled_from(SUFFIXES), tensor=TENSORS)
@example(suffix="weight_g_idx", tensor=torch.ones(64, dtype=torch.int32))
@example(suffix="weight_scale", tensor=torch.ones(64, 2))
def test_the_tensors_of_compressed_tensors(compressed, suffix, tensor):
    layer = "model.layers.0.self_attn.q_proj"
    state = {}

    def damage(folder):
        stored = {key: value.clone() for key, value in load_file(folder / "model.safetensors").items()}
        state.update(with_tensor(stored, f"{layer}.{suffix}", tensor))
        write_weights(folder / "model.safetensors", state)

    def decoded():
        codes = nibbles(state[f"{layer}.weight_packed"])
        zero_points = nibbles(state[f"{layer}.weight_zero_point"].T).T
        groups = state.get(f"{layer}.weight_g_idx", torch.arange(codes.shape[1]) // 32)
        return {f"{layer}.weight": (codes - zero_points[:, groups]) * state[f"{layer}.weight_scale"][:, groups]}

    compressed(damage, decoded)
