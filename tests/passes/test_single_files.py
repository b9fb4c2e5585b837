from types import SimpleNamespace

import diffusers
import pytest
import torch
from optimum import quanto
from safetensors.torch import load_file

import qrepack
from qrepack._bench.stand_in import layers_among, stand_in
from qrepack._files.file_access import is_mapped
from tests.support import single_files
from tests.support.checkpoints import write_json, write_weights
from tests.support.foreign_files import assert_values, qtypes_in, values_in, write_comfy, write_gguf

PREFIX = "model.diffusion_model."
only_flux = pytest.mark.parametrize("case", ["flux"], indirect=True)
only_wan = pytest.mark.parametrize("case", ["wan"], indirect=True)


@pytest.fixture(params=["flux", "wan", "sdxl"])
def case(request, tmp_path, monkeypatch):
    model, state = getattr(single_files, request.param)()
    single_files.narrow_flux_converter(monkeypatch)
    model.save_config(config := str(tmp_path / "config"))
    file, cls = str(write_weights(tmp_path / "one.safetensors", state)), type(model)
    layers = [key[:-7] for key, value in state.items() if value.ndim == 2 and "block" in key and key.endswith("weight")]
    return SimpleNamespace(
        **locals(),
        ours=lambda **options: qrepack.from_pretrained(cls, file, **{"config": config} | options),
        theirs=lambda values=state: cls.from_single_file(dict(values), config=config),
    )


def quantized_under_original_names(case, qtype):
    """Write the file as Wan2GP does, and return its values."""
    model = stand_in(
        {name: layer for name, layer in layers_among(case.state).items() if name in case.layers}, case.state
    )
    model.load_state_dict(case.state, assign=True)
    quanto.quantize(model, qtype)
    quanto.freeze(model)
    write_weights(case.file, model.state_dict())
    return values_in(model)


@pytest.mark.parametrize("qtype", ["qint8", "qint4"])
def test_it_equals_diffusers_own_and_then_quantized(case, qtype):
    expected = qrepack.quantize(case.cls.from_single_file(case.file, config=case.config), qtype)
    found = case.ours(weights=qtype)
    assert qtypes_in(found) == qtypes_in(expected)
    assert_values(found, values_in(expected))


def test_load_takes_the_file_with_or_without_the_prefix(case):
    expected = values_in(qrepack.quantize(case.theirs(), "qint8"))
    bare = {key.removeprefix(PREFIX): value for key, value in case.state.items() if "first_stage" not in key}
    for prefix in ("", PREFIX):
        write_weights(case.file, {prefix + key: value for key, value in bare.items()})
        qrepack.load(model := case.cls.from_config(case.model.config), case.file, weights="qint8")
        assert_values(model, expected)


@only_wan
def test_diffusers_own_names_are_not_converted(case):
    write_weights(case.file, {PREFIX + key: value for key, value in case.model.state_dict().items()})
    assert_values(case.ours(weights="qint8"), values_in(qrepack.quantize(case.model, "qint8")))


@pytest.mark.parametrize("qtype", ["qint8", "qfloat8", "qint4", "qint2"])
def test_quantos_codes_are_split_exactly(case, qtype):
    values = quantized_under_original_names(case, qtype)
    assert_values(found := case.ours(), values_in(case.theirs(values)))
    assert len(qtypes_in(found)) >= len(case.layers)


@only_flux
def test_the_rows_of_a_fused_comfy_weight_are_mapped(case):
    _, values = write_comfy(case.file, case.state, [*case.layers, "final_layer.adaLN_modulation.1"], "e4m3")
    assert_values(found := case.ours(mmap=True), values_in(case.theirs(values)))
    assert is_mapped(found.single_transformer_blocks[0].attn.to_v.weight._data)
    assert "norm_out.linear" in qtypes_in(found)


@only_flux
def test_a_gguf_file(case):
    values = write_gguf(case.file, case.state, case.layers, "Q4_0")
    expected = qrepack.quantize(case.theirs(values), "qint8", include="*blocks*")
    assert_values(case.ours(weights="qint8"), values_in(expected))


@only_wan
def test_the_config_is_the_one_that_diffusers_chooses(case, tmp_path, monkeypatch):
    case.model.save_config(tmp_path / "pipeline/transformer")
    paths = diffusers.loaders.single_file_utils.DIFFUSERS_DEFAULT_PIPELINE_PATHS
    kind = diffusers.loaders.single_file_utils.infer_diffusers_model_type(case.state)
    monkeypatch.setitem(paths, kind, {"pretrained_model_name_or_path": str(tmp_path / "pipeline")})
    write_json(tmp_path / "config.json", {"_class_name": "WanModel", "dim": 256})
    expected = values_in(qrepack.quantize(case.model, "qint8"))
    pipeline = {"config": tmp_path / "pipeline"}
    for options in ({"config": None}, pipeline, pipeline | {"subfolder": "transformer"}, {"config": case.model.config}):
        assert_values(case.ours(weights="qint8", **options), expected)
    (tmp_path / "pipeline/transformer/config.json").unlink()
    with pytest.raises(qrepack.CheckpointError, match="hub id as `config`"):
        case.ours(weights="qint8", config=None)


def test_an_incomplete_file_is_refused(case):
    del case.state[f"{case.layers[-1]}.weight"]
    write_weights(case.file, case.state)
    with pytest.raises(qrepack.CheckpointError, match=r"missing|it lacks"):
        case.ours(weights="qint8")


def test_from_single_file_with_a_quanto_config(case):
    floats, config = case.theirs(), diffusers.QuantoConfig("int8", modules_to_not_convert=["to_q"])
    linears = [name for name, module in floats.named_modules() if isinstance(module, torch.nn.Linear)]
    chosen = [name for name in linears if "to_q" not in name and ".time_embedder" not in name]
    expected = qrepack.quantize(floats, "qint8", include=chosen)
    qrepack.patch()
    for source in (case.file, dict(case.state)):
        found = case.cls.from_single_file(source, config=case.config, quantization_config=config)
        assert list(qtypes_in(found)) == chosen
        assert_values(found, values_in(expected))


@only_flux
def test_from_single_file_of_quantized_files(case):
    qrepack.patch()
    assert qtypes_in(case.cls.from_single_file(case.file, config=case.config)) == {}
    for write in (
        lambda: write_comfy(case.file, case.state, case.layers)[1],
        lambda: quantized_under_original_names(case, "qint4"),
    ):
        expected = values_in(case.theirs(write()))
        assert_values(case.cls.from_single_file(case.file, config=case.config), expected)
        with pytest.raises(qrepack.CheckpointError, match="quantized state dict"):
            case.theirs(load_file(case.file))
    assert case.cls.from_single_file(case.file, config=case.config, torch_dtype=torch.bfloat16).dtype == torch.bfloat16


@only_flux
def test_a_single_file_converts_to_folders_and_to_comfy(case, tmp_path):
    expected = values_in(case.theirs(quantized_under_original_names(case, "qint8")))
    qrepack.convert(case.file, comfy := tmp_path / "comfy.safetensors", to="comfy")
    assert case.state.keys() < load_file(comfy).keys()
    qrepack.convert(comfy, tmp_path / "quanto", config=case.config)
    assert_values(qrepack.from_pretrained(case.cls, tmp_path / "quanto"), expected)
    qrepack.convert(comfy, tmp_path / "float", to="float", config=case.config)
    assert_values(case.cls.from_pretrained(tmp_path / "float"), expected)
    qrepack.convert(comfy, tmp_path / "own names")
    assert_values(qrepack.from_pretrained(case.cls, tmp_path / "own names", config=case.config), expected)


def test_comfy_is_not_given_diffusers_names(case, tmp_path):
    qrepack.save(qrepack.quantize(case.model, "qint8"), tmp_path / "quanto")
    (tmp_path / "quanto/config.json").unlink()
    with pytest.raises(qrepack.CheckpointError, match="ComfyUI would not read"):
        qrepack.convert(tmp_path / "quanto", tmp_path / "out.safetensors", to="comfy")
    qrepack.convert(case.file, out := tmp_path / "out.safetensors", to="comfy", weights="qint8")
    assert_values(qrepack.from_pretrained(case.cls, out, config=case.config), values_in(case.theirs()), 0.01)
