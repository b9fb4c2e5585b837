"""Names devices, and finds out what each can do."""

import sys
import threading

import torch

from .._errors import QRepackError
from .choice import DeviceTraits
from .first_use import check_cpu, check_cuda
from .formats import TINYGEMM_CUDA
from .toolchain import why_no_toolchain
from .torch_private import is_recording

DeviceLike = torch.device | str | int
CPU, META = torch.device("cpu"), torch.device("meta")

_lock = threading.RLock()
_described: dict[torch.device, DeviceTraits] = {}


def resolve_device(device: DeviceLike) -> torch.device:
    """Name the device as tensors report it: "cuda" and 0 both become cuda:0."""
    if isinstance(device, torch.device) and device in _described:
        return device
    try:
        return torch.empty(0, device=device).device
    except (AssertionError, ImportError, RuntimeError, TypeError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise QRepackError(
            f"Cannot use the device {device!r}: {reason.rstrip('.')}. Pass one that this machine and this build of "
            "torch have, such as 'cpu'."
        ) from error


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
            describe(CPU)  # Its kernels are the GPU's reference.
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
