"""Records in an adapter's config how its base was quantized, so that a load from the floats gives that base again.

The record lies in `auto_mapping`, the one free-form field of every PEFT config. PEFT would warn of a field of its own,
and a file of its own would be lost wherever only PEFT's two files are copied.
"""

from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from .._errors import CheckpointError
from .._files.file_names import ADAPTER_CONFIG
from .._files.json_files import read_json
from .._formats.quanto_maps import map_entry
from .._libraries.configs import Json
from .._libraries.peft import bases_of_adapters
from .._libraries.wrappers import bare_name
from .._model.fused_projections import fused_copies
from .._model.inventory import modules_in
from .._model.qmodules import CALIBRATED, first_quantization_of, is_qmodule, quantization_of
from .._weight.scheme import QTYPE_NAMES, SCALE_DTYPES, Quantization

FIELD = "qrepack_base"
_FIRST_EXPERTS = "_qrepack_first_experts"


class Base(NamedTuple):
    quantization_map: Json
    dtype: torch.dtype
    is_calibrated: bool  # The map alone does not give such a base again.


def record_base(model: nn.Module) -> None:
    """Put the record into the config of each of the model's adapters, or take out one that is no longer true."""
    record = _record_of(model)
    for config in getattr(model, "peft_config", {}).values():
        forget_base(config)
        if record is not None:
            config.auto_mapping = (config.auto_mapping or {}) | {FIELD: record}


def remember_experts(module: nn.Module, name: str, experts: nn.Module) -> None:
    """Note the qtypes of a stack that an adapter is about to turn into floats, which keep the rounded values."""
    layers = {number: layer for number, layer in experts.named_children() if is_qmodule(layer)}
    # These are plain tuples, so that a pickle of the model names no private class.
    entries = {f"{name}.{number}": tuple(quantization_of(layer)) for number, layer in layers.items()}
    vars(module).setdefault(_FIRST_EXPERTS, {}).update(entries)


def forget_base(config: Any) -> None:
    if FIELD in (config.auto_mapping or {}):
        config.auto_mapping = {key: value for key, value in config.auto_mapping.items() if key != FIELD} or None


def recorded_base(folder: Path) -> Base | None:
    mapping = read_json(folder / ADAPTER_CONFIG).get("auto_mapping")
    if not isinstance(mapping, dict) or FIELD not in mapping:
        return None
    try:
        layers = {name: QTYPE_NAMES[qtype] for qtype, names in mapping[FIELD]["weights"].items() for name in names}
        groups = mapping[FIELD].get("group_sizes", {})
        sizes = {name: int(size) for size, names in groups.items() for name in names}
        dtype = {str(dtype): dtype for dtype in SCALE_DTYPES}[f"torch.{mapping[FIELD]['dtype']}"]
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise CheckpointError(
            f"{folder / ADAPTER_CONFIG} describes its base in a way that this version cannot read ({error!r:.100}). "
            "Upgrade qrepack, or pass `weights` to qrepack.from_pretrained."
        ) from error
    entries = {name: map_entry(Quantization(qtype, None, sizes.get(name))) for name, qtype in layers.items()}
    return Base(entries, dtype, is_calibrated=bool(mapping[FIELD].get("calibrated")))


def _record_of(model: nn.Module) -> Json | None:
    modules: dict[str, Any] = modules_in(model)
    left_out = {*bases_of_adapters(modules), *fused_copies(model)}
    layers = {name: layer for name, layer in modules.items() if is_qmodule(layer) and name not in left_out}
    # The scales of quantized activations come from a calibration, which only a saved base can hold.
    if not layers or any(quantization_of(layer).activations for layer in layers.values()):
        return None
    entries = {bare_name(name, model): first_quantization_of(layer) for name, layer in layers.items()}
    for path, module in modules.items():
        for name, fields in vars(module).get(_FIRST_EXPERTS, {}).items():
            entries[f"{bare_name(path, model)}.{name}"] = Quantization(*fields)
    ((dtype, _),) = Counter(layer.weight.dtype for layer in layers.values()).most_common(1)
    record: Json = {"dtype": str(dtype).removeprefix("torch."), "weights": {}}
    if any(CALIBRATED in vars(layer) for layer in layers.values()):
        record["calibrated"] = True
    for name, entry in entries.items():
        if entry.weights is not None:
            record["weights"].setdefault(entry.weights, []).append(name)
        if entry.group_size is not None:
            record.setdefault("group_sizes", {}).setdefault(str(entry.group_size), []).append(name)
    return record
