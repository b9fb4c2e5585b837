"""Load, move and save optimum-quanto weights at the speed of a memory copy."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ._errors import CheckpointError, LayoutError, QRepackError, QRepackWarning

if TYPE_CHECKING:
    from ._checkpoint.load import load
    from ._checkpoint.pretrained import from_pretrained
    from ._checkpoint.save import save
    from ._loading.report import LoadReport
    from ._loading.requantize import requantize
    from ._offload.offload import offload
    from ._patching import patch, unpatch
    from ._quanto.moves import to_device
    from ._quanto.optimizations import disable_optimizations
    from ._quanto.packed_weight import PackedWeight
    from ._widening import widen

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
    "requantize",
    "save",
    "to_device",
    "unpatch",
    "widen",
]

# Imported on first use, since torch and quanto take seconds and the command line's help needs neither.
_HOMES = {
    "LoadReport": "._loading.report",
    "PackedWeight": "._quanto.packed_weight",
    "disable_optimizations": "._quanto.optimizations",
    "from_pretrained": "._checkpoint.pretrained",
    "load": "._checkpoint.load",
    "offload": "._offload.offload",
    "patch": "._patching",
    "requantize": "._loading.requantize",
    "save": "._checkpoint.save",
    "to_device": "._quanto.moves",
    "unpatch": "._patching",
    "widen": "._widening",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = getattr(import_module(_HOMES[name], __name__), name)
        return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
