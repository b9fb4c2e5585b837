"""`offload`, and the handle that it returns."""

from contextlib import ExitStack
from functools import partial
from types import ModuleType

import torch
from typing_extensions import Self

from .._errors import QRepackError
from .._matmul.layout_choice import requested_layout
from .._model.inventory import slots_of, tied_groups
from .._model.move import layout_refusals, warn_of_refusals, weights_in
from .._runtime.devices import CPU, DeviceLike, resolve_device
from .._runtime.torch_private import inference, release_pinned_memory
from .._sizes import parse_size
from .._tensor.cell import is_offloaded
from .._weight.packings import Layout
from .blocks import Block
from .budgets import MemoryNeeds
from .hooks import attach
from .host_memory import HostMemory
from .parking import unpark_all
from .placing import Division, WeakTie, divide_tensors, hand_over, move, take_back
from .residency import Lease, Residency
from .scheduler import Backing, lending_lock
from .subjects import Subjects, subjects_of
from .summary import summary_of
from .tenants import Place, Tenant


def offload(
    model: object,
    device: DeviceLike,
    *,
    max_memory: int | str | None = None,
    max_pinned: int | str | None = None,
    layout: Layout | None = None,
) -> "Offload":
    """Run modules or diffusers pipelines on a device whose memory holds only `max_memory` of their weights.

    The weights stay on the host. Unless everything fits, the device goes to the model that runs, and those of its
    blocks that do not fit are uploaded ahead of their use. `remove()` on the returned handle undoes it.

    Args:
        model: A module, a diffusers pipeline, or a list of those, which share their components and the budget.
        device: The device that runs the model.
        max_memory: The bytes that the tensors may take there, or a size such as "6GB". By default most of what is free.
        max_pinned: The bytes that may be copied into pinned host memory, or such a size, or 0. Blocks beyond it stay
            where they are, as in a mapped file, and pass through two more pinned buffers. By default half of the
            available RAM, or 40% on Windows.
        layout: The layout for every weight that can run in it, in place of the one that the device wants. A warning
            names the others.
    """
    device = resolve_device(device)
    if device.type == "meta":
        raise QRepackError("Nothing can run on the meta device. Pass the device that should run the model.")
    budget = None if max_memory is None else parse_size(max_memory, "max_memory")
    pinned = None if max_pinned is None else parse_size(max_pinned, "max_pinned", may_be_zero=True)
    subjects = subjects_of(model)
    with lending_lock, inference(False), torch.no_grad(), requested_layout(layout):
        handle = _set_up(subjects, device, budget, pinned)
    if layout is not None:
        models = dict(zip(subjects.names, subjects.models, strict=True))
        warn_of_refusals(layout_refusals(weights_in(models), layout), layout)
    return handle


class Offload:
    """What `offload` returns. It prints its plan, and is also a context manager, which calls `remove`."""

    def __init__(self, residency: Residency) -> None:
        self._residency = residency
        self._is_removed = False

    @property
    def bytes_moved(self) -> int:
        """From the host to the device so far, the first placement included."""
        with lending_lock:
            return self._residency.bytes_moved

    @property
    def peak_resident_bytes(self) -> int:
        """The most device memory that the models' own tensors have taken. Activations and gradients are not counted."""
        with lending_lock:
            return self._residency.peak_bytes

    @property
    def bytes_held(self) -> dict[Place, int]:
        """Where the models' own bytes are now. The host has every block, the resident ones included."""
        with lending_lock:
            residency = self._residency
            held: dict[Place, int] = {"device": residency.device_bytes, "pinned": 0, "mapped": 0, "pageable": 0}
            for tenant in residency.tenants.values():
                for place, size in tenant.bytes_on_host().items():
                    held[place] += size
            if (staging := residency.scheduler.staging) is not None and staging.memory is not None:
                held["pinned"] += staging.memory.pinned_bytes
            return held

    def sleep(self) -> None:
        """Give the device's memory back, to the driver too. The next call of a model wakes it.

        Only what was trained or changed is copied back to the host.
        """
        self._refuse_if_removed()
        self._residency.sleep()

    def resize(self, max_memory: int | str | None) -> None:
        """Change the budget. None takes most of what is free, as in `offload`."""
        self._refuse_if_removed()
        self._residency.resize(None if max_memory is None else parse_size(max_memory, "max_memory"))

    def remove(self) -> None:
        """Make them ordinary models on the CPU again. After an interrupt, a second call finishes that."""
        residency, self._is_removed = self._residency, True
        with lending_lock, inference(False), torch.no_grad():
            residency.close()
            _restore_models(list(residency.tenants.values()))
            for number in list(residency.tenants):
                residency.dismiss(number)
        # torch keeps freed pinned memory until its stream has passed that point.
        residency.scheduler.wait_for_uploads()
        release_pinned_memory()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()

    def __repr__(self) -> str:
        with lending_lock:
            return summary_of(self._residency)

    def _refuse_if_removed(self) -> None:
        if self._is_removed:
            raise QRepackError("This handle's `remove()` has been called. Call `qrepack.offload` again.")


def _set_up(subjects: Subjects, device: torch.device, budget: int | None, max_pinned: int | None) -> Offload:
    division, streams = divide_tensors(subjects.models), _streams_of(device)
    needs = MemoryNeeds(division, device, max_pinned)
    residency = Residency(device, streams, needs.limits, budget, subjects.helpers)
    needs.limits.check(residency.budget)
    leases = []
    for number, model in enumerate(subjects.models):
        host_memory = HostMemory(pin=streams is not None)
        tenant = Tenant(number, subjects.names[number], model, subjects.runs[number], host_memory)
        leases.append(residency.admit(tenant))
    handle = Offload(residency)
    with ExitStack() as on_error:
        on_error.callback(handle.remove)
        _hand_over_blocks(division, needs.blocks, leases)
        for number, tied in division.fixed:
            values = tied[0].tensor.detach()
            move(tied, device, copy=device == CPU)
            residency.tenants[number].lot.remember(tied[0].tensor, values)
        residency.open()
        for model, lease in zip(subjects.models, leases, strict=True):
            attach(model, lease, residency.tenants[lease.number].undo)
        on_error.pop_all()
    return handle


def _hand_over_blocks(division: Division, blocks: list[Block], leases: list[Lease]) -> None:
    for cut, block in zip(division.blocks, blocks, strict=True):
        lease = leases[cut.models[0]]
        residency, owner = lease.residency, lease.residency.tenants[lease.number]
        owner.own_blocks.append(block)
        for number in cut.models:
            residency.tenants[number].blocks[block] = None
        owner.undo.callback(_restore_block, block, [WeakTie(tied) for tied in cut.ties])
        for tied, piece in zip(cut.ties, block.pieces, strict=True):
            hand_over(tied, piece, residency.device, partial(Backing, residency, block, lease=lease))


def _restore_block(block: Block, ties: list[WeakTie]) -> None:
    block.host = None
    for tie, piece in zip(ties, block.pieces, strict=True):
        take_back(tie.slots(), piece)


def _restore_models(tenants: list[Tenant]) -> None:
    """Restore the blocks, and then move back the fixed tensors and whatever has been added, such as adapters."""
    for tenant in tenants:
        tenant.undo()
    modules = {module: None for tenant in tenants for module in tenant.modules()}
    slots = [slot for module in modules for slot in slots_of(module)]
    unpark_all([slot.tensor for slot in slots], CPU)
    for tied in tied_groups([slot for slot in slots if slot.tensor.device != CPU or is_offloaded(slot.tensor)]):
        move(tied, CPU)


def _streams_of(device: torch.device) -> ModuleType | None:
    module = torch.get_device_module(device)
    has_streams = device.type != "cpu" and all(hasattr(module, name) for name in ("Stream", "stream", "current_stream"))
    return module if has_streams else None
