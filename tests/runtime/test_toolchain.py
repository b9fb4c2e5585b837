"""Looking for a compiler, and torch's own lock on a build folder."""

import sys

import pytest
from torch.utils import cpp_extension

from qrepack._runtime import toolchain

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="quanto's GPU matmuls are built only on Linux")


@pytest.mark.parametrize("missing", [None, "nvcc", "ninja", "c++"])
def test_a_missing_tool_is_named(tmp_path, monkeypatch, missing):
    (tools := tmp_path / "bin").mkdir()
    for name in {"nvcc", "ninja", "c++"} - {missing}:
        (tools / name).touch(0o755)
    monkeypatch.setattr(cpp_extension, "CUDA_HOME", str(tmp_path))
    monkeypatch.setenv("PATH", str(tools))
    monkeypatch.delenv("CXX", raising=False)
    reason = toolchain.why_no_toolchain()
    assert f"no {missing} " in reason if missing else reason is None


def load_from(folder):
    (source := folder / "empty.cpp").touch()
    with toolchain.bounded_lock_waits():
        cpp_extension.load("never_built", [str(source)], build_directory=str(folder))


@pytest.mark.skipif(hasattr(cpp_extension, "FileLock"), reason="the lock of this torch ends with its holder")
def test_the_lock_of_a_killed_build_is_not_waited_for(tmp_path):
    (tmp_path / "lock").touch()
    with pytest.raises(TimeoutError, match=f"{tmp_path / 'lock'}.*delete it"):
        load_from(tmp_path)
    assert cpp_extension.FileBaton is toolchain.FileBaton


def test_the_lock_of_a_living_build_is_waited_for_but_not_for_ever(tmp_path, monkeypatch):
    monkeypatch.setattr(toolchain, "LOCK_SECONDS", 1)
    if hasattr(cpp_extension, "FileLock"):
        (lock := cpp_extension.FileLock(tmp_path / "lock")).acquire()
    else:
        (lock := cpp_extension.FileBaton(tmp_path / "lock")).try_acquire()
    with pytest.raises(TimeoutError, match=r"has held|could not be acquired"):
        load_from(tmp_path)
    lock.release()
