import shutil

import diffusers
import pytest
import torch
from diffusers import DiffusionPipeline, FluxPipeline
from optimum import quanto

import qrepack
from qrepack._cli.main import main
from qrepack._sizes import format_size
from tests.load.test_pipelines import assert_same, files_in
from tests.support.pipelines import image_of, tiny_flux_pipeline

LARGE = ("text_encoder", "text_encoder_2", "transformer")


@pytest.fixture(scope="module")
def floats(tmp_path_factory):
    tiny_flux_pipeline().save_pretrained(folder := tmp_path_factory.mktemp("flux"))
    return folder


@pytest.mark.parametrize(
    ("options", "as_loaded"),
    [
        ({"weights": "qint8"}, {"weights": dict.fromkeys(LARGE, "qint8")}),
        ({"weights": {"vae": "qint8", "transformer": "qint4"}, "exclude": {"transformer": "*.to_q"}}, {}),
        ({"weights": {"transformer": "qint8", "text_encoder": "qint8"}, "exclude": "*.fc1", "dtype": "float32"}, {}),
    ],
)
def test_a_converted_pipeline_is_the_one_that_a_load_quantizes(floats, tmp_path, options, as_loaded):
    report = qrepack.convert(floats, tmp_path, **options)
    expected = qrepack.from_pretrained(DiffusionPipeline, floats, **options | as_loaded)
    assert_same(qrepack.from_pretrained(DiffusionPipeline, tmp_path), expected)
    assert {name.partition(".")[0] for name in report.layouts} == set((options | as_loaded)["weights"])
    assert report.written_bytes == sum(file.stat().st_size for file in tmp_path.glob("*/*.safetensors"))
    assert main(["verify", str(tmp_path)]) == 0


def test_the_command_and_the_way_back_to_floats(floats, tmp_path, capsys):
    assert main(["quantize", str(floats), str(tmp_path / "qint8"), "--weights", "int8"]) == 0
    assert (
        format_size(sum(file.stat().st_size for file in tmp_path.glob("qint8/*/*.safetensors")))
        in capsys.readouterr().out
    )
    assert main(["quantize", str(tmp_path / "qint8"), str(tmp_path / "twice"), "--weights", "int4"]) == 1
    assert "quantized already" in capsys.readouterr().err
    assert main(["convert", str(tmp_path / "qint8"), str(tmp_path / "back"), "--to", "float"]) == 0
    back = FluxPipeline.from_pretrained(tmp_path / "back", torch_dtype=torch.bfloat16)
    quantized = qrepack.from_pretrained(FluxPipeline, tmp_path / "qint8")
    assert torch.equal(back.transformer.proj_out.weight, quantized.transformer.proj_out.weight.dequantize())
    torch.testing.assert_close(image_of(back), image_of(quantized), atol=0.1, rtol=0)


def test_a_variant_gets_the_usual_names(floats, tmp_path):
    folder = shutil.copytree(floats, tmp_path / "float")
    for file in folder.glob("[vt][ar]*/*.safetensors"):
        file.rename(file.with_suffix(".bf16.safetensors"))
    with pytest.raises(qrepack.CheckpointError, match="another variant"):
        qrepack.convert(folder, tmp_path / "out", weights="qint8")
    qrepack.convert(folder, tmp_path / "out", weights="qint8", variant="bf16")
    qrepack.convert(floats, tmp_path / "expected", weights="qint8")
    assert files_in(tmp_path / "out").keys() == files_in(tmp_path / "expected").keys()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "no quantized weights"),
        ({"weights": {"unet": "qint8"}}, "unet"),
        ({"weights": "qint8", "exclude": "nothing"}, "matches no layer"),
        ({"weights": "qint8", "to": "compressed-tensors"}, "subfolder"),
        ({"weights": "qint8", "config": {}}, "one model"),
    ],
)
def test_what_is_refused_writes_nothing(floats, tmp_path, options, message):
    with pytest.raises(qrepack.QRepackError, match=message):
        qrepack.convert(floats, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_the_source_is_replaced_only_on_request(floats, tmp_path):
    before = files_in(folder := shutil.copytree(floats, tmp_path / "flux"))
    with pytest.raises(qrepack.CheckpointError, match="overwrite"):
        qrepack.convert(folder, folder, weights="qint8")
    assert files_in(folder) == before
    qrepack.convert(folder, folder, weights="qint8", overwrite=True)
    expected = qrepack.from_pretrained(FluxPipeline, floats, weights=dict.fromkeys(LARGE, "qint8"))
    assert_same(qrepack.from_pretrained(FluxPipeline, folder), expected)
    shutil.rmtree(folder / "tokenizer")
    with pytest.raises(qrepack.CheckpointError, match="tokenizer is missing"):
        qrepack.convert(folder, tmp_path / "out", to="float")


def test_an_early_pipeline_with_its_files_at_the_top(tmp_path):
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [32]}
    unet = diffusers.UNet2DModel(sample_size=8, layers_per_block=1, **blocks)
    diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()).save_pretrained(flat := tmp_path / "flat")
    for file in list(flat.glob("*/*")):
        file.rename(flat / file.name)
        if not any(file.parent.iterdir()):
            file.parent.rmdir()
    assert main(["verify", str(flat)]) == 0
    qrepack.convert(flat, tmp_path / "out", weights="qint8")
    expected = qrepack.quantize(unet, "qint8").eval()
    noise = torch.randn(1, 3, 8, 8)
    for source, weights in ((flat, {"unet": "qint8"}), (tmp_path / "out", None)):
        pipeline = qrepack.from_pretrained(DiffusionPipeline, source, weights=weights)
        assert quanto.quantization_map(pipeline.unet) == quanto.quantization_map(expected)
        assert torch.equal(pipeline.unet(noise, 5).sample, expected(noise, 5).sample)
