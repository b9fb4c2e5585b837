"""Runs quanto's own tests with and without `patch()`, and fails unless every test ends the same way in both runs."""

import subprocess
import sys
import tarfile
import tempfile
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

RELEASE = "optimum-quanto==0.2.7"
SUITES = ["tensor/weights", "tensor/ops", "tensor/test_packed_tensor.py", "nn", "quantize"]
# quanto's tests draw unseeded random numbers, and a few compare with tolerances that some draws exceed.
PLUGIN = """
import pytest, torch

@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)
"""


def fetch_tests(folder: Path) -> Path:
    download = ["download", "--quiet", "--no-deps", "--no-binary=optimum-quanto", f"--dest={folder}", RELEASE]
    subprocess.run([sys.executable, "-m", "pip", *download], check=True)
    with tarfile.open(next(folder.glob("*.tar.gz"))) as archive:
        archive.extractall(folder, [member for member in archive if "/test/" in member.name], filter="data")
    return next(folder.glob("*/test"))


def outcomes(tests: Path, name: str, setup: str) -> dict[str, str]:
    (tests / f"{name}.py").write_text(setup + PLUGIN)
    report = tests / f"{name}.xml"
    subprocess.run([sys.executable, "-m", "pytest", "-qq", "-p", name, f"--junitxml={report}", *SUITES], cwd=tests)
    return {
        f"{case.get('classname')}::{case.get('name')}": case[0].tag if len(case) else "passed"
        for case in ElementTree.parse(report).iter("testcase")
    }


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        tests = fetch_tests(Path(folder))
        stock = outcomes(tests, "stock", "")
        patched = outcomes(tests, "patched", "import qrepack; qrepack.patch()")
    print(f"quanto's tests without patch(): {dict(Counter(stock.values()))}")
    print(f"quanto's tests with patch():    {dict(Counter(patched.values()))}")
    changed = sorted(name for name in stock.keys() | patched.keys() if stock.get(name) != patched.get(name))
    for name in changed:
        print(f"{name}: {stock.get(name)} -> {patched.get(name)}")
    return 1 if changed or "passed" not in patched.values() else 0


if __name__ == "__main__":
    sys.exit(main())
