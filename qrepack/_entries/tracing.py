"""Runs a library's code for converting a state dict on tensors without values, and records what it does to them."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from .._errors import CheckpointError
from .._files.file_contents import Header
from .._runtime.devices import CPU
from .._runtime.torch_private import Operator, tree_leaves, tree_map_only
from .lazy import Entries, Lazy, LazyTensor, together
from .rows import as_tensor, joined, pieces, reshaped

_aten = torch.ops.aten
_SPLITS = (_aten.split, _aten.split_with_sizes)
# These keep the order of the values, if they keep their number.
_RESHAPES = (_aten.view, _aten._unsafe_view, _aten.squeeze, _aten.unsqueeze, _aten.select, _aten.slice)
_COPIES = (_aten.clone, _aten.detach, _aten.alias)


class _Traced(Tensor):
    """It has the shape of a lazy value, and each operator on it describes a new one."""

    lazy: Lazy

    @staticmethod
    def __new__(cls, lazy: Lazy) -> "_Traced":
        traced: _Traced = Tensor._make_wrapper_subclass(cls, lazy.shape, dtype=lazy.dtype, device=CPU)
        traced.lazy = lazy
        return traced

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Operator, types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> object:
        if func._schema.is_mutable:
            raise CheckpointError(f"it changes a tensor in place, with {func}")
        if not kwargs and (found := _by_rows(func, *args)) is not None:
            return list(map(_Traced, found)) if isinstance(found, list) else _Traced(found)
        return _by_values(func, args, kwargs or {})


def _by_rows(func: Operator, first: Any, *rest: Any) -> Lazy | list[Lazy] | None:
    """Describe the result of an operator that only picks or joins whole rows."""
    packet = func.overloadpacket
    if packet is _aten.cat:
        is_alike = all(
            isinstance(part, _Traced) and part.ndim and part.shape[1:] == first[0].shape[1:] for part in first
        )
        return joined([part.lazy for part in first]) if is_alike and rest in ((), (0,)) else None
    if not isinstance(first, _Traced):
        return None
    if packet in _COPIES:
        return first.lazy
    if packet in _SPLITS and rest[1:] in ((), (0,)):
        heights = [len(piece) for piece in func(as_tensor(first.lazy).outline(), *rest)]
        return pieces(first.lazy, list(pairwise(accumulate(heights, initial=0))))
    if packet in _RESHAPES and func is not _aten.view.dtype:
        shape = func(as_tensor(first.lazy).outline(), *rest).shape
        if math.prod(shape) == first.numel():
            return reshaped(first.lazy, shape)
        if packet is _aten.slice and rest[0] == 0 and rest[3:] in ((), (1,)):
            start = slice(rest[1], None).indices(len(first))[0]
            return pieces(first.lazy, [(start, start + shape[0])])[0]
    return None


def _by_values(func: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> object:
    """Describe the result of any other operator, which runs again on the values when they are read."""

    def run(tensor_for: Callable[[LazyTensor], Tensor]) -> Any:
        found, named = tree_map_only(_Traced, lambda traced: tensor_for(as_tensor(traced.lazy)), (args, kwargs))
        return func(*found, **named)

    if func is _aten._local_scalar_dense.default:  # The library decides something by a value.
        return run(lambda lazy: lazy.read())
    inputs = [as_tensor(leaf.lazy) for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, _Traced)]
    encoding = next(filter(None, (lazy.encoding for lazy in inputs)), None)

    def make() -> list[Tensor]:
        results = tree_leaves(run(lambda lazy: lazy.read()))
        return [result.clone(memory_format=torch.contiguous_format) for result in results]

    outlines = run(LazyTensor.outline)
    headers = [Header(tuple(outline.shape), outline.dtype) for outline in tree_leaves(outlines)]
    traced = [_Traced(lazy) for lazy in together(make, headers, encoding=encoding)]
    return traced[0] if isinstance(outlines, Tensor) else traced


def as_state_dict(entries: Entries) -> dict[str, Tensor]:
    return {key: _Traced(value) for key, value in entries.items()}


def as_entries(state: Mapping[str, object]) -> Entries:
    """Collect what the library has made. It may have added tensors of its own."""
    return {
        key: value.lazy if isinstance(value, _Traced) else LazyTensor((*value.shape,), value.dtype, value.clone)
        for key, value in state.items()
        if isinstance(value, Tensor)
    }
