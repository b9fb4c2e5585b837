"""The libraries' `from_pretrained` under `patch()`. Only a quanto checkpoint takes another way than it did.

Each function is given the library's own method first. Where qrepack cannot look into a source, the library has its own
words for what is wrong. If the library then reads quanto's keys after all, its random model is never returned.
"""

import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from .._checkpoint.adapters import base_and_adapter
from .._checkpoint.companions import note_origin, origin_of
from .._checkpoint.configs import build_empty, one_dtype, record_source
from .._checkpoint.device_map import choose_placement
from .._checkpoint.library_options import drop_library_options
from .._checkpoint.listing import Listing, library_entries
from .._checkpoint.load import load_tensors
from .._checkpoint.maps import is_quantized
from .._checkpoint.pipelines import SavedPipeline, saved_dtype, without_saves
from .._checkpoint.tensors import StoredTensors
from .._checkpoint.wanted import Wanted
from .._errors import CheckpointError, warn
from .._tensor.stored import tensor_key
from .diffusers_pipelines import dtype_argument
from .peft import load_adapter
from .transformers_configs import without_marker

_Method = Callable[..., Any]
_HUB = ("revision", "token", "cache_dir", "local_files_only")
_FINDERS = (*_HUB, "subfolder", "variant", "trust_remote_code", "output_loading_info")


def load_transformers_model(
    original: _Method, cls: type, /, pretrained_model_name_or_path: Any, *args: Any, **options: Any
) -> Any:
    source, rest = pretrained_model_name_or_path, dict(options)
    if any(tensor_key(key) != key for key in options.get("state_dict") or ()):
        raise CheckpointError("from_pretrained cannot take a quantized state_dict. Pass it to qrepack.requantize.")
    # An Auto class has already followed an adapter to its base, and passes the adapter's path on.
    adapter = (rest.pop("adapter_kwargs", None) or {}).get("_adapter_model_path")
    adapter_name, subfolder, folder, tensors = (
        rest.pop("adapter_name", None),
        options.get("subfolder") or "",
        None,
        None,
    )
    if source is not None and not options.get("gguf_file"):
        with suppress(CheckpointError):
            base, folder = base_and_adapter(adapter or source, subfolder, _hub_options(options))
            source = source if adapter else base
        tensors = _quantized_checkpoint("transformers", source, options)
    if tensors is None:
        if "config" in options:
            options["config"] = without_marker(options["config"])
        return _by_the_library(original, cls, pretrained_model_name_or_path, args, options)
    model, info = _load(cls, source, tensors, args, rest, has_adapter=bool(folder or adapter))
    if adapter_folder := folder or adapter:
        load_adapter(model, adapter_folder, adapter_name)
    return (model, info) if options.get("output_loading_info") else model


def load_diffusers_model(original: _Method, cls: type, /, pretrained_model_name_or_path: Any, **options: Any) -> Any:
    source = pretrained_model_name_or_path
    if source is None or (tensors := _quantized_checkpoint("diffusers", source, options)) is None:
        return _by_the_library(original, cls, source, (), options)
    model, info = _load(cls, source, tensors, (), dict(options))
    return (model, info) if options.get("output_loading_info") else model


def load_pipeline(original: _Method, cls: type, /, pretrained_model_name_or_path: Any, **options: Any) -> Any:
    """Fetch the components' maps, which diffusers leaves on the hub, and keep the dtypes that they were saved in."""
    source, finders = pretrained_model_name_or_path, (options.get("variant"), options.get("use_safetensors"))
    try:
        listing = Listing(source, **_hub_options(options))
    except CheckpointError:
        return original(cls, source, **options)
    with without_saves(listing):
        saved = None
        with suppress(CheckpointError):
            saved = found if (found := SavedPipeline(listing)).is_quantized(options, *finders) else None
        checkpoints = {} if saved is None else dict(saved.checkpoints(cls, options, *finders))
        if checkpoints and not (options.get("dtype") or options.get("torch_dtype")):
            dtypes = {name: None if is_quantized(found) else saved_dtype(found) for name, found in checkpoints.items()}
            options = options | dtype_argument(dtypes)
        return original(cls, source, **options)


def _hub_options(options: dict[str, Any]) -> dict[str, Any]:
    return {name: options.get(name) for name in _HUB}


def _quantized_checkpoint(library: str, source: Any, options: dict[str, Any]) -> StoredTensors | None:
    entries = library_entries(library, options.get("variant"), options.get("use_safetensors"))
    subfolder = options.get("subfolder") or ""
    try:
        if not (listing := Listing(source, **_hub_options(options))).is_quantized(subfolder, entries):
            return None
    except CheckpointError:
        return None
    return listing.checkpoint(subfolder, entries)


def _by_the_library(original: _Method, cls: type, source: Any, args: Sequence[object], options: dict[str, Any]) -> Any:
    result = original(cls, source, *args, **options | {"output_loading_info": True})
    model, info = result if isinstance(result, tuple) else (result, {})
    if key := next((key for key in (info or {}).get("unexpected_keys", ()) if tensor_key(key) != key), None):
        raise CheckpointError(
            f"{source} has quantized weights, such as {key}, which the library skipped, and qrepack could not open it. "
            "Load it with qrepack.from_pretrained, which says why."
        )
    return result if options.get("output_loading_info") else model


def _load(
    cls: type,
    source: Any,
    tensors: StoredTensors,
    args: Sequence[object],
    options: dict[str, Any],
    has_adapter: bool = False,
) -> tuple[Any, dict[str, list[str]]]:
    """Return the model, and what the libraries call its loading info. It empties `options`."""
    if args:
        raise TypeError(f"qrepack loads {source} without positional arguments. Leave that out.")
    if options.pop("quantization_config", None) is not None:
        warn(f"{source} is quantized already, so quantization_config is ignored.")
    drop_library_options(options, source)
    origin = origin_of(source, tensors, options.get("subfolder"), _hub_options(options))
    for name in _FINDERS:
        options.pop(name, None)
    wanted = Wanted(dtype=one_dtype(options.pop("dtype", None), options.pop("torch_dtype", None)))
    device_map, max_memory, folder = (
        options.pop(name, None) for name in ("device_map", "max_memory", "offload_folder")
    )
    with tensors.location.blaming_changes():
        model: Any = build_empty(cls, tensors, wanted.dtype, options)
        # The libraries take max_memory beside a finished map too.
        placement = choose_placement(
            model, None, device_map, max_memory if isinstance(device_map, str) else None, folder
        )
        report = load_tensors(model, tensors, wanted, placement, True, time.perf_counter(), has_adapter)
    record_source(model, os.fspath(source))
    note_origin(model, origin)
    info = {"missing_keys": report.missing_keys, "unexpected_keys": report.unexpected_keys}
    return model.eval(), info | {"mismatched_keys": [], "error_msgs": []}
