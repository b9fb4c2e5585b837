"""Removes each stream wait of qrepack in turn, and checks that a test then fails. It needs the stand-in:

make gpu-rehearsal RUN=scripts/remove_waits.py
"""

import ast
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
WAITS = ("wait_stream", "wait_event", "synchronize", "record_stream")
SUITES = [f"tests/gpu/test_{name}.py" for name in ("stream_order", "scheduler")]


def without_each_wait(source: str) -> Iterator[tuple[ast.Call, str]]:
    """Yields each call that waits, and the source without it."""
    tree = ast.parse(source)
    for statement in ast.walk(tree):
        match statement:
            case ast.Expr(ast.Call(ast.Attribute(attr=name)) as call) if name in WAITS:
                statement.value = ast.Constant(None)
                yield call, ast.unparse(tree)
                statement.value = call


def first_failure(folder: Path) -> str | None:
    command = [sys.executable, "-B", "-m", "pytest", "-qx", "--tb=no", "-p", "no:cacheprovider", *SUITES]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(folder), os.environ["PYTHONPATH"]])}
    output = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True).stdout
    return next(iter(re.findall(r"^(?:FAILED|ERROR) \S+::(\w+)", output, re.MULTILINE)), None)


def main() -> int:
    survivors = 0
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        shutil.copy(ROOT / "pyproject.toml", folder)
        for package in ("qrepack", "tests"):
            shutil.copytree(ROOT / package, folder / package, ignore=shutil.ignore_patterns("__pycache__"))
        if failure := first_failure(folder):
            sys.exit(f"{failure} fails with every wait in place.")
        for path in sorted(set(folder.glob("qrepack/**/*.py")) - set(folder.glob("qrepack/_bench/*"))):
            source = path.read_text()
            for call, changed in without_each_wait(source):
                path.write_text(changed)
                survivors += (failure := first_failure(folder)) is None
                print(f"{path.name}:{call.lineno} {ast.unparse(call)}: {failure or 'NO TEST FAILS'}", flush=True)
            path.write_text(source)
    return int(survivors > 0)


if __name__ == "__main__":
    sys.exit(main())
