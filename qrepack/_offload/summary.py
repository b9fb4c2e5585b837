"""Writes a handle's plan as a table."""

from .residency import Residency
from .tenants import Tenant, bytes_on

_COLUMNS = ("size", "resident", "pinned", "mapped", "pageable", "last step")


def summary_of(residency: Residency) -> str:
    if not residency.tenants:
        return "Offload of no model"
    residency.attribute_bytes()
    rows: list[tuple[str, ...]] = [("model", *_COLUMNS)]
    rows += [(tenant.name, *map(_size, _figures(tenant, residency))) for tenant in residency.tenants.values()]
    width = max(len(name) for name, *_ in rows)
    lines = [name.ljust(width) + "".join(cell.rjust(11) for cell in cells) for name, *cells in rows]
    return "\n".join([_heading(residency), *lines])


def _heading(residency: Residency) -> str:
    budget = f" of {_size(residency.budget)}" if residency.budget < 2**62 else ""
    state = ", asleep" if residency.is_asleep else ", the models take turns" if residency.takes_turns else ""
    return f"Offload to {residency.device}: {_size(residency.device_bytes)}{budget} in use{state}"


def _figures(tenant: Tenant, residency: Residency) -> list[int]:
    fixed, host = tenant.fixed_tensors(), tenant.bytes_on_host()
    size = sum(block.nbytes for block in tenant.blocks) + bytes_on(residency.device, fixed, with_parked=True)
    resident = sum(block.nbytes for block in tenant.blocks if residency.scheduler.is_resident(block))
    resident += bytes_on(residency.device, fixed)
    return [size, resident, host["pinned"], host["mapped"], host["pageable"], tenant.step_bytes]


def _size(nbytes: int) -> str:
    for unit, size in (("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if nbytes >= size:
            return f"{nbytes / size:.1f} {unit}"
    return f"{nbytes} B"
