"""A torch device in host memory that counts the bytes copied to it and from it, and runs the CPU's operators.

`install()` lasts for the whole process, and relies on torch's private API.
"""

import ctypes
from collections import Counter
from typing import Any

import torch
from torch import Tensor
from torch.utils import backend_registration, dlpack
from torch.utils._pytree import tree_map

# Bytes copied, by (source, destination), such as ("cpu", "sim:0").
traffic: Counter[tuple[str, str]] = Counter()

_DLPACK_EXTENSION_DEVICE = 12
_kernels, _fallbacks = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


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


def _run_on_host(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Run the CPU's kernel on the same memory."""
    if op.is_view:  # These kernels only make another tensor over the storage that they are given.
        return op.redispatch(_CPU, *args, **kwargs)
    originals = {}

    def lowered(value: Any) -> Any:
        if isinstance(value, Tensor) and not value.is_cpu:
            alias = _on_host(value) if value.numel() else torch.empty(value.shape, dtype=value.dtype)  # It may grow.
            originals[id(alias)] = value
            return alias
        return torch.device("cpu") if isinstance(value, torch.device) else value

    def raised(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if (original := originals.get(id(value))) is None:
            return _on_device(value)
        if original.shape != value.shape:  # The operator has resized its `out`.
            original.data = _on_device(value)
        return original

    # torch hands a number to Python as a number, even where the operator takes only a tensor.
    args = [
        torch.tensor(value) if isinstance(value, int | float) and str(formal.type) == "Tensor" else value
        for value, formal in zip(args, op._schema.arguments, strict=False)
    ]
    args, kwargs = tree_map(lowered, (args, kwargs))
    return tree_map(raised, op(*args, **kwargs))


def install() -> torch.device:
    backend_registration._setup_privateuseone_for_python_backend("sim")
    for name, kernel in {
        "empty.memory_format": _empty,
        "empty_strided": _empty_strided,
        "_copy_from": _copy_from,
    }.items():
        _kernels.impl(name, kernel, "PrivateUse1")
    _fallbacks.fallback(_run_on_host, "PrivateUse1")
    return torch.device("sim", 0)
