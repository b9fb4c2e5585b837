"""Gives the device to the models that run: it notices each turn, has a plan made, and hands that to the scheduler."""

import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from types import ModuleType
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._errors import QRepackError
from .._runtime.torch_private import is_in_backward, release_pinned_memory
from .blocks import Block
from .budgets import Limits, advice_for, free_memory, smaller_budget
from .host_memory import HostMemory
from .hosting import pin_blocks, staged_bytes
from .parking import unpark_all
from .planning import Demand, Plan, plan_device
from .scheduler import Borrower, Scheduler, lending_lock
from .staging import Staging, is_staging_thread
from .tenants import Tenant, bytes_on
from .turns import REMEMBERED_TURNS, Situation, Turn, company_for

_Result = TypeVar("_Result")


class Lease:
    """It lives as long as anything of one model does. See Note [Who keeps a model alive]."""

    def __init__(self, residency: "Residency", number: int) -> None:
        self.residency, self.number = residency, number


class Residency:
    """`budget` is None where it follows the free memory. `helpers` has the denoisers of each ControlNet."""

    def __init__(
        self,
        device: torch.device,
        streams: ModuleType | None,
        limits: Limits,
        budget: int | None,
        helpers: Mapping[int, Sequence[int]],
    ) -> None:
        self.device, self._streams, self._limits, self._helpers = device, streams, limits, helpers
        self.scheduler = Scheduler(device, streams)
        self.tenants: dict[int, Tenant] = {}
        self._leases: dict[int, weakref.ref[Lease]] = {}
        self._is_budget_ours = budget is None
        self.budget = free_memory(device) if budget is None else budget
        self._lowered_budgets: dict[int, int] = {}  # These models have run out of memory within our own budget.
        self.takes_turns = self.is_asleep = False
        self._present: dict[int, int] = {}  # These models have the device. See Note [Turns].
        self._current: Tenant | None = None
        self._turns: deque[Turn] = deque(maxlen=REMEMBERED_TURNS)
        self._running: weakref.WeakKeyDictionary[threading.Thread, int] = weakref.WeakKeyDictionary()
        self._other_bytes_moved = self._attributed_bytes = 0
        self._repack_bytes = self._fixed_bytes = self._peak_bytes = 0

    def admit(self, tenant: Tenant) -> Lease:
        lease = Lease(self, tenant.number)
        self.tenants[tenant.number] = tenant
        self._leases[tenant.number] = weakref.ref(lease, partial(_end_lease, weakref.ref(self)))
        return lease

    def open(self) -> None:
        """Make the first plan. Unless the models take turns, what is resident is uploaded now."""
        self._other_bytes_moved = self._fixed_bytes_of(self.tenants.values())
        self._apply_budget()
        if not self.takes_turns:
            self._retrying(self.tenants, self._fill)
        self._attributed_bytes = self.bytes_moved

    def close(self) -> None:
        """Give up the device for good. The tenants stay, so that their models can be restored."""
        with lending_lock:
            self._note_peak()
            self._leases, self._current, self._present, self._repack_bytes = {}, None, {}, 0
            self.scheduler.close()

    def dismiss(self, number: int) -> None:
        self._other_bytes_moved += self.tenants.pop(number).lot.bytes_moved

    @property
    def bytes_moved(self) -> int:
        unparked = sum(tenant.lot.bytes_moved for tenant in self.tenants.values())
        return self.scheduler.bytes_moved + self._other_bytes_moved + unparked

    @property
    def device_bytes(self) -> int:
        return self._fixed_bytes_of(self.tenants.values()) + self.scheduler.bytes_allocated + self._repack_bytes

    @property
    def peak_bytes(self) -> int:
        self._note_peak()
        return self._peak_bytes + self.scheduler.peak_extra_bytes

    def attribute_bytes(self) -> None:
        """Add what has moved since the last call to the step of the model that is running."""
        moved = self.bytes_moved
        if self._current is not None:
            self._current.step_bytes += moved - self._attributed_bytes
        self._attributed_bytes = moved

    def begin_step(self, number: int) -> None:
        with lending_lock:
            if number in self._leases:
                self.tenants[number].callers.add(threading.current_thread())
                self._retrying([number], self._start, self.tenants[number], is_forward=True)
                self._retrying([number], self.scheduler.begin_step, number)

    def end_forward(self, number: int) -> None:
        with lending_lock:
            if number in self._leases:
                self.tenants[number].callers.discard(threading.current_thread())

    def lend(self, tensors: Sequence[Borrower]) -> list[Tensor]:
        """Lend as the scheduler does. The use of a model's weight starts its turn, whichever way it was entered."""
        block, tenant = tensors[0].backing.block, self._current
        if tenant is None or block not in tenant.blocks:
            tenant = self._user_of(block)
            if tenant is None:
                return self.scheduler.lend(tensors)
            self._retrying([tenant.number], self._start, tenant, is_forward=False)
        if self.takes_turns:
            self.scheduler.refuse_capture()
            if is_in_backward():
                tenant.is_trained = True
            else:  # Another thread may have started the turn, and may move on while this one still runs the model.
                self._running[threading.current_thread()] = tenant.number
        return self._retrying([tenant.number], self.scheduler.lend, tensors)

    def restore(self, block: Block) -> None:
        self.scheduler.restore(block)

    def forget_staged(self, block: Block) -> None:
        self.scheduler.forget_staged(block)

    def advise(self, error: BaseException) -> None:
        """Add the remedy to an error for lack of device memory, once."""
        message = str(error)
        with lending_lock:
            if self._leases and "handle.resize" not in message:
                error.args = (f"{message}\n{advice_for(self.budget, self.device_bytes, error, self._limits)}",)

    def sleep(self) -> None:
        with lending_lock:
            self._refuse_if_captured()
            self.attribute_bytes()
            self.is_asleep, self._current = True, None
            self._turns.clear()
            self._adopt({})
            for tenant in self.tenants.values():
                tenant.is_trained = False
            busy = {number for number, tenant in self.tenants.items() if any(map(_is_elsewhere, tenant.callers))}
            self._park_all_but(busy, also_in_training=True)
            self._fixed_bytes = self._fixed_bytes_of(self.tenants.values())
            self._give_back_to_driver()

    def resize(self, budget: int | None) -> None:
        with lending_lock:
            self._refuse_if_captured()
            if budget is not None:
                self._limits.check(budget)
            self._is_budget_ours, self._lowered_budgets = budget is None, {}
            self.budget = self._measured_budget() if budget is None else budget
            self._apply_budget()
            self._give_back_to_driver()

    def forget_deleted(self) -> None:
        """Let go of the models whose leases have ended. The next step makes a new plan.

        This allocates nothing, because a collection may call it where new tensors are fake or on the meta device.
        """
        deleted = [number for number, lease in self._leases.items() if lease() is None]
        if not deleted or self.scheduler.is_capturing():
            return
        self._note_peak()
        for number in deleted:
            del self._leases[number]
            self.dismiss(number)
        self._current, self._present, self._repack_bytes = None, {}, 0
        self._turns.clear()
        self.scheduler.forget_order()
        staying = [block for block in self._blocks_of(self.tenants) if self.scheduler.is_resident(block)]
        self.scheduler.adopt(staying, Plan(set(range(len(staying))), [], []))
        self.scheduler.replace_staging(None)  # Its slots may have their blocks.
        self.scheduler.wait_for_uploads()  # torch keeps freed pinned memory until its stream has passed that point.
        release_pinned_memory()

    def _user_of(self, block: Block | None) -> Tenant | None:
        users = [tenant for number, tenant in self.tenants.items() if number in self._leases and block in tenant.blocks]
        return next((tenant for tenant in users if tenant.number in self._present), users[0] if users else None)

    def _start(self, tenant: Tenant, is_forward: bool) -> None:
        """Start a step. Nothing is lost if this raises, and it may be called again."""
        self.forget_deleted()
        if self.takes_turns or tenant.may_have_parked:
            self.scheduler.refuse_capture()
        self.attribute_bytes()
        self._current = None
        if self.is_asleep:
            self._wake()
        turns = self._turns
        if is_in_backward():
            company = {tenant.number: 2 * max(self._present.values(), default=1)} | self._present
        else:
            tenant.step_bytes, tenant.is_trained = 0, False
            self._running[threading.current_thread()] = tenant.number
            turns = self._turns_with(tenant.number, is_forward)
            company = company_for(self._situation(turns)) if self.takes_turns else {}
        if not self.takes_turns:
            company = dict.fromkeys(self.tenants, 1)
        if not self._present:  # A deletion may have taken the staging.
            self._provide_staging(self._streamed_blocks())
        if company.keys() != self._present.keys():
            self._adopt(company)
        if tenant.may_have_parked:
            unpark_all(tenant.fixed_tensors())
            tenant.may_have_parked = False
            self._fixed_bytes = self._fixed_bytes_of(self.tenants.values())
        self._current, self._turns = tenant, turns
        if not (is_forward or is_in_backward()):
            self.scheduler.begin_step(None)

    def _turns_with(self, number: int, is_forward: bool) -> deque[Turn]:
        turns = self._turns.copy()
        steps = turns.pop().steps if turns and turns[-1].model == number else 0
        turns.append(Turn(number, steps + is_forward))
        return turns

    def _situation(self, turns: Sequence[Turn]) -> Situation:
        tenants = self.tenants
        trained = {number for number, tenant in tenants.items() if tenant.is_trained}
        awaited = {number for number, tenant in tenants.items() if tenant.awaits_backward()}
        return Situation(list(turns), self._present, self._living_helpers(), trained, awaited)

    def _living_helpers(self) -> dict[int, list[int]]:
        return {helper: [n for n in denoisers if n in self.tenants] for helper, denoisers in self._helpers.items()}

    def _wake(self) -> None:
        if self._is_budget_ours:  # Someone else may have taken memory meanwhile, or given it back.
            self.budget, self._lowered_budgets = self._measured_budget(), {}
            self._apply_budget()
        self.is_asleep = False

    def _measured_budget(self) -> int:
        return max(free_memory(self.device, self.device_bytes), self._limits.smallest_budget)

    def _budget_of(self, numbers: Iterable[int]) -> int:
        return min((self._lowered_budgets.get(number, self.budget) for number in numbers), default=self.budget)

    def _retrying(self, numbers: Iterable[int], upload: Callable[..., _Result], *args: Any, **options: Any) -> _Result:
        """Run something that uploads for these models. If memory runs out and the budget is ours, lower it."""
        lowered = None
        while True:
            try:
                if lowered is not None:
                    self._lowered_budgets |= dict.fromkeys(numbers, lowered)
                    self._apply_budget()
                return upload(*args, **options)
            except torch.OutOfMemoryError as error:
                lowered = smaller_budget(self._budget_of(numbers), self.device_bytes, error, self._limits)
                if lowered is None or not self._is_budget_ours or self.scheduler.was_captured:
                    self.advise(error)
                    raise

    def _apply_budget(self) -> None:
        """Decide whether the models take turns, and plan the host's memory and the device's for that."""
        tenants, current = self.tenants, self._current
        size = sum(block.nbytes for tenant in tenants.values() for block in tenant.own_blocks)
        size += self._fixed_bytes_of(tenants.values(), with_parked=True)
        took_turns, self.takes_turns = self.takes_turns, len(tenants) > 1 and size > self._budget_of(tenants)
        company = self._present
        if self.takes_turns and not took_turns:
            company = {} if current is None else {current.number: 1}
        elif not (self.takes_turns or self.is_asleep):
            company = dict.fromkeys(tenants, 1)
        streamed = self._streamed_blocks()
        for block in self._blocks_of(tenants):  # Pinning changes a block's layout, and Ctrl-C may stop it halfway.
            self.scheduler.forget_staged(block)
        pin_blocks(list(tenants.values()), streamed, self.takes_turns, self._limits.max_pinned)
        self._provide_staging(streamed)
        self._adopt(company)

    def _streamed_blocks(self) -> set[Block]:
        """Find the blocks that are uploaded at every step, when each model runs with its usual company."""
        companies = [list(self.tenants)]
        if self.takes_turns:
            companies = [[number, *self._living_helpers().get(number, [])[:1]] for number in self.tenants]
        streamed: set[Block] = set()
        for company in companies:
            fixed_bytes = self._fixed_bytes_of((self.tenants[number] for number in company), with_parked=True)
            blocks, plan = self._plan(dict.fromkeys(company, 1), fixed_bytes)
            streamed.update(block for index, block in enumerate(blocks) if index not in plan.resident)
        return streamed

    def _provide_staging(self, streamed: set[Block]) -> None:
        size, staging = staged_bytes(list(self.tenants.values()), streamed, self.takes_turns), self.scheduler.staging
        if size > (0 if staging is None else staging.nbytes):
            self.scheduler.replace_staging(Staging(size, None if self._streams is None else HostMemory(pin=True)))

    def _fill(self) -> None:
        self.scheduler.fill(self._blocks_of(self._present))

    def _adopt(self, company: dict[int, int]) -> None:
        """Give the device to these models. If that fails, the next use of a weight plans again."""
        self._note_peak()
        current, self._current, self._present = self._current, None, {}
        if self.takes_turns and company:
            elsewhere = {number for thread, number in self._running.items() if _is_elsewhere(thread)}
            self._park_all_but({*company, *elsewhere} & self.tenants.keys(), also_in_training=False)
        fixed = {number: tenant.fixed_tensors() for number, tenant in self.tenants.items()}
        self._fixed_bytes = bytes_on(self.device, (tensor for tensors in fixed.values() for tensor in tensors))
        wanted = [tensor for number in company for tensor in fixed[number]]
        parked = bytes_on(self.device, wanted, with_parked=True) - bytes_on(self.device, wanted)
        self.scheduler.adopt(*self._plan(company, self._fixed_bytes + parked))
        self._repack_bytes = self._limits.repack_bytes if self.scheduler.streams_loose_blocks else 0
        self._current, self._present = current, company

    def _plan(self, company: Mapping[int, int], fixed_bytes: int) -> tuple[list[Block], Plan]:
        blocks = self._blocks_of(company)
        demands = []
        for block in blocks:
            runs = sum(uses for number, uses in company.items() if block in self.tenants[number].blocks)
            has_arrived = self.scheduler.is_resident(block)
            demands.append(Demand(block.nbytes, runs * block.uses, block.is_expert, has_arrived))
        return blocks, plan_device(demands, self._budget_of(company) - fixed_bytes, self._limits.repack_bytes)

    def _blocks_of(self, numbers: Iterable[int]) -> list[Block]:
        return list({block: None for number in sorted(numbers) for block in self.tenants[number].blocks})

    def _park_all_but(self, busy: set[int], also_in_training: bool) -> None:
        in_use = {id(tensor) for number in busy for tensor in self.tenants[number].fixed_tensors()}
        for tenant in (tenant for number, tenant in self.tenants.items() if number not in busy):
            tenant.may_have_parked = True
            idle = [tensor for tensor in self._fixed_on_device(tenant) if id(tensor) not in in_use]
            tenant.lot.park(idle, also_in_training)

    def _fixed_on_device(self, tenant: Tenant) -> list[Tensor]:
        return [tensor for tensor in tenant.fixed_tensors() if tensor.device == self.device]

    def _fixed_bytes_of(self, tenants: Iterable[Tenant], with_parked: bool = False) -> int:
        return bytes_on(self.device, (t for tenant in tenants for t in tenant.fixed_tensors()), with_parked)

    def _note_peak(self) -> None:
        """Memory is only ever freed by a new plan, so the peak is what is held before one, or now."""
        if self._leases:
            held = self._fixed_bytes + self.scheduler.bytes_allocated + self._repack_bytes
            self._peak_bytes = max(self._peak_bytes, held)

    def _give_back_to_driver(self) -> None:
        if hasattr(module := torch.get_device_module(self.device), "empty_cache"):
            module.empty_cache()

    def _refuse_if_captured(self) -> None:
        if self.scheduler.was_captured:
            raise QRepackError(
                "A CUDA graph has captured this model, and would go on reading the memory that this frees. Delete the "
                "graph, call `remove()`, and offload the model again."
            )


def _is_elsewhere(thread: threading.Thread) -> bool:
    """Tell whether a thread may be inside an operator now, whose tensors must then keep their memory."""
    return thread is not threading.current_thread() and thread.is_alive()


def _end_lease(found: "weakref.ref[Residency]", _: object) -> None:
    """A collection may call this anywhere. If a loan is under way, the next step frees the blocks instead."""
    residency = found()
    if residency is None or sys.is_finalizing() or lending_lock._is_owned():  # type: ignore[attr-defined]
        return
    # A staging thread would wait for its own end.
    if not is_staging_thread() and lending_lock.acquire(blocking=False):
        try:
            residency.forget_deleted()
        finally:
            lending_lock.release()
