"""Whole diffusers pipelines: saved, loaded, quantized on the way, moved, offloaded, inspected and verified."""

import errno
import json
import shutil
from functools import partial

import diffusers
import pytest
import torch
from diffusers import DiffusionPipeline, FluxPipeline
from optimum import quanto
from safetensors.torch import load_file, save_file

import qrepack
from qrepack._cli.main import main
from tests.files.test_hub import hub  # noqa: F401
from tests.support.models import layout_of
from tests.support.pipelines import image_of, tiny_flux_pipeline, tiny_sdxl_pipeline
from tests.support.weights import assert_same_state

FLUX = {"transformer": "qint8", "text_encoder_2": "qint4"}
SDXL = {"unet": "qint8", "vae": "qfloat8"}


def quantized(pipeline, weights, **options):
    for name, qtype in weights.items():
        quanto.quantize(getattr(pipeline, name), weights=qtype, **options)
        quanto.freeze(getattr(pipeline, name))
    return qrepack.to_device(pipeline, "cpu")


def assert_same(pipeline, expected):
    assert type(pipeline) is type(expected)
    for name, part in expected.components.items():
        assert type(getattr(pipeline, name)) is type(part)
        if isinstance(part, torch.nn.Module):
            assert_same_state(getattr(pipeline, name).state_dict(), part.state_dict())
    assert torch.equal(image_of(pipeline), image_of(expected))


def files_in(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def flux(tmp_path_factory):
    """A quantized pipeline, its folder, and the folder of the floats that it came from."""
    torch.manual_seed(0)
    root = tmp_path_factory.mktemp("flux")
    (pipeline := tiny_flux_pipeline()).save_pretrained(root / "float")
    qrepack.save(quantized(pipeline, FLUX), root / "quantized", max_shard_size="50KB")
    return pipeline, root / "quantized", root / "float"


@pytest.mark.parametrize(
    ("build", "weights", "budget"), [(tiny_flux_pipeline, FLUX, "160KB"), (tiny_sdxl_pipeline, SDXL, "100KB")]
)
def test_saved_reloaded_moved_and_offloaded(tmp_path, build, weights, budget):
    qrepack.save(original := quantized(build(), weights), tmp_path / "first")
    assert {path.parent.name for path in tmp_path.glob("first/*/quanto_qmap.json")} == set(weights)
    pipeline = qrepack.from_pretrained(type(original), tmp_path / "first")
    assert_same(pipeline, original)
    assert pipeline.config.get("force_zeros_for_empty_prompt") == original.config.get("force_zeros_for_empty_prompt")
    assert qrepack.to_device(pipeline, "cpu") is pipeline
    with qrepack.offload(pipeline, "cpu", max_memory=budget) as handle:
        placed = handle.bytes_moved
        assert torch.equal(image_of(pipeline), image_of(original))
        assert handle.bytes_moved > placed
        qrepack.save(pipeline, tmp_path / "second")
    with pytest.raises(ValueError, match=r"qrepack\.patch"):
        DiffusionPipeline.from_pretrained(tmp_path / "second")
    with qrepack.patch():
        assert_same(DiffusionPipeline.from_pretrained(tmp_path / "second"), original)
    qrepack.to_device(pipeline, "meta")
    models = [part for part in pipeline.components.values() if isinstance(part, torch.nn.Module)]
    assert {parameter.device.type for model in models for parameter in model.parameters()} == {"meta"}


@pytest.mark.parametrize("cls", [DiffusionPipeline, diffusers.AutoPipelineForText2Image])
@pytest.mark.usefixtures("quantos_layouts")
def test_a_class_that_picks_the_pipelines(flux, cls):
    pipeline = qrepack.from_pretrained(cls, flux[1])
    assert_same(pipeline, flux[0])
    assert layout_of(pipeline.text_encoder_2.encoder.block[0].layer[1].DenseReluDense.wi.weight) == "tinygemm_cpu"


def test_save_pretrained_under_the_patch(tmp_path, flux):
    qrepack.patch()
    flux[0].save_pretrained(tmp_path)
    assert_same(FluxPipeline.from_pretrained(tmp_path), flux[0])
    assert_same(qrepack.from_pretrained(FluxPipeline, tmp_path), flux[0])


def test_quantizing_while_loading(flux):
    assert_same(qrepack.from_pretrained(FluxPipeline, flux[2], weights=FLUX), flux[0])
    options = {"weights": FLUX, "exclude": {"transformer": "proj_out"}, "include": ["*_out", "*.wi"]}
    pipeline = qrepack.from_pretrained(FluxPipeline, flux[2], **options)
    assert list(quanto.quantization_map(pipeline.text_encoder_2)) == ["encoder.block.0.layer.1.DenseReluDense.wi"]
    assert set(quanto.quantization_map(pipeline.transformer)) == {
        "transformer_blocks.0.attn.to_add_out",
        "single_transformer_blocks.0.proj_out",
    }


@pytest.mark.parametrize(
    ("options", "vae", "transformer"),
    [
        ({"torch_dtype": torch.float32}, torch.float32, torch.float32),
        ({"dtype": {"vae": "float32"}}, torch.float32, torch.bfloat16),
        ({"dtype": {"vae": torch.bfloat16, "default": torch.float16}}, torch.bfloat16, torch.float16),
    ],
)
def test_dtypes_and_the_device(flux, options, vae, transformer):
    pipeline = qrepack.from_pretrained(FluxPipeline, flux[1], device_map="meta", **options)
    assert (pipeline.vae.dtype, pipeline.transformer.dtype) == (vae, transformer)
    assert pipeline.vae.device.type == pipeline.transformer.device.type == "meta"


def test_components_that_are_passed_in_are_not_read(tmp_path, flux):
    folder = shutil.copytree(flux[1], tmp_path / "flux")
    shutil.rmtree(folder / "transformer")
    next(folder.glob("text_encoder_2/*.safetensors")).write_bytes(b"")
    options = {"transformer": flux[0].transformer, "text_encoder_2": None}
    pipeline = qrepack.from_pretrained(FluxPipeline, tmp_path, subfolder="flux", **options)
    assert (pipeline.transformer, pipeline.text_encoder_2) == (flux[0].transformer, None)


@pytest.mark.parametrize(
    ("options", "as_loaded"),
    [
        ({"weights": "qint8"}, {"weights": dict.fromkeys(["transformer", "text_encoder", "text_encoder_2"], "qint8")}),
        ({"weights": FLUX, "exclude": {"transformer": "proj_out"}, "include": ["*_out", "*.wi"]}, {}),
        ({"weights": {"vae": "qint8", "text_encoder_2": {"*.q": "qint8", "*": "qint4"}}, "group_size": 32}, {}),
    ],
)
def test_quantize_gives_what_a_load_does(flux, options, as_loaded):
    pipeline = FluxPipeline.from_pretrained(flux[2], torch_dtype=torch.bfloat16)
    assert qrepack.quantize(pipeline, **options) is pipeline
    assert_same(pipeline, qrepack.from_pretrained(DiffusionPipeline, flux[2], **options | as_loaded))
    qrepack.quantize(pipeline, **options, device="meta")
    assert pipeline.vae.device.type == pipeline.transformer.device.type == pipeline.text_encoder.device.type == "meta"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": {"unet": "qint8"}}, "unet.*transformer"),
        ({"weights": {}}, "nothing to quantize"),
        ({"weights": {"text_encoder": "qint8", "vae": "qint8", "transformer": "qint5"}}, "qint5"),
        ({"weights": "qint8", "exclude": {"transformer": "nothing"}}, "matches no layer"),
    ],
)
def test_a_mistake_for_one_component_leaves_all_of_them_float(options, message):
    pipeline = tiny_flux_pipeline()
    with pytest.raises(qrepack.QRepackError, match=message):
        qrepack.quantize(pipeline, **options)
    models = [part for part in pipeline.components.values() if isinstance(part, torch.nn.Module)]
    assert not any(map(quanto.quantization_map, models))


def test_a_variant_that_only_some_components_have(tmp_path, flux):
    folder = shutil.copytree(flux[2], tmp_path / "flux")
    for name in ("vae", "transformer"):
        (file := folder / name / "diffusion_pytorch_model.safetensors").rename(file.with_suffix(".bf16.safetensors"))
    assert_same(qrepack.from_pretrained(FluxPipeline, folder, variant="bf16", weights=FLUX), flux[0])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"weights": "qint8"}, TypeError, "dict by component.*transformer"),
        ({"weights": {"unet": "qint8"}}, qrepack.CheckpointError, r"\['unet'\].*transformer"),
        ({"weights": {"vae": "qint8"}, "vae": None}, qrepack.CheckpointError, r"qrepack\.quantize"),
        ({"weights": FLUX, "exclude": {"vae": "*"}}, qrepack.CheckpointError, "only to components that weights names"),
        ({"dtype": {"unet": "float32"}}, qrepack.CheckpointError, "unet"),
        ({"transfomer": None}, TypeError, "'transfomer'.*FluxPipeline"),
        ({"device_map": "balanced"}, qrepack.CheckpointError, r"no device_map.*qrepack\.offload"),
        ({"subfolder": "vae"}, qrepack.CheckpointError, "no model_index.json"),
    ],
)
def test_bad_options(flux, options, error, message):
    for cls in (FluxPipeline, DiffusionPipeline):
        with pytest.raises(error, match=message):
            qrepack.from_pretrained(cls, flux[2], **options)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"../vae": ["diffusers", "AutoencoderKL"]}, "not a folder beside"),
        ({"transformer": ["diffusers", "Unheard"]}, r"diffusers\.Unheard.*transformer="),
    ],
)
def test_a_bad_index(tmp_path, flux, change, message):
    index = shutil.copytree(flux[1], tmp_path / "flux") / "model_index.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | change))
    with pytest.raises(qrepack.CheckpointError, match=message):
        qrepack.from_pretrained(FluxPipeline, index.parent)


def test_saving_over_a_pipeline_whose_other_components_were_quantized(tmp_path, flux):
    folder = shutil.copytree(flux[1], tmp_path / "flux")
    before, pipeline = files_in(folder), quantized(tiny_flux_pipeline(), {"text_encoder": "qint8"})
    with pytest.raises(qrepack.CheckpointError, match=r"text_encoder.model.safetensors is a float checkpoint"):
        qrepack.save(pipeline, folder)
    assert files_in(folder) == before
    qrepack.save(pipeline, folder, overwrite=True)
    qrepack.save(pipeline, tmp_path / "fresh")
    assert files_in(folder) == files_in(tmp_path / "fresh")


def test_a_save_that_fails_changes_nothing(tmp_path, flux, monkeypatch):
    def fill_the_disk(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = files_in(folder := shutil.copytree(flux[1], tmp_path / "flux"))
    pipeline = tiny_flux_pipeline()
    monkeypatch.setattr(type(pipeline.scheduler), "save_pretrained", fill_the_disk)
    with pytest.raises(qrepack.CheckpointError, match="No space left"):
        qrepack.save(quantized(pipeline, FLUX), folder)
    pipeline.text_encoder = torch.nn.Linear(2, 2)
    with pytest.raises(qrepack.CheckpointError, match="text_encoder is a Linear"):
        qrepack.save(pipeline, folder)
    assert files_in(folder) == before


def test_wrapped_components_are_saved_bare(tmp_path, flux):
    class QuantizedFlux(quanto.QuantizedDiffusersModel):
        base_class = diffusers.FluxTransformer2DModel

    wrapped = {"transformer": QuantizedFlux(flux[0].transformer)}
    wrapped["text_encoder"] = torch.compile(flux[0].text_encoder, backend="eager")
    qrepack.save(FluxPipeline(**flux[0].components | wrapped), tmp_path)
    assert_same(qrepack.from_pretrained(FluxPipeline, tmp_path), flux[0])


@pytest.mark.parametrize("is_patched", [False, True])
def test_the_hub_gives_the_maps_and_not_what_is_passed_in(tmp_path, flux, hub, monkeypatch, is_patched):  # noqa: F811
    # An earlier client of version 5 would not know this hub's address.
    monkeypatch.setattr("transformers.utils.hub._hf_api", None, raising=False)
    shutil.copytree(flux[1], hub.folder)
    load = partial(qrepack.from_pretrained, FluxPipeline)
    if is_patched:
        qrepack.patch()
        load = FluxPipeline.from_pretrained
    options = {"cache_dir": tmp_path / "cache", "text_encoder_2": flux[0].text_encoder_2}
    assert_same(load("someone/flux", **options), flux[0])
    assert [path.parent.name for path in tmp_path.glob("cache/*/snapshots/*/*/quanto_qmap.json")] == ["transformer"]
    hub.requests.clear()
    assert_same(load("someone/flux", local_files_only=True, **options), flux[0])
    assert not hub.requests
    if is_patched:
        encoder = type(options.pop("text_encoder_2")).from_pretrained(
            "someone/flux", subfolder="text_encoder_2", **options
        )
        assert_same_state(encoder.state_dict(), flux[0].text_encoder_2.state_dict())


@pytest.mark.usefixtures("quantos_layouts")
def test_inspect(flux, capsys):
    assert main(["inspect", str(flux[1]), "--json"]) == 0
    components = json.loads(capsys.readouterr().out)["components"]
    assert {name: next(iter(part["qtypes"])) for name, part in components.items() if "qtypes" in part} == FLUX
    size = sum(tensor.nbytes for tensor in flux[0].vae.state_dict().values())
    assert components["vae"] == {"class": "AutoencoderKL", "bytes": size, "dtype": "bfloat16"}
    assert main(["inspect", str(flux[1])]) == 0
    printed = capsys.readouterr().out
    assert all(word in printed for word in ("7 components", "FlowMatchEulerDiscreteScheduler", "tinygemm_cpu"))


def test_verify_finds_each_components_faults(tmp_path, flux, capsys):
    folder = shutil.copytree(flux[1], tmp_path / "flux")
    assert main(["verify", str(folder), "--json"]) == 0
    layers = sum(len(quanto.quantization_map(getattr(flux[0], name))) for name in FLUX)
    assert json.loads(capsys.readouterr().out)["layers"] == layers
    shutil.rmtree(folder / "tokenizer")
    (folder / "text_encoder/model.safetensors").unlink()
    next(folder.glob("transformer/*.safetensors")).unlink()
    for name, ending in (("vae", "weight"), ("text_encoder_2", "._scale")):
        file = min(folder.glob(f"{name}/*.safetensors"))
        state = {key: value.clone() for key, value in load_file(file).items()}
        next(value for key, value in state.items() if key.endswith(ending)).fill_(torch.nan)
        save_file(state, file)
    assert main(["verify", str(folder), "--json"]) == 1
    faulty = [fault.partition(":")[0] for fault in json.loads(capsys.readouterr().out)["faults"]]
    assert sorted(faulty) == ["text_encoder", "text_encoder_2", "tokenizer", "transformer", "vae"]
