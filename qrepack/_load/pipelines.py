"""Loads a diffusers pipeline: a folder with `model_index.json`, and a folder inside it for each component."""

from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from itertools import product
from types import SimpleNamespace
from typing import Any, cast

import torch

from .. import _libraries
from .._adapters.additions import Addition, additions_in, by_component
from .._errors import CheckpointError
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
from .._model.components import settings_by_component, settings_of
from .._model.move import to_device
from .._runtime.devices import DeviceLike
from .adapters import base_and_adapter
from .device_map import STRATEGIES
from .empty_models import build_empty, record_source
from .load import build_and_load
from .options import LoadOptions, one_dtype
from .saved_adapters import holds_adapters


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
        dtypes = {"default": _dtype_among(settings_of("default", arguments))}
        for name, checkpoint in checkpoints.items():
            own = own_settings[name] | {"merge": merges[name]}
            if own["weights"] is not None or own["merge"] or needs_qrepack(checkpoint) or holds_adapters(checkpoint):
                options = LoadOptions.among({**arguments, **own})
                folder = Source(checkpoint.location.folder.path)
                is_encoder = _libraries.transformers.is_model_class(class_of(name))
                adapter = base_and_adapter(folder)[1] if is_encoder else None
                components[name], _ = build_and_load(class_of(name), folder, checkpoint, options, {}, adapter)
            else:
                checkpoint.check_all()  # diffusers reads it, and knows nothing of checksums.
                dtypes[name] = _dtype_among(own) or saved_dtype(checkpoint)
        rest = source.hub._asdict() | passed | {"variant": arguments["variant"]} | library.dtype_argument(dtypes)
        pipeline: Pipeline = saved.load_with(pipeline_class.from_pretrained, rest | components)
    library.check_arguments(type(pipeline), passed)  # A generic class shows them only now.
    for name, model in (_libraries.diffusers.models_in(pipeline) or {}).items():
        if arguments["device"] is not None and name not in components:
            to_device(model, arguments["device"])
    return pipeline


def _dtype_among(settings: Mapping[str, Any]) -> torch.dtype | None:
    return one_dtype(settings["dtype"], settings["torch_dtype"])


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
