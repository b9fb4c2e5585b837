import json

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

import qrepack
from qrepack._cli.main import main
from qrepack._files.file_access import is_mapped
from tests.support.checkpoints import write_weights
from tests.support.foreign_files import assert_values, comfy_state, declaration, net, qtypes_in, values_in, write_comfy
from tests.support.libraries import relative_error
from tests.support.pipelines import tiny_flux_pipeline

QTYPES = {"int8": "qint8", "int8 by row": "qint8", "e4m3": "qfloat8_e4m3fn", "e5m2": "qfloat8_e5m2"}


@pytest.fixture
def file(tmp_path):
    return tmp_path / "comfy.safetensors"


def loaded(file, **options):
    return (model := net(device="meta")), qrepack.load(model, file, **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", QTYPES)
def test_codes_are_kept_and_scales_take_the_models_dtype(file, kind, dtype):
    stored, values = write_comfy(file, net(dtype).state_dict(), kind=kind)
    model, report = loaded(file)
    assert qtypes_in(model) == dict.fromkeys(["0", "2"], QTYPES[kind])
    assert torch.equal(model.state_dict()["2.weight._data"].view(torch.uint8), stored["2.weight"].view(torch.uint8))
    assert {tensor.dtype for tensor in model.parameters()} == {dtype}
    is_rounded = not torch.equal(stored["0.weight_scale"].to(dtype).float(), stored["0.weight_scale"])
    assert_values(model, values, 2**-7 * is_rounded)
    assert any("rounded" in note for note in report.notes) == is_rounded
    assert "Activation quantization is not applied" in report.notes[0]
    assert report.largest_added_error is None


@pytest.mark.parametrize("way", ["old", "old, in full precision", "notes", "undeclared"])
def test_every_way_to_declare_float8(file, way):
    stored, values = comfy_state(net(torch.float32).state_dict(), ["0", "2"], "e4m3")
    stored, notes = {key: value for key, value in stored.items() if "comfy_quant" not in key}, None
    if way.startswith("old"):
        stored = {key.replace("weight_scale", "scale_weight"): value for key, value in stored.items()}
        stored |= {
            "scaled_fp8": torch.zeros(2 * ("full" in way), dtype=torch.float8_e4m3fn),
            "0.scale_input": torch.ones(()),
        }
    elif way == "notes":
        notes = {"_quantization_metadata": json.dumps({"layers": {name: {"format": "float8_e4m3fn"} for name in "02"}})}
    else:
        stored["0.weight_scale"] = stored["0.weight_scale"].repeat(512)
    write_weights(file, {f"model.diffusion_model.{key}": value for key, value in stored.items()}, notes)
    model, report = loaded(file)
    assert_values(model, values)
    assert bool(report.notes) == ("full" not in way)


def test_a_mapped_import_runs_offloaded(file):
    write_comfy(file, net().state_dict())
    (model, _), x = loaded(file, mmap=True), torch.randn(3, 256).bfloat16()
    assert is_mapped(model[0].weight._data)
    with torch.no_grad():
        expected = loaded(file)[0](x)
        with qrepack.offload(model.eval(), "cpu"):
            assert torch.equal(model(x), expected)
        assert torch.equal(loaded(file, device_map={"0": "disk", "1": "cpu", "2": "disk", "3": "cpu"})[0](x), expected)


def test_rotated_int8_is_quantized_again_only_if_asked(file):
    _, values = write_comfy(file, net(torch.float32).state_dict(), kind="rotated")
    with pytest.raises(qrepack.CheckpointError, match=r"rotated int8.*Pass `weights`"):
        loaded(file)
    model, report = loaded(file, weights="qint8")
    errors = [relative_error(values_in(model)[key].detach(), values[key]) for key in ("0.weight", "2.weight")]
    assert report.largest_added_error == pytest.approx(max(errors), rel=0.01)
    assert max(errors) < 0.01
    assert list(qtypes_in(model)) == ["0", "2"]


def test_weights_keeps_the_codes_that_have_its_qtype_and_follows_patterns(file):
    _, values = write_comfy(file, net(torch.float32).state_dict(), kind="int8")
    model, report = loaded(file, weights="qint8")
    assert_values(model, values)
    assert report.largest_added_error is None
    model, report = loaded(file, weights="qint4", exclude="0")
    assert qtypes_in(model) == {"2": "qint4", "3": "qint4"}
    assert torch.equal(model[0].weight, values["0.weight"])
    assert_values(model, values, 0.08)


def test_unscaled_float8_keeps_its_values(file):
    write_weights(file, stored := {key: value.to(torch.float8_e4m3fn) for key, value in net().state_dict().items()})
    model, _ = loaded(file)
    assert set(qtypes_in(model).values()) == {"qfloat8_e4m3fn"}
    assert_values(model, stored)
    assert model(torch.ones(256, dtype=torch.bfloat16)).isfinite().all()
    assert_values(loaded(file, weights="qint8")[0], stored, 0.01)


def test_scales_that_the_dtype_cannot_hold(file):
    stored, _ = comfy_state(net().state_dict(), ["0"], "e4m3")
    write_weights(file, stored | {"0.weight_scale": torch.tensor(1e-6)})
    with pytest.warns(qrepack.QRepackWarning, match="too small for torch.float16"):
        loaded(file, dtype="float16")
    write_weights(file, stored | {"0.weight_scale": torch.tensor(1e-7)})
    with pytest.raises(qrepack.CheckpointError, match=r"too small for torch\.float16"):
        loaded(file, dtype="float16")
    write_weights(file, stored | {"0.weight_scale": torch.tensor(1e6)})
    with pytest.raises(qrepack.CheckpointError, match="not finite"):
        loaded(file, dtype="float16")


ONE = torch.ones(1)
FAULTS = {
    "no scale": ("int8", {"0.weight_scale": None}, "0 lacks its scale"),
    "no weight": ("int8", {"0.weight": None}, "0 lacks its weight"),
    "no declaration": ("rotated", {"0.comfy_quant": None}, "nothing declares its format"),
    "bare integers": ("int8", {"0.comfy_quant": None, "0.weight_scale": None}, "holds integers"),
    "bare scaled codes": ("e4m3", {"0.comfy_quant": None, "0.weight_scale": None}, "holds scaled codes"),
    "scale by column": ("int8", {"0.weight_scale": torch.ones(1, 256)}, r"shape \[1, 256\]"),
    "two scales": ("e4m3", {"0.scale_weight": ONE}, "two scales"),
    "other type": ("int8", {"0.comfy_quant": declaration(format="float8_e5m2")}, "not the type"),
    "not JSON": ("int8", {"0.comfy_quant": torch.ones(3, dtype=torch.uint8)}, "not valid JSON"),
    "rotation": (
        "int8",
        {"0.comfy_quant": declaration(format="int8_tensorwise", convrot=1, convrot_groupsize=32)},
        "32",
    ),
    "NVFP4": ("int8", {"0.comfy_quant": declaration(format="nvfp4")}, "NVFP4.*does not read"),
    "second scale": ("e4m3", {"0.weight_scale_2": ONE}, "NVFP4"),
    "smoothed": ("e4m3", {"0.pre_quant_scale": ONE}, "0.pre_quant_scale, whose meaning is unknown"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_an_inconsistent_file_is_refused(file, name, capsys):
    kind, changes, message = FAULTS[name]
    stored = comfy_state(net().state_dict(), ["0", "2"], kind)[0] | changes
    write_weights(file, {key: value for key, value in stored.items() if value is not None})
    with pytest.raises(qrepack.CheckpointError, match=message):
        loaded(file, weights="qint8")
    for command in ("inspect", "verify"):
        assert main([command, str(file)]) == 1
        assert len(capsys.readouterr().err.splitlines()) == 1


def test_a_file_that_has_lost_all_its_scales_is_refused(file):
    stored = comfy_state(state := net().state_dict(), ["0", "2"], "e4m3")[0]
    write_weights(file, {key: stored[key] for key in state})
    with pytest.raises(qrepack.CheckpointError, match="scaled codes, and have no scales"):
        loaded(file)
    assert main(["verify", str(file)]) == 1


@pytest.mark.parametrize("layers", [[], ["q"]], ids=["unscaled", "scaled"])
def test_an_embedding_may_have_large_values_without_a_scale(file, tmp_path, layers):
    """flan-T5's embedding reaches 175."""
    table = torch.full((4, 8), 176.0)
    state = {"shared.weight": table.to(torch.float8_e4m3fn), "q.weight": torch.randn(8, 8)}
    write_comfy(file, state, layers, "e4m3")
    qrepack.convert(file, tmp_path / "float", to="float")
    assert torch.equal(load_file(tmp_path / "float/model.safetensors")["shared.weight"].float(), table)


@pytest.mark.parametrize(
    ("key", "name"),
    [
        ("0._weight_qdata", "torchao"),
        ("0.qweight", "GPTQ or AWQ"),
        ("0.weight.absmax", "bitsandbytes"),
        ("0.weight_global_scale", "NVFP4"),
        ("0.weight_scale_inv", "block-scaled float8"),
        ("0.scale", "0.scale, whose meaning is unknown"),
        ("0.weight_packed", "compressed-tensors.*config.json"),
    ],
)
def test_other_formats_are_refused_by_name(file, key, name):
    write_weights(file, {k: value.to(torch.float8_e4m3fn) for k, value in net().state_dict().items()} | {key: ONE})
    with pytest.raises(qrepack.CheckpointError, match=name):
        loaded(file, weights="qint8")


def test_inspect_and_verify(file, capsys):
    stored, _ = write_comfy(file, net().state_dict(), kind="rotated")
    assert main(["inspect", str(file)]) == main(["verify", str(file)]) == 0
    assert "Format: ComfyUI" in (output := capsys.readouterr().out)
    assert "a load needs `weights`" in output
    assert "0 faults in 2 quantized layers" in output
    write_weights(file, stored | {"0.weight_scale": torch.full((512, 1), torch.nan)})
    assert main(["verify", str(file)]) == 1
    assert "0.weight_scale has 512 values that are not finite" in capsys.readouterr().out


@pytest.mark.parametrize("source", ["quanto", "float"])
def test_comfy_kitchen_decodes_what_is_written(tmp_path, file, source):
    kitchen = pytest.importorskip("comfy_kitchen.tensor").TensorWiseINT8Layout
    write_weights(tmp_path / "float", (model := net()).state_dict())
    qrepack.save(qrepack.quantize(model, "qint8"), tmp_path / "quanto")
    options = {"weights": "qint8", "include": "*"} if source == "float" else {}
    qrepack.convert(tmp_path / source, file, to="comfy", **options)
    written = load_file(file)
    assert {key.split(".")[1] for key in written} == {"weight", "bias", "weight_scale", "comfy_quant"}
    for name in qtypes_in(model):
        codes, scale = written[f"{name}.weight"], written[f"{name}.weight_scale"]
        params = kitchen.Params(scale=scale, orig_dtype=torch.bfloat16, orig_shape=tuple(codes.shape))
        assert torch.equal(kitchen.dequantize(codes, params), model.get_submodule(name).weight.dequantize())
        assert json.loads(bytes(written[f"{name}.comfy_quant"].tolist()))["format"] == "int8_tensorwise"
    again, report = loaded(file)
    assert_values(again, values_in(model))
    assert report.notes == []


def test_a_pipelines_component_keeps_its_scales(tmp_path):
    (pipeline := tiny_flux_pipeline()).save_pretrained(tmp_path)
    file, layer = tmp_path / "transformer/diffusion_pytorch_model.safetensors", "transformer_blocks.0.attn.to_q"
    _, values = write_comfy(file, pipeline.transformer.state_dict(), [layer], "e4m3")
    found = qrepack.from_pretrained(type(pipeline), tmp_path).transformer
    assert list(qtypes_in(found)) == [layer]
    assert_values(found, values, 2**-7)


def test_an_export_keeps_what_the_header_says_of_the_model(tmp_path, file):
    kept = {"config": '{"transformer": {"eps": 1e-5}}', "modelspec.license": "MIT", "format": "pt"}
    stored, _ = comfy_state(net().state_dict(), ["0"], "e4m3")
    layers = json.dumps({"layers": {"0": {"format": "float8_e4m3fn"}}})
    write_weights(file, stored, kept | {"modelspec.hash_sha256": "0x1", "_quantization_metadata": layers})
    qrepack.convert(file, out := tmp_path / "out.safetensors", to="comfy", weights="qint8")
    with safe_open(out, "pt") as opened:
        assert {name: note for name, note in opened.metadata().items() if not name.startswith("qrepack.")} == kept
    assert main(["verify", str(out)]) == 0
