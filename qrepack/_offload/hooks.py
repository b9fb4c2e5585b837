"""What `offload` adds to a model: the hooks around its forward, and a guard against moving it."""

import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .._errors import QRepackError
from .._model.module_methods import BoundWeakly, give_methods
from .._runtime.torch_private import Arguments, Keywords, tree_leaves, tree_map_only, uncompiled
from .._save.state import copy_from_host
from .._tensor.cell import cell_of, is_offloaded, weight_of
from .offloaded_tensor import OffloadedTensor
from .residency import Lease
from .tenants import Undoing


def attach(model: nn.Module, lease: Lease, undo: Undoing) -> None:
    undo.callback(model.register_forward_pre_hook(_Entrance(lease), with_kwargs=True, prepend=True).remove)
    undo.callback(model.register_forward_hook(_Exit(lease), always_call=True).remove)
    for part in _outermost_parts(model):
        undo.callback(part.register_forward_hook(_advise_in_part, always_call=True).remove)
    undo.callback(_allow_moves, weakref.ref(model))
    vars(model)["_apply"] = BoundWeakly(partial(_refuse_moves, device=lease.residency.device), model)
    give_methods(model.modules())
    for module in model.modules():
        if any(isinstance(parameter, OffloadedTensor) for parameter in module._parameters.values()):
            undo.callback(module._register_state_dict_hook(copy_from_host).remove)


def has_hooks(module: nn.Module) -> bool:
    return any(isinstance(hook, _Hook) for hook in module._forward_pre_hooks.values())


class _Hook:
    def __init__(self, lease: Lease) -> None:
        self._lease, self._residency = lease, lease.residency

    def __reduce__(self) -> str:
        raise QRepackError(
            "An offloaded model cannot be copied or pickled. Use its `state_dict()`, or `remove()` first."
        )


class _Entrance(_Hook):
    """Starts a step, and brings the inputs to the device."""

    @uncompiled
    def __call__(self, model: nn.Module, args: Arguments, kwargs: Keywords) -> Any:
        self._residency.begin_step(self._lease.number)
        return tuple(map(self._arrived, args)), {name: self._arrived(value) for name, value in kwargs.items()}

    def _arrived(self, value: object) -> Any:
        """Move tensors and plain containers of them, and nothing else. A cache must stay the caller's own object."""
        device = self._residency.device
        if type(value) in (list, tuple, dict) and any(
            isinstance(t, Tensor) and t.device != device for t in tree_leaves(value)
        ):
            return tree_map_only(Tensor, self._arrived, value)
        return value.to(device) if isinstance(value, Tensor) else value


class _Exit(_Hook):
    """Ends a forward: notes that a backward pass will need the model, and gives the remedy for a lack of memory."""

    @uncompiled
    def __call__(self, model: nn.Module, args: Arguments, output: object) -> None:
        self._residency.end_forward(self._lease.number)
        if output is None and (error := _lack_of_memory()):
            self._residency.advise(error)
        tenant = self._residency.tenants.get(self._lease.number)
        if tenant is not None and self._residency.takes_turns and torch.is_grad_enabled():
            for node in _graph_ends(output):
                node.register_prehook(_AwaitedGradient(tenant.graphs))


def _outermost_parts(module: nn.Module) -> Iterator[nn.Module]:
    """Find the parts with offloaded weights that another way in than `forward` may call, such as a VAE's decoder."""
    for child in module.children():
        if isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from _outermost_parts(child)
        # A hook would take torch's encoder layer off its fast path, which changes the bits.
        elif not isinstance(child, nn.TransformerEncoderLayer) and any(map(is_offloaded, child.parameters())):
            yield child


def _advise_in_part(part: nn.Module, args: Arguments, output: object) -> None:
    """Give the remedy if a part ran out of memory. This hook holds nothing, so the part can still be copied."""
    if output is None and (error := _lack_of_memory()):
        for parameter in part.parameters():
            values = weight_of(parameter).data if cell_of(parameter) else parameter
            if isinstance(values, OffloadedTensor):
                values.backing.lender.advise(error)
                return


def _lack_of_memory() -> torch.OutOfMemoryError | None:
    """torch calls a hook that has `always_call` while it handles the forward's error."""
    error = sys.exc_info()[1]
    return error if isinstance(error, torch.OutOfMemoryError) else None


def _graph_ends(output: object) -> list[Any]:
    if isinstance(output, Tensor):
        return [] if output.grad_fn is None else [output.grad_fn]
    parts = output.values() if isinstance(output, Mapping) else output if isinstance(output, list | tuple) else ()
    return [node for part in parts for node in _graph_ends(part)]


class _AwaitedGradient:
    """A graph holds this as a hook, so it stays in the set until a backward pass comes or the graph is dropped."""

    def __init__(self, graphs: weakref.WeakSet[object]) -> None:
        self._graphs = graphs
        graphs.add(self)

    def __call__(self, gradients: object) -> None:
        self._graphs.clear()


def _allow_moves(found: weakref.ref[nn.Module]) -> None:
    if (model := found()) is not None:
        vars(model).pop("_apply", None)


def _refuse_moves(
    model: nn.Module, change: Callable[[Tensor], Tensor], recurse: bool = True, *, device: torch.device
) -> nn.Module:
    """Stand in for `Module._apply`. Libraries move a model to where it is, which must pass."""
    for dtype in {parameter.dtype for parameter in model.parameters() if is_offloaded(parameter)}:
        changed = change(torch.empty(0, dtype=dtype, device=device))
        if (changed.dtype, changed.device) != (dtype, device):
            raise QRepackError("An offloaded model cannot be moved or cast. Call `remove()` on its handle first.")
    # What was added since, such as an adapter, may still have to follow.
    for module in model.modules():
        if not any(map(is_offloaded, module._parameters.values())):
            nn.Module._apply(module, change, recurse=False)
    return model
