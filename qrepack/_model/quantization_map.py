"""Checks a quantization map, and applies it to a model."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from .._errors import CheckpointError
from .inventory import modules_in
from .module_methods import give_methods
from .qmodules import (
    ACTIVATION_QTYPE_NAMES,
    QTYPE_NAMES,
    Quantization,
    replace_modules,
    to_qmodule,
)


def parse_map(quantization_map: Any) -> dict[str, Quantization]:
    if not isinstance(quantization_map, Mapping):
        raise CheckpointError(
            f"The quantization map: expected a dict, found {type(quantization_map).__name__}. Pass the result of "
            "quanto's `quantization_map(model)`, or `json.load` its file."
        )
    return {name: _parse_entry(name, entry) for name, entry in quantization_map.items() if entry is not None}


def _parse_entry(name: str, entry: Any) -> Quantization:
    if not isinstance(entry, Mapping) or "weights" not in entry or "activations" not in entry:
        raise CheckpointError(
            f"The quantization map's entry {name!r}: expected the fields 'weights' and 'activations', found "
            f"{entry!r:.100}. Pass the map that quanto's `quantization_map(model)` gave."
        )

    def qtype(field: str, accepted: tuple[str, ...]) -> str | None:
        found = getattr(entry[field], "name", entry[field])  # quanto also takes its qtype objects.
        if found is not None and found not in (*accepted, "none"):
            raise CheckpointError(
                f"The quantization map's entry {name!r}: expected {field} of one of {[*accepted, 'none']}, found "
                f"{found!r}. Correct the map."
            )
        return None if found in (None, "none") else QTYPE_NAMES[str(found)]

    return Quantization(qtype("weights", tuple(QTYPE_NAMES)), qtype("activations", ACTIVATION_QTYPE_NAMES))


def apply_map(model: nn.Module, quantizations: Mapping[str, Quantization]) -> dict[str, str]:
    """Quantize the modules that the map names. Return the entries that it could not apply, with what it found."""
    modules = modules_in(model)
    unmatched, replacements = {}, {}
    for name, quantization in quantizations.items():
        module = modules.get(name)
        qmodule = None if module is None else to_qmodule(module, name, quantization)
        if qmodule is None:
            unmatched[name] = "no module" if module is None else f"a module of type {type(module).__name__}"
        elif module is model and qmodule is not model:
            raise CheckpointError(
                f"The quantization map's entry {name!r}: expected a submodule, found the model itself, which cannot "
                "be replaced. Put it inside a torch.nn.Sequential, and prefix the keys with '0.'."
            )
        elif qmodule is not module:
            replacements[id(module)] = qmodule
    replace_modules(modules.values(), replacements)
    give_methods(replacements.get(id(module), module) for name, module in modules.items() if name in quantizations)
    return unmatched
