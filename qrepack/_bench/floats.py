"""Float checkpoints: the subject of the `quantize` step, and the quantized copy that the other steps get."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from torch import nn

from .._checkpoint.configs import build_empty, class_named_by, read_config
from .._checkpoint.load import load
from .._checkpoint.location import Location, locate
from .._checkpoint.maps import is_quantized
from .._checkpoint.save import save
from .._checkpoint.tensors import StoredTensors
from .._errors import CheckpointError
from .._model.names import Names
from .._model.qmodules import QTYPE_NAMES
from .subject import Layer, Subject, from_checkpoint


def from_float_checkpoint(location: Location, qtype: str) -> Subject | None:
    """Describes a checkpoint whose layers are to be quantized, or returns None if it is not a float one."""
    tensors = StoredTensors(location)
    if is_quantized(tensors):
        return None
    weights = {
        key: header
        for key, header in tensors.headers.items()
        if key.endswith(".weight") and len(header.shape) in (2, 4)
        if header.dtype.is_floating_point and header.dtype.itemsize > 1
    }
    with suppress(CheckpointError, TypeError):  # Without a config, an embedding passes for a Linear.
        model = build_empty(class_named_by(read_config(tensors)), tensors)
        skipped = {f"{n}.weight" for n, m in model.named_modules() if not isinstance(m, nn.Linear | nn.Conv2d)}
        translate = Names(model).of_keys(weights)
        weights = {key: header for key, header in weights.items() if translate(key) not in skipped}
    layers = {
        name: Layer(header.shape, f"{name}.bias" in tensors.headers, QTYPE_NAMES[qtype], header.dtype)
        for key, header in weights.items()
        for name in [key.removesuffix(".weight")]
    }
    own = {f"{name}.{part}" for name in layers for part in ("weight", "bias")}
    others = {key: header for key, header in tensors.headers.items() if key not in own}
    entry, files = location.folder.path / location.entry, [file.path for file in tensors.files.values()]
    return Subject(f"{entry}, {qtype}", entry, files, tensors.nbytes, layers, others) if layers else None


def quantized_copy(floats: Subject, folder: Path) -> Subject:
    """Quantizes a float checkpoint into a folder."""
    load(model := floats.skeleton(), floats.entry, weights=floats.weights())
    save(model, folder)
    return replace(
        from_checkpoint(locate(folder)), name=floats.name, layers=floats.layers, guessed_shapes=0, floats=floats
    )
