"""The table of matmuls, and the one function that picks from it.

The choice depends on the device, the weight and the number of input rows, and never on a timing, so results repeat.
A kernel that reads the codes directly wins while reading the weight takes most of the time. With more rows the
arithmetic dominates, and only integer products beat torch's dense matmul. docs/benchmarks.md has the measurements.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from typing import NamedTuple

import torch
from optimum.quanto import QTensor
from torch import Tensor
from torch.nn import functional

from .._runtime.native import FLOAT_TYPES, current_isa
from .._runtime.torch_private import has_matrix_instructions, is_transformed, without_autocast
from .._weight.capabilities import describe
from .._weight.first_use import DeviceTraits
from .._weight.packings import Layout, Packing, why_not_held, why_not_multiples
from .._weight.scheme import WeightTraits
from .._weight.weight import Weight
from .cpu_matmuls import INT8_VECTOR, int4_matmul, int8_matmul, repacking_int4_matmul
from .dense import dense_linear, is_slow_on_cpu, whole_linear
from .gpu_matmuls import MAX_ELEMENTS, gpu_matmul
from .native_matmul import native_matmul
from .preference import is_fastest

# qrepack's CUDA matmul uses no tensor cores, so it stops sooner than those of torch and quanto.
_GPU_ROWS, _OWN_GPU_ROWS = 64, 16
_CPU_ROWS, _CPU_ROWS_WITH_BFLOAT16 = 48, 16
_INTEGER_ROWS_WITH_BFLOAT16, _INTEGER_ROWS_WITH_AMX = 256, 80
# csrc/cpu/matmul/choice.h has an integer kernel for many rows with these, if the groups are of these sizes.
_ISAS_WITH_PANELS = ("avx2", "avx2_vnni", "avx512", "avx512_vnni")
_INTEGER_GROUP_SIZES = (None, *range(32, 257, 32))
_TINYGEMM_GROUP_SIZES = (32, 64, 128, 256)

Call = Callable[[Tensor, Weight, Tensor | None], Tensor | None]


class Matmul(NamedTuple):
    name: str
    layout: Layout | None  # None stands for every layout.
    why_not: Callable[[WeightTraits, DeviceTraits], str | None]  # This says why it cannot run a weight on a device.
    # "fastest" gives it up to this many rows. With 0, only `use_matmul("quanto")` uses it.
    most_rows: Callable[[WeightTraits, DeviceTraits], float]
    call: Call  # This takes the input, the weight and the bias. It may decline a call by returning None.
    is_quantos: bool = True  # Whether `use_matmul("quanto")` uses it. That setting ignores `most_rows`.


def _few_rows(weight: WeightTraits, device: DeviceTraits) -> int:
    if device.kind != "cpu":
        return _GPU_ROWS
    if weight.dtype.itemsize == 2 and not is_slow_on_cpu(weight.dtype):
        return _CPU_ROWS_WITH_BFLOAT16
    return _CPU_ROWS


def own_rows(weight: WeightTraits, device: DeviceTraits) -> float:
    if device.kind != "cpu":
        return _OWN_GPU_ROWS
    scheme = weight.scheme
    has_one_group = scheme.group_size == math.prod(weight.shape[1:])
    suits_integers = scheme.qtype.startswith("qint") and (has_one_group or scheme.group_size in _INTEGER_GROUP_SIZES)
    if not suits_integers or weight.dtype.itemsize != 2 or current_isa() not in _ISAS_WITH_PANELS:
        return _few_rows(weight, device)
    if is_slow_on_cpu(weight.dtype):
        return math.inf
    return _INTEGER_ROWS_WITH_AMX if has_matrix_instructions() else _INTEGER_ROWS_WITH_BFLOAT16


def _why_not_native(weight: WeightTraits, device: DeviceTraits) -> str | None:
    if not device.has_qrepack_kernels:
        return "the device lacks qrepack's kernels"
    return None if weight.dtype in FLOAT_TYPES and all(weight.shape) else "the weight is empty, or float64"


def _why_not_int8(weight: WeightTraits, device: DeviceTraits) -> str | None:
    if (device.kind, weight.scheme.qtype, weight.dtype) != ("cpu", "qint8", torch.bfloat16):
        return "it takes qint8 and torch.bfloat16 on a CPU"
    return why_not_multiples(weight, 1, max(4, INT8_VECTOR))


def _why_not_tinygemm(layout: Layout, weight: WeightTraits, device: DeviceTraits) -> str | None:
    count, group_size = math.prod(weight.shape), weight.scheme.group_size or weight.shape[1]
    if device.tinygemm is None or device.tinygemm.layout != layout:
        return "it runs on a CPU" if layout == "tinygemm_cpu" else "it needs NVIDIA sm80+ and CUDA 12.1+"
    if layout == "tinygemm_cuda" and weight.dtype != torch.bfloat16:
        return f"its matmul takes torch.bfloat16, and the weight is {weight.dtype}"
    if group_size not in _TINYGEMM_GROUP_SIZES:
        return f"its matmul takes groups of {list(_TINYGEMM_GROUP_SIZES)}, and the weight's have {group_size}"
    return f"its matmul takes under 2^31 codes, and the weight has {count:,}" if count > MAX_ELEMENTS else None


def _why_not_repacked(weight: WeightTraits, device: DeviceTraits) -> str | None:
    scheme = weight.scheme
    if (scheme.qtype, scheme.group_size, scheme.has_zero_points, weight.dtype) != ("qint4", 128, False, torch.bfloat16):
        return "quanto repacks only qint4 in torch.bfloat16, with groups of 128 and float shifts"
    if device.tinygemm is None:
        return "the device has no int4 matmul"
    return _why_not_tinygemm("tinygemm_cpu", weight, device) or why_not_held(device.tinygemm, weight)


def _why_not_extension(layout: Layout, weight: WeightTraits, device: DeviceTraits) -> str | None:
    (n, k), scheme = weight.shape, weight.scheme
    if not device.has_quanto_kernels:
        return "it needs NVIDIA sm80+ and Linux"
    if layout == "marlin8":
        if scheme.qtype != "qfloat8_e4m3fn" or scheme.activation_qtype:
            return "quanto's matmul takes only qfloat8_e4m3fn weights, with unquantized activations"
        return None if n % 128 == 0 and k % 64 == 0 else why_not_multiples(weight, 64, 128)
    if weight.dtype != torch.float16:
        return f"its matmul takes torch.float16, and the weight is {weight.dtype}"
    if (group_size := scheme.group_size or k) != 128:
        return f"its matmul takes groups of 128, and the weight's have {group_size}"
    if layout == "marlin" and k == group_size:
        return "its matmul ignores the shifts of a weight with one group per row"
    return why_not_multiples(weight, *((128, 256) if layout == "awq" else (256, 128)))


def _on_matrix(kernel: Callable[[Tensor, Weight], Tensor | None]) -> Call:
    """Adapt a kernel that takes a matrix and no bias."""

    def call(input: Tensor, weight: Weight, bias: Tensor | None) -> Tensor | None:
        if (output := kernel(input.reshape(-1, weight.shape[1]), weight)) is None:
            return None
        return (output if bias is None else output + bias).reshape(*input.shape[:-1], weight.shape[0])

    return call


_why_not_tinygemm_cpu = partial(_why_not_tinygemm, "tinygemm_cpu")
_ON_GPU = _on_matrix(gpu_matmul)
# A call goes to the first matmul that can run its weight and its number of rows, and does not decline it.
MATMULS = [
    Matmul("qrepack's own matmul", "plain", _why_not_native, own_rows, native_matmul, is_quantos=False),
    Matmul("torch's int8 matmul", "plain", _why_not_int8, lambda *_: 0, _on_matrix(int8_matmul)),
    Matmul(
        "a repack and torch's int4 matmul", "plain", _why_not_repacked, lambda *_: 0, _on_matrix(repacking_int4_matmul)
    ),
    Matmul(
        "qrepack's own matmul", "tinygemm_cpu", _why_not_tinygemm_cpu, lambda *_: 1, native_matmul, is_quantos=False
    ),
    Matmul("torch's int4 matmul", "tinygemm_cpu", _why_not_tinygemm_cpu, _few_rows, _on_matrix(int4_matmul)),
    Matmul("torch's int4 matmul", "tinygemm_cuda", partial(_why_not_tinygemm, "tinygemm_cuda"), _few_rows, _ON_GPU),
    Matmul("quanto's AWQ matmul", "awq", partial(_why_not_extension, "awq"), _few_rows, _ON_GPU),
    Matmul("quanto's Marlin matmul", "marlin", partial(_why_not_extension, "marlin"), lambda *_: 32, _ON_GPU),
    Matmul("quanto's Marlin fp8 matmul", "marlin8", partial(_why_not_extension, "marlin8"), _few_rows, _ON_GPU),
    Matmul("dequantize and a dense matmul", None, lambda *_: None, lambda *_: math.inf, dense_linear, is_quantos=False),
    Matmul("dequantize and a dense matmul", None, lambda *_: None, lambda *_: 0, _on_matrix(whole_linear)),
]


def why_not_run(packing: Packing, weight: WeightTraits, device: DeviceTraits) -> str | None:
    """Say why a layout's own matmul cannot run a weight that the layout holds, or return None. Plain always runs."""
    if packing is packing.plain:
        return None
    return next(matmul.why_not(weight, device) for matmul in MATMULS if matmul.layout == packing.layout)


@lru_cache(maxsize=4096)
def matmuls_for(layout: str, weight: WeightTraits, device: DeviceTraits, fastest: bool) -> list[tuple[float, Matmul]]:
    """List the matmuls that may run a weight, in their order, each with the most rows that it gets."""
    able = [matmul for matmul in MATMULS if matmul.layout in (layout, None) and not matmul.why_not(weight, device)]
    if not fastest:
        return [(math.inf, matmul) for matmul in able if matmul.is_quantos]
    return [(most_rows, matmul) for matmul in able if (most_rows := matmul.most_rows(weight, device))]


def multiply(input: Tensor, weight: Weight, bias: Tensor | None = None) -> Tensor:
    """Compute `input @ weight.T + bias`. The input may be a quantized activation.

    The bias has the weight's dtype, and under autocast also the dtype of that.
    """
    fastest, (n, k), dtype = is_fastest(), weight.shape, weight.dtype
    if isinstance(input, QTensor):
        if weight.packing.is_unpacked and not (fastest and input.is_cpu):
            return _codes_by_codes(input, weight) if bias is None else _codes_by_codes(input, weight) + bias
        input = input.dequantize()
    if input.ndim == 0 or input.shape[-1] != k:  # Some kernels would read past the input.
        raise RuntimeError(f"An input of shape {list(input.shape)} cannot be multiplied by a {n} x {k} weight.")
    if (device := weight.device) != input.device or (bias is not None and bias.device != device):
        # torch raises its usual error for tensors on different devices, where a kernel would read a foreign address.
        return functional.linear(input, weight.dequantize(), bias)
    if (lowered := autocast_dtype(input, dtype)) is not None and fastest:
        with without_autocast():
            return _pick_and_call(input.to(lowered), weight, bias, fastest)
    if input.dtype != dtype and lowered is None and not weight.packing.is_unpacked:
        raise RuntimeError(f"The input is {input.dtype} and the weight {dtype}. They must have the same dtype.")
    return _pick_and_call(input if input.dtype == dtype else input.to(dtype), weight, bias, fastest)


def _pick_and_call(input: Tensor, weight: Weight, bias: Tensor | None, fastest: bool) -> Tensor:
    rows = math.prod(input.shape[:-1])
    for most_rows, matmul in matmuls_for(weight.layout, weight.traits(), describe(weight.device), fastest):
        # Only the dense matmul has rules for vmap and for a forward derivative.
        if rows > most_rows or (matmul.layout is not None and is_transformed()):
            continue
        if input.dtype == weight.dtype or matmul.layout is None:
            if (output := matmul.call(input, weight, bias)) is not None:
                return output
        # Under autocast, a kernel that works in float16 would overflow where the dense matmul in bfloat16 does not.
        elif weight.dtype == torch.float16:
            continue
        elif (output := matmul.call(input.to(weight.dtype), weight, bias)) is not None:
            return output.to(input.dtype)
    raise AssertionError("The dense matmul takes every call.")


def autocast_dtype(input: Tensor, weight_dtype: torch.dtype) -> torch.dtype | None:
    """Return the dtype in which autocast would run a dense layer, or None if it is off or would leave it alone."""
    kind = "cpu" if input.is_cpu else input.device.type
    is_on = kind != "meta" and torch.is_autocast_enabled(kind) and weight_dtype != torch.float64
    return torch.get_autocast_dtype(kind) if is_on else None


def _codes_by_codes(input: QTensor, weight: Weight) -> Tensor:
    codes, scale = input._data, input._scale * weight.scale
    if codes.dtype == weight.data.dtype == torch.int8:
        return torch.ops.quanto.qbytes_mm(codes, weight.data, scale)  # type: ignore[no-any-return]
    return whole_linear(codes, replace(weight, scale=scale))
