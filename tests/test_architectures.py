"""Which GPU architectures a build compiles for. nvcc and nvidia-smi are scripts here."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from .support.processes import ROOT

CMAKE = shutil.which("cmake")
NVCC = '[ "$1" = --list-gpu-code ] && echo sm_75 sm_80 sm_86 sm_87 sm_89 sm_90 sm_120 || echo "$@"'
EVERYTHING = "compute_75 sm_75 sm_80 sm_86 sm_89 sm_90 sm_120"

pytestmark = pytest.mark.skipif(sys.platform == "win32" or not CMAKE, reason="it needs cmake and a POSIX shell")


def compile_fatbin(folder, wanted, nvidia_smi="exit 9"):
    for name, script in {"nvcc": NVCC, "nvidia-smi": nvidia_smi}.items():
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o755)
    environment = {"PATH": f"{folder}:{os.environ['PATH']}", "TORCH_CUDA_ARCH_LIST": wanted}
    command = [CMAKE, "-DOUTPUT=unused", "-P", ROOT / "cmake" / "fatbin.cmake"]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("wanted", "nvidia_smi", "expected", "skipped"),
    [
        ("", "echo 'NVML 580.1 failed'; exit 9", EVERYTHING, []),
        ("All", "echo 8.6", EVERYTHING, []),
        ("", "echo 8.6; echo 8.6; echo 9.0", "sm_86 compute_86 sm_90 compute_90", []),
        ("", "echo 14.0", "compute_75", ["14.0+PTX"]),
        ("Turing;9.0a", "echo 8.6", "sm_75 compute_75 sm_90", []),
        ("6.1 7.0 8.6", "exit 9", "sm_86", ["6.1", "7.0"]),
    ],
)
def test_the_architectures(tmp_path, wanted, nvidia_smi, expected, skipped):
    result = compile_fatbin(tmp_path, wanted, nvidia_smi)
    assert result.returncode == 0, result.stderr
    assert re.findall(r",code=(\w+)", result.stdout) == expected.split()
    assert re.findall(r"architecture\s+(\S+),", result.stderr) == skipped


def test_a_misspelt_architecture_is_refused(tmp_path):
    result = compile_fatbin(tmp_path, "sm_86")
    assert result.returncode != 0
    assert "'sm_86'" in result.stderr
