"""Runs torch's CUDA kernels on the CPU, over the same memory, at their place in the current stream."""

import ctypes
import warnings

import torch
from torch import Tensor

from .controls import library

# These launch no kernel, so torch's own run.
_KEPT = ("empty", "resize", "set_", "record_stream", "is_set_to", "is_pinned", "_pin_memory", "_local_scalar_dense")
# A GPU multiplies 16-bit floats in float32, and a CPU is much faster so.
_PRODUCTS = ("mm", "bmm", "addmm", "baddbmm")
_FLOATS = (torch.float16, torch.bfloat16, torch.float32)
_CPU, _CPU_KEY = torch.device("cpu"), torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_aten = torch.library.Library("aten", "IMPL")
_replays = []
library.stand_in_reach.restype = ctypes.c_bool


def _on_host(tensor):
    if not tensor.is_cuda:
        return tensor
    alias = torch.empty(0, dtype=tensor.dtype, device=_CPU)
    if not tensor.numel():  # It may be an output, which needs a storage that can grow.
        return alias.view(tensor.shape) if tensor.shape != (0,) else alias
    memory = tensor.untyped_storage()
    memory = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), _CPU, memory.nbytes())
    return alias.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())


def _map(function, value):
    if isinstance(value, (list, tuple)):
        items = [_map(function, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return {key: _map(function, item) for key, item in value.items()} if type(value) is dict else function(value)


class _Call:
    """One call of a CPU function on aliases of CUDA tensors."""

    def __init__(self, function, args, kwargs, writes, stream):
        self.function, self.stream = function, stream
        self.originals, self.aliases, self.outputs, self.written, self.devices = {}, [], [], [], set()
        self.args, self.kwargs = _map(self._lower, args), _map(self._lower, kwargs)
        _map(self.written.append, [v for key, v in (*enumerate(self.args), *self.kwargs.items()) if key in writes])

    def run(self):
        if self._reach(self.aliases, self.written):
            results = self.function(*self.args, **self.kwargs)
            lifted = _map(self._lift, results)
            self._store(results)
            return lifted
        # The stream is being captured. A run on zeros gives the shapes of the results, and changes nothing.
        _replays.append(ctypes.CFUNCTYPE(None)(self._replay))
        library.stand_in_capture(self._stream(), _replays[-1])
        return _map(self._lift, self.function(*_map(self._blank, self.args), **_map(self._blank, self.kwargs)))

    def _replay(self):
        self._reach(self.aliases, self.written)
        self._store(self.function(*self.args, **self.kwargs))

    def _lower(self, value):
        if isinstance(value, Tensor) and value.is_cuda:
            self.devices.add(value.device)
            self.aliases.append(alias := _on_host(value))
            self.originals[id(alias)] = alias, value
            return alias
        if isinstance(value, Tensor) and value.ndim:
            self.devices.add(_CPU)
        if isinstance(value, torch.device):
            self.devices.add(value if value.index is not None else torch.device("cuda", torch.cuda.current_device()))
            return _CPU
        return None if isinstance(value, torch.Generator) else value

    def _blank(self, value):
        if id(value) not in self.originals:
            return value
        blank = torch.zeros_like(value)
        self.originals[id(blank)] = blank, self.originals[id(value)][1]
        return blank

    def _lift(self, value):
        """Returns the CUDA tensor for a result. If that needs filling, it joins the outputs."""
        if not isinstance(value, Tensor):
            return value
        _, tensor = self.originals.get(id(value), (None, None))
        if tensor is not None and tensor.shape == value.shape:
            self.outputs.append(None)
            return tensor
        tensor = torch.empty_like(value, device=self.device) if tensor is None else tensor.resize_(value.shape)
        self.outputs.append(_on_host(tensor))
        return tensor

    def _store(self, results):
        values = []
        _map(lambda value: isinstance(value, Tensor) and values.append(value), results)
        if filled := [output for output in self.outputs if output is not None]:
            self._reach(filled, filled)
        for output, value in zip(self.outputs, values, strict=True):
            if output is not None:
                output.copy_(value)

    def _stream(self):
        current = torch._C._cuda_getCurrentRawStream(self.device.index)
        return ctypes.c_void_p(current if self.stream is None else self.stream)

    def _reach(self, aliases, written):
        """Declares accesses, and runs all that the stream holds before them. Returns False if it is being captured."""
        ranges = []
        for alias in filter(Tensor.numel, aliases):
            last = sum((size - 1) * step for size, step in zip(alias.shape, alias.stride(), strict=True))
            ranges += alias.data_ptr(), (last + 1) * alias.element_size(), any(alias is each for each in written)
        array = (ctypes.c_size_t * len(ranges))(*ranges)
        return library.stand_in_reach(self.device.index, self._stream(), array, len(ranges))


def run_on_host(function, args, kwargs, writes=(), *, takes_cpu_tensors=False, stream=None):
    """Calls `function` with CPU aliases of CUDA tensors, and returns its results on their device.

    `writes` holds the positions and names of the arguments that it changes.
    """
    with torch._C.DisableTorchFunction(), torch._C._DisableAutocast():
        call = _Call(function, args, kwargs, writes, stream)
        call.device, *others = call.devices - {_CPU} if takes_cpu_tensors else call.devices
        if others:
            raise RuntimeError(f"Expected all tensors to be on the same device, but {function} got {call.devices}")
        return call.run()


def _in_float32(packet):
    def product(*args, out=None, **kwargs):
        dtype, *others = {argument.dtype for argument in args}
        if others or dtype not in (torch.float16, torch.bfloat16):
            result = packet(*args, **kwargs)
        else:
            result = packet(*(argument.float() for argument in args), **kwargs).to(dtype)
        return result if out is None else out.resize_(result.shape).copy_(result)

    return product


def _by_reciprocal(values, number, out=None):
    """Divides by a number as torch does on a GPU, where the last bit can differ from a CPU's."""
    result = (values.float() * torch.tensor(float(number), device=_CPU).reciprocal()).to(values.dtype)
    return result if out is None else out.resize_(result.shape).copy_(result)


def _is_division_by_a_number(name, args, kwargs):
    if name not in ("div", "div_") or kwargs.get("rounding_mode"):
        return False
    values, divisor = args
    return getattr(values, "dtype", None) in _FLOATS and not getattr(divisor, "is_cuda", False)


def _kernel(name, overload):
    def kernel(*args, **kwargs):
        if _is_division_by_a_number(name, args, kwargs):
            return run_on_host(_by_reciprocal, args, {"out": args[0] if name == "div_" else kwargs.get("out")}, ["out"])
        packet = getattr(torch.ops.aten, name)
        function = getattr(packet, overload or "default")
        formals = function._schema.arguments
        if name in _PRODUCTS:
            function = _in_float32(packet)
        elif any(
            type(a) in (bool, int, float) and str(f.type) == "Tensor" for a, f in zip(args, formals, strict=False)
        ):
            function = packet  # A Python number arrives where the schema wants a tensor.
        writes = [key for i, f in enumerate(formals) if f.alias_info and f.alias_info.is_write for key in (i, f.name)]
        return run_on_host(function, args, kwargs, writes, takes_cpu_tensors="index" in name)

    return kernel


def _copy(target, source, non_blocking=False):
    """Whatever torch does with cudaMemcpyAsync is left to torch."""
    is_alike = (target.dtype, target.shape) == (source.dtype, source.shape)
    if target.device != source.device or (is_alike and target.is_contiguous() and source.is_contiguous()):
        return torch.ops.aten.copy_.default.redispatch(_CPU_KEY, target, source, non_blocking)
    return run_on_host(Tensor.copy_, (target, source), {}, [0])


def replace(name, kernel):
    with warnings.catch_warnings(action="ignore"):
        _aten.impl(name, kernel, "CUDA")


def install(left_out):
    for qualified in torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"):
        namespace, _, full = qualified.partition("::")
        name, _, overload = full.partition(".")
        if namespace == "aten" and not name.startswith(_KEPT) and name not in left_out:
            returns = torch._C._get_schema(f"aten::{name}", overload).returns
            if not any(each.alias_info and not each.alias_info.is_write for each in returns):  # It is no view.
                replace(full, _kernel(name, overload))
    replace("copy_", _copy)
    for backend in ("flash", "mem_efficient", "cudnn"):
        getattr(torch.backends.cuda, f"enable_{backend}_sdp")(False)
    torch.backends.cudnn.enabled = False
    torch.cuda._sleep = lambda cycles: None  # Every stream is as late as it can be already.
