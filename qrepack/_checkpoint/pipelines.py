"""Loads a diffusers pipeline: a folder with `model_index.json`, and a folder inside it for each component."""

import os
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn

from .. import _libraries
from .._core.devices import DeviceLike
from .._errors import CheckpointError, warn
from .._model.move import to_device
from .._model.selection import idle_patterns, listed_patterns, refuse_idle_patterns
from .configs import build_empty, one_dtype, record_source
from .device_map import STRATEGIES, DeviceMap
from .file_names import PIPELINE_INDEX, is_file_name
from .json_files import read_json
from .listing import Listing, file_of, library_entries
from .location import PathLike, finishing
from .maps import is_quantized
from .pipeline_recovery import finish_pipeline_save, whole_pipeline
from .tensors import StoredTensors


class SavedPipeline:
    """`classes` has the library and the class of each component that was saved."""

    def __init__(self, listing: Listing, subfolder: str = "") -> None:
        self._listing, self._subfolder = listing, subfolder
        if PIPELINE_INDEX not in listing.names(subfolder):
            raise CheckpointError(
                f"{os.path.join(listing.source, subfolder)} has no {PIPELINE_INDEX}, so it is no pipeline. Check the "
                "path, or pass a model's class."
            )
        self.folder = listing.fetch(subfolder, [PIPELINE_INDEX])
        with finishing(self.folder):
            finish_pipeline_save(self.folder)
        self.classes: dict[str, tuple[str, str]] = {
            name: (value[0], value[1])
            for name, value in read_json(self.folder / PIPELINE_INDEX).items()
            if isinstance(value, list) and list(map(type, value)) == [str, str] and not name.startswith("_")
        }
        if not self.classes:
            raise CheckpointError(f"{self.folder / PIPELINE_INDEX} names no component. Download or save it again.")
        if strays := [name for name in self.classes if not is_file_name(name)]:
            raise CheckpointError(
                f"{self.folder / PIPELINE_INDEX} names the component {strays[0]!r:.200}, which is not a folder beside "
                "it. Correct the name."
            )

    def files_of(self, name: str) -> Collection[str]:
        return self._listing.names(os.path.join(self._subfolder, name))

    def checkpoint(self, name: str, variant: str | None, use_safetensors: bool | None = None) -> StoredTensors | None:
        """Open a component's weights, if it has any."""
        return self._listing.checkpoint(os.path.join(self._subfolder, name), _entries(variant, use_safetensors))

    def is_quantized(self, passed: Collection[str], variant: str | None, use_safetensors: bool | None) -> bool:
        """Tell whether any component that is not passed in is quantized, without fetching a shard."""
        folders = (os.path.join(self._subfolder, name) for name in self.classes if name not in passed)
        return any(self._listing.is_quantized(folder, _entries(variant, use_safetensors)) for folder in folders)

    def checkpoints(
        self, pipeline_class: type, passed: Collection[str], variant: str | None, use_safetensors: bool | None
    ) -> Iterator[tuple[str, StoredTensors]]:
        """Open the weights of each model that the class takes, unless it is passed in."""
        taken = _libraries.diffusers_pipelines.arguments_of(pipeline_class)
        for name in self.classes:
            is_wanted = name not in passed and (taken is None or name in taken)
            if is_wanted and (tensors := self.checkpoint(name, variant, use_safetensors)) is not None:
                yield name, tensors


def without_saves(listing: Listing, subfolder: str = "") -> AbstractContextManager[None]:
    is_folder = listing.is_local and PIPELINE_INDEX in listing.names(subfolder)
    return whole_pipeline(listing.fetch(subfolder, [])) if is_folder else nullcontext()


def _entries(variant: str | None, use_safetensors: bool | None) -> list[str]:
    """As in diffusers, not every component needs to have the variant."""
    libraries = ("diffusers", "transformers")
    return [
        e for tag in (variant, None) for library in libraries for e in library_entries(library, tag, use_safetensors)
    ]


def saved_dtype(tensors: StoredTensors) -> torch.dtype | None:
    """Find the dtype that most of a float checkpoint has. Left to itself, diffusers would cast it to float32."""
    sizes = Counter[torch.dtype]()
    for header in tensors.headers.values():
        if header.dtype.is_floating_point and header.dtype.itemsize > 1:
            sizes[header.dtype] += header.nbytes
    return max(sizes, key=sizes.__getitem__, default=None)


def one_device(device: DeviceLike | None, device_map: DeviceMap | None, others: dict[str, Any]) -> DeviceLike | None:
    """Return a pipeline's device. `others` has the options that make sense only for one model."""
    is_one_device = device is None and not isinstance(device_map, Mapping) and device_map not in (*STRATEGIES, "disk")
    refused = [name for name, value in others.items() if value is not None]
    if refused := refused + ["device_map"] * (device_map is not None and not is_one_device):
        raise CheckpointError(
            f"A pipeline takes one device, and no {' or '.join(refused)}. Load the component that needs it apart, and "
            "pass it in. To run a pipeline that does not fit the device, call qrepack.offload on it."
        )
    return device if device_map is None or isinstance(device_map, Mapping) else device_map


def load_pipeline(
    pipeline_class: Any,
    source: PathLike,
    load_model: Callable[..., Any],
    *,
    device: DeviceLike | None,
    subfolder: str | None,
    variant: str | None,
    hub: dict[str, Any],
    settings: dict[str, Any],
    arguments: dict[str, Any],
) -> Any:
    """Load the quantized components with `load_model`, and have diffusers load the others and put them together.

    `settings` has the options that may be dicts by component, and `arguments` what is meant for diffusers.
    """
    adapter = _libraries.diffusers_pipelines
    adapter.check_arguments(pipeline_class, arguments)
    listing = Listing(source, **hub)
    if subfolder and not listing.is_local:
        raise CheckpointError("diffusers finds a pipeline only at a repository's top. Download it, and pass its path.")
    with without_saves(listing, subfolder or ""):
        saved = SavedPipeline(listing, subfolder or "")
        checkpoints = dict(saved.checkpoints(pipeline_class, arguments, variant, arguments.get("use_safetensors")))
        _check_settings(settings, saved.classes.keys() | arguments.keys(), checkpoints)
        own_settings = {name: _settings_of(name, settings) for name in checkpoints}
        classes = {
            name: adapter.component_class(name, *saved.classes[name])
            for name, tensors in checkpoints.items()
            if own_settings[name]["weights"] is not None or is_quantized(tensors)
        }
        _share_out_patterns(settings, own_settings, lambda name: build_empty(classes[name], checkpoints[name]))
        components, dtypes = {}, {"default": _settings_of("default", settings)["dtype"]}
        for name, tensors in checkpoints.items():
            if (own := own_settings[name])["weights"] is not None or is_quantized(tensors):
                own = own if own["weights"] is not None else {"dtype": own["dtype"]}
                components[name] = load_model(classes[name], file_of(tensors), device=device, **own)
                record_source(components[name], str(tensors.location.folder.path))
            else:
                dtypes[name] = own["dtype"] or saved_dtype(tensors)
        where = str(saved.folder) if listing.is_local else source
        options = hub | arguments | components | {"variant": variant} | adapter.dtype_argument(dtypes)
        pipeline = pipeline_class.from_pretrained(where, **options)
    adapter.check_arguments(type(pipeline), arguments)  # A generic class shows them only now.
    for name, model in (_libraries.diffusers.models_in(pipeline) or {}).items():
        if device is not None and name not in components:
            to_device(model, device)
    return pipeline


def _share_out_patterns(
    settings: dict[str, Any], own_settings: dict[str, dict[str, Any]], skeleton_of: Callable[[str], nn.Module]
) -> None:
    """Give each component only those of the shared patterns that match it. Every pattern must match some component."""
    shared = {o: None if isinstance(settings[o], Mapping) else settings[o] for o in ("include", "exclude")}
    if all(patterns is None for patterns in shared.values()):
        return
    quantized = {name: own for name, own in own_settings.items() if own["weights"] is not None}
    idle = {name: idle_patterns(skeleton_of(name), **shared) for name in quantized}
    everywhere = [
        pattern for pattern in next(iter(idle.values()), {}) if all(pattern in found for found in idle.values())
    ]
    refuse_idle_patterns({pattern: [n for found in idle.values() for n in found[pattern]] for pattern in everywhere})
    for name, own in quantized.items():
        for option in (option for option, patterns in shared.items() if patterns is not None):
            own[option] = [pattern for pattern in listed_patterns(own[option]) if (option, pattern) not in idle[name]]
        if own["include"] == []:
            warn(f"No pattern of include matches a layer of {name}, so it stays float.")
            own["weights"] = None


def _settings_of(name: str, settings: dict[str, Any]) -> dict[str, Any]:
    own = {
        option: value.get(name, value.get("default")) if isinstance(value, Mapping) else value
        for option, value in settings.items()
    }
    own["dtype"] = one_dtype(own["dtype"], own.pop("torch_dtype"))
    return own


def _check_settings(settings: dict[str, Any], components: Collection[str], models: Collection[str]) -> None:
    if not isinstance(settings["weights"], Mapping | None):
        raise TypeError(
            f"A pipeline's weights is a dict by component, not {settings['weights']!r}. Name some of {list(models)}."
        )
    for option, setting in settings.items():
        known = {*components, "default"} if option.endswith("dtype") else set(models)
        if isinstance(setting, Mapping) and (strangers := [name for name in setting if name not in known]):
            raise CheckpointError(
                f"{option} names {strangers}, but the models that are loaded from the files are {list(models)}. "
                "Correct the name. To quantize a component that you pass in, call qrepack.quantize on it."
            )
        if option in ("include", "exclude") and setting is not None:
            quantized = settings["weights"] or {}
            if not quantized or (isinstance(setting, Mapping) and not setting.keys() <= quantized.keys()):
                raise CheckpointError(f"{option} applies only to components that weights names. Name them there too.")
