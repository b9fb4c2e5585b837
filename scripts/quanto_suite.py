"""Runs quanto's own tests under `patch()`. A test that does not pass must end the same way without the patch."""

import json
import subprocess
import sys
import tarfile
import tempfile
from collections import Counter
from collections.abc import Collection
from pathlib import Path

RELEASE = "optimum-quanto==0.2.7"
TESTS = Path(__file__).resolve().parents[1] / "build" / RELEASE.replace("==", "-")
SUITES = ["tensor/weights", "tensor/ops", "tensor/test_packed_tensor.py", "nn", "quantize"]
PLUGIN = """
import json, pathlib, pytest, torch

outcomes = {}

@pytest.fixture(autouse=True)
def seed():  # quanto's tests draw unseeded random numbers, and a few compare with tolerances that some draws exceed.
    torch.manual_seed(0)

def pytest_collection_modifyitems(items):
    items[:] = [item for item in items if ONLY is None or item.nodeid in ONLY]

def pytest_runtest_logreport(report):
    if outcomes.get(report.nodeid, "passed") == "passed":
        outcomes[report.nodeid] = report.outcome

def pytest_sessionfinish():
    pathlib.Path(__file__).with_suffix(".json").write_text(json.dumps(outcomes))
"""


def fetch_tests() -> None:
    TESTS.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=TESTS.parent) as folder:
        download = ["download", "--quiet", "--no-deps", "--no-binary=optimum-quanto", f"--dest={folder}", RELEASE]
        subprocess.run([sys.executable, "-m", "pip", *download], check=True)
        with tarfile.open(next(Path(folder).glob("*.tar.gz"))) as archive:
            archive.extractall(folder, [member for member in archive if "/test/" in member.name], filter="data")
        next(Path(folder).glob("*/test")).rename(TESTS)


def outcomes(name: str, setup: str, only: Collection[str] | None = None) -> dict[str, str]:
    (TESTS / f"{name}.py").write_text(f"{setup}\nONLY = {only!r}\n{PLUGIN}")
    (TESTS / "pytest.ini").touch()  # Otherwise pytest would take this project's settings.
    command = [sys.executable, "-m", "pytest", "-qq", "--tb=line", "--disable-warnings", "-p", name, *SUITES]
    status = subprocess.run(command, cwd=TESTS).returncode
    if status not in (0, 1):  # Only with these have all tests been collected and run.
        sys.exit(f"pytest ended with status {status}.")
    return json.loads((TESTS / f"{name}.json").read_text())


def main() -> int:
    if not TESTS.exists():
        fetch_tests()
    patched = outcomes("patched", "import qrepack; qrepack.patch()")
    doubtful = {name for name, outcome in patched.items() if outcome != "passed"}
    stock = outcomes("stock", "", only=doubtful) if doubtful else {}
    print(f"quanto's tests with patch(): {dict(Counter(patched.values()))}")
    changed = sorted(name for name in doubtful if stock.get(name) != patched[name])
    for name in changed:
        print(f"{name}: {stock.get(name)} -> {patched[name]}")
    return 1 if changed or "passed" not in patched.values() else 0


if __name__ == "__main__":
    sys.exit(main())
