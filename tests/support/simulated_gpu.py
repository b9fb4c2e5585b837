"""Dresses the sim device up as an NVIDIA GPU, to test the Python around the kernels. This is not a GPU.

qrepack's operators run the CPU's kernels. The matmuls are stand-ins that decode their operands by the reference's
formulas, and that insist on what the real ones silently assume.
"""

from functools import cache

import torch

from qrepack._core import devices

from . import host_device, reference

TRAITS = devices.expected_of_nvidia((9, 0), "13.0", "linux")
_libraries = []


def _product(input, weight):
    assert input.is_contiguous()
    return (input.cpu().float() @ weight.t()).to(input.dtype).to(input.device)


def _per_weight(table, k, layout):
    table = table.cpu().float()
    if layout.startswith("marlin"):
        table = table[:, reference.marlin_columns(table.shape[1], len(table))]
    return table.t().repeat_interleave(k // len(table), dim=1)


def _tinygemm(input, data, group_size, pairs):
    n, k = pairs.shape[1], input.shape[1]
    assert group_size * len(pairs) == k
    codes = reference.unpack(data.cpu(), "tinygemm_cuda", (n, k), 2 * data.shape[-1])
    scale, mid = (_per_weight(half, k, "tinygemm_cuda") for half in pairs.cpu().unbind(-1))
    return _product(input, (codes - 8.0) * scale + mid)


def _pack_tinygemm(two_per_byte, inner_k_tiles):
    codes = torch.stack([two_per_byte.cpu() >> 4, two_per_byte.cpu() & 15], dim=-1).flatten(1)
    return reference.pack(codes, "tinygemm_cuda", inner_k_tiles=inner_k_tiles).to(two_per_byte.device)


def _scaled_and_shifted(layout):
    def matmul(input, data, scale, shift, *_, **__):
        n, k = scale.shape[1], input.shape[-1]
        codes = reference.unpack(data.cpu(), layout, (n, k))
        return _product(input, codes * _per_weight(scale, k, layout) + _per_weight(shift, k, layout))

    return matmul


def _marlin8(input, b_q_weight, b_scales, workspace, num_bits, size_m, size_n, size_k):
    assert input.shape == (size_m, size_k)
    assert workspace.cpu().tolist() == [0] * (size_n // 4)
    codes = reference.unpack(b_q_weight.cpu(), "marlin8", (size_n, size_k)).view(torch.float8_e4m3fn)
    return _product(input, codes.float() * _per_weight(b_scales, size_k, "marlin8"))


def _uncounted(kernel):
    """The stand-ins work on the host, which is no traffic of the code under test."""

    def run(*args, **kwargs):
        before = host_device.traffic.copy()
        result = kernel(*args, **kwargs)
        host_device.traffic.clear()
        host_device.traffic.update(before)
        return result

    return run


@cache
def install():
    device = host_device.install()
    host_device.has_qrepack_kernels = True
    devices._described[device] = TRAITS
    aten = torch.library.Library("aten", "IMPL")
    aten.impl("_weight_int4pack_mm", _uncounted(_tinygemm), "PrivateUse1")
    aten.impl("_convert_weight_to_int4pack", _pack_tinygemm, "PrivateUse1")
    for key in ("PrivateUse1", "AutogradPrivateUse1"):  # As between the CPU and a GPU, `.data =` moves a tensor.
        aten.impl("_has_compatible_shallow_copy_type", lambda *tensors: not any(t.is_meta for t in tensors), key)
    _libraries.append(aten)
    torch.ops.quanto.gemm_f16i4_awq = _scaled_and_shifted("awq")
    torch.ops.quanto.gemm_f16i4_marlin = _scaled_and_shifted("marlin")
    torch.ops.quanto.gemm_f16f8_marlin = _marlin8
    return device
