"""The options of one load, and the quantization map that follows from them and from the checkpoint."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch import nn

from .._errors import CheckpointError, QRepackError, warn
from .._files.sources import PathLike
from .._formats.checkpoint import Checkpoint, GivenMap
from .._formats.detection import is_quantized
from .._formats.quanto_maps import Quantizations, derive_map, find_map
from .._imports.importing import Request
from .._model.inventory import modules_in
from .._model.qmodules import is_qmodule, quantization_of
from .._model.selection import Patterns, chosen_layers, qtype_named
from .._model.state_reader import StateReader
from .._runtime.devices import DeviceLike
from .._weight.packings import Layout
from .._weight.scheme import SCALE_DTYPES, Quantization

DeviceMap = Mapping[str, DeviceLike] | DeviceLike
MaxMemory = Mapping[int | str, int | str]


@dataclass(frozen=True)
class LoadOptions:
    """The arguments of `load` that do not say where the files are. Its docstring describes them."""

    weights: str | None = None
    include: Patterns = None
    exclude: Patterns = None
    dtype: torch.dtype | None = None
    device: DeviceLike | None = None
    layout: Layout | None = None
    device_map: DeviceMap | None = None
    max_memory: MaxMemory | None = None
    offload_folder: PathLike | None = None
    quantization_map: GivenMap = None
    strict: bool = True
    mmap: bool = False
    # This is no argument of `load`. It tells the layers that a library's `QuantoConfig` leaves out of `weights`.
    stays_float: Callable[[str, nn.Module], bool] | None = None

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> "LoadOptions":
        """Pick these options out of a call's arguments, and check them."""
        options = cls(**{field.name: arguments[field.name] for field in fields(cls) if field.name in arguments})
        if isinstance(options.include, Mapping) or isinstance(options.exclude, Mapping):
            raise TypeError(
                "include and exclude are dicts only for a pipeline. For one model, pass a list of patterns."
            )
        if options.weights is None and (options.include is not None or options.exclude is not None):
            raise CheckpointError(
                "include and exclude choose the layers for `weights`. Pass that too, such as 'qint8'."
            )
        if options.weights is not None and options.quantization_map is not None:
            raise CheckpointError("Both weights and a quantization_map say what to quantize. Pass one of them.")
        weights = None if options.weights is None else qtype_named(options.weights)
        return replace(options, weights=weights, dtype=one_dtype(options.dtype, arguments.get("torch_dtype")))

    def layers_of(self, model: nn.Module) -> list[str]:
        """Name the layers that `weights` applies to."""
        layers = chosen_layers(model, self.include, self.exclude)
        return [name for name, layer in layers.items() if not (self.stays_float and self.stays_float(name, layer))]

    def request_for(self, model: nn.Module) -> Request:
        has_patterns = self.include is not None or self.exclude is not None or self.stays_float is not None
        return Request(self.weights, (lambda: self.layers_of(model)) if has_patterns else None, self.dtype)

    @property
    def takes_floats(self) -> bool:
        return self.weights is not None or self.quantization_map is not None


def quantizations_for(
    model: nn.Module, checkpoint: Checkpoint, reader: StateReader, options: LoadOptions
) -> Quantizations:
    """Return the map for a load, under the model's names."""
    asked, modules = None, modules_in(model)
    if options.weights is not None:
        asked = dict.fromkeys(options.layers_of(model), Quantization(options.weights, None))
        if not is_quantized(checkpoint):
            return asked
    if found := find_map(checkpoint):
        stored = reader.names.of_map(found.quantizations)
    else:
        scaled = {name: module for name, module in modules.items() if hasattr(module, "output_scale")}
        known = {
            name: quantization_of(module).weights if is_qmodule(module) else None for name, module in scaled.items()
        }
        stored = derive_map(checkpoint, reader.origins, known)
    if asked is not None:
        _check_agreement(asked, reader.names.implied_entries() | stored, modules, checkpoint, options)
    elif not is_quantized(checkpoint) and any(entry.activations for entry in stored.values()):
        warn("A float checkpoint has no scales for the map's activations. Calibrate the model before you use it.")
    return stored


def _check_agreement(
    asked: Quantizations,
    stored: Quantizations,
    modules: dict[str, nn.Module],
    checkpoint: Checkpoint,
    options: LoadOptions,
) -> None:
    """Refuse a checkpoint that is quantized otherwise. Without patterns, it decides which layers stay float."""

    def layer_named(name: str) -> nn.Module | str:
        """A module may have several names. A float stack is no module yet, and its name stands for its experts."""
        return (
            modules[name] if name in modules else (stack if (stack := name.rpartition(".")[0]) not in modules else name)
        )

    found, wanted = ({layer_named(n): e.weights for n, e in each.items() if e.weights} for each in (stored, asked))
    if found and options.include is None and options.exclude is None:
        wanted = dict.fromkeys(found, options.weights or "")
    for name in (*modules, *asked, *(name for name in stored if name.rpartition(".")[2].isdigit())):
        if found.get(module := layer_named(name)) != wanted.get(module):
            raise CheckpointError(
                f"{checkpoint.location.path} is quantized already, and holds {name} as "
                f"{found.get(module) or 'floats'}, not as {wanted.get(module) or 'floats'}. Leave out weights, "
                "include and exclude to load it as it is, or name the float checkpoint."
            )


def one_dtype(dtype: object, torch_dtype: object) -> torch.dtype | None:
    """Return the dtype that was given under either name."""
    if len(given := set(filter(None, map(checked_dtype, (dtype, torch_dtype))))) > 1:
        raise TypeError(f"dtype is {dtype} and torch_dtype is {torch_dtype}. They are one option, so pass only dtype.")
    return next(iter(given), None)


def checked_dtype(dtype: object) -> torch.dtype | None:
    """Return the dtype that the user gave as torch's object or by name. "auto" leaves it to the checkpoint."""
    found = getattr(torch, dtype.removeprefix("torch."), dtype) if isinstance(dtype, str) else dtype
    if found is not None and found != "auto" and found not in SCALE_DTYPES:
        raise QRepackError(f"dtype is {dtype!r}. Pass one of {list(SCALE_DTYPES)}, and a float8 type as `weights`.")
    return found if isinstance(found, torch.dtype) else None
