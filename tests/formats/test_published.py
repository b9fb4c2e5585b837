"""Files that are laid out as published ones load with the right values, or are refused by their format's name."""

import json

import pytest
import torch
from safetensors.torch import load_file

import qrepack
from qrepack._cli.main import main
from tests.support.checkpoints import write_weights
from tests.support.foreign_files import assert_values, declaration, net, qtypes_in
from tests.support.published import FILES, FLOAT8
from tests.support.single_files import narrow_flux_converter, wan

FILE = "./file.safetensors"


@pytest.fixture(autouse=True)
def _inside(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    narrow_flux_converter(monkeypatch)


def under_its_names(model, values):
    """Save the model's config, and have its library rename the decoded floats."""
    if hasattr(model, "save_config"):
        model.save_config("config")
        if values.keys() == model.state_dict().keys():
            return values
        return type(model).from_single_file(values, config="./config", local_files_only=True).state_dict()
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained("config")
    model.config.save_pretrained("floats")
    write_weights("floats/model.safetensors", {key: value.clone() for key, value in values.items()}, {"format": "pt"})
    return type(model).from_pretrained("./floats").state_dict()


def written(name):
    """Write the file and its config. Return the model's class, and the values that it should get."""
    model, state = FILES[name].build()
    # Some models start with zeros, or with memory that was never written.
    state |= {key: torch.randn_like(value) / 20 for key, value in state.items() if value.is_floating_point()}
    if "encoder.embed_tokens.weight" in state:
        state["encoder.embed_tokens.weight"] = state["shared.weight"]
    return type(model), under_its_names(model, FILES[name].write(FILE, state))


@pytest.mark.parametrize("name", FILES)
@pytest.mark.filterwarnings("ignore:.*net.llm_adapter")  # The converter of diffusers 0.36 does not drop it.
def test_it_loads_and_converts(name, capsys):
    cls, expected = written(name)
    weights = "qint8" if FILES[name].codes in ("rotated", "floats") else None

    loaded = qrepack.from_pretrained(cls, FILE, config="./config", weights=weights, dtype="float32")
    assert qtypes_in(loaded)
    assert_values(loaded.requires_grad_(False), expected, 0.01 if weights else 1e-6)

    qrepack.convert(FILE, "./folder", config="./config", weights=weights)
    assert_values(qrepack.from_pretrained(cls, "./folder").requires_grad_(False), expected, 0.015)
    if FILES[name].codes != "floats":
        assert main(["verify", FILE]) == main(["inspect", FILE]) == 0, capsys.readouterr()


@pytest.mark.parametrize(
    "name", ["FLUX.3, rotated", "Qwen-Image-Edit, rotated", "UMT5, scaled float8", "Mistral, float8"]
)
def test_an_export_keeps_what_comfy_reads_beside_the_weights(name):
    written(name)
    qrepack.convert(FILE, "out.safetensors", to="comfy", weights="qint8")
    exported = load_file("out.safetensors")
    key, tensor = FILES[name].extras[-1]
    assert torch.equal(exported[key], tensor)
    assert "scaled_fp8" not in exported


def test_the_marker_of_qwen_image_does_not_stop_another_model():
    model, state = wan()
    write_weights(FILE, state | {"__index_timestep_zero__": torch.zeros(0)})
    assert qrepack.load(model, FILE, weights="qint8").unexpected_keys == []


def test_a_marker_that_the_config_contradicts_is_reported():
    cls, _ = written("Qwen-Image-Edit, rotated")
    with pytest.warns(qrepack.QRepackWarning, match="__index_timestep_zero__"):
        qrepack.from_pretrained(cls, FILE, config="./config", weights="qint8", zero_cond_t=False, strict=False)
    with pytest.raises(qrepack.CheckpointError, match="needs zero_cond_t"):
        qrepack.from_pretrained(cls, FILE, config="./config", weights="qint8", zero_cond_t=False)


def zeros(*shape, dtype=torch.float32):
    return torch.zeros(shape, dtype=dtype)


NVFP4 = {"weight": zeros(512, 128, dtype=torch.uint8), "weight_scale": zeros(512, 16, dtype=FLOAT8)}
NVFP4 |= {"weight_scale_2": zeros(), "input_scale": zeros()}
MXFP8 = {"weight": zeros(512, 256, dtype=FLOAT8), "weight_scale": zeros(512, 8, dtype=torch.uint8)}
W4A8 = {"weight": zeros(512, 128, dtype=torch.int8), "weight_codebook": zeros(16), "weight_s_channel": zeros(512)}
W4A8 |= {"weight_s_rel": zeros(512, 16, dtype=FLOAT8), "comfy_quant": declaration(format="asym_w4a8_int8")}
TORCHAO = {"_weight_qdata": zeros(512, 256, dtype=FLOAT8), "_weight_scale": zeros(512, 1)}


@pytest.mark.parametrize(
    ("name", "tensors", "declared"),
    [
        ("NVFP4", NVFP4, None),
        ("NVFP4", NVFP4, "nvfp4"),
        ("MXFP8", MXFP8, "mxfp8"),
        ("ASYM_W4A8_INT8", W4A8, None),
        ("torchao", TORCHAO, None),
    ],
)
def test_other_formats_are_named_and_not_called_damaged(name, tensors, declared, capsys):
    state = {key: value for key, value in net().state_dict().items() if key != "0.weight"}
    state |= {f"0.{key}": value for key, value in tensors.items()}
    write_weights(FILE, state, declared and {"_quantization_metadata": json.dumps({"layers": {"0": declared}})})
    with pytest.raises(qrepack.CheckpointError, match=f"{name} checkpoint.*does not read"):
        qrepack.load(net(), FILE, weights="qint8")
    for command in (["inspect", FILE], ["verify", FILE], ["convert", FILE, "./folder", "--to", "float"]):
        assert main(command) == 1
        said = "".join(capsys.readouterr())
        assert name in said
        assert "damaged" not in said
