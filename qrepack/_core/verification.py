"""The first-use check. torch's layouts are undocumented, so none is trusted until torch itself has confirmed it."""

import platform
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from .._errors import warn
from . import native, ops
from .formats import PLAIN, TINYGEMM_CPU, Format
from .torch_dequantize import dequantize_bits

# Every variant gets whole blocks, and all but neon a short one.
_N, _K, _GROUP_SIZE = 176, 64, 32
_GROUPS = _K // _GROUP_SIZE
_lock = threading.RLock()


def local_tinygemm_cpu() -> Format | None:
    """The variant that torch's matmul reads in this process, or None if qrepack cannot write it."""
    with _lock:
        return _check_cpu()


@cache
def _check_cpu() -> Format | None:
    expected, first_isa = TINYGEMM_CPU[_expected_variant()], native.current_isa()
    with _real_cpu_tensors():
        for isa in dict.fromkeys([first_isa, "portable"]):
            with native.forced_isa(isa):
                found = next(filter(_agrees_with_torch, [expected, *TINYGEMM_CPU.values()]), None)
            if found is not None:
                break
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
            f"{torch.__version__} on this CPU. {outcome}. Please report this."
        )
    return found


def _expected_variant() -> str:
    capability = torch.backends.cpu.get_cpu_capability().lower()
    if platform.machine().lower() in ("aarch64", "arm64"):
        return "sve256" if capability == "sve256" else "neon"
    if sys.platform == "win32":  # MSVC builds never pair halves.
        return "avx512_msvc" if capability == "avx512" else "default"
    return capability if capability in ("avx512", "avx2") else "default"


@contextmanager
def _real_cpu_tensors() -> Iterator[None]:
    """Sets aside whatever the caller is inside of: fake tracing, a default device or autocast."""
    with _disable_current_modes(), torch.device("cpu"), torch.autocast("cpu", enabled=False):
        yield


def _sample() -> tuple[Tensor, Tensor, Tensor]:
    """Codes, scales and shifts. They are hashed, to leave the random generator alone, and exact in bfloat16."""
    codes = ((torch.arange(_N * _K) * 2654435761 % 2**32) >> 28).view(_N, _K)
    group = torch.arange(_N * _GROUPS).view(-1, 1)
    return codes, (1 + group % 7).bfloat16(), (group % 61).bfloat16()


def _agrees_with_torch(format: Format) -> bool:
    codes, scale, shift = _sample()
    plain = (codes[: _N // 2] | codes[_N // 2 :] << 4).to(torch.uint8)
    values = dequantize_bits(plain.view(-1, _GROUP_SIZE), 4, _N * _GROUPS, scale, shift).view(_N, _K)
    source, target = PLAIN[4].key, format.key
    data = ops.repack(plain, source, target, _N, _K)
    (pairs,) = ops.convert_scales(scale, source, shift, source, target, _N, _GROUPS)
    identity = torch.eye(_K, dtype=torch.bfloat16)
    try:
        if not torch.equal(data, torch._convert_weight_to_int4pack_for_cpu(codes.int(), 2)):
            return False
        product = torch._weight_int4pack_mm_for_cpu(identity, data, _GROUP_SIZE, pairs)
    except (AttributeError, RuntimeError, TypeError):  # This torch has changed or dropped the operators.
        return False
    return (
        torch.equal(product.t(), values)
        and torch.equal(ops.repack(data, target, source, _N, _K), plain)
        and torch.equal(ops.dequantize(data, target, scale, shift, _N, _K, _GROUPS), values)
        and all(map(torch.equal, ops.convert_scales(pairs, target, pairs, target, source, _N, _GROUPS), (scale, shift)))
    )
