"""Plays the matmuls that read the GPU's layouts: torch's int4 kernel, and those of quanto's extension.

They decode their operands by the reference's formulas, and insist on what the real ones silently assume.
"""

import shutil
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import torch
from torch.utils import cpp_extension

from .operators import replace, run_on_host


def _reference():
    """It is imported on first use, because pytest can rewrite the assertions of tests.support only before that."""
    return import_module("tests.support.reference")


def _on_device(function, writes=(), stream=None):
    def kernel(*args):
        for tensor in (argument for argument in args if isinstance(argument, torch.Tensor)):
            assert tensor.is_contiguous(), f"{function.__name__} misreads a strided tensor"
            assert tensor.data_ptr() % 16 == 0, f"{function.__name__} faults on a misaligned address"
        return run_on_host(function, args, {}, writes, stream=stream)

    return kernel


def _product(input, weight):
    assert input.numel(), "an empty grid does not launch"
    return (input.float() @ weight.t()).to(input.dtype)


def _per_code(table, k, layout):
    if layout.startswith("marlin"):
        table = table[:, _reference().marlin_columns(table.shape[1], len(table))]
    return table.float().t().repeat_interleave(k // len(table), dim=1)


def _tinygemm(input, data, group_size, pairs):
    n, k = pairs.shape[1], input.shape[1]
    assert (group_size * len(pairs), input.dtype) == (k, torch.bfloat16)
    codes = _reference().unpack(data, "tinygemm_cuda", (n, k), 2 * data.shape[-1])
    scale, mid = (_per_code(half, k, "tinygemm_cuda") for half in pairs.unbind(-1))
    return _product(input, (codes - 8.0) * scale + mid)


def _pack_tinygemm(two_per_byte, inner_k_tiles):
    codes = torch.stack([two_per_byte >> 4, two_per_byte & 15], dim=-1).flatten(1)
    return _reference().pack(codes, "tinygemm_cuda", inner_k_tiles=inner_k_tiles)


def _int4_product(layout, input, data, scale, shift):
    n, k = scale.shape[1], input.shape[-1]
    codes = _reference().unpack(data, layout, (n, k))
    return _product(input, codes * _per_code(scale, k, layout) + _per_code(shift, k, layout))


def _awq(input, data, scale, shift):
    assert input.numel() > 32 * input.shape[-1], "quanto's AWQ GEMM races for up to 32 rows"
    rows, k = input.numel() // input.shape[-1], input.shape[-1]
    assert k >= 384 or not 64 < rows <= 128, "quanto's AWQ GEMM reads past both operands"
    return _int4_product("awq", input, data, scale, shift)


def _awq_gemv(*_):
    raise AssertionError("quanto's AWQ GEMV writes to shared memory that it does not have")


def _marlin(input, data, output, scale, shift, workspace, *_):
    assert not workspace.any()
    output.copy_(_int4_product("marlin", input, data, scale, shift))


def _marlin8(input, data, scale, workspace, bits, m, n, k):
    assert (input.shape, input.dtype) == ((m, k), scale.dtype)
    assert workspace.tolist() == [0] * (n // 4)
    codes = _reference().unpack(data, "marlin8", (n, k)).view(torch.float8_e4m3fn)
    return _product(input, codes.float() * _per_code(scale, k, "marlin8"))


def _pack_marlin8(words, permutation, k, n, bits):
    return _reference().pack(words.t().contiguous().view(torch.uint8), "marlin8")


def _unpack(packed, bits):
    return torch.cat([packed >> shift & 2**bits - 1 for shift in range(0, 8, bits)])


def _on_the_current_device(kernel):
    def checked(input, *args):
        assert input.device.index == torch.cuda.current_device(), "this kernel runs on the current device"
        return kernel(input, *args)

    return checked


def _load(name, sources, **_):
    """Needs the tools that compiling quanto's extensions would need, and then skips the minutes that it would take."""
    cpp_extension.verify_ninja_availability()
    if name == "quanto_cpp":
        return SimpleNamespace(unpack=_unpack)
    if not shutil.which(Path(cpp_extension.CUDA_HOME or "", "bin", "nvcc")):
        raise OSError("CUDA_HOME environment variable is not set. Please set it to your CUDA install root.")
    return SimpleNamespace(
        unpack=lambda *args: run_on_host(_unpack, args, {}),
        awq_v2_gemv_f16i4=_awq_gemv,
        awq_v2_gemm_f16i4=_on_the_current_device(_on_device(_awq, stream=0)),  # It ignores torch's current stream.
        marlin_gemm_f16i4=_on_the_current_device(_on_device(_marlin, writes=[2])),
        fp8_marlin_gemm=_on_device(_marlin8),
        gptq_marlin_repack=_on_device(_pack_marlin8),
    )


TORCHS = {"_weight_int4pack_mm": _tinygemm, "_convert_weight_to_int4pack": _pack_tinygemm}


def install():
    for name, function in TORCHS.items():
        replace(name, _on_device(function))
    cpp_extension.load = _load
