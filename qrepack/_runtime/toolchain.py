"""Finds out whether torch could compile a CUDA extension here, and keeps it from waiting for ever when it tries."""

import os
import shutil
import sysconfig
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from torch.utils.file_baton import FileBaton

# Another process may hold the lock for a whole build, as when each GPU has its own.
LOCK_SECONDS = 15 * 60


def why_no_toolchain() -> str | None:
    """Name a tool that torch needs to compile a CUDA extension and would not find, or return None."""
    from torch.utils import cpp_extension

    if not cpp_extension.CUDA_HOME or not shutil.which("nvcc", path=Path(cpp_extension.CUDA_HOME, "bin")):
        return "there is no nvcc in CUDA_HOME"
    for tool in ("ninja", cpp_extension.get_cxx_compiler().split()[-1]):
        if not shutil.which(tool):
            return f"there is no {tool} on the PATH"
    return None if Path(sysconfig.get_path("include"), "Python.h").exists() else "Python's headers are not installed"


def _is_open_in_a_process(path: str) -> bool:
    wanted = os.path.realpath(path)
    for process in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError):
            if any(os.path.realpath(descriptor) == wanted for descriptor in Path("/proc", process, "fd").iterdir()):
                return True
    return False


class _BatonWithTimeout(FileBaton):
    """The build lock of torch before 2.14, with a time limit.

    The lock is a file that its holder keeps open. A killed build leaves the file behind, and torch would wait for it
    for ever.
    """

    def wait(self) -> None:
        path, deadline, misses = self.lock_file_path, time.monotonic() + LOCK_SECONDS, 0
        while os.path.exists(path):
            # The lock counts as stale only after several looks, since a holder closes the file before it removes it.
            misses = 0 if _is_open_in_a_process(path) else misses + 1
            if misses > 2:
                raise TimeoutError(
                    f"no process here holds the lock {path}. If no other machine builds there, delete it"
                )
            if time.monotonic() > deadline:
                raise TimeoutError(f"another process has held the lock {path} for {LOCK_SECONDS} s")
            time.sleep(0.2)


@contextmanager
def bounded_lock_waits() -> Iterator[None]:
    """Make `torch.utils.cpp_extension.load` raise TimeoutError on a lock that is stale, or held for too long."""
    from torch.utils import cpp_extension

    name = "FileLock" if hasattr(cpp_extension, "FileLock") else "FileBaton"
    original = getattr(cpp_extension, name)
    setattr(cpp_extension, name, partial(original, timeout=LOCK_SECONDS) if name == "FileLock" else _BatonWithTimeout)
    try:
        yield
    finally:
        setattr(cpp_extension, name, original)
