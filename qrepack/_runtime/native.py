"""Loads the native module, and describes tensors and threads to it."""

import os
from contextlib import AbstractContextManager
from contextvars import ContextVar
from functools import cache, lru_cache

import torch  # This comes before the native module, which then finds torch's OpenMP runtime already loaded.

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
    """Make the CPU kernels use one thread fewer inside the block, to leave a core to another busy thread.

    Otherwise that thread would displace one of OpenMP's, and the others would spin while they wait for it. Keep torch's
    own parallel operators out of the block where possible, since each of them starts the spared thread again.
    """
    return set_to(_spared_cores, 1)


@cache
def _cpu_launch(isa: str, count: int) -> lib.Launch:
    return lib.Launch.cpu(isa, count)


def cpu_launch() -> lib.Launch:
    """Describe a kernel launch on the CPU. Every call of a layer comes here, so the usual case is kept short."""
    count = threads() if _spared_cores.get() else torch.get_num_threads()
    return _cpu_launch(_forced_isa.get() or _default_isa, count)


_cuda_launch = lru_cache(maxsize=256)(lib.Launch.cuda)


def cuda_launch(device: torch.device) -> lib.Launch:
    """Describe a kernel launch on a GPU's current stream."""
    return _cuda_launch(device.index, current_raw_stream(device.index))


def why_cuda_unavailable(device: torch.device) -> str:
    with torch.cuda.device(device):
        return lib.why_cuda_unavailable(device.index)


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor's bytes as a flat uint8 view, or as a copy if the tensor is not contiguous."""
    # A single element counts as contiguous whatever its stride, which `view` then refuses.
    return tensor.contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def buffer(tensor: torch.Tensor | None) -> "lib.Buffer":
    """Return the address and the size of a contiguous tensor. The caller must keep the tensor alive."""
    return _NO_BUFFER if tensor is None else (tensor.data_ptr(), tensor.nbytes)
