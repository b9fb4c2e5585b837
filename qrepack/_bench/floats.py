"""Float checkpoints: the subject of the `quantize` step, and the quantized copy that the other steps get."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from .._errors import QRepackError
from .._files.sources import Location, Source
from .._formats.checkpoint import Checkpoint
from .._formats.detection import is_quantized
from .._libraries.configs import class_named_by
from .._libraries.transformers_layers import is_conv1d
from .._load.empty_models import build_empty
from .._load.load import load
from .._model.choice import Choice
from .._model.names import Names
from .._model.selection import chosen_layers
from .._save.save import save
from .._weight.scheme import QTYPE_NAMES
from .stand_in import layers_among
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
    with suppress(QRepackError, TypeError):
        model = build_empty(class_named_by(checkpoint.read_config()), checkpoint)
        # quanto cannot quantize a `Conv1D`, so there would be nothing to compare with.
        selection = chosen_layers(model, Choice(QTYPE_NAMES[qtype], include="*"))
        chosen = {name for name, layer in selection.modules.items() if not is_conv1d(layer)}
        skipped = {f"{name}.weight" for name, _ in model.named_modules() if name not in chosen}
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
