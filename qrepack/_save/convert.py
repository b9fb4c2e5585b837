"""Quantizes a checkpoint file by file, without ever holding the model in memory."""

import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from torch import Tensor, nn
from tqdm import tqdm

from .._errors import CheckpointError
from .._files.sources import PathLike, Source
from .._formats.checkpoint import Checkpoint
from .._formats.detection import is_quantized
from .._libraries.configs import CONFIG, class_named_by
from .._load.empty_models import build_empty, default_dtype
from .._load.load import ORIGINS, load_checkpoint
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

_CHUNK = 1 << 20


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
                read = reader.reader(plan.borrowed.get(slot, slot).key)
                self.fetchers[slot.key] = Fetcher(partial(self._fetch, slot, read, conversion), keeps_dtype=True)

    def _fetch(self, slot: Slot, read: Callable[[], Tensor], conversion: Conversion) -> Tensor:
        stored = read()
        value = conversion.applied(slot, stored)
        self._bar.update(min(stored.nbytes, self._bar.total - self._bar.n))
        if not isinstance(value, Weight):
            return value.reshape(slot.tensor.shape)
        self.errors[slot.key.removesuffix(".weight")] = _relative_error(value.dequantize(), stored)
        return tensor_for(value)


def _relative_error(found: Tensor, wanted: Tensor) -> float:
    """Return the norm of the difference over that of `wanted`, widening only a few values at a time."""
    error = total = 0.0
    for ours, theirs in zip(found.flatten().split(_CHUNK), wanted.flatten().split(_CHUNK), strict=True):
        wide = theirs.float()
        error, total = error + float((wide - ours).norm()) ** 2, total + float(wide.norm()) ** 2
    return float((error / total) ** 0.5) if total else 0.0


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
    if is_quantized(checkpoint):
        raise CheckpointError(f"{checkpoint.location.path} is quantized already. Name the float checkpoint.")
    if options.dtype is None and checkpoint.has_config:
        options = replace(options, dtype=default_dtype(checkpoint))
    ORIGINS[model := _outline(checkpoint, options)] = source.around(checkpoint.location)
    bar = tqdm(total=checkpoint.nbytes, desc="Quantizing", unit="B", unit_scale=True, disable=None, file=sys.stderr)
    with bar, checkpoint.location.blaming_changes():
        load_checkpoint(model, checkpoint, options, placement := _Deferred(model, bar), 0)
        save_model(model, folder, saving._replace(copies_adapter=True), placement.fetchers)
    return model, placement.errors
