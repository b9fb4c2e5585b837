"""`qrepack quantize`.

The checkpoint is first loaded onto `meta`, which checks it and gives the quantized model's outline. That outline is
then saved, and each tensor is read and quantized only when its turn to be written comes.
"""

import sys
import time
from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

from .._bench.subject import Layer, stand_in
from .._checkpoint.companions import note_origin, origin_of
from .._checkpoint.configs import build_empty, class_named_by, default_dtype, has_config, read_config
from .._checkpoint.file_names import CONFIG
from .._checkpoint.load import load_tensors
from .._checkpoint.location import locate
from .._checkpoint.maps import is_quantized, require_quanto
from .._checkpoint.model_saving import SaveOptions
from .._checkpoint.save import save_model
from .._checkpoint.tensors import StoredTensors
from .._checkpoint.wanted import Wanted
from .._core.weight import Weight
from .._errors import CheckpointError
from .._model.complaints import some
from .._model.conversion import Conversion
from .._model.inventory import Slot
from .._model.plans import GroupPlan, Placement
from .._model.qmodules import is_qmodule
from .._model.source import Source
from .._model.state import Fetcher, Fetchers
from .._sizes import parse_size
from .._tensor.tensor import build

_CHUNK = 1 << 20


class _Deferred(Placement):
    """Leaves the model on `meta`, and notes how to get each tensor later."""

    def __init__(self, model: nn.Module, bar: Any) -> None:
        super().__init__(model, "meta")
        self._bar = bar
        self.fetchers: Fetchers = {}
        self.errors: dict[str, float] = {}

    def plan(self, model: nn.Module, plans: list[GroupPlan], source: Source, conversion: Conversion) -> None:
        for plan in plans:
            for slot in (*plan.stored, *plan.borrowed):
                read = source.reader(plan.borrowed.get(slot, slot).key)
                self.fetchers[slot.key] = Fetcher(partial(self._fetch, slot, read, conversion), keeps_dtype=True)

    def _fetch(self, slot: Slot, read: Any, conversion: Conversion) -> Tensor:
        stored = read()
        value = conversion.applied(slot, stored)
        self._bar.update(min(stored.nbytes, self._bar.total - self._bar.n))
        if not isinstance(value, Weight):
            return value.reshape(slot.tensor.shape)
        self.errors[slot.key.removesuffix(".weight")] = _relative_error(value.dequantize(), stored)
        return build(value)


def _relative_error(found: Tensor, wanted: Tensor) -> float:
    """Return the norm of the difference over that of `wanted`, widening only a few values at a time."""
    error = total = 0.0
    for ours, theirs in zip(found.flatten().split(_CHUNK), wanted.flatten().split(_CHUNK), strict=True):
        wide = theirs.float()
        error, total = error + float((wide - ours).norm()) ** 2, total + float(wide.norm()) ** 2
    return float((error / total) ** 0.5) if total else 0.0


def _outline(tensors: StoredTensors, wanted: Wanted, dtype: torch.dtype | None) -> nn.Module:
    """Build the empty model from its config. Without one, each weight that `--include` names is taken for a layer."""
    config = read_config(tensors) if has_config(tensors) else {}
    if config.get("architectures") or "_class_name" in config:
        return build_empty(class_named_by(config), tensors, dtype)
    if wanted.include is None:
        raise CheckpointError(
            f"{tensors.location.path} has no {CONFIG} that names its class, and its tensors do not show which are "
            "Linear or Conv2d layers and which are embeddings. Name the layers with --include, such as '*blocks.*'."
        )
    headers = {key: header for key in tensors if (header := tensors.header_of(key))}
    layers = {
        key.removesuffix(".weight"): Layer(header.shape, f"{key[:-6]}bias" in headers, dtype=header.dtype)
        for key, header in headers.items()
        if key.endswith(".weight") and len(header.shape) in (2, 4) and header.dtype.is_floating_point
    }
    own = {f"{name}.{part}" for name in layers for part in ("weight", "bias")}
    return stand_in(layers, {key: header for key, header in headers.items() if key not in own})


def quantize(options: Namespace) -> int:
    started = time.perf_counter()
    tensors = StoredTensors(locate(options.source, options.subfolder, options.variant, options.revision))
    require_quanto(tensors, or_floats=True)
    folder, shard_bytes = Path(options.folder).expanduser(), parse_size(options.max_shard_size, "--max-shard-size")
    if is_quantized(tensors):
        raise CheckpointError(f"{tensors.location.path} is quantized already. Name the float checkpoint.")
    dtype = options.dtype or (default_dtype(tensors) if has_config(tensors) else None)
    wanted = Wanted.of(None, options.weights, options.include, options.exclude, dtype)
    model = _outline(tensors, wanted, wanted.dtype)
    with tqdm(total=tensors.nbytes, desc="Quantizing", unit="B", unit_scale=True, disable=None, file=sys.stderr) as bar:
        placement = _Deferred(model, bar)
        with tensors.location.blaming_changes():
            load_tensors(model, tensors, wanted, placement, True, started)
            origin = origin_of(options.source, tensors, options.subfolder, {"revision": options.revision})
            note_origin(model, origin._replace(has_adapter=True))
            save_model(model, folder, SaveOptions(shard_bytes, options.overwrite), placement.fetchers)
    weights = {name: module._parameters.get("weight") for name, module in model.named_modules()}
    # Embeddings always stay float, so they come last in a list that may be cut short.
    skipped = [
        f"{name} ({type(module).__name__})"
        for name, module in sorted(model.named_modules(), key=lambda named: isinstance(named[1], nn.Embedding))
        if not is_qmodule(module) and (weight := weights[name]) is not None and weight.ndim > 1
    ]
    seconds, worst = time.perf_counter() - started, max(placement.errors, key=placement.errors.__getitem__)
    print(f"Quantized {len(placement.errors)} layers to {wanted.qtype} into {folder}, in {seconds:.1f} s.")
    print(f"Left as floats: {some(skipped)}." if skipped else "No layer was skipped.")
    print(f"The largest relative error is {placement.errors[worst]:.2%}, in {worst}.")
    return 0
