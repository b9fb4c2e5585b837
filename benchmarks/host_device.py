"""A torch device in host memory that can only allocate and copy, so that a move can be timed without a GPU.

`install()` lasts for the whole process, and relies on torch's private API.
"""

import ctypes
from collections import Counter
from typing import Any

import torch
from torch import Tensor
from torch.utils import backend_registration, dlpack

# Bytes copied, by (source, destination), such as ("cpu", "sim:0").
traffic: Counter[tuple[str, str]] = Counter()

_DLPACK_EXTENSION_DEVICE = 12
_kernels = torch.library.Library("aten", "IMPL")


class _DLTensorHead(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("device_type", ctypes.c_int32))


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.POINTER(_DLTensorHead), ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _on_device(tensor: Tensor) -> Tensor:
    capsule = dlpack.to_dlpack(tensor)
    _capsule_pointer(capsule, b"dltensor").contents.device_type = _DLPACK_EXTENSION_DEVICE
    return torch._C._from_dlpack(capsule)


def _on_host(tensor: Tensor) -> Tensor:
    memory = tensor.untyped_storage()
    alias = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), torch.device("cpu"), memory.nbytes())
    return torch.empty(0, dtype=tensor.dtype).set_(alias, tensor.storage_offset(), tensor.shape, tensor.stride())


def _empty(size: list[int], dtype: Any = None, **_: Any) -> Tensor:
    return _on_device(torch.empty(size, dtype=dtype))


def _empty_strided(size: list[int], stride: list[int], dtype: Any = None, **_: Any) -> Tensor:
    return _on_device(torch.empty_strided(size, stride, dtype=dtype))


def _copy_from(source: Tensor, destination: Tensor, non_blocking: bool = False) -> Tensor:
    traffic[str(source.device), str(destination.device)] += destination.nbytes
    _on_host(destination).copy_(_on_host(source))
    return destination


def install() -> torch.device:
    backend_registration._setup_privateuseone_for_python_backend("sim")
    for name, kernel in {
        "empty.memory_format": _empty,
        "empty_strided": _empty_strided,
        "_copy_from": _copy_from,
    }.items():
        _kernels.impl(name, kernel, "PrivateUse1")
    return torch.device("sim", 0)
