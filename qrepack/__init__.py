"""Quantize, load and offload optimum-quanto models quickly, in little RAM."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ._errors import CheckpointError, LayoutError, QRepackError, QRepackWarning

if TYPE_CHECKING:
    from ._checkpoint.load import load
    from ._checkpoint.pretrained import from_pretrained
    from ._checkpoint.save import save
    from ._integrations.optimizations import disable_optimizations
    from ._integrations.quanto import patch, unpatch
    from ._model.move import to_device
    from ._model.quantize import quantize
    from ._model.requantize import LoadReport, requantize
    from ._model.widen import widen
    from ._offload.offload import offload
    from ._tensor.packed_weight import PackedWeight

__version__ = "0.1.0"

__all__ = [
    "CheckpointError",
    "LayoutError",
    "LoadReport",
    "PackedWeight",
    "QRepackError",
    "QRepackWarning",
    "disable_optimizations",
    "from_pretrained",
    "load",
    "offload",
    "patch",
    "quantize",
    "requantize",
    "save",
    "to_device",
    "unpatch",
    "widen",
]

# Imported on first use, since torch and quanto take seconds and the command line's help needs neither.
_HOMES = {
    "LoadReport": "._model.requantize",
    "PackedWeight": "._tensor.packed_weight",
    "disable_optimizations": "._integrations.optimizations",
    "from_pretrained": "._checkpoint.pretrained",
    "load": "._checkpoint.load",
    "offload": "._offload.offload",
    "patch": "._integrations.quanto",
    "quantize": "._model.quantize",
    "requantize": "._model.requantize",
    "save": "._checkpoint.save",
    "to_device": "._model.move",
    "unpatch": "._integrations.quanto",
    "widen": "._model.widen",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = getattr(import_module(_HOMES[name], __name__), name)
        return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
