import pytest
from huggingface_hub import hf_hub_download

import qrepack
from qrepack._cli import bench, subjects
from qrepack._cli.main import main
from tests.support.processes import assert_succeeds


def test_help_does_not_import_torch():
    code = "import sys; from qrepack._cli.main import main; main([]); assert 'torch' not in sys.modules"
    assert "bench" in assert_succeeds("-c", code)


def test_offline_it_says_so_and_uses_a_generated_model(tmp_path):
    output = assert_succeeds("-m", "qrepack", "bench", HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path))
    assert "generated model" in output
    assert "offline" in output
    assert "bit-identical" in output


def test_a_real_model(capsys):
    try:
        hf_hub_download("google/flan-t5-small", "config.json")
    except OSError:
        pytest.skip("the Hugging Face hub is out of reach")
    bench.bench(subjects.hub_subject("google/flan-t5-small"))
    output = capsys.readouterr().out
    assert "bit-identical" in output
    assert "Haus" in output


def test_different_outputs_fail_the_command(monkeypatch, capsys):
    requantize = qrepack.requantize

    def faulty(model, *arguments):
        requantize(model, *arguments)
        model[0][1].bias.data += 1

    monkeypatch.setattr(bench, "choose_subject", lambda: subjects.generated_subject(256, 1))
    monkeypatch.setattr(qrepack, "requantize", faulty)
    assert main(["bench"]) == 1
    assert "outputs differ" in capsys.readouterr().err
