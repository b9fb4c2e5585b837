"""Torch devices "sim:0" and "sim:1", whose memory is the host's. They are no GPUs, and nothing is asynchronous.

`install()` lasts for the whole process and relies on torch's private API, so its users run in a process of their own.
"""

import ctypes
from collections import Counter
from functools import cache, partial

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import _pytree as pytree
from torch.utils import backend_registration, dlpack

# Bytes copied, by (source, destination), such as ("cpu", "sim:0").
traffic = Counter()
# If set, qrepack's operators run the CPU's kernels on the device's memory, and are counted.
has_qrepack_kernels = False
kernel_calls = Counter()
# If set, `memory_in_use` counts new tensors. That slows allocation down.
tracks_memory = False

_allocations = {}
_DLPACK_EXTENSION_DEVICE = 12
_aten = torch.ops.aten


class _DLTensorHead(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("device_type", ctypes.c_int32), ("device_id", ctypes.c_int32))


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.POINTER(_DLTensorHead), ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def is_supported():
    return hasattr(backend_registration, "_setup_privateuseone_for_python_backend")


def memory_in_use():
    return sum(size for storage, size in _allocations.items() if not storage.expired())


def _on_device(tensor, device):
    if tracks_memory:
        _allocations[StorageWeakRef(tensor.untyped_storage())] = tensor.untyped_storage().nbytes()
    capsule = dlpack.to_dlpack(tensor)
    head = _capsule_pointer(capsule, b"dltensor").contents
    head.device_type, head.device_id = _DLPACK_EXTENSION_DEVICE, device.index or 0
    return torch._C._from_dlpack(capsule)


def _on_host(tensor):
    """An alias that is valid while `tensor` lives."""
    if tensor.is_cpu:
        return tensor
    memory = tensor.untyped_storage()
    alias = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), torch.device("cpu"), memory.nbytes())
    return torch.empty(0, dtype=tensor.dtype).set_(alias, tensor.storage_offset(), tensor.shape, tensor.stride())


def _empty(size, dtype=None, memory_format=None, device=None, **_):
    return _on_device(torch.empty(size, dtype=dtype, device="cpu", memory_format=memory_format), device)


def _empty_strided(size, stride, dtype=None, device=None, **_):
    return _on_device(torch.empty_strided(size, stride, dtype=dtype, device="cpu"), device)


def _copy_from(source, destination, non_blocking=False):
    traffic[str(source.device), str(destination.device)] += destination.nbytes
    _on_host(destination).copy_(_on_host(source))
    return destination


def _run_on_host(op, *args, **kwargs):
    if op.namespace == "qrepack":
        if not has_qrepack_kernels:
            raise NotImplementedError(f"{op} has no kernel for the sim device")
        kernel_calls[op.name()] += 1
    originals, devices = {}, set()

    def lower(value):
        if isinstance(value, torch.device):
            devices.add(torch.device(value.type, value.index or 0))
            return torch.device("cpu")
        if not isinstance(value, torch.Tensor):
            return value
        if value.is_cpu and value.ndim > 0:
            raise RuntimeError(f"{op} got tensors on both the CPU and the sim device")
        devices.add(value.device)
        alias = _on_host(value)
        originals[id(alias)] = value
        return alias

    # Python numbers arrive unwrapped where the schema wants tensors.
    args = [
        torch.tensor(value) if str(formal.type) == "Tensor" and not isinstance(value, torch.Tensor) else value
        for value, formal in zip(args, op._schema.arguments, strict=False)
    ]
    host_args, host_kwargs = pytree.tree_map(lower, (args, kwargs))
    device, *others = devices - {torch.device("cpu")}
    if others:
        raise RuntimeError(f"{op} got tensors on both {device} and {others[0]}")
    for name, output in kwargs.items():
        if isinstance(output, torch.Tensor) and output.numel() == 0:  # An output that the operator will resize.
            host_kwargs[name] = torch.empty(0, dtype=output.dtype)
    results = op(*host_args, **host_kwargs)
    for name, output in kwargs.items():
        if isinstance(output, torch.Tensor) and output.numel() == 0:
            output.data = _on_device(host_kwargs[name], device)
            originals[id(host_kwargs[name])] = output
    return pytree.tree_map_only(
        torch.Tensor,
        lambda result: originals[id(result)] if id(result) in originals else _on_device(result, device),
        results,
    )


def _as_view(op):
    cpu = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
    return lambda *args, **kwargs: op.redispatch(cpu, *args, **kwargs)


def _pin(tensor, device=None):
    copy = tensor.clone()
    copy.untyped_storage().is_pinned_for_sim = True
    return copy


def _is_pinned(tensor, device=None):
    return hasattr(tensor.untyped_storage(), "is_pinned_for_sim")


_libraries = []


@cache
def install():
    backend_registration._setup_privateuseone_for_python_backend("sim")
    kernels, fallback = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    kernels.impl(_aten.empty.memory_format, _empty, "PrivateUse1")
    kernels.impl(_aten.empty_strided.default, _empty_strided, "PrivateUse1")
    kernels.impl(_aten._copy_from.default, _copy_from, "PrivateUse1")
    kernels.impl(_aten._pin_memory.default, _pin, "CPU")
    kernels.impl(_aten.is_pinned.default, _is_pinned, "CPU")
    kernels.impl(
        _aten.convolution_overrideable.default, partial(_run_on_host, _aten.convolution.default), "PrivateUse1"
    )
    for view in (_aten.as_strided.default, _aten.view.default, _aten._reshape_alias.default):
        kernels.impl(view, _as_view(view), "PrivateUse1")
    fallback.fallback(_run_on_host, "PrivateUse1")
    _libraries.extend([kernels, fallback])  # Their kernels go when they do.
    torch.sim.get_amp_supported_dtype = lambda: [torch.bfloat16, torch.float16]
    torch.accelerator.empty_cache = lambda: None
    torch.accelerator.device_count = torch.sim.device_count = lambda: 2
    return torch.device("sim", 0)
