"""Chooses the layout that a weight gets on a device, among those whose matmul can run it there."""

from contextlib import AbstractContextManager
from contextvars import ContextVar

import torch

from .._errors import LayoutError
from .._runtime.devices import DeviceLike, resolve_device
from .._runtime.scoped import set_to
from .._runtime.transfer import Transfer
from .._weight.capabilities import describe
from .._weight.first_use import DeviceTraits
from .._weight.packings import AWQ, LAYOUTS, MARLIN8, PACKINGS, PLAIN, Packing, why_not_held
from .._weight.scheme import WeightTraits
from .._weight.weight import Weight
from .plain_scopes import optimizations_enabled
from .preference import is_fastest
from .table import why_not_run


def choose_packing(weight: WeightTraits, device: DeviceTraits) -> Packing:
    choice = packing_or_reason(weight, device)
    return choice if isinstance(choice, Packing) else PLAIN[weight.scheme.qtype]


def packing_or_reason(weight: WeightTraits, device: DeviceTraits) -> Packing | str:
    """Return the packing that a weight gets on a device, or the reason why it stays plain.

    This is quanto's choice, except where quanto's matmul would fail on the weight, or is slower than qrepack's own. The
    marlin layout is never chosen.
    """
    if weight.scheme.qtype == "qfloat8_e4m3fn":
        candidate = MARLIN8[weight.scheme.qtype]
    elif weight.scheme.qtype != "qint4":
        return f"{weight.scheme.qtype} runs in the plain layout"
    elif device.kind == "cpu" and is_fastest():
        return "qint4 is fastest in the plain layout on a CPU"
    elif weight.scheme.group_size != 128:
        return "it is not in groups of 128"
    elif weight.dtype == torch.float16:
        candidate = AWQ
    # TinyGemm would round the zero-points to floats, and a value of zero would no longer be exact.
    elif weight.scheme.has_zero_points:
        return "it has zero-points"
    elif device.tinygemm is None:
        return "the device has no int4 matmul"
    else:
        candidate = device.tinygemm
    reason = why_not_held(candidate, weight) or why_not_run(candidate, weight, device)
    if reason is None and not candidate.interleaves_scales:
        reason = device.why_no_toolchain
    return candidate if reason is None else f"not {candidate.layout}, since {reason}"


_requested_layout: ContextVar[str | None] = ContextVar("qrepack_requested_layout", default=None)


def requested_layout(layout: str | None) -> AbstractContextManager[None]:
    """Make a layout every device's choice for the weights that it can run in that layout, in this thread or task."""
    if layout is not None and layout not in LAYOUTS:
        raise LayoutError(f"There is no layout {layout!r}. Use one of {list(LAYOUTS)}.")
    return set_to(_requested_layout, layout or _requested_layout.get())


def packing_in_layout(layout: str, weight: WeightTraits, device: DeviceTraits) -> Packing | str:
    """Return the packing in which the device runs a weight in a layout, or say why it cannot."""
    packings = [
        packing for packing in PACKINGS.values() if (packing.layout, packing.qtype) == (layout, weight.scheme.qtype)
    ]
    if not packings:
        return f"it does not hold {weight.scheme.qtype}"
    packing = device.tinygemm if device.tinygemm in packings and device.tinygemm else packings[0]
    return why_not_held(packing, weight) or why_not_run(packing, weight, device) or packing


def wanted_packing(weight: WeightTraits, device: DeviceTraits) -> Packing:
    """Choose a weight's packing as the caller has asked, and otherwise as the device wants."""
    layout = _requested_layout.get()
    if layout is not None and isinstance(packing := packing_in_layout(layout, weight, device), Packing):
        return packing
    return choose_packing(weight, device) if optimizations_enabled() else PLAIN[weight.scheme.qtype]


def packing_for(weight: Weight, device: torch.device) -> Packing:
    traits, target = weight.traits(), describe(device)
    is_free_choice = _requested_layout.get() is None and optimizations_enabled()
    # Going to the plain layout would round such a weight's shifts once more, and change its values.
    is_stuck = weight.has_lost_shifts() and target.kind == "cpu" and weight.packing is target.tinygemm
    if is_stuck and is_free_choice and why_not_run(weight.packing, traits, target) is None:
        return weight.packing
    return wanted_packing(traits, target)


def placed(
    weight: Weight, device: DeviceLike, layout: str | None = None, *, non_blocking: bool = False, copy: bool = False
) -> Weight:
    """Bring a weight to a device, by default in the layout that the device wants."""
    device = resolve_device(device)
    packing = packing_for(weight, device) if layout is None else weight.packing_in(layout)
    return weight.converted(packing, device, copy, Transfer(non_blocking))
