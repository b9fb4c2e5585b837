"""FSDP2: weights stay quantized while `fully_shard` shards and gathers them.

Note [Sharding]
Each process holds a `Shard`, which is a plain weight of its own rows, with the hooks that FSDP2 calls to gather it.
FSDP2 makes a shard by calling `chunk` and `new_zeros` on the parameter, and copying the first result into the second.
On a quantized weight, those two methods give floats, and other callers rely on that. So FSDP2 is handed a `_Rows` in
the parameter's place, on which the same calls give a quantized `Shard`.
"""

import inspect
from abc import ABC
from collections.abc import Callable
from contextlib import nullcontext
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .._errors import LayoutError, QRepackError
from .._matmul.layout_choice import placed
from .._matmul.plain_scopes import only_plain
from .._runtime import torch_private
from .._runtime.devices import META
from .._runtime.native import as_bytes
from .._runtime.torch_private import (
    Arguments,
    Keywords,
    Operator,
    inference,
    map_arguments,
    storage_id,
    without_torch_function,
    wrapper_tensor,
)
from .._tensor.attributes import QUANTIZED_WEIGHTS
from .._tensor.cell import cell_of, is_offloaded, weight_of
from .._tensor.tensor import tensor_for
from .._weight.rows import has_own_scales_per_row, rows_of, stacked
from .._weight.weight import Weight

aten = torch.ops.aten
_ALIGNMENT = 64


class Shard(Tensor):
    """One process's rows of a quantized weight. Operators run on `rows`, which is a weight like any other."""

    rows: Tensor
    __torch_function__ = torch_private.NO_TORCH_FUNCTION

    @staticmethod
    def over(rows: Tensor, is_flat: bool = False) -> "Shard":
        shape, stride = ((rows.numel(),), (1,)) if is_flat else (rows.shape, rows.stride())
        shard: Shard = wrapper_tensor(Shard, shape, stride, rows.dtype, rows.device)
        shard.rows = rows
        if cell := cell_of(rows):
            cell.is_shard = True
        return shard

    @classmethod
    def __torch_dispatch__(cls, op: Operator, types: object, args: Arguments, kwargs: Keywords | None = None) -> Any:  # type: ignore[override]
        # torch refuses an inference tensor as a view of a normal one.
        with inference(isinstance(args[0], Shard) and args[0].is_inference()) if op.is_view else nullcontext():
            return cls._run(op, args, kwargs or {})

    @staticmethod
    def _run(op: Operator, args: Arguments, kwargs: Keywords) -> object:
        # FSDP2 keeps views of the whole shard for as long as it lives. They become further `Shard`s, because a weight's
        # own view would keep a dequantized copy alive.
        if op in (aten.view.default, aten.slice.Tensor):
            rows, shape = args[0].rows, op(torch.empty(args[0].shape, device="meta"), *args[1:]).shape
            if shape in (rows.shape, (rows.numel(),)):
                return Shard.over(rows, is_flat=len(shape) == 1)
        inner_args, inner_kwargs = map_arguments(Shard._unwrapped, Shard, (args, kwargs))
        with only_plain():
            result = op(*inner_args, **inner_kwargs)
        if inner_args and result is inner_args[0]:
            return args[0]
        return Shard.over(result) if cell_of(result) else result

    def _unwrapped(self) -> Tensor:
        return self.rows if self.shape == self.rows.shape else self.rows.view(-1)

    def __tensor_flatten__(self) -> tuple[list[str], bool]:
        return ["rows"], self.ndim == 1

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], is_flat: bool, size: object, stride: object) -> Tensor:
        return Shard.over(inner["rows"], is_flat)

    def __repr__(self, **_: object) -> str:  # type: ignore[override]
        return weight_of(self.rows).describe("Shard")

    def __reduce_ex__(self, protocol: object) -> Any:
        """Pickle the values, since torch's distributed checkpoints read back nothing but dense tensors."""
        return weight_of(self.rows).dequantize().view(self.shape).__reduce_ex__(protocol)

    def fsdp_pre_all_gather(
        self, mesh: object, outer_size: torch.Size, outer_stride: object, module: object, mp_policy: object
    ) -> tuple[list[Tensor], tuple[Callable[[list[Tensor]], Weight], int, list[Tensor] | None]]:
        piece = weight_of(self.rows).repack("plain")
        tensors, count = [tensor.contiguous() for tensor in piece.tensors()], outer_size[0] // len(self)
        if count > 1:
            return tensors, (piece.rebuilder(), count, None)
        # On one process, torch passes on only the first tensor, so all of them are joined into that.
        padded = [functional.pad(as_bytes(tensor), (0, -tensor.nbytes % _ALIGNMENT)) for tensor in tensors]
        return [torch.cat(padded)], (piece.rebuilder(), count, [tensor.to("meta") for tensor in tensors])

    def fsdp_post_all_gather(
        self, gathered: tuple[Tensor, ...], metadata: Any, dtype: torch.dtype, *, out: Tensor | None = None
    ) -> tuple[Tensor, list[Tensor]] | None:
        """Make the whole weight, in its device's layout, and name the further tensors for FSDP2 to free after use."""
        rebuild, count, outlines = metadata
        if outlines is not None:
            pieces = gathered[0].split([outline.nbytes + -outline.nbytes % _ALIGNMENT for outline in outlines])
            gathered = tuple(p[: o.nbytes].view(o.dtype).view(o.shape) for p, o in zip(pieces, outlines, strict=True))
        weight = stacked(rebuild(gathered), list(gathered), count).cast(dtype)
        if out is None:
            tensors = (weight := placed(weight, weight.device)).tensors()
            shared = set(map(storage_id, gathered))
            # FSDP2 resizes their storages, so each must have one to itself.
            tensors = [tensor if storage_id(tensor) in shared else tensor.clone() for tensor in tensors]
            return tensor_for(weight.with_tensors(tensors)), [t for t in tensors if storage_id(t) not in shared]
        # Autograd has saved the tensors of the first gathering. They are refilled through `.data`, so that it does not
        # see them as changed.
        old = weight_of(out)
        for target, source in zip(old.tensors(), weight.converted(old.packing, old.device).tensors(), strict=True):
            if storage_id(target) != storage_id(source):
                target.data.copy_(source)
        return None


def is_shard(parameter: Tensor) -> bool:
    """Tell whether a parameter is FSDP2's tensor around a `Shard`."""
    return isinstance(getattr(parameter, "_local_tensor", None), Shard)


class _Rows(Tensor):
    """A range of a weight's rows, as FSDP2 sees it while it makes a shard. See Note [Sharding]."""

    _weight: Weight
    _first: int
    _label: str

    @staticmethod
    def of(weight: Weight, first: int, count: int, label: str) -> "_Rows":
        rows: _Rows = wrapper_tensor(_Rows, (count, *weight.shape[1:]), weight.stride, weight.dtype, weight.device)
        rows._weight, rows._first, rows._label = weight, first, label
        return rows

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., object], types: object, args: Arguments = (), kwargs: Keywords | None = None
    ) -> Any:
        own: dict[Any, Any] = {torch.chunk: cls._chunk, Tensor.new_zeros: cls._new_shard, Tensor.copy_: cls._fill}
        with without_torch_function():
            return own.get(func, func)(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, op: Operator, types: object, args: Arguments, kwargs: Keywords | None = None) -> Any:  # type: ignore[override]
        raise QRepackError(
            f"qrepack does not know how torch {torch.__version__} shards a weight: it calls {op}. Upgrade qrepack, or "
            "install an earlier torch."
        )

    def _chunk(self, chunks: int, dim: int = 0) -> list["_Rows"]:
        weight, height = self._weight, len(self) // chunks
        if dim != 0:
            raise LayoutError(f"{self._label} is quantized by rows. Have shard_placement_fn give it Shard(0).")
        if len(self) % chunks or not has_own_scales_per_row(weight):
            raise LayoutError(
                f"{self._label} is quantized, and its {len(self)} rows cannot be split evenly over {chunks} processes. "
                "Leave that layer unquantized, or pass its weight in the ignored_params of fully_shard."
            )
        return [_Rows.of(weight, first, height, self._label) for first in range(0, len(self), height)]

    def _new_shard(self, shape: torch.Size) -> Shard:
        """Allocate a shard without zeroing it. All shards have the same height, so `_fill` leaves no padding."""
        shapes = rows_of(self._weight.plain_on(META), torch.arange(shape[0], device="meta"))
        return Shard.over(
            tensor_for(shapes.with_tensors(torch.empty_like(t, device=self.device) for t in shapes.tensors()))
        )

    @staticmethod
    def _fill(shard: Shard, rows: "_Rows") -> Tensor:
        indices = torch.arange(rows._first, rows._first + len(rows), device=rows.device)
        return shard.copy_(tensor_for(rows_of(rows._weight, indices)))


def shard_quantized(wrapped: Callable[..., None], *args: object, **kwargs: object) -> None:
    if not any(isinstance(value, QUANTIZED_WEIGHTS) for value in (*args, *kwargs.values())):
        return wrapped(*args, **kwargs)
    arguments = inspect.signature(wrapped).bind(*args, **kwargs).arguments
    parameter, after_forward = arguments["param"], arguments["post_forward_mesh_info"]
    module = arguments["module_info"].module
    label = f"The weight of {module}"
    if is_offloaded(parameter):
        raise QRepackError(f"{label} is offloaded. Call `remove()` on the handle, and use FSDP2's own offload_policy.")
    if after_forward is not None and after_forward.mesh != arguments["mesh_info"].mesh:
        raise QRepackError("FSDP2 cannot reshard quantized weights to fewer processes. Set reshard_after_forward=True.")
    if isinstance(module, ABC):
        _allow_as_unit(type(module))
    rows = _Rows.of(weight_of(parameter).repack("plain"), 0, len(parameter), label)
    return wrapped(**arguments | {"param": rows.requires_grad_(parameter.requires_grad)})


def _allow_as_unit(cls: type) -> None:
    """Let `fully_shard` take a quantized layer itself, as accelerate has it do for a model's embedding and head.

    `fully_shard` gives the layer a new class, derived from `FSDPModule` and the layer's own. For quanto's layers, which
    derive from `ABC`, Python refuses that change of class. So a class that has `ABC` first is registered beforehand.
    """
    api = import_module("torch.distributed.fsdp._fully_shard._fully_shard")
    if cls not in api.cls_to_fsdp_cls and not issubclass(cls, api.FSDPModule):
        mixin = type("FSDPModule", (ABC, api.FSDPModule), {"__deepcopy__": api._unimplemented_deepcopy})
        api.cls_to_fsdp_cls[cls] = type(f"FSDP{cls.__name__}", (mixin, cls), {})
