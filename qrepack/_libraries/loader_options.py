"""The options of the libraries' `from_pretrained` that qrepack's loader has no use for."""

from typing import Any

# These have found the files, or say how the library should read them. None changes the model.
_HINTS = (
    *("use_safetensors", "code_revision", "weights_only", "tqdm_class", "low_cpu_mem_usage", "disable_mmap", "mirror"),
    *("offload_state_dict", "offload_buffers", "ignore_mismatched_sizes", "resume_download", "name_or_path"),
    *("_from_auto", "_from_pipeline", "_commit_hash", "_fast_init"),
)
# qrepack's loader lacks these, which matters only if they are turned on.
_UNSUPPORTED = (
    *("force_download", "proxies", "use_flashpack", "parallel_config", "distributed_config", "device_mesh", "tp_plan"),
    *("tp_size", "use_kernels", "kernel_config", "kernels_mode", "allow_all_kernels", "fusion_config", "key_mapping"),
    *("from_tf", "from_flax", "gguf_file", "state_dict", "load_in_8bit", "load_in_4bit", "use_auth_token"),
    *("dduf_entries", "quantization_config"),
)


def drop_library_options(options: dict[str, Any], source: object) -> None:
    """Remove the harmless ones, and refuse the others."""
    if refused := [name for name in _UNSUPPORTED if options.pop(name, None)]:
        raise TypeError(f"qrepack loads {source} without {', '.join(refused)}. Leave that out.")
    for name in _HINTS:
        options.pop(name, None)
