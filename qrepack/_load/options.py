"""The options of one load."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

import torch
from torch import nn

from .._adapters.additions import Addition, additions_in
from .._entries.lazy import Entries
from .._entries.state import Quantizations
from .._errors import CheckpointError, QRepackError
from .._files.sources import HubOptions, Location, PathLike
from .._formats.checkpoint import Checkpoint, GivenMap
from .._model.choice import Choice, Patterns, Qtypes, group_size_without_groups, recipe_in, refuse_beside_recipe
from .._model.recipe import Recipe
from .._model.selection import Selection, chosen_layers, selection_by_recipe
from .._passes.ties import are_tied
from .._runtime.devices import DeviceLike
from .._weight.packings import Layout
from .._weight.scheme import SCALE_DTYPES

DeviceMap = Mapping[str, DeviceLike] | DeviceLike
MaxMemory = Mapping[int | str, int | str]


@dataclass(frozen=True)
class LoadOptions:
    """The arguments of `load` that do not say where the files are. Its docstring describes them."""

    weights: Qtypes | None = None
    group_size: int | None = None
    include: Patterns = None
    exclude: Patterns = None
    merge: tuple[Addition, ...] = ()
    dtype: torch.dtype | None = None
    device: DeviceLike | None = None
    layout: Layout | None = None
    device_map: DeviceMap | None = None
    max_memory: MaxMemory | None = None
    offload_folder: PathLike | None = None
    quantization_map: GivenMap = None
    strict: bool = True
    mmap: bool = False
    checksums: bool = True
    # The rest are no arguments of `load`. This tells the layers that a library's `QuantoConfig` leaves out.
    stays_float: Callable[[str, nn.Module], bool] | None = None
    recipe: Recipe | None = None  # If `weights` was a recipe, this is it, and `weights` has its qtypes.
    loads_adapter: bool = False  # Whether the caller loads an adapter's own files next.
    layers_in_training: Quantizations | None = None  # An adapter wants these made of another format's weights.
    adapters_modules: tuple[str, ...] = ()  # That adapter fills the modules whose names end in one of these.
    keeps_floats: bool = False  # Whether a float checkpoint may load as it is.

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
        if options.weights is None and options.group_size is not None:
            raise group_size_without_groups()
        dtype = one_dtype(options.dtype, arguments.get("torch_dtype"))
        merge = additions_in(options.merge, HubOptions.among(arguments))
        if (recipe := recipe_in(options.weights)) is not None:
            refuse_beside_recipe(options.group_size, options.include, options.exclude)
            return replace(
                options, weights=recipe.qtypes, recipe=recipe, dtype=dtype or recipe.default_dtype, merge=merge
            )
        weights = None
        if options.weights is not None:
            weights = Choice.checked(options.weights, options.group_size, options.include, options.exclude).weights
        return replace(options, weights=weights, dtype=dtype, merge=merge)

    def open(self, location: Location) -> Checkpoint:
        return Checkpoint(location, mmap=self.mmap, checksums=self.checksums, given_map=self.quantization_map)

    @property
    def choice(self) -> Choice:
        assert self.weights is not None
        # A `QuantoConfig` starts from every layer, as quanto does.
        include = "*" if self.include is None and self.stays_float is not None else self.include
        return Choice(self.weights, self.group_size, include, self.exclude)

    def selection_in(self, model: nn.Module, entries: Entries) -> Selection:
        """Find the layers that `weights` applies to. The entries have the model's names."""
        if self.recipe is not None:
            return selection_by_recipe(model, self.recipe)
        selection = chosen_layers(model, self.choice, partial(are_tied, entries))
        for name, layer in list(selection.modules.items()):
            if self.stays_float is not None and self.stays_float(name, layer):
                del selection.modules[name], selection.quantizations[name]
        return selection

    @property
    def has_patterns(self) -> bool:
        has_layers = self.include is not None or self.exclude is not None or self.stays_float is not None
        return has_layers or isinstance(self.weights, dict)

    @property
    def takes_floats(self) -> bool:
        return self.weights is not None or self.quantization_map is not None or self.keeps_floats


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
