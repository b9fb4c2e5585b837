"""The libraries' `from_pretrained` under `patch()`. Only a quanto checkpoint takes another way than it did.

Each function is given the library's own method first.
"""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from .._checkpoint.configs import build_empty, one_dtype, record_source
from .._checkpoint.file_names import CONFIG
from .._checkpoint.json_files import read_json
from .._checkpoint.listing import Listing, file_of, is_quantized, library_entries
from .._checkpoint.load import load
from .._checkpoint.pipelines import SavedPipeline, saved_dtype
from .._checkpoint.tensors import StoredTensors
from .._errors import CheckpointError, warn
from .._tensor.stored import tensor_key
from .diffusers_pipelines import dtype_argument
from .transformers_configs import without_marker

_Method = Callable[..., Any]
_ADAPTER_CONFIG = "adapter_config.json"
_HUB = ("revision", "token", "cache_dir", "local_files_only")
_PLACEMENT = ("device_map", "max_memory", "offload_folder")
# These have found the files, or say how the library should read them. None changes the model.
_SETTLED = (
    *_HUB,
    *("subfolder", "variant", "use_safetensors", "trust_remote_code", "code_revision", "weights_only", "tqdm_class"),
    *("low_cpu_mem_usage", "disable_mmap", "offload_state_dict", "offload_buffers", "ignore_mismatched_sizes"),
    *("_from_auto", "_from_pipeline", "_commit_hash", "_fast_init", "resume_download", "name_or_path"),
)
# qrepack's loader lacks these, which matters only if they are turned on.
_UNSUPPORTED = (
    *("force_download", "proxies", "use_flashpack", "parallel_config", "distributed_config", "device_mesh", "tp_plan"),
    *("tp_size", "use_kernels", "kernel_config", "fusion_config", "key_mapping", "from_tf", "from_flax", "gguf_file"),
    "state_dict",
)


def load_transformers_model(
    original: _Method, cls: type, /, pretrained_model_name_or_path: Any, *args: Any, **options: Any
) -> Any:
    source, rest = pretrained_model_name_or_path, dict(options)
    if any(tensor_key(key) != key for key in options.get("state_dict") or ()):
        raise CheckpointError("from_pretrained cannot take a quantized state_dict. Pass it to qrepack.requantize.")
    adapter_options = dict(rest.pop("adapter_kwargs", None) or {})
    adapter, adapter_name = adapter_options.pop("_adapter_model_path", None), rest.pop("adapter_name", None)
    tensors = None
    if source is not None and not options.get("gguf_file"):
        with suppress(CheckpointError):  # The library has its own words for a source that cannot be read.
            listing, subfolder = _listing(source, options), options.get("subfolder") or ""
            if adapter is None and _ADAPTER_CONFIG in (names := listing.names(subfolder)):
                adapter = source
                if not (listing.is_local and CONFIG in names):
                    config = read_json(listing.fetch(subfolder, [_ADAPTER_CONFIG]) / _ADAPTER_CONFIG)
                    listing = _listing(source := str(config.get("base_model_name_or_path")), options)
            tensors = _quantized_checkpoint("transformers", listing, options)
    if tensors is None:
        if "config" in options:
            options["config"] = without_marker(options["config"])
        return original(cls, pretrained_model_name_or_path, *args, **options)
    model, info = _load(cls, source, tensors, args, rest)
    if adapter is not None:
        hub = {name: options[name] for name in _HUB if options.get(name) and name != "revision"}
        model.load_adapter(os.fspath(adapter), adapter_name=adapter_name, adapter_kwargs=hub | adapter_options)
    return (model, info) if options.get("output_loading_info") else model


def load_diffusers_model(original: _Method, cls: type, /, pretrained_model_name_or_path: Any, **options: Any) -> Any:
    source, tensors = pretrained_model_name_or_path, None
    if source is not None:
        with suppress(CheckpointError):
            tensors = _quantized_checkpoint("diffusers", _listing(source, options), options)
    if tensors is None:
        return original(cls, source, **options)
    model, info = _load(cls, source, tensors, (), dict(options))
    return (model, info) if options.get("output_loading_info") else model


def load_pipeline(original: _Method, cls: type, /, pretrained_model_name_or_path: Any, **options: Any) -> Any:
    """Fetch the components' maps, which diffusers leaves on the hub, and keep the dtypes that they were saved in."""
    source, checkpoints = pretrained_model_name_or_path, {}
    with suppress(CheckpointError):
        saved = SavedPipeline(_listing(source, options))
        checkpoints = dict(saved.checkpoints(cls, options, options.get("variant"), options.get("use_safetensors")))
    if any(map(is_quantized, checkpoints.values())) and not (options.get("dtype") or options.get("torch_dtype")):
        dtypes = {name: None if is_quantized(found) else saved_dtype(found) for name, found in checkpoints.items()}
        options = options | dtype_argument(dtypes)
    return original(cls, source, **options)


def _listing(source: Any, options: dict[str, Any]) -> Listing:
    return Listing(source, **{name: options.get(name) for name in _HUB})


def _quantized_checkpoint(library: str, listing: Listing, options: dict[str, Any]) -> StoredTensors | None:
    entries = library_entries(library, options.get("variant"), options.get("use_safetensors"))
    tensors = listing.checkpoint(options.get("subfolder") or "", entries)
    return tensors if tensors is not None and is_quantized(tensors) else None


def _load(
    cls: type, source: Any, tensors: StoredTensors, args: Sequence[object], options: dict[str, Any]
) -> tuple[Any, dict[str, list[str]]]:
    """Return the model, and what the libraries call its loading info. It empties `options`."""
    if refused := [name for name in _UNSUPPORTED if options.pop(name, None)] + ["positional arguments"] * bool(args):
        raise TypeError(f"{source} is a quanto checkpoint, which loads without {', '.join(refused)}. Leave that out.")
    if options.pop("quantization_config", None) is not None:
        warn(f"{source} is quantized already, so quantization_config is ignored.")
    for name in (*_SETTLED, "output_loading_info"):
        options.pop(name, None)
    dtype = one_dtype(options.pop("dtype", None), options.pop("torch_dtype", None))
    placement = {name: options.pop(name, None) for name in _PLACEMENT}
    if not isinstance(placement["device_map"], str):  # The libraries take max_memory beside a finished map too.
        placement["max_memory"] = None
    model: Any = build_empty(cls, tensors, dtype, options)
    report = load(model, file_of(tensors), dtype=dtype, **placement)
    record_source(model, os.fspath(source))
    info = {"missing_keys": report.missing_keys, "unexpected_keys": report.unexpected_keys}
    return model.eval(), info | {"mismatched_keys": [], "error_msgs": []}
