"""Which formats can hold a weight, which of them a device can run, and which one it wants."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import NamedTuple

import torch

from .._errors import LayoutError
from .formats import AWQ, FORMATS, LAYOUTS, MARLIN8, PLAIN, Format
from .scoped import set_to

_HALF_DTYPES = (torch.bfloat16, torch.float16)
_TINYGEMM_GROUP_SIZES = (32, 64, 128, 256)
# The matmuls of torch and quanto index their operands with 32-bit integers.
MAX_ELEMENTS = 2**31 - 1


class WeightTraits(NamedTuple):
    qtype: str
    shape: tuple[int, ...]
    group_size: int | None
    dtype: torch.dtype
    zero_points: bool = False
    quantized_activations: bool = False


class DeviceTraits(NamedTuple):
    kind: str  # torch's device type, except that AMD's GPUs are "rocm".
    tinygemm: Format | None = None  # What torch's int4 matmul reads there, if that has been confirmed.
    has_quanto_kernels: bool = False  # Its AWQ and Marlin matmuls.
    has_qrepack_kernels: bool = False
    why_no_toolchain: str | None = None  # This keeps quanto from compiling its matmuls.


def why_not_held(format: Format, weight: WeightTraits) -> str | None:
    """Name the rule that keeps a weight out of a format, with the offending value, or return None."""
    if format.layout == "plain":
        return None
    if len(weight.shape) != 2:
        return f"it holds matrices, and the weight's shape is {list(weight.shape)}"
    if weight.dtype not in _HALF_DTYPES:
        return f"it holds bfloat16 or float16 scales, and the weight's are {weight.dtype}"
    return _why_not_multiples(weight, *format.multiples)


def _why_not_multiples(weight: WeightTraits, outputs: int, inputs: int) -> str | None:
    for count, multiple, side in zip(weight.shape, (outputs, inputs), ("output", "input"), strict=True):
        if count % multiple:
            return f"it needs a multiple of {multiple} {side} features, and the weight has {count}"
    return None


def why_not_run(format: Format, weight: WeightTraits, device: DeviceTraits) -> str | None:
    """Say what keeps quanto's matmul from running a weight in a format that holds it, or return None."""
    if format.layout == "plain":
        return None
    n, k = weight.shape
    group_size = weight.group_size or k
    if format.interleaves_scales:
        if device.tinygemm is None or device.tinygemm.layout != format.layout:
            return "it runs on a CPU" if format.layout == "tinygemm_cpu" else "it needs NVIDIA sm80+ and CUDA 12.1+"
        if format.layout == "tinygemm_cuda" and weight.dtype != torch.bfloat16:
            return f"its matmul takes torch.bfloat16, and the weight is {weight.dtype}"
        if group_size not in _TINYGEMM_GROUP_SIZES:
            return f"its matmul takes groups of {list(_TINYGEMM_GROUP_SIZES)}, and the weight's have {group_size}"
        return f"its matmul takes under 2^31 codes, and the weight has {n * k:,}" if n * k > MAX_ELEMENTS else None
    if not device.has_quanto_kernels:
        return "it needs NVIDIA sm80+ and Linux"
    if format.layout == "marlin8":
        if weight.qtype != "qfloat8_e4m3fn" or weight.quantized_activations:
            return "quanto's matmul takes only qfloat8_e4m3fn weights, with unquantized activations"
        return None if n % 128 == 0 and k % 64 == 0 else _why_not_multiples(weight, 64, 128)
    if weight.dtype != torch.float16:
        return f"its matmul takes torch.float16, and the weight is {weight.dtype}"
    if group_size != 128:
        return f"its matmul takes groups of 128, and the weight's have {group_size}"
    if format.layout == "marlin" and k == group_size:
        return "its matmul ignores the shifts of a weight with one group per row"
    return _why_not_multiples(weight, *((128, 256) if format.layout == "awq" else (256, 128)))


def choose_format(weight: WeightTraits, device: DeviceTraits) -> Format:
    choice = format_or_reason(weight, device)
    return choice if isinstance(choice, Format) else PLAIN[weight.qtype]


def format_or_reason(weight: WeightTraits, device: DeviceTraits) -> Format | str:
    """Choose as quanto does, except where its choice fails, or say why the weight stays plain. It is never marlin."""
    if weight.qtype == "qfloat8_e4m3fn":
        candidate = MARLIN8[weight.qtype]
    elif weight.qtype != "qint4":
        return f"{weight.qtype} runs in the plain layout"
    elif weight.group_size != 128:
        return "it is not in groups of 128"
    elif weight.dtype == torch.float16:
        candidate = AWQ
    elif weight.zero_points:  # A mid would turn their exact zero into an approximate one.
        return "it has zero-points"
    elif device.tinygemm is None:
        return "the device has no int4 matmul"
    else:
        candidate = device.tinygemm
    reason = why_not_held(candidate, weight) or why_not_run(candidate, weight, device)
    if reason is None and not candidate.interleaves_scales:
        reason = device.why_no_toolchain
    return candidate if reason is None else f"not {candidate.layout}, since {reason}"


@dataclass
class _Scope:
    # A task started inside a block inherits its scope, and may outlive the block.
    is_open: bool = True


_plain_scopes: ContextVar[tuple[_Scope, ...]] = ContextVar("qrepack_plain_scopes", default=())


def optimizations_enabled() -> bool:
    scopes = _plain_scopes.get()
    return not scopes or not any(scope.is_open for scope in scopes)


@contextmanager
def only_plain() -> Iterator[None]:
    """Make every device want the plain layout, in this thread or task."""
    scope = _Scope()
    try:
        _plain_scopes.set((*(outer for outer in _plain_scopes.get() if outer.is_open), scope))
        yield
    finally:
        scope.is_open = False


_requested_layout: ContextVar[str | None] = ContextVar("qrepack_requested_layout", default=None)


def requested_layout(layout: str | None) -> AbstractContextManager[None]:
    """Make every device want a layout for the weights that it can run in it, in this thread or task."""
    if layout is not None and layout not in LAYOUTS:
        raise LayoutError(f"There is no layout {layout!r}. Use one of {list(LAYOUTS)}.")
    return set_to(_requested_layout, layout or _requested_layout.get())


def format_in_layout(layout: str, weight: WeightTraits, device: DeviceTraits) -> Format | str:
    """Return the format in which the device runs a weight in a layout, or say why it cannot."""
    formats = [format for format in FORMATS.values() if (format.layout, format.qtype) == (layout, weight.qtype)]
    if not formats:
        return f"it does not hold {weight.qtype}"
    format = device.tinygemm if device.tinygemm in formats and device.tinygemm else formats[0]
    return why_not_held(format, weight) or why_not_run(format, weight, device) or format


def wanted_format(weight: WeightTraits, device: DeviceTraits) -> Format:
    """Choose a weight's format as the caller has asked, and otherwise as the device wants."""
    layout = _requested_layout.get()
    if layout is not None and isinstance(format := format_in_layout(layout, weight, device), Format):
        return format
    return choose_format(weight, device) if optimizations_enabled() else PLAIN[weight.qtype]
