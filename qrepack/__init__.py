"""Quantize, load and offload optimum-quanto models quickly, in little RAM."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from . import _old_paths
from ._errors import CheckpointError, LayoutError, QRepackError, QRepackWarning

if TYPE_CHECKING:
    from ._convert.convert import convert
    from ._load.load import load
    from ._load.pretrained import from_pretrained
    from ._load.report import LoadReport
    from ._load.requantize import requantize
    from ._matmul.preference import use_matmul
    from ._model.move import to_device
    from ._model.quantize import quantize
    from ._model.widen import widen
    from ._offload.offload import offload
    from ._patches.optimizations import disable_optimizations
    from ._patches.patch import patch, unpatch
    from ._quality.calibrate import calibrate
    from ._quality.compare import compare
    from ._save.save import save
    from ._tensor.packed_weight import PackedWeight

__version__ = "0.1.0"


# Imported on first use, since torch and quanto take seconds and the command line's help needs neither.
_HOMES = {
    "LoadReport": "._load.report",
    "PackedWeight": "._tensor.packed_weight",
    "calibrate": "._quality.calibrate",
    "compare": "._quality.compare",
    "convert": "._convert.convert",
    "disable_optimizations": "._patches.optimizations",
    "from_pretrained": "._load.pretrained",
    "load": "._load.load",
    "offload": "._offload.offload",
    "patch": "._patches.patch",
    "quantize": "._model.quantize",
    "requantize": "._load.requantize",
    "save": "._save.save",
    "to_device": "._model.move",
    "unpatch": "._patches.patch",
    "use_matmul": "._matmul.preference",
    "widen": "._model.widen",
}

if not TYPE_CHECKING:
    __all__ = ["CheckpointError", "LayoutError", "QRepackError", "QRepackWarning", *_HOMES]

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        import_module("._patches.table", __name__).install_for_good()
        globals()[name] = getattr(import_module(_HOMES[name], __name__), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
