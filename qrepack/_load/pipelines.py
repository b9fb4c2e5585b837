"""Loads a diffusers pipeline: a folder with `model_index.json`, and a folder inside it for each component."""

from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from itertools import product
from types import SimpleNamespace
from typing import Any, cast

import torch
from torch import nn

from .. import _libraries
from .._adapters.additions import Addition, additions_in, by_component
from .._errors import CheckpointError, warn
from .._files.file_names import PIPELINE_INDEX, is_file_name, is_weights, library_entries
from .._files.json_files import read_json
from .._files.pipeline_recovery import finish_pipeline_save, whole_pipeline
from .._files.plain_copies import plain_folder
from .._files.replacing import finishing
from .._files.sources import Source
from .._formats.checkpoint import Checkpoint
from .._formats.detection import first_checkpoint, first_needs_qrepack, needs_qrepack
from .._formats.floats import FloatFormat
from .._libraries.configs import CONFIG
from .._libraries.diffusers_pipelines import Pipeline
from .._model.choice import checked_weights, group_size_without_groups, has_groups
from .._model.move import to_device
from .._model.selection import idle_patterns, listed_patterns, refuse_idle_patterns
from .._runtime.devices import DeviceLike
from .device_map import STRATEGIES
from .empty_models import build_empty, record_source
from .load import build_and_load
from .options import LoadOptions, one_dtype
from .saved_adapters import holds_adapters

_SETTINGS = ("weights", "group_size", "include", "exclude", "dtype", "torch_dtype")


class SavedPipeline:
    """`classes` has the library and the class of each component that was saved."""

    def __init__(self, source: Source, variant: str | None = None, use_safetensors: bool | None = None) -> None:
        if PIPELINE_INDEX not in source.names():
            raise CheckpointError(
                f"{source} has no {PIPELINE_INDEX}, so it is no pipeline. Check the path, or pass a model's class."
            )
        self.source, self.folder = source, source.fetch([PIPELINE_INDEX])
        # As in diffusers, not every component needs to have the variant.
        kinds = product((variant, None), ("diffusers", "transformers"))
        self._entries = [entry for tag, library in kinds for entry in library_entries(library, tag, use_safetensors)]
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

    def source_of(self, name: str) -> Source:
        """Find a component's folder. diffusers' early pipelines keep their one model and their scheduler at the top."""
        own = self.source.inside(name)
        return self.source if not own.names() and self._files_at_top(name) else own

    def files_of(self, name: str) -> Collection[str]:
        return self.source.inside(name).names() or self._files_at_top(name)

    def _files_at_top(self, name: str) -> Collection[str]:
        names = self.source.names()
        if f"{name}_config.json" in names:
            return [f"{name}_config.json"]
        if CONFIG not in names:
            return ()
        config = read_json(self.source.fetch([CONFIG]) / CONFIG)
        return names if config.get("_class_name") == self.classes[name][1] else ()

    def checkpoint(self, name: str, *, mmap: bool = False, checksums: bool = True) -> Checkpoint | None:
        """Open a component's weights, if it has any."""
        entries = filter(self.files_of(name).__contains__, self._entries)
        return first_checkpoint(self.source_of(name), entries, mmap=mmap, checksums=checksums)

    def is_quantized(self, passed: Collection[str]) -> bool:
        """Tell whether any component that is not passed in is quantized, without fetching a shard."""
        return any(first_needs_qrepack(self.source.inside(n), self._entries) for n in self.classes if n not in passed)

    def checkpoints(
        self, pipeline_class: type, passed: Collection[str], *, mmap: bool = False, checksums: bool = True
    ) -> dict[str, Checkpoint]:
        """Open the weights of each model that the class takes, unless it is passed in."""
        taken = _libraries.diffusers_pipelines.arguments_of(pipeline_class)
        names = (name for name in self.classes if name not in passed and (taken is None or name in taken))
        opened = {name: self.checkpoint(name, mmap=mmap, checksums=checksums) for name in names}
        return {name: checkpoint for name, checkpoint in opened.items() if checkpoint is not None}

    def load_with(self, from_pretrained: Callable[..., Any], options: Mapping[str, Any]) -> Any:
        """Have diffusers load the pipeline, from a stand-in if it could not read the folder's JSON."""
        name = str(self.folder) if self.source.is_local else self.source.name
        folder = plain_folder(self.folder, self.classes)
        if folder == self.folder:
            return from_pretrained(name, **options)
        if not self.source.is_local:  # diffusers fetches nothing for a stand-in. The weights are here already.
            for source in (self.source, *map(self.source.inside, self.classes)):
                source.fetch([file for file in source.names() if not is_weights(file)])
            folder = plain_folder(self.folder, self.classes)
        pipeline = from_pretrained(str(folder), **options)
        pipeline.register_to_config(_name_or_path=name)
        for component, model in (_libraries.diffusers.models_in(pipeline) or {}).items():
            if component not in options:
                record_source(model, str(self.folder / component))
        return pipeline


def without_saves(source: Source) -> AbstractContextManager[None]:
    """Keep saves out of a pipeline's folder while it is loaded."""
    return whole_pipeline(source.fetch()) if source.is_local and PIPELINE_INDEX in source.names() else nullcontext()


def saved_dtype(checkpoint: Checkpoint) -> torch.dtype | None:
    """Find the dtype that a float checkpoint has. Left to itself, diffusers would cast it to float32."""
    return FloatFormat(checkpoint).stored_dtype()


def one_device(arguments: Mapping[str, object]) -> DeviceLike | None:
    """Return a pipeline's device, and refuse the arguments that make sense only for one model."""
    device, device_map = arguments["device"], arguments["device_map"]
    is_one_device = device is None and not isinstance(device_map, Mapping) and device_map not in (*STRATEGIES, "disk")
    refused = [name for name in ("max_memory", "offload_folder", "quantization_map") if arguments[name] is not None]
    if refused := refused + ["device_map"] * (device_map is not None and not is_one_device):
        raise CheckpointError(
            f"A pipeline takes one device, and no {' or '.join(refused)}. Load the component that needs it apart, and "
            "pass it in. To run a pipeline that does not fit the device, call qrepack.offload on it."
        )
    return cast(DeviceLike | None, device if device_map is None else device_map)


def load_pipeline(
    pipeline_class: Any, source: Source, arguments: Mapping[str, Any], passed: dict[str, Any]
) -> Pipeline:
    """Load the quantized components, and have diffusers load the others and put them together.

    `arguments` are those of `from_pretrained`, and `passed` has the ones that are meant for diffusers.
    """
    library = _libraries.diffusers_pipelines
    if source.subfolder and not source.is_local:
        raise CheckpointError("diffusers finds a pipeline only at a repository's top. Download it, and pass its path.")
    with without_saves(source):
        saved = SavedPipeline(source, arguments["variant"], passed.get("use_safetensors"))
        checkpoints = saved.checkpoints(
            pipeline_class, passed, mmap=arguments["mmap"], checksums=arguments["checksums"]
        )

        def class_of(name: str) -> Any:
            return library.component_class(name, *saved.classes[name])

        own_settings = settings_by_component(
            arguments,
            saved.classes.keys() | passed.keys(),
            checkpoints,
            lambda name: build_empty(class_of(name), checkpoints[name]),
        )
        merges = merges_by_component(arguments, saved, checkpoints)
        components = {}
        dtypes = {"default": _settings_of("default", arguments)["dtype"]}
        for name, checkpoint in checkpoints.items():
            own = own_settings[name] | {"merge": merges[name]}
            if own["weights"] is not None or own["merge"] or needs_qrepack(checkpoint) or holds_adapters(checkpoint):
                options = LoadOptions.among({**arguments, **own, "torch_dtype": None})
                folder = Source(checkpoint.location.folder.path)
                components[name], _ = build_and_load(class_of(name), folder, checkpoint, options, {})
            else:
                checkpoint.check_all()  # diffusers reads it, and knows nothing of checksums.
                dtypes[name] = own["dtype"] or saved_dtype(checkpoint)
        rest = source.hub._asdict() | passed | {"variant": arguments["variant"]} | library.dtype_argument(dtypes)
        pipeline: Pipeline = saved.load_with(pipeline_class.from_pretrained, rest | components)
    library.check_arguments(type(pipeline), passed)  # A generic class shows them only now.
    for name, model in (_libraries.diffusers.models_in(pipeline) or {}).items():
        if arguments["device"] is not None and name not in components:
            to_device(model, arguments["device"])
    return pipeline


def merges_by_component(
    arguments: Mapping[str, Any], saved: SavedPipeline, checkpoints: Mapping[str, Checkpoint]
) -> dict[str, tuple[Addition, ...]]:
    """Give each model its part of the adapters that `merge` names."""
    additions = additions_in(arguments["merge"], saved.source.hub)
    if not additions:
        return dict.fromkeys(checkpoints, ())
    import diffusers

    pipeline_class = getattr(diffusers, str(read_json(saved.folder / PIPELINE_INDEX).get("_class_name")), None)
    loader = pipeline_class if hasattr(pipeline_class, "lora_state_dict") else None
    unet_config = SimpleNamespace(**checkpoints["unet"].read_config()) if "unet" in checkpoints else None
    return by_component(additions, loader, checkpoints, unet_config)


def usual_weights(weights: object, components: Collection[str], skeleton_of: Callable[[str], nn.Module]) -> object:
    """Apply a qtype or patterns to the denoisers and the text encoders. The other models are small, and lose the most.

    A key that is a plain word names a component, whose own setting comes first.
    """
    if weights is None:
        return None
    given: Mapping[str, Any] = weights if isinstance(weights, Mapping) else {"*": weights}
    own = {key: value for key, value in given.items() if str(key).isidentifier()}
    shared = {key: value for key, value in given.items() if key not in own}
    if not shared:
        return own
    large = [name for name in components if name in _libraries.diffusers.DENOISERS or name.startswith("text_encoder")]
    if not large:
        raise CheckpointError(f"The pipeline has no denoiser or text encoder. Name some of {list(components)}.")
    takers = [name for name in large if isinstance(own.get(name, {}), Mapping)]
    patterns = [pattern for pattern in shared if pattern != "*"]
    idle = {name: idle_patterns(skeleton_of(name), None, None, patterns) if patterns else {} for name in takers}
    _refuse_idle_everywhere(list(idle.values()))
    for name in takers:
        qtypes = dict(own.get(name, {}))
        for pattern, qtype in shared.items():
            if ("weights", pattern) not in idle[name]:
                qtypes.setdefault(pattern, qtype)
        own[name] = qtypes
    return own


def _leaves_floats(weights: object) -> bool:
    qtypes = weights.values() if isinstance(weights, Mapping) else [weights]
    return all(qtype is None or qtype == "float" for qtype in qtypes)


def settings_by_component(
    arguments: Mapping[str, Any],
    components: Collection[str],
    models: Collection[str],
    skeleton_of: Callable[[str], nn.Module],
) -> dict[str, dict[str, Any]]:
    """Give each model its own `weights`, `group_size`, `include`, `exclude` and `dtype`."""
    settings = {option: arguments.get(option) for option in _SETTINGS}
    _check_settings(settings, components, models)
    own_settings = {name: _settings_of(name, settings) for name in models}
    _share_out_patterns(settings, own_settings, skeleton_of)
    _share_out_group_size(settings["group_size"], own_settings)
    for own in own_settings.values():
        if own["weights"] is None:
            own |= {"include": None, "exclude": None}
    return own_settings


def _share_out_patterns(
    settings: dict[str, Any], own_settings: dict[str, dict[str, Any]], skeleton_of: Callable[[str], nn.Module]
) -> None:
    """Give each component only those of the shared patterns that match it. Every pattern must match some component."""
    shared = {o: None if isinstance(settings[o], Mapping) else settings[o] for o in ("include", "exclude")}
    if all(patterns is None for patterns in shared.values()):
        return
    quantized = {name: own for name, own in own_settings.items() if own["weights"] is not None}
    idle = {name: idle_patterns(skeleton_of(name), **shared) for name in quantized}
    _refuse_idle_everywhere(list(idle.values()))
    for name, own in quantized.items():
        for option in (option for option, patterns in shared.items() if patterns is not None):
            own[option] = [pattern for pattern in listed_patterns(own[option]) if (option, pattern) not in idle[name]]
        if own["include"] == []:
            warn(f"No pattern of include matches a layer of {name}, so it stays float.")
            own["weights"] = None


def _refuse_idle_everywhere(idle: list[dict[tuple[str, str], list[str]]]) -> None:
    everywhere = [pattern for pattern in next(iter(idle), {}) if all(pattern in found for found in idle)]
    refuse_idle_patterns({pattern: [name for found in idle for name in found[pattern]] for pattern in everywhere})


def _share_out_group_size(group_size: object, own_settings: dict[str, dict[str, Any]]) -> None:
    """Give one size for the whole pipeline only to the components that have groups."""
    if group_size is None or isinstance(group_size, Mapping):
        return
    for own in own_settings.values():
        if own["weights"] is None or not has_groups(checked_weights(own["weights"])):
            own["group_size"] = None
    if all(own["group_size"] is None for own in own_settings.values()):
        raise group_size_without_groups()


def _settings_of(name: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
    settings = {option: arguments.get(option) for option in _SETTINGS}
    own = {
        option: value.get(name, value.get("default")) if isinstance(value, Mapping) else value
        for option, value in settings.items()
    }
    if _leaves_floats(own["weights"]):
        own["weights"] = None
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
        if option in ("group_size", "include", "exclude") and setting is not None:
            quantized = settings["weights"] or {}
            if not quantized or (isinstance(setting, Mapping) and not setting.keys() <= quantized.keys()):
                raise CheckpointError(f"{option} applies only to components that weights names. Name them there too.")
