"""`from_pretrained`."""

from collections.abc import Mapping
from typing import Any

import torch

from .. import _libraries
from .._adapters.additions import Merge
from .._files.sources import HubOptions, PathLike, Source
from .._formats.checkpoint import Checkpoint
from .._libraries.loader_options import drop_library_options
from .._model.choice import GivenWeights, Patterns
from .._passes.single_files import GivenConfig, choose_config, read_given_config
from .._runtime.devices import DeviceLike
from .._weight.packings import Layout
from .adapters import base_and_adapter
from .load import build_and_load
from .options import DeviceMap, LoadOptions, MaxMemory
from .pipelines import load_pipeline, one_device

_DType = torch.dtype | str | None


def from_pretrained(
    model_class: type,
    source: PathLike,
    *,
    weights: GivenWeights | Mapping[str, GivenWeights] | None = None,
    group_size: int | Mapping[str, int] | None = None,
    include: Patterns | Mapping[str, Patterns] = None,
    exclude: Patterns | Mapping[str, Patterns] = None,
    merge: Merge = None,
    dtype: _DType | Mapping[str, _DType] = None,
    torch_dtype: _DType | Mapping[str, _DType] = None,
    device: DeviceLike | None = None,
    layout: Layout | None = None,
    device_map: DeviceMap | None = None,
    max_memory: MaxMemory | None = None,
    offload_folder: PathLike | None = None,
    quantization_map: Mapping[str, Any] | PathLike | None = None,
    strict: bool = True,
    mmap: bool = False,
    checksums: bool = True,
    subfolder: str | None = None,
    variant: str | None = None,
    revision: str | None = None,
    token: str | bool | None = None,
    cache_dir: PathLike | None = None,
    local_files_only: bool = False,
    trust_remote_code: bool | None = None,
    **overrides: Any,
) -> Any:
    """Build a transformers or diffusers model from the checkpoint's config, `load` it, and return it in eval mode.

    The arguments that are not listed here are those of `load`.

    Args:
        model_class: A model class, an Auto class or a diffusers pipeline's class. For a pipeline, `weights` is a dict
            by component, and `group_size`, `include`, `exclude` and `dtype` may be. `merge` takes LoRAs for the whole
            pipeline.
        torch_dtype: The libraries' older name for `dtype`.
        trust_remote_code: Whether the Python files that come with the checkpoint may run.
        overrides: Fields of the config, arguments of the constructor, and transformers' `attn_implementation`,
            `config` and `generation_config`. For a pipeline, components to use in place of the saved ones. For a model
            of diffusers, `config` is the folder, the hub id or the dict of the config to use. A single file without
            one gets the config that diffusers chooses for it.
    """
    hub = HubOptions(revision=revision, token=token, cache_dir=cache_dir, local_files_only=local_files_only)
    arguments: dict[str, Any] = {
        "weights": weights,
        "group_size": group_size,
        "include": include,
        "exclude": exclude,
        "merge": merge,
        "dtype": dtype,
        "torch_dtype": torch_dtype,
        "device": device,
        "layout": layout,
        "device_map": device_map,
        "max_memory": max_memory,
        "offload_folder": offload_folder,
        "quantization_map": quantization_map,
        "strict": strict,
        "mmap": mmap,
        "checksums": checksums,
        "variant": variant,
        **hub._asdict(),
    }
    if _libraries.diffusers_pipelines.is_pipeline_class(model_class):
        overrides |= {} if trust_remote_code is None else {"trust_remote_code": trust_remote_code}
        _libraries.diffusers_pipelines.check_arguments(model_class, overrides)
        arguments |= {"device": one_device(arguments), "device_map": None}
        return load_pipeline(model_class, Source(source, subfolder, hub), arguments, overrides)
    drop_library_options(overrides, source)
    options = LoadOptions.among(arguments)
    found = Source(source, subfolder, hub)
    adapter = None
    if _libraries.transformers.is_model_class(model_class):
        found, adapter = base_and_adapter(found)
    if hasattr(model_class, "load_config"):
        found, checkpoint = open_for_diffusers(model_class, found, variant, options, overrides.pop("config", None))
    else:
        checkpoint = options.open(found.locate(variant))
    return build_and_load(model_class, found, checkpoint, options, overrides, adapter, trust_remote_code)[0]


def open_for_diffusers(
    cls: object, source: Source, variant: str | None, options: LoadOptions, config: GivenConfig
) -> tuple[Source, Checkpoint]:
    """Open a checkpoint with the config that is given, or with the one that diffusers chooses for a single file."""
    is_file, subfolder = source.is_local and Source(source.name).fetch().is_file(), None
    if is_file and config is not None:  # As in `from_single_file`, the subfolder is then the config's.
        source, subfolder = Source(source.name, None, source.hub), source.subfolder
    checkpoint = options.open(source.locate(variant))
    hub = source.hub._replace(revision=None)  # It names a revision of the weights.
    if config is not None:
        checkpoint.use_config(read_given_config(config, subfolder, hub, cls))
    elif is_file and (chosen := choose_config(cls, checkpoint, hub)) is not None:
        checkpoint.use_config(chosen)
    return source, checkpoint
