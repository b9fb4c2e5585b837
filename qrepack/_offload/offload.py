"""`offload`, and the handle that undoes it."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import chain
from types import ModuleType
from typing import Any, Literal

import torch
from torch import Tensor, nn
from typing_extensions import Self

from .. import _libraries
from .._errors import QRepackError
from .._files.file_access import is_mapped
from .._libraries.wrappers import models_inside
from .._matmul.layout_choice import requested_layout
from .._model.inventory import modules_in, slots_in, slots_of, tied_groups
from .._model.module_methods import give_methods
from .._model.move import layout_refusals, warn_of_refusals, weights_in
from .._runtime.devices import CPU, DeviceLike, resolve_device
from .._runtime.torch_private import (
    Arguments,
    Keywords,
    inference,
    release_pinned_memory,
    tree_leaves,
    tree_map_only,
    uncompiled,
)
from .._save.state import copy_from_host
from .._sizes import parse_size
from .._tensor.cell import is_offloaded
from .._weight.packings import Layout
from .blocks import Block
from .budgets import MemoryNeeds, free_memory
from .host_memory import HostMemory
from .offloaded_tensor import OffloadedTensor
from .placing import Tied, hand_over, move, take_back
from .scheduler import Scheduler
from .staging import Staging

Place = Literal["device", "pinned", "mapped", "pageable"]
_DENOISING_STEPS = 20


def offload(
    model: object,
    device: DeviceLike,
    *,
    max_memory: int | str | None = None,
    max_pinned: int | str | None = None,
    layout: Layout | None = None,
) -> "Offload":
    """Run a module or a diffusers pipeline on a device whose memory holds only `max_memory` of its weights.

    The weights stay on the host. Those that do not fit are uploaded block by block, ahead of
    their use. Trainable parameters and buffers stay on the device. `remove()` on the returned handle undoes it.

    Args:
        model: A module, or a diffusers pipeline, whose models then share the budget.
        device: The device that runs the model.
        max_memory: The bytes that its tensors may take there, or a size such as "6GB". By default most of what is free.
        max_pinned: The bytes that may be copied into pinned host memory, or such a size, or 0. Blocks beyond it stay
            where they are, as in a mapped file, and pass through two more pinned buffers. By default half of the
            available RAM, or 40% on Windows.
        layout: The layout for every weight that can run in it, in place of the one that the device wants. A warning
            names the others.
    """
    device = resolve_device(device)
    if device.type == "meta":
        raise QRepackError("Nothing can run on the meta device. Pass the device that should run the model.")
    budget = free_memory(device) if max_memory is None else parse_size(max_memory, "max_memory")
    pinned = None if max_pinned is None else parse_size(max_pinned, "max_pinned", may_be_zero=True)
    models, handle = models_inside(model, "offload takes a module or a diffusers pipeline"), Offload()
    with inference(False), torch.no_grad(), requested_layout(layout):
        handle._set_up(_uses_of(models), device, budget, pinned)
    if layout is not None:
        warn_of_refusals(layout_refusals(weights_in(models), layout), layout)
    return handle


class _Undoing:
    """Steps that are taken in reverse order. Each is safe to repeat, and is forgotten only once it is done."""

    def __init__(self) -> None:
        self._steps: list[Callable[[], object]] = []

    def callback(self, function: Callable[..., object], *args: object) -> None:
        self._steps.append(partial(function, *args))

    def __call__(self) -> None:
        while self._steps:
            self._steps[-1]()
            self._steps.pop()


class Offload:
    """What `offload` returns. It is also a context manager, which calls `remove`."""

    def __init__(self) -> None:
        self._undo = _Undoing()
        self._scheduler = Scheduler(CPU, [])
        self._placed_bytes = self._buffer_bytes = 0
        self._blocks: list[Block] = []
        self._host_memory = HostMemory(pin=False)

    @property
    def bytes_moved(self) -> int:
        """From the host to the device so far, the first placement included."""
        return self._placed_bytes + self._scheduler.bytes_moved

    @property
    def peak_resident_bytes(self) -> int:
        """The most device memory that the model's own tensors have taken. Activations and gradients are not counted."""
        return self._placed_bytes + self._buffer_bytes + self._scheduler.peak_extra_bytes

    @property
    def bytes_held(self) -> dict[Place, int]:
        """Where the model's own bytes are now. The host has every block, the resident ones included."""
        held: dict[Place, int] = {"device": 0, "pinned": self._host_memory.pinned_bytes, "mapped": 0, "pageable": 0}
        if self._blocks:
            held["device"] = self._placed_bytes + self._buffer_bytes
        for _, part in (found for block in self._blocks for found in block.stored_parts()):
            if not any(part.data_ptr() in addresses for addresses in self._host_memory.pinned):
                held["mapped" if is_mapped(part) else "pageable"] += part.nbytes
        return held

    def remove(self) -> None:
        """Make it an ordinary model on the CPU again. After an interrupt, a second call finishes that."""
        with inference(False), torch.no_grad():
            self._blocks, self._host_memory = [], HostMemory(pin=False)
            self._undo()
        self._scheduler.wait_for_uploads()  # torch keeps freed pinned memory until its stream has passed that point.
        release_pinned_memory()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()

    def _set_up(self, uses: dict[nn.Module, int], device: torch.device, budget: int, max_pinned: int | None) -> None:
        needs, streams = MemoryNeeds(list(uses), device, max_pinned), _streams_of(device)
        shares, blocks, division = needs.share_out(budget, uses), needs.blocks, needs.division
        host_memory = HostMemory(pin=streams is not None)
        staging = Staging(shares.staged_bytes, host_memory if streams else None) if shares.staged_bytes else None
        scheduler = Scheduler(device, [_bytes_on(device, size) for size in shares.buffers], streams, staging)
        loose = ((index, None) for index in sorted(set(range(len(blocks))) - set(shares.pinned)))
        carved = host_memory.carve([blocks[index].nbytes for index in shares.pinned])
        undo = self._undo
        with ExitStack() as on_error:
            on_error.callback(undo)
            undo.callback(_move_the_rest_to_cpu, list(uses))
            for index, host in chain(loose, ((shares.pinned[number], host) for number, host in carved)):
                block, ties = blocks[index], division.blocks[index][1]
                undo.callback(_restore, block, ties)
                block.host = host
                if host is not None or index in shares.resident:
                    block.read_ahead()
                for tied, piece in zip(ties, block.pieces, strict=True):
                    piece.leave_loose() if host is None else piece.pin(host)
                    hand_over(tied, piece, device, block, scheduler)
                if index in shares.resident:
                    block.upload(resident := _bytes_on(device, block.nbytes))
                    block.resident = resident
            undo.callback(scheduler.close)
            for tied in division.fixed:
                move(tied, device)
            if streams is not None:  # Any stream may then read what is resident, whose repacks were only queued.
                streams.current_stream(device).synchronize()
            for model in uses:
                _attach(model, device, scheduler, undo)
            on_error.pop_all()
        self._scheduler, self._blocks, self._host_memory = scheduler, blocks, host_memory
        self._placed_bytes, self._buffer_bytes = shares.placed_bytes, shares.working_bytes


def _bytes_on(device: torch.device, size: int) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, device=device)


def smallest_budget(model: nn.Module, device: torch.device, max_pinned: int | None = None) -> int:
    return MemoryNeeds([model], device, max_pinned).smallest_budget


def _restore(block: Block, ties: list[Tied]) -> None:
    block.resident = block.host = None
    for tied, piece in zip(ties, block.pieces, strict=True):
        take_back(tied, piece)


def _move_the_rest_to_cpu(models: list[nn.Module]) -> None:
    """Move the fixed tensors back, and whatever has been added meanwhile, such as adapters."""
    for tied in tied_groups(slot for model in models for slot in slots_in(modules_in(model))):
        if tied[0].tensor.device != CPU:
            move(tied, CPU)


def _uses_of(named: dict[str, nn.Module]) -> dict[nn.Module, int]:
    """Check the models to be offloaded, and return each with an estimate of how often it runs."""
    for model in named.values():
        _libraries.fsdp.refuse_sharded(model, "Offload")
    for path, module in (item for model in named.values() for item in model.named_modules()):
        if _libraries.accelerate.has_hook(module) or _libraries.diffusers.has_group_offloading(module):
            raise QRepackError(
                f"{path or 'The model'} is moved by another library's hooks. Remove them first, with "
                "`pipe.remove_all_hooks()` or accelerate's `remove_hook_from_submodules`, or load the model again."
            )
        for slot in slots_of(module, path):
            if is_offloaded(slot.tensor):
                raise QRepackError(f"{slot.key} is offloaded already. Call `remove()` on the first handle.")
            if slot.tensor.is_meta:
                raise QRepackError(f"{slot.key} is on the meta device, and has no values. Load the model first.")
    return {model: _DENOISING_STEPS if name in _libraries.diffusers.DENOISERS else 1 for name, model in named.items()}


def _streams_of(device: torch.device) -> ModuleType | None:
    module = torch.get_device_module(device)
    has_streams = device.type != "cpu" and all(hasattr(module, name) for name in ("Stream", "stream", "current_stream"))
    return module if has_streams else None


def _attach(model: nn.Module, device: torch.device, scheduler: Scheduler, undo: _Undoing) -> None:
    undo.callback(model.register_forward_pre_hook(_Entrance(device, scheduler), with_kwargs=True, prepend=True).remove)
    vars(model)["_apply"] = partial(_refuse_moves, model, device)
    undo.callback(vars(model).pop, "_apply", None)
    give_methods(model.modules())
    for module in model.modules():
        if any(isinstance(parameter, OffloadedTensor) for parameter in module._parameters.values()):
            undo.callback(module._register_state_dict_hook(copy_from_host).remove)


class _Entrance:
    """Starts a step, and brings the inputs to the device."""

    def __init__(self, device: torch.device, scheduler: Scheduler) -> None:
        self._device, self._scheduler = device, scheduler

    @uncompiled
    def __call__(self, model: nn.Module, args: Arguments, kwargs: Keywords) -> Any:
        self._scheduler.begin_step(id(model))
        return tuple(map(self._arrived, args)), {name: self._arrived(value) for name, value in kwargs.items()}

    def _arrived(self, value: object) -> Any:
        """Move tensors and plain containers of them, and nothing else. A cache must stay the caller's own object."""
        if type(value) in (list, tuple, dict) and any(
            isinstance(t, Tensor) and t.device != self._device for t in tree_leaves(value)
        ):
            return tree_map_only(Tensor, self._arrived, value)
        return value.to(self._device) if isinstance(value, Tensor) else value

    def __reduce__(self) -> str:
        raise QRepackError(
            "An offloaded model cannot be copied or pickled. Use its `state_dict()`, or `remove()` first."
        )


def _refuse_moves(
    model: nn.Module, device: torch.device, change: Callable[[Tensor], Tensor], recurse: bool = True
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
