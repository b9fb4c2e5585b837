"""The first-use checks. torch's layouts are undocumented, so none is trusted until torch itself has confirmed it."""

import platform
import sys
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .._errors import warn
from .._runtime import native
from .._runtime.torch_private import real_tensors
from . import ops
from .packings import PACKINGS, PLAIN, TINYGEMM_CPU, Packing

_GROUP_SIZE = 32
_QUOTED_CHARACTERS = 600


class DeviceTraits(NamedTuple):
    kind: str  # torch's device type, except that AMD's GPUs are "rocm".
    tinygemm: Packing | None = None  # This is the packing that torch's int4 matmul is confirmed to read.
    has_quanto_kernels: bool = False  # Whether the device can run quanto's AWQ and Marlin matmuls.
    has_qrepack_kernels: bool = False
    why_no_toolchain: str | None = None  # This names a missing tool that quanto needs to compile its matmuls.


class _Sample:
    """A small qint4 weight for the checks, whose values are exact in bfloat16.

    Its codes come from a hash of their position, so that the check draws nothing from the random generator.
    """

    def __init__(self, n: int, k: int, dtype: torch.dtype = torch.bfloat16) -> None:
        self.n, self.k, self.groups = n, k, k // _GROUP_SIZE
        self.codes = ((torch.arange(n * k) * 2654435761 % 2**32) >> 28).to(torch.uint8).view(n, k)
        self.plain = self.codes[: n // 2] | self.codes[n // 2 :] << 4
        group = torch.arange(n * self.groups).view(-1, 1)
        self.scale, self.shift = (1 + group % 7).to(dtype), (group % 61).to(dtype)
        grouped = self.plain.view(-1, _GROUP_SIZE)
        self.values = ops.dequantize_bits(grouped, 4, len(group), self.scale, self.shift).view(n, k)

    def pack(self, packing: Packing, device: torch.device | None = None) -> list[Tensor]:
        """Return the codes and then the scales in a packing."""
        source, scale, shift = PLAIN["qint4"].key, self.scale.to(device), self.shift.to(device)
        data = ops.repack(self.plain.to(device), source, packing.key, self.n, self.k)
        return [data, *ops.convert_scales(scale, source, shift, source, packing.key, self.n, self.groups)]

    def comes_back(self, packing: Packing, data: Tensor, *scales: Tensor) -> bool:
        key, plain_key = packing.key, packing.plain.key
        scale, shift = ops.convert_scales(scales[0], key, scales[-1], key, plain_key, self.n, self.groups)
        plain = ops.repack(data, key, plain_key, self.n, self.k)
        values = ops.dequantize(data, key, scale, shift, self.n, self.k, self.groups)
        return _same([plain, scale, shift, values], [self.plain, self.scale, self.shift, self.values])

    def is_read_by(self, matmul: Callable[..., Tensor], data: Tensor, pairs: Tensor) -> bool:
        identity = torch.eye(self.k, dtype=torch.bfloat16, device=data.device)
        return _same([matmul(identity, data, _GROUP_SIZE, pairs).t()], [self.values])


def _same(found: list[Tensor], expected: list[Tensor]) -> bool:
    return all(
        first.shape == second.shape and torch.equal(native.as_bytes(first.cpu()), native.as_bytes(second.cpu()))
        for first, second in zip(found, expected, strict=True)
    )


def text_of(error: BaseException) -> str:
    """Return an exception as short text for a warning. A compiler's long output is cut to its first error."""
    text = str(error).strip()
    start = max(0, text.find("error:") - _QUOTED_CHARACTERS // 4) if len(text) > _QUOTED_CHARACTERS else 0
    return f"{type(error).__name__}: {text[start : start + _QUOTED_CHARACTERS]}"


def why_failing(check: Callable[[], bool]) -> str | None:
    """Run a check, and return None if it holds, or else what went wrong."""
    try:
        return None if check() else "the results differ"
    except torch.OutOfMemoryError:
        raise
    # These arise if one of torch's private operators has changed, or if a kernel cannot be launched.
    except (AssertionError, AttributeError, RuntimeError, TypeError) as error:
        return text_of(error)


def check_cpu() -> Packing | None:
    """Find the variant that torch's matmul reads in this process, or None if qrepack cannot write it."""
    expected, first_isa = TINYGEMM_CPU[_expected_variant()], native.current_isa()
    reasons: list[str | None] = []

    def is_torchs(packing: Packing) -> bool:
        data, pairs = sample.pack(packing)
        return (
            _same([data], [torch._convert_weight_to_int4pack_for_cpu(sample.codes.int(), 2)])
            and sample.is_read_by(torch._weight_int4pack_mm_for_cpu, data, pairs)
            and sample.comes_back(packing, data, pairs)
        )

    def agrees(packing: Packing) -> bool:
        reasons.append(why_failing(lambda: is_torchs(packing)))
        return reasons[-1] is None

    with real_tensors():
        sample = _Sample(176, 64)  # 176 rows give every variant some whole blocks, and all but neon a short last one.
        for isa in dict.fromkeys([first_isa, "portable"]):
            with native.forced_isa(isa):
                found = next(filter(agrees, [expected, *TINYGEMM_CPU.values()]), None)
            if found is not None:
                break
    # Switch to the portable kernels even if they did not match either, since they are the simplest and so the safest.
    if isa != first_isa:
        native.set_default_isa(isa)
    if (found, isa) != (expected, first_isa):
        outcome = (
            "qint4 weights stay in the plain layout, whose matmul is slower"
            if found is None
            else f"Using the {isa} kernels and the {found.variant} variant, which match"
        )
        warn(
            f"qrepack's {first_isa} kernels for the {expected.variant} variant of tinygemm_cpu do not match torch "
            f"{torch.__version__} on this CPU ({reasons[0]}). {outcome}. Please report this."
        )
    return found


def _expected_variant() -> str:
    capability = torch.backends.cpu.get_cpu_capability().lower()
    if platform.machine().lower() in ("aarch64", "arm64"):
        return "sve256" if capability == "sve256" else "neon"
    if sys.platform == "win32":  # No variant of torch's MSVC builds has `pairs_halves`.
        return "avx512_msvc" if capability == "avx512" else "default"
    return capability if capability in ("avx512", "avx2") else "default"


def check_cuda(device: torch.device, expected: DeviceTraits) -> DeviceTraits:
    """Return the expected traits, less whatever fails on the device."""
    traits = expected
    with real_tensors():
        # The kernels take other paths when half of the rows is not a multiple of 64.
        samples, tinygemm = [_Sample(256, 256), _Sample(192, 256, torch.float16)], traits.tinygemm
        if tinygemm and (reason := why_failing(lambda: _torch_reads_tinygemm_cuda(samples[0], tinygemm, device))):
            traits = traits._replace(tinygemm=None)
            warn(
                f"qrepack's tinygemm_cuda layout does not match torch {torch.__version__} on {device} ({reason}). "
                "qint4/bf16 weights stay in the plain layout there, whose matmul is slower. Please report this."
            )
        if reason := native.why_cuda_unavailable(device):
            if native.lib.has_cuda:
                warn(
                    f"qrepack's CUDA kernels cannot run on {device} ({reason}), so the CPU repacks for it. Rebuild "
                    "qrepack with an nvcc that the driver supports, and with this GPU in TORCH_CUDA_ARCH_LIST."
                )
        elif reason := why_failing(lambda: all(_cuda_kernels_agree(sample, device) for sample in samples)):
            warn(
                f"qrepack's CUDA kernels gave wrong results on {device} ({reason}), so the CPU repacks for it. "
                "Please report this."
            )
        else:
            return traits
    return traits._replace(has_qrepack_kernels=False)


def _torch_reads_tinygemm_cuda(sample: _Sample, packing: Packing, device: torch.device) -> bool:
    two_per_byte = (sample.codes[:, ::2] << 4 | sample.codes[:, 1::2]).to(device)
    data, pairs = (tensor.to(device) for tensor in sample.pack(packing))
    theirs = torch._convert_weight_to_int4pack(two_per_byte, packing.inner_k_tiles or 0)
    return _same([data], [theirs]) and sample.is_read_by(torch._weight_int4pack_mm, data, pairs)


def _cuda_kernels_agree(sample: _Sample, device: torch.device) -> bool:
    cpu = torch.device("cpu")
    for packing in PACKINGS.values():
        if packing is packing.plain:
            continue
        if packing.codes.has_offsets:
            packed = sample.pack(packing, device)
            if not (_same(packed, sample.pack(packing)) and sample.comes_back(packing, *packed)):
                return False
        elif not _same(_byte_results(sample, packing, device), _byte_results(sample, packing, cpu)):
            return False
    return _same(_plain_values(sample, device), _plain_values(sample, cpu))


def _plain_values(sample: _Sample, device: torch.device) -> list[Tensor]:
    """Dequantize the sample's bytes as every qtype, with both kinds of offset, for a comparison between devices.

    The scales and shifts are divided by 3 and 7, so that every step of the arithmetic has to round.
    """
    data, n, k = sample.plain.to(device), sample.n, sample.k
    values = []
    finite = (sample.plain & 0xFB | 1).to(device)  # No float8 type has a NaN among these.
    for scale in (sample.scale / 3, sample.scale.float() / 3):
        for key in (packing.key for packing in PLAIN.values() if not packing.codes.has_offsets):
            values.append(ops.dequantize(finite, key, scale[: n // 2].to(device), None, n // 2, k, 1))
        for shift in (sample.shift.to(scale.dtype) / 7, (sample.shift % 16).to(torch.uint8)):
            sides = scale.to(device), shift.to(device)
            values.append(ops.dequantize(data, PLAIN["qint4"].key, *sides, n, k, sample.groups))
            values.append(ops.dequantize(data, PLAIN["qint2"].key, *sides, 2 * n, k, sample.groups // 2))
    return values


def _byte_results(sample: _Sample, packing: Packing, device: torch.device) -> list[Tensor]:
    """Repack and dequantize the sample's bytes as 8-bit codes. The two that are NaN as float8 are replaced."""
    key, plain_key, n, k = packing.key, packing.plain.key, sample.n, sample.k // 2
    codes = (sample.plain - (sample.plain % 128 == 127).to(torch.uint8)).to(device)
    scale = (sample.scale[:n] / 3).to(device)
    data = ops.repack(codes, plain_key, key, n, k)
    shuffled = ops.convert_scales(scale, plain_key, None, plain_key, key, n, 1)
    return [data, *shuffled, ops.repack(data, key, plain_key, n, k), ops.dequantize(data, key, scale, None, n, k, 1)]
