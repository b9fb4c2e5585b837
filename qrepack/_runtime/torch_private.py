"""Every use of torch's private modules, apart from FSDP2's. A new torch is likely to break this file first."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, wraps
from typing import Any, Protocol, TypeVar, cast

import torch
from torch import Tensor
from torch._ops import OpOverload as Operator
from torch._subclasses.fake_tensor import is_fake
from torch.autograd import forward_ad
from torch.utils._contextlib import context_decorator
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.hooks import RemovableHandle

__all__ = ["Operator", "context_decorator", "tree_leaves", "tree_map_only"]

NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
without_torch_function = torch._C.DisableTorchFunctionSubclass
is_any_autocast_on = torch._C._is_any_autocast_enabled
without_autocast = torch._C._DisableAutocast
# This skips None, and does not call `__torch_function__` as the attribute `requires_grad` would.
any_requires_grad = torch._C._any_requires_grad
# This takes a shape, strides and a dtype. Inductor allocates with it, in a third of the time of `torch.empty`.
empty_on_cpu: Callable[[Sequence[int], Sequence[int], torch.dtype], Tensor]
empty_on_cpu = cast(Any, torch._C)._dynamo.guards._empty_strided_cpu
# Every call of a layer asks these, so they are looked up once.
_count_dispatch_modes = torch._C._len_torch_dispatch_stack
_is_jit_tracing = torch._C._is_tracing
_are_transforms_active = torch._C._are_functorch_transforms_active
# An operator's arguments, as torch hands them to a tensor subclass.
Arguments = Sequence[Any]
Keywords = dict[str, Any]
_Function = TypeVar("_Function", bound=Callable[..., Any])
_aten_kernels = torch.library.Library("aten", "IMPL")
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


def wrapper_tensor(
    cls: type, size: Sequence[int], stride: Sequence[int], dtype: torch.dtype, device: torch.device, offset: int = 0
) -> Any:
    """Make an instance of a tensor subclass that has a shape but no memory."""
    return Tensor._make_wrapper_subclass(cls, size, stride, offset, dtype=dtype, device=device)


def guard_data_assignment(check: Callable[[Tensor, Tensor], None]) -> None:
    """Call `check(tensor, value)` before each `tensor.data = value` in which either side has a `__torch_dispatch__`.

    torch calls no method of the value's class for that assignment. But it calls an operator that asks whether the two
    tensors are compatible, so the check is hooked into that operator.
    """
    operator = torch.ops.aten._has_compatible_shallow_copy_type.default

    def is_compatible(tensor: Tensor, value: Tensor) -> Any:
        check(tensor, value)
        return operator._op_dk(_COMPOSITE, tensor, value)

    _aten_kernels.impl(operator, is_compatible, "PythonTLSSnapshot")


def subclass_over(cls: type, values: Tensor) -> Any:
    """Make an instance of a tensor subclass that has the memory of `values`."""
    return Tensor._make_subclass(cls, values)


def storage_id(tensor: Tensor) -> int | None:
    """Return a number that all views of the same memory share, or None for a tensor without a storage."""
    return tensor.untyped_storage()._cdata if tensor.layout == torch.strided else None


def inference(enabled: bool) -> AbstractContextManager[object]:
    """Enter or leave inference mode, without turning gradients back on.

    Weights are always built outside it: an inference tensor could not be trained through or be a Parameter later.
    """
    return nullcontext() if enabled == torch.is_inference_mode_enabled() else _switched_inference(enabled)


@contextmanager
def _switched_inference(enabled: bool) -> Iterator[None]:
    with torch.inference_mode(enabled), torch.no_grad():
        yield


@contextmanager
def real_tensors() -> Iterator[None]:
    """Suspend the caller's dispatch modes, default device and autocast, so that the block computes real values."""
    with _disable_current_modes(), torch.device("cpu"), without_autocast():
        yield


def is_traced(tensor: Tensor) -> bool:
    """Tell whether torch.compile or torch.export is looking at the tensor."""
    if torch.compiler.is_dynamo_compiling() or torch._guards.TracingContext.try_get() is not None:
        return True
    return type(tensor) is not Tensor and is_fake(tensor)


def is_compiling() -> bool:
    """Tell whether torch.compile is at work in this thread, also between its traces."""
    return torch._guards.CompileContext.try_get() is not None


def uncompiled(function: _Function) -> _Function:
    """Keep torch.compile out of a function and of all that it calls, without importing the compiler for that."""
    disabled: list[Callable[..., Any]] = []

    @wraps(function)
    def call(*args: object, **kwargs: object) -> Any:
        if "torch._dynamo" not in sys.modules:
            return function(*args, **kwargs)
        if not disabled:
            disabled.append(torch.compiler.disable(function))
        return disabled[0](*args, **kwargs)

    return cast(_Function, call)


def is_recording() -> bool:
    """Tell whether CUDA work would be recorded instead of run, by a tracer or by a CUDA graph."""
    is_tracing = torch.compiler.is_compiling() or torch._guards.active_fake_mode() is not None
    return is_tracing or torch.cuda.is_current_stream_capturing()


def has_bfloat16_instructions() -> bool:
    """Tell whether torch's dense matmul uses the CPU's bfloat16 instructions.

    It is not enough that the CPU has them, because the user may have held torch or oneDNN to older instructions.
    """
    is_usable = torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.backends.mkldnn.is_available()
    return is_usable and torch.cpu._is_avx512_bf16_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def has_matrix_instructions() -> bool:
    """Tell whether torch's bfloat16 matmul has AMX, which does far more in a cycle than any vector instruction."""
    return has_bfloat16_instructions() and torch.cpu._is_amx_tile_supported()


def release_pinned_memory() -> None:
    """Give back the pinned memory that torch caches after it is freed."""
    if torch.cuda.is_initialized() and hasattr(torch._C, "_host_emptyCache"):
        torch._C._host_emptyCache()


@cache
def is_composite(op: Operator) -> bool:
    """Tell whether torch defines an operator in terms of other operators.

    Its schema then does not say whether it returns its input or a copy, so a subclass has to decompose it. torch
    usually does that before a subclass sees the call, but not in inference mode, nor inside another operator.
    """
    return op.namespace == "aten" and torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), _COMPOSITE)


def decomposed(op: Operator, args: Arguments, kwargs: Keywords) -> Any:
    """Run a composite operator as the operators that define it."""
    return op._op_dk(_COMPOSITE, *args, **kwargs)


@cache
def _written_arguments(op: Operator) -> list[tuple[int, str]]:
    arguments = enumerate(op._schema.arguments)
    return [
        (position, formal.name) for position, formal in arguments if formal.alias_info and formal.alias_info.is_write
    ]


def written_by(op: Operator, args: Arguments, kwargs: Keywords) -> list[Any]:
    """List the tensors that a call of an operator changes."""
    written = [
        args[position] if position < len(args) else kwargs.get(name) for position, name in _written_arguments(op)
    ]
    return written and tree_leaves(written)


def map_arguments(change: Callable[[Any], Any], kind: type | tuple[type, ...], value: Any) -> Any:
    """Change every instance of `kind` among an operator's arguments or results. torch's pytree is ten times slower."""
    if isinstance(value, kind):
        return change(value)
    if type(value) in (list, tuple):
        return type(value)([map_arguments(change, kind, item) for item in value])
    return {name: map_arguments(change, kind, item) for name, item in value.items()} if type(value) is dict else value


def mark_as_parameter(tensor: Tensor) -> None:
    """Make an instance of a subclass count as an `nn.Parameter`, without the `detach` of that constructor."""
    vars(tensor)["_is_param"] = True


def rebind(tensor: Tensor, value: Tensor) -> None:
    """Do `tensor.data = value`, even between devices for which torch refuses that. Do not use `value` afterwards."""
    with without_torch_function():
        if torch._has_compatible_shallow_copy_type(tensor, value):
            Tensor.data.__set__(tensor, value)  # type: ignore[attr-defined]
            return
        value.requires_grad_(tensor.requires_grad)
        torch._C._swap_tensor_impl(tensor, value)
        # After the swap, an autograd graph that saved the old contents reaches them through `value`, which therefore
        # needs the old attributes.
        vars(value).update(vars(tensor))


def rebind_with_class(tensor: Tensor, value: Tensor, stale_attributes: tuple[str, ...]) -> None:
    """Give a tensor the contents and the class of `value`, and drop the attributes of its old class.

    Do not use `value` afterwards.
    """
    value.requires_grad_(tensor.requires_grad)
    torch._C._swap_tensor_impl(tensor, value)
    tensor.__class__, value.__class__ = type(value), type(tensor)
    kept = {name: attribute for name, attribute in vars(tensor).items() if name not in (*stale_attributes, "_is_param")}
    tensor.__dict__, value.__dict__ = kept | vars(value), vars(tensor)


def swap_contents(first: Tensor, second: Tensor) -> None:
    """Exchange all that torch knows of two tensors. Each keeps its class and its attributes."""
    torch._C._swap_tensor_impl(first, second)


def contents_id(tensor: Tensor) -> int:
    """Return a number that goes with the contents in `swap_contents`."""
    return tensor._cdata


def holders_of(tensor: Tensor) -> int:
    """Count the references to a tensor inside torch, such as those of its views and of autograd's graphs."""
    return int(tensor._use_count()) - 1  # type: ignore[attr-defined]


def is_memory_shared(tensor: Tensor) -> bool:
    """Tell whether another tensor uses this one's memory. The storage's Python object counts as a use too."""
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) > 2


def before_accumulating(leaf: Tensor, callback: Callable[[], None]) -> RemovableHandle:
    """Have the graphs that exist now call back before they add to a tensor's gradient."""
    with torch.enable_grad():
        node = torch.autograd.graph.get_gradient_edge(leaf).node
    return node.register_prehook(lambda _: callback())


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


class Context(Protocol):
    """What an autograd function carries from its forward to its backward. It takes any further attribute."""

    needs_input_grad: Sequence[bool]
    saved_tensors: Sequence[Tensor]

    def save_for_backward(self, *tensors: Tensor | None) -> None: ...

    def __getattr__(self, name: str) -> Any: ...

    def __setattr__(self, name: str, value: object) -> None: ...


def is_transformed() -> bool:
    """Tell whether this thread is inside vmap, another of `torch.func`'s transforms, or a forward derivative."""
    return _are_transforms_active() or forward_ad._current_level >= 0


def is_watched() -> bool:
    """Tell whether something records or transforms this thread's operators, and so must see every one of them."""
    return _count_dispatch_modes() > 0 or _is_jit_tracing() or is_transformed()


def current_raw_stream(index: int) -> int:
    """Return the handle of a GPU's current stream. The public way takes ten times as long."""
    return torch._C._cuda_getCurrentRawStream(index)
