"""Removes each stream wait of qrepack in turn, and checks that a test then fails. It needs the stand-in:

make gpu-rehearsal RUN=scripts/remove_waits.py
make gpu-rehearsal RUN="scripts/remove_waits.py qrepack/_offload"  # only the waits in these folders or files
"""

import ast
import importlib
import inspect
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).resolve().parents[1]
# These are torch's waits, and qrepack's own functions around them.
WAITS = re.compile(r"wait_stream|wait_event|synchronize|record_stream|_?wait_for_\w+")
SUITES = [f"tests/gpu/test_{name}.py" for name in ("scheduler", "stream_order")]
# Importing these takes longer than the tests do, so each run is a fork of a process that has them.
LIBRARIES = ("optimum.quanto", "peft", "transformers", "diffusers", "accelerate", "hypothesis")
LOG = "pytest.log"


def without_each_wait(source: str) -> Iterator[tuple[ast.Call, str]]:
    """Yields each call that waits, and the source without it."""
    tree = ast.parse(source)
    for statement in ast.walk(tree):
        match statement:
            case ast.Expr(ast.Call(ast.Attribute(attr=name) | ast.Name(id=name)) as call) if WAITS.fullmatch(name):
                statement.value = ast.Constant(None)
                yield call, ast.unparse(tree)
                statement.value = call


class QuickTestsFirst:
    def pytest_collection_modifyitems(self, items: list[pytest.Function]) -> None:
        items.sort(key=lambda item: "@given" in inspect.getsource(item.function))


def first_failure(folder: Path) -> str | None:
    """Runs the tests on the copy of qrepack in the folder."""
    log = folder / LOG
    if not (child := os.fork()):
        try:
            os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), sys.stdout.fileno())
            sys.dont_write_bytecode = True
            sys.path.insert(0, str(folder))
            assert Path(importlib.import_module("qrepack").__file__).is_relative_to(folder)
            arguments = ["-qx", "--tb=short", "-p", "no:cacheprovider", *(str(ROOT / path) for path in SUITES)]
            status = pytest.main(arguments, plugins=[QuickTestsFirst()])
            sys.stdout.flush()
            os._exit(status)
        finally:
            os._exit(pytest.ExitCode.INTERNAL_ERROR)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    failures = re.findall(r"^(?:FAILED|ERROR) \S+::(\w+)", log.read_text(), re.MULTILINE)
    if status and not failures:
        sys.exit(f"{log.read_text()}\npytest ended with status {status}.")
    return next(iter(failures), None)


def main() -> int:
    survivors = 0
    for library in LIBRARIES:
        importlib.import_module(library)
    # torch refuses CUDA after a fork, which a real driver does not survive. The stand-in is only host memory.
    torch.empty(0, device="cuda")
    torch.cuda._is_in_bad_fork = lambda: False
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        shutil.copytree(ROOT / "qrepack", folder / "qrepack", ignore=shutil.ignore_patterns("__pycache__"))
        if failure := first_failure(folder):
            sys.exit(f"{(folder / LOG).read_text()}\n{failure} fails with every wait in place.")
        for path in sorted(set(folder.glob("qrepack/**/*.py")) - set(folder.glob("qrepack/_bench/*"))):
            if not any(path.is_relative_to(folder / wanted) for wanted in sys.argv[1:] or ["qrepack"]):
                continue
            source = path.read_text()
            for call, changed in without_each_wait(source):
                path.write_text(changed)
                survivors += (failure := first_failure(folder)) is None
                print(f"{path.name}:{call.lineno} {ast.unparse(call)}: {failure or 'NO TEST FAILS'}", flush=True)
            path.write_text(source)
    return int(survivors > 0)


if __name__ == "__main__":
    sys.exit(main())
