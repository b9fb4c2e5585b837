import re

import optimum.quanto

import qrepack
from qrepack._cli.main import main
from qrepack._runtime import native
from qrepack._weight import capabilities, first_use
from tests.support.processes import run_python


def test_a_sound_installation(capsys):
    main(["doctor"])
    output = capsys.readouterr().out
    assert all(text in output for text in ("0.2.7", native.current_isa(), "passed their check", "CUDA kernels"))
    assert re.search(r"own matmul up to \d+ rows, else dequ.*: .*qfloat8_e4m3fn/bfloat16", output)
    assert re.search(r"own matmul.*: .*qint4/bfloat16", output)
    with qrepack.use_matmul("quanto"):
        main(["doctor"])
    output = capsys.readouterr().out
    assert "torch's int4 matmul: qint4/bfloat16\n" in output
    assert "torch's int8 matmul: qint8/bfloat16\n" in output


def test_a_failed_check_and_a_foreign_quanto(monkeypatch, capsys):
    monkeypatch.setattr(capabilities, "_described", {})
    monkeypatch.setattr(native, "_default_isa", native.current_isa())
    monkeypatch.setattr(first_use, "why_failing", lambda check: "the results differ")
    monkeypatch.setattr(optimum.quanto, "__version__", "9")
    assert main(["doctor"]) == 1
    output = capsys.readouterr().out
    assert all(text in output for text in ("FAILED", "runs as plain", "pip install optimum-quanto==0.2.7"))


def test_a_missing_native_module():
    code = (
        "import sys; sys.modules['qrepack._native'] = None; from qrepack._cli.main import main; exit(main(['doctor']))"
    )
    result = run_python("-c", code)
    assert (result.returncode, "pip install ." in result.stdout) == (1, True)
