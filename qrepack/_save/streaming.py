"""Writes a checkpoint in quanto's format tensor by tensor, without ever holding the model in memory."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

from torch import Tensor, nn
from tqdm import tqdm

from .._errors import CheckpointError
from .._files.file_names import map_names
from .._files.sources import PathLike, Source
from .._formats.checkpoint import Checkpoint
from .._formats.detection import format_of, is_quantized
from .._formats.floats import UnscaledFloat8Format
from .._formats.quanto_keys import assembled
from .._imports.changes import Changes, relative_error
from .._imports.importing import dtype_of
from .._imports.view import View
from .._libraries.configs import CONFIG, class_named_by
from .._load.empty_models import build_empty, default_dtype
from .._load.load import load_checkpoint
from .._load.options import LoadOptions
from .._load.plans import GroupPlan, Placement
from .._model.conversion import Conversion
from .._model.inventory import Slot
from .._model.state_reader import StateReader
from .._tensor.tensor import tensor_for
from .._weight.weight import Weight
from .model_saving import SaveOptions
from .save import save_model
from .stand_in import layers_among, stand_in
from .state import Fetcher, Fetchers


class _Deferred(Placement):
    """Leaves the model on `meta`, and notes how to get each tensor later."""

    def __init__(self, model: nn.Module, bar: tqdm) -> None:
        super().__init__(model, "meta")
        self._bar = bar
        self.fetchers: Fetchers = {}
        self.errors: dict[str, float] = {}

    def plan(self, model: nn.Module, plans: list[GroupPlan], reader: StateReader, conversion: Conversion) -> None:
        for plan in plans:
            for slot in (*plan.stored, *plan.borrowed):
                donor = plan.borrowed.get(slot, slot)
                read = partial(_read, donor, {key: reader.reader(key) for key in plan.stored[donor]})
                self.fetchers[slot.key] = Fetcher(partial(self._fetch, slot, read, conversion), keeps_dtype=True)
            for slot in plan.missing:  # The model's library has given values to those that it does not need stored.
                if not slot.tensor.is_meta:
                    self.fetchers[slot.key] = Fetcher(slot.tensor.detach, keeps_dtype=True)

    def _fetch(self, slot: Slot, read: Callable[[], Weight | Tensor], conversion: Conversion) -> Tensor:
        stored = read()
        value = conversion.applied(slot, stored)
        self._bar.update(min(stored.nbytes, self._bar.total - self._bar.n))
        if not isinstance(value, Weight):
            return value.reshape(slot.tensor.shape)
        if isinstance(stored, Tensor):
            self.errors[slot.key.removesuffix(".weight")] = relative_error(value.dequantize(), stored)
        return tensor_for(value)


def _read(slot: Slot, readers: Mapping[str, Callable[[], Tensor]]) -> Weight | Tensor:
    if slot.key in readers:
        return readers[slot.key]()
    assert slot.scheme is not None
    return assembled(slot.key, {key: read() for key, read in readers.items()}, slot.scheme, slot.tensor)


def _outline(checkpoint: Checkpoint, options: LoadOptions) -> nn.Module:
    """Build the empty model from its config. Without one, each weight that `include` names is taken for a layer."""
    config = checkpoint.read_config() if checkpoint.has_config else {}
    if config.get("architectures") or "_class_name" in config:
        return build_empty(class_named_by(config), checkpoint, options.dtype)
    if options.include is None:
        raise CheckpointError(
            f"{checkpoint.location.path} has no {CONFIG} that names its class, and its tensors do not show which are "
            "Linear or Conv2d layers and which are embeddings. Name the layers with --include, such as '*blocks.*'."
        )
    headers = {key: header for key in checkpoint if (header := checkpoint.header_of(key))}
    return stand_in(layers_among(headers), headers)


def quantize_checkpoint(
    source: Source, variant: str | None, folder: PathLike, options: LoadOptions, saving: SaveOptions
) -> tuple[nn.Module, dict[str, float]]:
    """Write a quantized copy. Return the model, which has no values, and the relative error of each quantized layer."""
    checkpoint = Checkpoint(source.locate(variant))
    if isinstance(format := format_of(checkpoint), UnscaledFloat8Format):
        entries = format.entries(options.dtype or dtype_of(format))
        checkpoint = View(checkpoint, {key: value.values() for key, value in entries.items()}, Changes())
    if is_quantized(checkpoint):
        raise CheckpointError(
            f"{checkpoint.location.path} is quantized already. Name the float checkpoint, or run `qrepack convert`."
        )
    if options.dtype is None and checkpoint.has_config:
        options = replace(options, dtype=default_dtype(checkpoint))
    model = _outline(checkpoint, options)
    saving = for_conversion(saving, source, checkpoint)
    return model, stream_model(model, checkpoint, folder, options, saving, "Quantizing")[0]


def for_conversion(saving: SaveOptions, source: Source, checkpoint: Checkpoint) -> SaveOptions:
    location = checkpoint.location
    names = [location.entry, *checkpoint.files, CONFIG, *map_names(location.folder.files, location.entry)]
    files = [location.folder.path / name for name in names if name in location.folder.files]
    return saving._replace(source=source.around(location), converted_files=files, takes_adapter=True)


def progress_bar(title: str, nbytes: int) -> tqdm:
    return tqdm(total=nbytes, desc=title, unit="B", unit_scale=True, disable=None, file=sys.stderr)


def stream_model(
    model: nn.Module, checkpoint: Checkpoint, folder: PathLike, options: LoadOptions, saving: SaveOptions, title: str
) -> tuple[dict[str, float], list[str]]:
    """Save what loading into an empty model would give. Return each newly quantized layer's error, and unused keys."""
    with progress_bar(title, checkpoint.nbytes) as bar, checkpoint.location.blaming_changes():
        report = load_checkpoint(model, checkpoint, options, placement := _Deferred(model, bar), 0)
        save_model(model, folder, saving, placement.fetchers)
    return placement.errors, report.unexpected_keys
