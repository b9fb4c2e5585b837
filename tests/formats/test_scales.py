"""Each scale in a file is applied, or the file is refused by name. The files are laid out as their tools write them."""

import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import qrepack
from tests.support import architectures
from tests.support.checkpoints import write_json, write_weights
from tests.support.foreign_files import assert_values, comfy_state, declaration, net, qtypes_in, values_in
from tests.support.libraries import saved_to, tiny_llama

FLOAT8 = torch.float8_e4m3fn
ONE = torch.ones(1)
PREFIX = "model.diffusion_model."
EXPERTS = "model.layers.1.feed_forward.experts"


@pytest.fixture(autouse=True)
def _inside(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def scaled(values, dims):
    """Return float8 codes, and their scales with as many dimensions."""
    scale = values.abs().amax(dims, keepdim=True) / 448
    return (values / scale).to(FLOAT8), scale


def loaded(state, layers=None, **options):
    notes = layers and {"_quantization_metadata": json.dumps({"layers": layers})}
    model = net(torch.float32, "meta")
    report = qrepack.load(model, write_weights("model.safetensors", state, notes), **options)
    assert report.unexpected_keys == []
    return model


def comfy(kind):
    return comfy_state(net(torch.float32).state_dict(), ["0", "2"], kind)


def without_declarations(state):
    return {key: value for key, value in state.items() if not key.endswith("comfy_quant")}


def refusal_of(action):
    with pytest.raises(qrepack.CheckpointError) as caught:
        action()
    assert "damaged" not in str(caught.value)
    return str(caught.value)


@pytest.fixture
def llama4():
    saved_to("./source", model := architectures.build("llama4_text"))
    state = {key: value.clone() for key, value in load_file("source/model.safetensors").items()}
    return model, state


@pytest.mark.parametrize("has_float8_layers", [False, True])
@pytest.mark.parametrize(("dims", "shape"), [((0, 1, 2), ()), ((1, 2), (-1,)), ((1,), None)], ids=str)
def test_a_stack_of_experts_gets_its_scales(llama4, dims, shape, has_float8_layers):
    model, state = llama4
    values = dict(state)
    for key in (f"{EXPERTS}.gate_up_proj", f"{EXPERTS}.down_proj"):
        state[key], scale = scaled(state[key], dims)
        values[key] = state[key].float() * scale
        state |= {f"{key}_weight_scale": scale if shape is None else scale.view(shape), f"{key}_input_scale": ONE + 1}
    if has_float8_layers:
        key = "model.layers.0.self_attn.k_proj.weight"
        state[key], state[f"{key}_scale"] = scaled(state[key], (0, 1))
        values[key] = state[key].float() * state[f"{key}_scale"]
        state[key.replace("weight", "k_scale")] = ONE + 1
    write_weights("source/model.safetensors", state)
    if has_float8_layers:
        assert_values(qrepack.from_pretrained(type(model), "./source"), values)
    qrepack.convert("./source", "./float", to="float")
    torch.testing.assert_close(load_file("float/model.safetensors"), values, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("suffix", "name"),
    [
        ("_scale_inv", "block-scaled float8"),
        ("_scale", "FBGEMM"),
        ("_weight_scale_2", "NVFP4"),
        ("_blocks", "MXFP4"),
        (".scales", "meaning is unknown"),
        ("_zeros", "meaning is unknown"),
    ],
)
def test_another_scale_of_a_stack_is_refused_by_name(llama4, suffix, name):
    model, state = llama4
    key = f"{EXPERTS}.down_proj"
    state[key], state[key + suffix] = scaled(state[key], (1, 2))
    if name == "meaning is unknown":
        state["lm_head.weight"] = state["lm_head.weight"].to(FLOAT8)
    write_weights("source/model.safetensors", state)
    assert name in refusal_of(lambda: qrepack.from_pretrained(type(model), "./source", weights="qint8"))
    assert name in refusal_of(lambda: qrepack.convert("./source", "./float", to="float"))


def test_float8_with_a_scale_for_each_part_of_a_row():
    values = net(torch.float32).state_dict()
    codes, scale = scaled(values["0.weight"].view(512, 4, 64), 2)
    values["0.weight"] = (codes.float() * scale).flatten(1)
    state = values | {"0.weight": codes.flatten(1), "0.scale_weight": scale}
    assert "Pass `weights`" in refusal_of(lambda: loaded(state))
    assert_values(loaded(state, weights="qint8"), values, 0.01)
    qrepack.convert("model.safetensors", "./float", to="float")
    torch.testing.assert_close(load_file("float/model.safetensors"), dict(values), rtol=0, atol=0)


@pytest.mark.parametrize("scale", [torch.ones(4, 2), torch.ones(512, 8, dtype=torch.uint8)], ids=["tiles", "MXFP8"])
def test_undeclared_block_scales_are_refused_by_name(scale):
    state = without_declarations(comfy("e4m3")[0]) | {"0.weight_scale": scale}
    assert "block-scaled float8" in refusal_of(lambda: loaded(state, weights="qint8"))


def test_undeclared_nvfp4_is_refused_by_name():
    state = net().state_dict() | {"0.weight": torch.ones(512, 128, dtype=torch.uint8), "0.weight_scale_2": ONE}
    assert "NVFP4" in refusal_of(lambda: loaded(state | {"0.weight_scale": torch.ones(512, 16).to(FLOAT8)}))


def test_scales_beside_a_float_layer_and_a_float8_norm():
    state, values = comfy("e4m3")
    state |= {"3.scale_weight": ONE, "3.scale_input": ONE + 1}
    state |= {"1.weight": torch.full((512,), 3.0).to(FLOAT8), "1.scale_weight": ONE / 2}
    model = loaded(state)
    assert_values(model, values | {"1.weight": torch.full((512,), 1.5)})
    assert list(qtypes_in(model)) == ["0", "2"]
    assert "3.weight is torch.float32" in refusal_of(lambda: loaded(state | {"3.scale_weight": ONE * 2}))


def test_a_declaration_without_a_format():
    state, values = comfy("int8 by row")
    assert_values(loaded(state | {"0.comfy_quant": declaration(convrot=False, per_row=True)}), values)
    assert "'bits'" in refusal_of(lambda: loaded(state | {"0.comfy_quant": declaration(bits=4)}))


@pytest.mark.parametrize(("in_keys", "in_notes"), [("", PREFIX), (PREFIX, "")])
def test_notes_that_were_written_for_other_keys(in_keys, in_notes):
    state, values = comfy("int8")
    state = {in_keys + key: value for key, value in without_declarations(state).items()}
    layers = {in_notes + name: {"format": "int8_tensorwise"} for name in ("0", "2", "3", "text_encoder.q")}
    assert_values(loaded(state, layers), values)


def test_notes_that_outlived_the_codes():
    values = net(torch.float32).state_dict()
    assert_values(loaded(values, {"0": {"format": "float8_e4m3fn"}}, weights="qint8"), values, 0.01)


def test_notes_do_not_hide_the_rotation_that_a_tensor_declares():
    state, values = comfy("rotated")
    assert_values(loaded(state, {"0": {"format": "int8_tensorwise"}}, weights="qint8"), values, 0.01)
    with pytest.raises(qrepack.CheckpointError, match="two declarations of 0 differ in 'convrot'"):
        loaded(state, {"0": {"format": "int8_tensorwise", "convrot": False}}, weights="qint8")


@pytest.mark.parametrize("dtype", [FLOAT8, torch.float8_e5m2], ids=str)
def test_one_weight_that_lost_its_scale_among_plain_float8(dtype):
    state = {key: value.to(dtype) for key, value in net().state_dict().items()}
    large = torch.randn(512, 256).clamp(-4, 4) * 30  # T5 has true values of this size.
    assert torch.equal(values_in(loaded(state | {"0.weight": large.to(dtype)}))["0.weight"], large.to(dtype).float())
    with_outlier = torch.randn(512, 256) * 4
    with_outlier[100, 7] = -448
    with pytest.raises(qrepack.CheckpointError, match=r"0\.weight holds scaled codes"):
        loaded(state | {"0.weight": with_outlier.to(dtype)})


@pytest.fixture
def export():
    qrepack.convert(saved_to("./float", tiny_llama()), "./out", to="compressed-tensors", weights="qint4")
    return lambda: qrepack.from_pretrained(AutoModelForCausalLM, "./out", weights="qint8")


def test_a_group_index_that_overflows(export):
    order = {"model.layers.0.mlp.up_proj.weight_g_idx": torch.full((256,), 2**31 - 1, dtype=torch.int32)}
    state = {key: value.clone() for key, value in load_file("out/model.safetensors").items()}
    write_weights("out/model.safetensors", state | order)
    with pytest.raises(qrepack.CheckpointError, match="groups that do not exist"):
        export()


@pytest.mark.parametrize(
    ("groups", "name"), [({"a": {"weights": {"num_bits": 3}}}, "3-bit int"), ({"W4A16": ["Linear"]}, "'W4A16'")]
)
def test_other_schemes_of_compressed_tensors_are_refused_by_name(export, tmp_path, groups, name):
    config = json.loads((tmp_path / "out/config.json").read_text())
    config["quantization_config"]["config_groups"] = groups
    write_json(tmp_path / "out/config.json", config)
    assert name in refusal_of(export)
