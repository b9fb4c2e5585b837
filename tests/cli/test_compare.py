import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file
from tokenizers import processors

import qrepack
from qrepack._cli.main import main
from qrepack._quality.texts import samples_of_text
from tests.quality.test_divergence import language_model
from tests.support.checkpoints import write_weights
from tests.support.pipelines import tiny_sdxl_pipeline, tiny_tokenizer

WORDS = [f"w{number}" for number in range(90)]


def tokenizer():
    result = tiny_tokenizer(WORDS)
    result.model_max_length = 64
    return result


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compare")
    language_model().save_pretrained(folder / "float")
    tokenizer().save_pretrained(folder / "float")
    for qtype in ("qint4", "qint8", "qfloat8"):
        qrepack.convert(folder / "float", folder / qtype, weights=qtype, exclude="lm_head")
    qrepack.convert(folder / "qfloat8", folder / "exported", to="compressed-tensors")
    (folder / "text.txt").write_text(" ".join(WORDS))
    (folder / "blank.txt").write_text("\n")
    (folder / "latin.txt").write_bytes("café au lait".encode("latin-1"))
    write_weights(folder / "tokens.safetensors", {"input_ids": torch.arange(2, 92).view(2, 45)})
    write_weights(folder / "misnamed.safetensors", {"ids": torch.arange(9)})
    write_weights(folder / "beyond.safetensors", {"input_ids": torch.arange(999)})
    return folder


@pytest.fixture
def compare(files, tmp_path, monkeypatch):
    def compare(*arguments):
        assert main(["compare", *map(str, arguments), "--json", str(tmp_path / "result.json")]) == 0
        return json.loads((tmp_path / "result.json").read_text(), parse_constant=pytest.fail)

    monkeypatch.chdir(files)
    return compare


def test_the_command_gives_the_functions_figures(compare, tmp_path, capsys):
    pytest.importorskip("matplotlib")
    model = qrepack.from_pretrained(transformers.AutoModelForCausalLM, "qint4")
    expected = qrepack.compare(language_model(), model, [torch.arange(2, 92).view(2, 45)])
    for samples in (["--text", "text.txt", "--context", 45], ["--samples", "tokens.safetensors"]):
        found = compare("float", "qint4", *samples, "--plot", tmp_path / "chart.svg")
        for name in ("bytes", "reference_bytes", "positions", "divergence", "perplexity", "agreement"):
            assert found[name] == pytest.approx(getattr(expected, name), rel=1e-3)
        assert found["layers"][0]["name"] == expected.layers[0].name
    assert expected.layers[0].name in capsys.readouterr().out
    assert expected.layers[0].name in (tmp_path / "chart.svg").read_text()


def test_either_side_may_be_in_any_format(compare, tmp_path):
    text = ["--text", "text.txt", "--tokens", 30]
    assert compare("float", "float/model.safetensors", *text, "--plot", tmp_path / "chart.png")["divergence"] == 0
    assert compare("qfloat8", "exported", *text)["divergence"] < 1e-5
    found = compare("qint8", "qint4", *text, "--dtype", "bf16", "--no-layers")
    assert (found["positions"], found["layers"]) == (30, [])
    assert found["bytes"] == sum(tensor.nbytes for tensor in load_file("qint4/model.safetensors").values())
    assert found["divergence"] > 10 * compare("float", "qint8", *text)["divergence"] > 0


def test_pipelines_take_a_prompt_from_each_line(compare, tmp_path, capsys):
    pipeline = tiny_sdxl_pipeline()
    pipeline.unet.register_to_config(sample_size=8)
    pipeline.save_pretrained(tmp_path / "float")
    qrepack.convert(tmp_path / "float", tmp_path / "qint8", weights="qint8")
    (tmp_path / "prompts.txt").write_text("a cat\n\ncat\n")
    options = ["--text", tmp_path / "prompts.txt", "--steps", 1]
    found = compare(tmp_path / "float", tmp_path / "qint8", *options)
    assert found["positions"] == 2 * 8 * 8
    assert 20 < found["psnr"] < 100
    assert compare(tmp_path / "float", tmp_path / "float", *options)["psnr"] == "inf"
    for arguments, message in (
        ([tmp_path / "float", tmp_path / "qint8"], "takes a prompt"),
        ([tmp_path / "float/unet", tmp_path / "qint8/unet", *options], "takes no text"),
        ([tmp_path / "float", "qint4", *options], "two forms of one model"),
    ):
        assert main(["compare", *map(str, arguments)]) == 1
        assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "Pass --text"),
        ("--text blank.txt", "holds no text"),
        ("--text latin.txt", "UTF-8"),
        ("--samples misnamed.safetensors", "after input_ids"),
        ("--samples beyond.safetensors", "cannot run these samples"),
        ("--text text.txt --plot chart.doc", ".png"),
    ],
)
def test_bad_samples_get_one_line(files, monkeypatch, capsys, options, message):
    monkeypatch.chdir(files)
    assert main(["compare", "float", "qint4", *options.split()]) == 1
    assert message in capsys.readouterr().err.splitlines()[-1]


def test_a_missing_tokenizer_or_config_is_named(files, tmp_path, capsys):
    folder = shutil.copytree(files / "float", tmp_path / "bare", ignore=shutil.ignore_patterns("*token*"))
    for message in ("no tokenizer", "no config.json"):
        assert main(["compare", str(folder), str(folder), "--text", str(files / "text.txt")]) == 1
        assert message in capsys.readouterr().err
        (folder / "config.json").unlink(missing_ok=True)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_each_window_of_a_text_gets_the_special_tokens(tmp_path, encoding):
    (file := tmp_path / "text.txt").write_text("\r\n".join(WORDS), encoding=encoding)
    framing = tokenizer()
    framing.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", special_tokens=[("<s>", 94), ("</s>", 95)]
    )
    samples = samples_of_text(file, framing, transformers.LlamaConfig(max_position_embeddings=6), tokens=7, context=99)
    assert [sample["input_ids"].tolist() for sample in samples] == [[[94, 2, 3, 4, 5, 95]], [[94, 6, 7, 8, 95]]]
    (sample,) = samples_of_text(file, framing, transformers.T5Config(), tokens=4, context=99)
    assert (sample["input_ids"].tolist(), sample["labels"].tolist()) == ([[94, 2, 3, 95]], [[94, 4, 5, 95]])
