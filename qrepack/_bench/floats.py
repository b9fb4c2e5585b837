"""Float checkpoints: the subject of the `quantize` step, and the quantized copy that the other steps get."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from torch import nn

from .._errors import CheckpointError
from .._files.sources import Location, Source
from .._formats.checkpoint import Checkpoint
from .._formats.detection import is_quantized
from .._libraries.configs import class_named_by
from .._load.empty_models import build_empty
from .._load.load import load
from .._model.names import Names
from .._save.save import save
from .._save.stand_in import layers_among
from .._weight.scheme import QTYPE_NAMES
from .subject import Subject, from_checkpoint


def from_float_checkpoint(location: Location, qtype: str) -> Subject | None:
    """Describes a checkpoint whose layers are to be quantized, or returns None if it is not a float one."""
    if is_quantized(checkpoint := Checkpoint(location)):
        return None
    layers = {
        n: layer
        for n, layer in layers_among(checkpoint.headers, QTYPE_NAMES[qtype]).items()
        if layer.dtype.itemsize > 1
    }
    # The config's model tells embeddings from Linear layers. Without a config, both are quantized.
    with suppress(CheckpointError, TypeError):
        model = build_empty(class_named_by(checkpoint.read_config()), checkpoint)
        skipped = {f"{n}.weight" for n, m in model.named_modules() if not isinstance(m, nn.Linear | nn.Conv2d)}
        translate = Names(model).of_keys([f"{name}.weight" for name in layers])
        layers = {name: layer for name, layer in layers.items() if translate(f"{name}.weight") not in skipped}
    entry, files = location.folder.path / location.entry, [file.path for file in checkpoint.files.values()]
    return Subject(f"{entry}, {qtype}", entry, files, checkpoint.nbytes, layers, checkpoint.headers) if layers else None


def quantized_copy(floats: Subject, folder: Path) -> Subject:
    """Quantizes a float checkpoint into a folder."""
    load(model := floats.skeleton(), floats.entry, weights=floats.weights())
    save(model, folder)
    return replace(
        from_checkpoint(Source(folder).locate()),
        name=floats.name,
        layers=floats.layers,
        guessed_shapes=0,
        floats=floats,
    )
