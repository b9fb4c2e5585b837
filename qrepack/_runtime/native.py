"""Loads the native module, and describes tensors and threads to it."""

import os
from contextlib import AbstractContextManager
from contextvars import ContextVar
from functools import cache

import torch  # Before the native module, which then finds torch's OpenMP runtime already loaded.

from .._errors import QRepackError
from .scoped import set_to
from .torch_private import current_raw_stream

try:
    from .. import _native as lib
except ImportError as error:
    raise ImportError(
        f"qrepack's native module did not load ({error}). It is built for one Python version and platform, and a "
        "source folder has none until it is built: run `pip install .` with this Python, and start outside the "
        "source folder, or use `pip install -e .`."
    ) from error

__all__ = ["lib"]

FLOAT_TYPES = {
    torch.bfloat16: lib.FloatType.bfloat16,
    torch.float16: lib.FloatType.float16,
    torch.float32: lib.FloatType.float32,
}
_ISA_VARIABLE = "QREPACK_CPU_ISA"
_NO_BUFFER = (0, 0)


def _initial_isa() -> str:
    supported = lib.supported_isas()
    isa = os.environ.get(_ISA_VARIABLE) or supported[0]
    if isa not in supported:
        raise QRepackError(f"{_ISA_VARIABLE} is {isa!r}, but this CPU runs only {supported}. Unset it or pick one.")
    return isa


_default_isa = _initial_isa()
_forced_isa: ContextVar[str | None] = ContextVar("qrepack_isa", default=None)
_spared_cores = ContextVar("qrepack_spared_cores", default=0)


def current_isa() -> str:
    return _forced_isa.get() or _default_isa


def set_default_isa(isa: str) -> None:
    global _default_isa
    _default_isa = isa


def forced_isa(isa: str) -> AbstractContextManager[None]:
    return set_to(_forced_isa, isa)


def threads() -> int:
    """Count the threads that a CPU kernel may use here."""
    return max(1, torch.get_num_threads() - _spared_cores.get())


def sparing_a_core() -> AbstractContextManager[None]:
    """Leave a core to another busy thread. OpenMP's would otherwise spin on it, and wait for the one displaced.

    Each of torch's own parallel operators in the block then starts a thread again, so it should have few.
    """
    return set_to(_spared_cores, 1)


@cache
def _cpu_launch(isa: str, count: int) -> lib.Launch:
    return lib.Launch.cpu(isa, count)


def cpu_launch() -> lib.Launch:
    return _cpu_launch(current_isa(), threads())


def cuda_launch(device: torch.device) -> lib.Launch:
    """Use it inside `torch.cuda.device(device)`, which restores the current device afterwards."""
    return lib.Launch.cuda(device.index, current_raw_stream(device.index))


def why_cuda_unavailable(device: torch.device) -> str:
    with torch.cuda.device(device):
        return lib.why_cuda_unavailable(device.index)


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A flat uint8 view, or a copy if the tensor is not contiguous."""
    # A single element counts as contiguous whatever its stride, which `view` then refuses.
    return tensor.contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def buffer(tensor: torch.Tensor | None) -> "lib.Buffer":
    """The memory of a contiguous tensor, which the caller keeps alive."""
    return _NO_BUFFER if tensor is None else (tensor.data_ptr(), tensor.nbytes)
