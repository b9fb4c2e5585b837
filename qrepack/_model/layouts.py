"""Says which weights could not get the layout that was asked for, and why."""

from collections.abc import Mapping

from torch import nn

from .._core.choice import format_in_layout
from .._core.devices import META, describe
from .._core.weight import Weight
from .._errors import warn
from .._tensor.cell import cell_of
from .complaints import some


def weights_in(models: Mapping[str, nn.Module]) -> dict[str, Weight]:
    """Return the models' quantized weights, by their module's name, which starts with that of its model."""
    modules = (item for prefix, model in models.items() for item in model.named_modules(prefix=prefix))
    return {name: cell.weight for name, module in modules if (cell := cell_of(module._parameters.get("weight")))}


def layout_refusals(weights: Mapping[str, Weight], layout: str) -> dict[str, str]:
    """Return why each weight that is not in the layout did not get it."""
    refusals = {}
    for name, weight in weights.items():
        if weight.layout != layout:
            reason = format_in_layout(layout, weight.traits(), describe(weight.device))
            is_reason = isinstance(reason, str) and weight.device != META
            refusals[name] = str(reason) if is_reason else "its values were not loaded onto a device"
    return refusals


def warn_of_refusals(refusals: Mapping[str, str], layout: str) -> None:
    """Warn once, for the calls that return no report."""
    names_by_reason: dict[str, list[str]] = {}
    for name, reason in refusals.items():
        names_by_reason.setdefault(reason, []).append(name)
    if refusals:
        reasons = some(f"{some(names)} ({reason})" for reason, names in names_by_reason.items())
        warn(f"The {layout} layout cannot run {reasons}. They have the layout that their device wants.")
