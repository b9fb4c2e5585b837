"""Builds qrepack for this machine's GPU, tests it, sanitizes it and times it, without a network. See docs/gpu.md."""

import argparse
import os
import re
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[1]
WORK = ROOT / "build" / "gpu-check"
SITE = WORK / "site"
IMPORT_FOLDERS = [SITE, *sys.path]
IS_REHEARSAL = os.environ.get("QREPACK_REHEARSAL") == "1"

PYTHON = sys.executable
PYTEST = [PYTHON, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
BENCHMARKS = [PYTHON, "-m", "benchmarks", "--device=cuda"]
BENCHMARKS += ["--scale=0.05", "--repeats=1"] if IS_REHEARSAL else ["--scale=0.25"]
# The build is kept if it is newer than its sources and has code for this GPU.
BUILD = """
import pathlib, subprocess, sys
modules = list(pathlib.Path("qrepack").glob("_native*.so"))
newest = max(path.stat().st_mtime for folder in ("csrc", "cmake") for path in pathlib.Path(folder).rglob("*.*"))
loads = "import sys; sys.path[0] = 'qrepack'; import _native; sys.exit(_native.why_cuda_unavailable(0) or 0)"
if not any(path.stat().st_mtime >= newest for path in modules) or subprocess.call([sys.executable, "-S", "-c", loads]):
    subprocess.check_call([sys.executable, "setup.py", "build_ext", "--inplace"])
"""
BUILD_QUANTO = "import torch, optimum.quanto; torch.ops.quanto.unpack(torch.zeros(1, 1).byte().to({!r}), 4)"
SUMMARY_CHARACTERS = 7900
# The summary has room for only some of the figures. Those that decide a threshold or bound decoding come first.
KEY_FIGURES = re.compile("beats dequantizing|the host's cost")
NO_NVCC = {"CUDA_HOME": str(WORK / "no-toolkit")}


class Step(NamedTuple):
    name: str
    command: list[str]
    environment: dict[str, str] | None = None
    needs_hardware: bool = False


def tests(name: str, *arguments: str, **environment: str) -> Step:
    return Step(name, [*PYTEST, f"--junitxml={WORK / name}.xml", *arguments], environment)


def sanitized(tool: str) -> Step:
    options = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=1", "--kernel-name", "kns=qrepack_"]
    small = tests(tool, "tests/gpu/test_kernels.py", "-k", "small")
    # With torch's caching allocator, a stray access would land in memory that torch owns.
    return Step(tool, [*options, *small.command], {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}, needs_hardware=True)


_SUITES = {name: f"tests/gpu/test_{name}.py" for name in ("kernels", "without_compiler", "behaviour", "offload")}
_SCENARIOS = [
    path.stem for path in sorted(ROOT.glob("benchmarks/*.py")) if re.search("DEVICES =.*cuda", path.read_text())
]
_EARLY_SCENARIOS = ("crossings", "calls", "kernels")
# The steps of one stage run side by side.
FIRST_STAGES = [
    [tests("kernels", _SUITES["kernels"]), tests("no-compiler", _SUITES["without_compiler"], PATH="", **NO_NVCC)],
    *([Step(f"time-{name}", [*BENCHMARKS, f"--only={name}"])] for name in _EARLY_SCENARIOS),
    [sanitized("memcheck"), sanitized("racecheck")],
]
QUANTO_BUILDS = [Step(f"quanto-{device}", [PYTHON, "-c", BUILD_QUANTO.format(device)]) for device in ("cuda", "cpu")]
LAST_STAGES = [
    [
        tests("models", "tests/gpu", *(f"--ignore={path}" for path in _SUITES.values())),
        *(tests(name, _SUITES[name]) for name in ("behaviour", "offload")),
    ],
    [Step("time-models", [*BENCHMARKS, *(f"--only={name}" for name in _SCENARIOS if name not in _EARLY_SCENARIOS)])],
]


def clear_lock(device: str) -> None:
    """Removes the lock that a killed build of quanto's leaves, on which torch before 2.14 would wait for ever."""
    extension = "cpp" if device == "cpu" else device
    for folder in IMPORT_FOLDERS:
        if (quanto := Path(folder, "optimum/quanto")).is_dir():
            (quanto / "library/extensions" / extension / "build/lock").unlink(missing_ok=True)
            return  # A quanto further down the path belongs to another environment, which may be building it now.


def kill(process: subprocess.Popen[str]) -> None:
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


def results_of(report: Path) -> Iterator[str]:
    """Counts the tests in pytest's report, and names those that were skipped."""
    cases = list(ElementTree.parse(report).iter("testcase"))
    skips = [(case.get("name", ""), skip.get("message")) for case in cases for skip in case.iter("skipped")]
    failed = sum(case.find("failure") is not None or case.find("error") is not None for case in cases)
    yield f"{len(cases) - len(skips) - failed} passed, {failed} failed"
    yield from dict.fromkeys(f"{name.partition('[')[0]}: {reason}" for name, reason in skips)


def last_words(log: Path) -> list[str]:
    """Picks the lines of a failed step's log that say most: pytest's list of failures, or else the end."""
    lines = [line.strip()[:160] for line in log.read_text().splitlines() if line.strip()]
    return [line for line in lines if line.startswith(("FAILED", "ERROR"))][:3] or lines[-3:]


class Check:
    def __init__(self, wanted: list[str], seconds: float, architecture: str, out: Path | None = None) -> None:
        self.wanted, self.deadline, self.failed = wanted, time.monotonic() + seconds, False
        self.processes: list[subprocess.Popen[str]] = []
        self.out = out or WORK
        self.table = (self.out / "table.md").open("w", buffering=1)
        self.outcomes: list[str] = []
        self.failures: list[str] = []
        self.figures: list[str] = []
        toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
        self.environment = os.environ | {
            "PATH": os.pathsep.join(map(str, [Path(PYTHON).parent, SITE / "bin", os.environ["PATH"], toolkit])),
            "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), str(SITE), os.environ.get("PYTHONPATH")])),
            "QREPACK_CUDA": "1",
            "QREPACK_TEST_GPU": "required",
            "TORCH_CUDA_ARCH_LIST": architecture,
        }
        if IS_REHEARSAL:
            self.environment["QREPACK_BENCHMARK_WIDTH"] = "128"

    def write(self, line: str) -> None:
        for file in (sys.stdout, self.table):
            print(f"{line}\n", end="", file=file, flush=True)

    def row(self, what: str, result: str, beside: str = "", last: str = "") -> None:
        self.write(f"| {what:<64} | {result:>9} | {beside:<32} | {last:>14} |")

    def run(self, step: Step, *, always: bool = False) -> bool:
        """Runs a step if it is wanted, and writes its rows. Returns False if it failed."""
        if self.wanted and step.name not in self.wanted and not always:
            return True
        if IS_REHEARSAL and step.name.startswith("time-") and not self.wanted:
            self.row(step.name, "skipped", "name it to rehearse it")  # It is slow, and its times would mean nothing.
            return True
        if step.needs_hardware and IS_REHEARSAL:
            self.row(step.name, "skipped", "it needs real hardware")
            self.outcomes.append(f"{step.name}: skipped, since it needs real hardware")
            return True
        started, log, report = time.monotonic(), self.out / f"{step.name}.log", WORK / f"{step.name}.xml"
        report.unlink(missing_ok=True)
        failure = self.execute(step, log)
        counts, *skips = results_of(report) if report.exists() else [failure]
        result, duration = "FAILED" if failure else "ok", f"{time.monotonic() - started:.0f} s"
        self.row(step.name, result, counts, duration)
        skipped = f"{len(skips)} kinds of test skipped" if skips else ""
        self.outcomes.append(f"{step.name}: " + ", ".join(filter(None, [result, counts, skipped, duration])))
        for skip in skips:
            name, _, reason = skip.partition(": ")
            self.row(f"  {name}", "skipped", reason)
        if failure:
            self.failed = True
            self.failures += [f"{step.name}: {line}" for line in last_words(log)]
            print(*log.read_text().splitlines()[-40:], sep="\n", file=sys.stderr, flush=True)
        return not failure

    def execute(self, step: Step, log: Path) -> str:
        """Runs a step's command, and passes on a benchmark's rows as they come. Returns why it failed, if it did."""
        options = {"cwd": ROOT, "env": self.environment | (step.environment or {}), "start_new_session": True}
        with log.open("w", buffering=1) as file:
            if time.monotonic() >= self.deadline:
                return "out of time"
            try:
                pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "errors": "replace"}
                self.processes.append(process := subprocess.Popen(step.command, **pipes, **options))
            except FileNotFoundError:
                return f"there is no {step.command[0]}"
            (alarm := threading.Timer(self.deadline - time.monotonic(), kill, [process])).start()
            try:
                for line in process.stdout:
                    file.write(line)
                    if step.name.startswith("time-") and re.match(r"\| (?!what |--- )", line):
                        self.write(line.rstrip())
                        self.figures.append(" | ".join(filter(None, map(str.strip, line.split("|")))))
            finally:
                alarm.cancel()
        if not process.wait():
            return ""
        return "out of time" if time.monotonic() >= self.deadline else f"exit status {process.returncode}"

    def build_quanto(self, step: Step) -> bool:
        clear_lock(device := step.name.removeprefix("quanto-"))
        try:
            return self.run(step)
        finally:
            clear_lock(device)

    def run_all(self, pool: ThreadPoolExecutor) -> None:
        wheels = sorted(map(str, ROOT.glob(".wheels/*.whl")))
        # They are installed once, which keeps the kernels that quanto has compiled there.
        if wheels and not IS_REHEARSAL and not (SITE / "optimum").exists():
            install = [PYTHON, "-m", "pip", "install", "--no-index", "--no-deps", f"--target={SITE}", *wheels]
            self.run(Step("wheels", install), always=True)
        # quanto's matmuls take minutes to compile, so they do that beside the steps that need none.
        builds = [pool.submit(self.build_quanto, step) for step in QUANTO_BUILDS]
        if not self.run(Step("build", [PYTHON, "-S", "-c", BUILD]), always=True):
            return
        for stage in FIRST_STAGES:
            list(pool.map(self.run, stage))
        has_matmuls, _ = (build.result() for build in builds)
        if not has_matmuls:  # Otherwise every process would spend minutes on failing again.
            self.environment |= NO_NVCC
        for stage in LAST_STAGES:
            list(pool.map(self.run, stage))

    def summary(self, heading: str) -> str:
        """Gives every step's outcome, and then as much of the rest as fits, for a reader who sees only the end."""
        key_figures = [line for line in self.figures if KEY_FIGURES.search(line)]
        # The single row counts of the crossings are many, and the key figures sum them up.
        others = [line for line in self.figures if line not in key_figures]
        others.sort(key=lambda line: " rows, " in line)
        lines = [f"Summary. {heading}", *self.outcomes, *key_figures, *self.failures, *others]
        ending = "Left out: {} lines. table.md has every row."
        room = SUMMARY_CHARACTERS - len(ending) - 10
        count = sum(end <= room for end in accumulate(len(line) + 1 for line in lines))
        return "\n".join(lines if count == len(lines) else [*lines[:count], ending.format(len(lines) - count)])

    def stop(self) -> None:
        self.deadline = 0
        for process in self.processes:
            if process.returncode is None:
                kill(process)


def main() -> int:
    names = ["build", *(step.name for stage in (*FIRST_STAGES, QUANTO_BUILDS, *LAST_STAGES) for step in stage)]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="*", help=f"run only these: {', '.join(names)}")
    parser.add_argument("--seconds", type=float, default=1800 if IS_REHEARSAL else 470, help="when to give up")
    parser.add_argument("--out", type=Path, default=WORK, metavar="FOLDER", help="where the table and the logs go")
    options = parser.parse_args()
    if unknown := set(options.steps) - set(names):
        parser.error(f"there is no step {unknown.pop()!r}; the steps are {', '.join(names)}")

    import torch

    if not torch.cuda.is_available():
        print("gpu-check needs an NVIDIA GPU and a CUDA build of torch, and found no CUDA device.", file=sys.stderr)
        return 1
    for folder in (WORK, options.out):
        folder.mkdir(parents=True, exist_ok=True)
    check = Check(options.steps, options.seconds, "{}.{}".format(*torch.cuda.get_device_capability()), options.out)
    heading = f"{torch.cuda.get_device_name()}, torch {torch.__version__}. The table and logs are in {options.out}."
    if IS_REHEARSAL:
        heading += " This is a rehearsal on the CPU, and its times say nothing of a GPU."
    check.write(f"{heading}\n")
    check.row("what", "qrepack", "beside", "ratio")
    check.row(*["---"] * 4)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with ThreadPoolExecutor(1 if IS_REHEARSAL else 8) as pool:
            try:
                check.run_all(pool)
            finally:
                check.stop()
    finally:
        summary = check.summary(heading)
        (options.out / "summary.txt").write_text(f"{summary}\n")
        print(f"\n{summary}", flush=True)
    return int(check.failed)


if __name__ == "__main__":
    sys.exit(main())
