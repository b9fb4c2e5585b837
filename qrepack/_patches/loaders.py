"""The libraries' `from_pretrained` under `patch()`. Only a checkpoint that they would misread takes another way.

Each function is given the library's own method first. Where qrepack cannot look into a source, the library has its own
words for what is wrong. If the library then skips codes or scales after all, its wrong model is never returned.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any

from .._adapters.base_record import recorded_base
from .._errors import CheckpointError, warn
from .._files.file_names import ADAPTER_CONFIG, library_entries
from .._files.plain_copies import plain_file
from .._files.sources import HubOptions, PathLike, Source
from .._formats.checkpoint import Checkpoint
from .._formats.detection import first_checkpoint, first_needs_qrepack, needs_qrepack
from .._formats.interface import foreign_mark_in
from .._formats.quanto_keys import is_part
from .._libraries.configs import CONFIG
from .._libraries.diffusers_pipelines import dtype_argument
from .._libraries.loader_options import drop_library_options
from .._libraries.transformers_configs import without_marker
from .._load.adapters import Adapter, base_and_adapter
from .._load.load import build_and_load
from .._load.options import LoadOptions
from .._load.pipelines import SavedPipeline, saved_dtype, without_saves
from .._load.saved_adapters import holds_adapters
from .._runtime.scoped import set_to

_Method = Callable[..., Any]
_FINDERS = (*HubOptions._fields, "subfolder", "variant", "trust_remote_code", "output_loading_info")
_PLACING = ("dtype", "torch_dtype", "device_map", "max_memory", "offload_folder")
_OTHER_QUANTIZERS = ("quantization_config", "load_in_4bit", "load_in_8bit")
# While an `AutoPeftModel` loads its base, this is the adapter that it will add.
_coming_adapter = ContextVar[Adapter | None]("qrepack_coming_adapter", default=None)


def load_transformers_model(
    original: _Method, cls: type, /, pretrained_model_name_or_path: PathLike | None, *args: object, **options: Any
) -> object:
    name, rest, source, adapter = pretrained_model_name_or_path, dict(options), None, None
    if any(map(is_part, options.get("state_dict") or ())):
        raise CheckpointError("from_pretrained cannot take a quantized state_dict. Pass it to qrepack.requantize.")
    # An Auto class has already followed an adapter to its base, and passes the adapter's path on.
    followed = (rest.pop("adapter_kwargs", None) or {}).get("_adapter_model_path")
    with suppress(CheckpointError):
        if not options.get("gguf_file") and (source := _source(name, options)):
            source, adapter = base_and_adapter(source)
            if followed:
                source, adapter = _followed(followed, source)
    if (coming := _coming_adapter.get()) is not None:
        adapter = coming
    if source is None or (checkpoint := _own_checkpoint("transformers", source, options, adapter)) is None:
        if "config" in options:
            options["config"] = without_marker(options["config"])
        return _by_the_library(original, cls, name, args, options)
    if args:
        raise TypeError(f"qrepack loads {name} without positional arguments. Leave that out.")
    adapter_name = rest.pop("adapter_name", None)
    return _load(cls, source, checkpoint, rest, adapter and adapter._replace(name=adapter_name))


def _followed(name: PathLike, base: Source) -> tuple[Source, Adapter | None]:
    """Find the adapter that an Auto class has followed. transformers 4 leaves its folder even if the base is there."""
    own = Source(name, base.subfolder, base.hub)
    source, adapter = base_and_adapter(own)
    return own if source is own else base, adapter


def load_peft_model(
    original: _Method, cls: type, /, pretrained_model_name_or_path: PathLike, *args: object, **options: Any
) -> object:
    adapter = None
    with suppress(CheckpointError):
        if (source := _source(pretrained_model_name_or_path, options)) and ADAPTER_CONFIG in source.names():
            adapter = Adapter(source.fetch([ADAPTER_CONFIG]), is_added_by_caller=True)
    with set_to(_coming_adapter, adapter):
        return original(cls, pretrained_model_name_or_path, *args, **options)


def load_diffusers_model(
    original: _Method, cls: type, /, pretrained_model_name_or_path: PathLike | None, **options: Any
) -> object:
    source = _source(pretrained_model_name_or_path, options)
    if source is None or (checkpoint := _own_checkpoint("diffusers", source, options)) is None:
        return _by_the_library(original, cls, pretrained_model_name_or_path, (), options)
    return _load(cls, source, checkpoint, dict(options))


def load_pipeline(
    original: _Method, cls: type, /, pretrained_model_name_or_path: PathLike | None, **options: Any
) -> object:
    """Fetch the components' maps, which diffusers leaves on the hub, and keep the dtypes that they were saved in."""
    if (source := _source(pretrained_model_name_or_path, options | {"subfolder": None})) is None:
        return original(cls, pretrained_model_name_or_path, **options)
    with without_saves(source):
        saved = None
        with suppress(CheckpointError):
            found = SavedPipeline(source, options.get("variant"), options.get("use_safetensors"))
            saved = found if found.is_quantized(options) else None
        checkpoints = {} if saved is None else saved.checkpoints(cls, options)
        if checkpoints and not (options.get("dtype") or options.get("torch_dtype")):
            options |= dtype_argument({n: None if needs_qrepack(c) else saved_dtype(c) for n, c in checkpoints.items()})
        if saved is None:
            return original(cls, pretrained_model_name_or_path, **options)
        return saved.load_with(partial(original, cls), options)


def read_config(original: _Method, cls: type, /, json_file: PathLike) -> object:
    return original(cls, plain_file(Path(json_file)))


def find_adapter_to_follow(original: _Method, /, model_id: PathLike, **options: Any) -> str | None:
    """Find an adapter's config for an Auto class, unless its base is the quantized checkpoint beside it."""
    file = original(model_id, **options)
    if file is None:
        return None
    with suppress(CheckpointError):
        source = Source(model_id, options.get("subfolder"), HubOptions.among(options))
        if CONFIG in source.names() and first_needs_qrepack(source, library_entries("transformers", None, None)):
            return None
    return str(plain_file(Path(file)))


def _source(name: PathLike | None, options: Mapping[str, Any]) -> Source | None:
    with suppress(CheckpointError):
        return None if name is None else Source(name, options.get("subfolder"), HubOptions.among(options))
    return None


def _own_checkpoint(
    library: str, source: Source, options: Mapping[str, Any], adapter: Adapter | None = None
) -> Checkpoint | None:
    """Open a checkpoint that is quantized, is the base of an adapter that wants it so, or has adapters inside."""
    entries = library_entries(library, options.get("variant"), options.get("use_safetensors"))
    is_quantized = False
    floats = None
    with suppress(CheckpointError):
        is_quantized = first_needs_qrepack(source, entries)
    if is_quantized:
        return first_checkpoint(source, entries)
    if any(options.get(name) for name in _OTHER_QUANTIZERS):
        return None
    wants_quantized = adapter is not None and recorded_base(adapter.folder) is not None
    with suppress(CheckpointError):
        if wants_quantized or source.is_local:
            floats = first_checkpoint(source, entries)
    return floats if floats is not None and (wants_quantized or holds_adapters(floats)) else None


def _by_the_library(
    original: _Method, cls: type, source: object, args: Sequence[object], options: dict[str, Any]
) -> object:
    result = original(cls, source, *args, **options | {"output_loading_info": True})
    model, info = result if isinstance(result, tuple) else (result, {})
    skipped = list((info or {}).get("unexpected_keys", ()))
    mark = None if getattr(model, "hf_quantizer", None) is not None else foreign_mark_in(skipped)
    key = next(filter(is_part, skipped), mark and mark[1])
    if key is not None:
        raise CheckpointError(
            f"{source} has quantized weights, such as {key}, which the library skipped, and qrepack could not open it. "
            "Load it with qrepack.from_pretrained, which says why."
        )
    return result if options.get("output_loading_info") else model


def _load(
    cls: type, source: Source, checkpoint: Checkpoint, options: dict[str, Any], adapter: Adapter | None = None
) -> object:
    """Return the model, with the libraries' loading info if that is asked for."""
    if options.pop("quantization_config", None) is not None:
        warn(f"{source.name} is quantized already, so quantization_config is ignored.")
    drop_library_options(options, source.name)
    if not isinstance(options.get("device_map"), str):  # The libraries take max_memory beside a finished map too.
        options.pop("max_memory", None)
    overrides = {name: value for name, value in options.items() if name not in (*_FINDERS, *_PLACING)}
    loading = LoadOptions.among({name: options.get(name) for name in _PLACING})
    model, report = build_and_load(cls, source, checkpoint, loading, overrides, adapter)
    info = {"missing_keys": report.missing_keys, "unexpected_keys": report.unexpected_keys}
    return (model, info | {"mismatched_keys": [], "error_msgs": []}) if options.get("output_loading_info") else model
