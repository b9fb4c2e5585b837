"""Finds out what a device can do: which of the kernels of qrepack, torch and quanto run there."""

import sys
import threading

import torch

from .._runtime.devices import CPU
from .._runtime.toolchain import why_no_toolchain
from .._runtime.torch_private import is_recording
from .first_use import DeviceTraits, check_cpu, check_cuda
from .packings import TINYGEMM_CUDA

_lock = threading.RLock()
_described: dict[torch.device, DeviceTraits] = {}


def describe(device: torch.device) -> DeviceTraits:
    """Find out what a device can do. The first call for a device runs its first-use check."""
    if (traits := _described.get(device)) is not None:
        return traits
    with _lock:
        if device in _described:
            return _described[device]
        if device.type == "cpu":
            traits = DeviceTraits("cpu", check_cpu(), has_qrepack_kernels=True)
        elif device.type != "cuda" or torch.version.cuda is None:
            traits = DeviceTraits("rocm" if device.type == "cuda" else device.type)
        else:
            describe(CPU)  # The CPU is checked first, because the GPU's kernels are compared with its kernels.
            traits = expected_of_nvidia(torch.cuda.get_device_capability(device), torch.version.cuda, sys.platform)
            if traits.has_quanto_kernels:
                traits = traits._replace(why_no_toolchain=why_no_toolchain())
            if is_recording():
                # The check synchronises, so it waits for a later call. Until then, torch's operators dequantize.
                return traits._replace(has_qrepack_kernels=False)
            traits = check_cuda(device, traits)
        _described[device] = traits
        return traits


def expected_of_nvidia(capability: tuple[int, int], cuda_version: str, platform: str) -> DeviceTraits:
    has_tensor_cores = capability >= (8, 0)
    has_tinygemm = has_tensor_cores and tuple(map(int, cuda_version.split(".")[:2])) >= (12, 1)
    return DeviceTraits(
        "cuda", TINYGEMM_CUDA[2] if has_tinygemm else None, has_tensor_cores and platform == "linux", True
    )
