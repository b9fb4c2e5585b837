import re

import pytest
import transformers

import qrepack
from qrepack._cli.main import main
from tests.cli.test_compare import WORDS, tokenizer
from tests.support.adapters import tuned
from tests.support.calibration import assert_same_state, llama, stored_bytes
from tests.support.folders import latent_pipeline
from tests.support.pipelines import tiny_sdxl_pipeline

CAUSAL = transformers.AutoModelForCausalLM


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    llama().save_pretrained("float")
    tokenizer().save_pretrained("float")
    (tmp_path / "text.txt").write_text(" ".join(WORDS * 3))


def quantize(words):
    return main(["quantize", *words.split()])


def test_it_fits_the_size_ends_with_the_figures_and_keeps_the_recipe(tmp_path, capsys):
    options = "--calibrate text.txt --max-size 200kB --dtype bf16 --save-recipe recipe.safetensors"
    assert quantize(f"float small --weights qint4 {options}") == 0
    output = capsys.readouterr().out
    assert output.index("Recipe for") < output.index("Quantized ") < output.index("KL divergence")
    expected = float(re.search(r"held back: ([\d.e-]+),", output)[1])
    assert float(re.search(r"KL divergence +([\d.e-]+)", output)[1]) == pytest.approx(expected, rel=0.1)
    assert (tmp_path / "small" / "model.safetensors").stat().st_size <= 200_000
    assert quantize("float again --weights recipe.safetensors") == 0
    assert_same_state(qrepack.from_pretrained(CAUSAL, "again"), qrepack.from_pretrained(CAUSAL, "small"))


def test_a_layer_that_the_recipe_leaves_float_is_put_down_to_it(capsys):
    assert quantize("float large --weights qint4 --calibrate text.txt --max-size 1GB") == 0
    output = capsys.readouterr().out
    assert "the recipe leaves it so" in output
    assert "the patterns" not in output


def test_an_export_with_a_merged_adapter(capsys):
    tuned(llama()).save_pretrained("lora")
    assert quantize("float small --weights qint4 --calibrate text.txt --to compressed-tensors --merge lora") == 0
    output = capsys.readouterr().out
    expected = float(re.search(r"held back: ([\d.e-]+),", output)[1])
    assert float(re.search(r"KL divergence +([\d.e-]+)", output)[1]) == pytest.approx(expected, rel=0.02)


def test_a_pipelines_denoiser_is_calibrated_on_prompts(tmp_path, capsys):
    pipeline = tiny_sdxl_pipeline()
    pipeline.unet.register_to_config(sample_size=8)
    pipeline.save_pretrained("pipeline")
    (tmp_path / "prompts.txt").write_text("a cat\ncat")
    assert quantize("pipeline small --weights qint4 --calibrate prompts.txt --steps 2 --save-recipe r.safetensors") == 0
    assert "PSNR" in capsys.readouterr().out
    found = qrepack.from_pretrained(type(pipeline), "small")
    assert stored_bytes(found.text_encoder) < stored_bytes(pipeline.text_encoder)
    assert_same_state(found.unet, qrepack.quantize(pipeline.unet, "r.safetensors"))


@pytest.mark.parametrize(("source", "remedy"), [("pipeline", "qrepack.calibrate"), ("pipeline/unet", "--calibrate")])
def test_a_source_that_takes_no_text_is_told_no_option_of_compare(source, remedy, capsys):
    latent_pipeline().save_pretrained("pipeline")
    assert quantize(f"{source} small --weights qint4 --calibrate text.txt") == 1
    error = capsys.readouterr().err
    assert remedy in error
    assert "--text" not in error
    assert "--samples" not in error


@pytest.mark.filterwarnings("default:The calibration is kept")
def test_a_refused_destination_does_not_cost_the_calibration(capsys):
    assert quantize("float float --weights qint4 --calibrate text.txt") == 1
    path = re.search(r"--weights (\S+),", capsys.readouterr().err)[1]
    assert quantize(f"float small --weights {path}") == 0


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--max-size 1MB", "only with --calibrate"),
        ("--calibrate absent.txt", "does not exist"),
        ("--calibrate text.txt --max-size 1kB", "least size"),
        ("--calibrate text.txt --max-size small", "max_size is"),
        ("--calibrate text.txt --to comfy", "quanto or compressed-tensors"),
        ("--calibrate text.txt --save-recipe absent/recipe.safetensors", "Cannot write"),
    ],
)
def test_what_is_refused(options, words, tmp_path, capsys):
    assert quantize(f"float small --weights qint4 {options}") == 1
    assert words in capsys.readouterr().err
    assert not (tmp_path / "small").exists()
