"""Builds qrepack for this machine's GPU, tests it, sanitizes it and times it, without a network. See docs/gpu.md."""

import os
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
WORK = ROOT / "build" / "gpu-check"
SITE = WORK / "site"
SECONDS_IN_ALL = 470
PYTEST = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
MODEL_SUITES = ("models", "behaviour", "offload")
COMPILE_QUANTO = """
import torch, optimum.quanto
torch.ops.quanto.unpack(torch.zeros(1, 1, dtype=torch.uint8, device={device!r}), 4)
"""


class Check:
    def __init__(self, architecture: str) -> None:
        self.deadline = time.monotonic() + SECONDS_IN_ALL
        self.rows: list[list[str]] = []
        self.failed = False
        self.environment = {
            **os.environ,
            "PYTHONPATH": os.pathsep.join(filter(None, [str(SITE), os.environ.get("PYTHONPATH")])),
            "QREPACK_CUDA": "1",
            "QREPACK_TEST_GPU": "required",
            "TORCH_CUDA_ARCH_LIST": architecture,
        }

    def start(self, name: str, command: list[str], **environment: str) -> tuple[str, float, subprocess.Popen[bytes]]:
        print(f"{name} ...", flush=True)
        with log_of(name).open("w") as log:
            process = subprocess.Popen(command, cwd=ROOT, env=self.environment | environment, stdout=log, stderr=log)
        return name, time.monotonic(), process

    def finish(self, name: str, started: float, process: subprocess.Popen[bytes]) -> bool:
        try:
            outcome = "FAILED" if process.wait(max(0, self.deadline - time.monotonic())) else "ok"
        except subprocess.TimeoutExpired:
            process.kill()
            outcome = "FAILED: out of time"
        lines = log_of(name).read_text(errors="replace").strip().splitlines()
        if outcome != "ok":
            self.failed = True
            print("\n".join(lines[-40:]), flush=True)
        summary = next((line for line in reversed(lines) if " passed" in line or " failed" in line), "")
        self.rows.append([name, outcome, summary.strip("= ")[:60], f"{time.monotonic() - started:.0f} s"])
        return outcome == "ok"

    def run(self, name: str, command: list[str], **environment: str) -> bool:
        return self.finish(*self.start(name, command, **environment))


def log_of(name: str) -> Path:
    return WORK / f"{name.replace(' ', '-')}.log"


def run_steps(check: Check) -> None:
    if wheels := sorted((ROOT / ".wheels").glob("*.whl")):
        # Not reinstalled if present, which keeps the kernels that quanto has compiled there.
        install = ["install", "--no-index", "--no-deps", f"--target={SITE}", *map(str, wheels)]
        if not (SITE / "optimum").exists() and not check.run("carried wheels", [sys.executable, "-m", "pip", *install]):
            return
    # quanto's matmuls take minutes to compile, so they do that beside the steps that need none.
    compilers = [
        check.start(f"quanto's {device} build", [sys.executable, "-c", COMPILE_QUANTO.format(device=device)])
        for device in ("cuda", "cpu")
    ]
    is_built = check.run("build", [sys.executable, "setup.py", "build_ext", "--inplace"])
    if is_built:
        check.run("kernel tests", [*PYTEST, "tests/gpu/test_kernels.py"])
        for tool in ("memcheck", "racecheck"):
            options = [f"--tool={tool}", "--error-exitcode=1", "--kernel-name", "kns=qrepack_"]
            # Through `env`, a missing sanitizer is a failed step. With torch's caching allocator, a stray access
            # would land in memory that torch owns.
            command = ["env", "compute-sanitizer", *options, *PYTEST, "tests/gpu/test_kernels.py", "-k", "small"]
            check.run(tool, command, PYTORCH_NO_CUDA_MEMORY_CACHING="1")
    for compiler in compilers:
        check.finish(*compiler)
    if is_built:
        suites = [check.start(f"{name} tests", [*PYTEST, f"tests/gpu/test_{name}.py"]) for name in MODEL_SUITES]
        for suite in suites:
            check.finish(*suite)
        if check.run("benchmarks", [sys.executable, "-m", "benchmarks", "--device=cuda", "--scale=0.25"]):
            table = [line for line in log_of("benchmarks").read_text().splitlines() if line.startswith("|")]
            check.rows += [[cell.strip() for cell in line.strip("|").split("|")] for line in table[2:]]


def main() -> int:
    import torch

    if not torch.cuda.is_available():
        print("gpu-check needs an NVIDIA GPU and a CUDA build of torch, and found no CUDA device.", file=sys.stderr)
        return 1
    WORK.mkdir(parents=True, exist_ok=True)
    check = Check("{}.{}".format(*torch.cuda.get_device_capability()))
    run_steps(check)

    sys.path.insert(0, str(ROOT))
    from qrepack._bench.rows import Row

    print(f"\n{torch.cuda.get_device_name()}, torch {torch.__version__}. The logs are in {WORK.relative_to(ROOT)}.\n")
    print(*(Row(*row) for row in [("what", "qrepack", "beside", "ratio"), ["---"] * 4, *check.rows]), sep="\n")
    return int(check.failed)


if __name__ == "__main__":
    sys.exit(main())
