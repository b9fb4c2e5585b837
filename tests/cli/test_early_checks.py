import json

import pytest

from qrepack._cli.main import main
from tests.support.processes import run_python

# It ends with 3 as soon as torch is asked for.
_WITHOUT_TORCH = """
import os, sys
sys.addaudithook(lambda event, details: event == "import" and details[0] == "torch" and os._exit(3))
from qrepack._cli.main import main
sys.exit(main(sys.argv[1:]))
"""


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("quantize . out --weights qint5", 2, "'qint5' is no qtype"),
        ("quantize . out --weights bf16", 2, "--to float --dtype bf16"),
        ("convert . out --dtype fp8", 2, "--weights fp8"),
        ("convert . out --max-shard-size big", 1, "such as '5GB'"),
        ("quantize ./absent out --weights int8", 1, "absent does not exist"),
        ("quantize absent/model out --weights int8", 1, "no local file or folder"),
        ("convert . out --merge ./absent:0.5", 1, "absent does not exist"),
        ("convert . out --config ./absent", 1, "absent does not exist"),
        ("inspect absent.safetensors", 1, "absent.safetensors does not exist"),
        ("verify . --subfolder absent", 1, "absent does not exist"),
        ("bench . --quantization-map absent.json", 1, "absent.json does not exist"),
        ("compare ./absent .", 1, "absent does not exist"),
        ("compare . . --text absent.txt", 1, "absent.txt does not exist"),
        ("inspect .", 3, "Importing torch ..."),
    ],
)
def test_a_mistake_is_reported_before_torch_is_imported(arguments, status, message):
    result = run_python("-c", _WITHOUT_TORCH, *arguments.split(), HF_HUB_OFFLINE="1")
    assert (result.returncode, result.stdout) == (status, "")
    assert message in result.stderr


def test_a_missing_path_is_a_fault_in_json(tmp_path, capsys):
    assert main(["verify", str(tmp_path / "absent"), "--json"]) == 1
    assert "does not exist" in json.loads(capsys.readouterr().out)["faults"][0]
