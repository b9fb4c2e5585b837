"""Builds the native module with CMake. The metadata is in pyproject.toml."""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


def find_tool(name: str) -> str | None:
    # A virtual environment that is not activated still has its tools beside the interpreter.
    return shutil.which(name) or shutil.which(name, path=str(Path(sys.executable).parent))


def generator_arguments() -> list[str]:
    ninja = find_tool("ninja")
    # Outside a developer prompt, only CMake's Visual Studio generator finds MSVC.
    if ninja is None or (sys.platform == "win32" and not shutil.which("cl") and "CXX" not in os.environ):
        return []
    return ["-GNinja", f"-DCMAKE_MAKE_PROGRAM={ninja}"]


def find_nvcc() -> str | None:
    """Prefers an nvcc of torch's CUDA major version: a newer one's code needs a newer driver than torch does."""
    homes = [Path(os.environ[name]) for name in ("CUDA_HOME", "CUDA_PATH") if name in os.environ]
    # Under build isolation there is no torch to ask.
    probe = subprocess.run(
        [sys.executable, "-c", "import torch; print(torch.version.cuda)"], capture_output=True, text=True
    )
    if (major := probe.stdout.partition(".")[0]).isdigit():
        homes += sorted(Path("/usr/local").glob(f"cuda-{major}*"), reverse=True)
    candidates = [*(shutil.which("nvcc", path=str(home / "bin")) for home in homes), shutil.which("nvcc")]
    return next(filter(None, candidates), None) or shutil.which("nvcc", path="/usr/local/cuda/bin")


class CMakeBuild(build_ext):
    def build_extension(self, extension: Extension) -> None:
        cmake = find_tool("cmake")
        if cmake is None:
            raise RuntimeError("Building qrepack needs CMake 3.18 or newer: run `pip install cmake ninja`.")
        destination = Path(self.get_ext_fullpath(extension.name)).resolve()
        if "CUDACXX" not in os.environ and (nvcc := find_nvcc()):
            os.environ["CUDACXX"] = nvcc
        # A kept CMake cache would point at the tools of an isolated build environment that pip has since deleted.
        with tempfile.TemporaryDirectory() as build:
            configure = [
                *generator_arguments(),
                "-DCMAKE_BUILD_TYPE=Release",
                f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY_RELEASE={destination.parent}",
                f"-DPython_EXECUTABLE={sys.executable}",
                f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
                *shlex.split(os.environ.get("CMAKE_ARGS", "")),
            ]
            subprocess.run([cmake, "-S", str(Path(__file__).resolve().parent), "-B", build, *configure], check=True)
            subprocess.run([cmake, "--build", build, "--config", "Release"], check=True)


setup(ext_modules=[Extension("qrepack._native", sources=[])], cmdclass={"build_ext": CMakeBuild})
