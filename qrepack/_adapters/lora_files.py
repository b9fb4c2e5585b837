"""Reads a LoRA file through diffusers' own converters, and makes sure that they have dropped nothing."""

import inspect
import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from .._errors import CheckpointError, abridged
from .._files.sources import Source
from .._files.stored_tensors import StoredTensors
from .._libraries.configs import Json
from .._runtime.torch_private import Arguments, Keywords, map_arguments

_SUFFIX = "LoraLoaderMixin"
_METADATA = "lora_adapter_metadata"
# diffusers names a model's LoRA loader as it names the model, except for these.
_LOADER_NAMES = {"UNet2DCondition": "StableDiffusionXL", "Chroma": "Flux", "Mochi": "Mochi1"}


class Lora(NamedTuple):
    """A file's tensors under diffusers' names. Each starts with its component's, unless the file is for one model."""

    tensors: dict[str, Tensor]
    alphas: dict[str, Any] | None
    metadata: Json | None


def loader_for(model_class: type) -> Any:
    """Find the class with which the model's pipelines read LoRAs, or return None."""
    from diffusers.loaders import lora_pipeline

    names = {name.removesuffix(_SUFFIX): name for name in vars(lora_pipeline) if name.endswith(_SUFFIX)}
    names |= {start: names[name] for start, name in _LOADER_NAMES.items()}
    for cls in model_class.__mro__:
        if start := max((start for start in names if cls.__name__.startswith(start)), key=len, default=""):
            return getattr(lora_pipeline, names[start])
    return None


def read_lora(source: Source, loader: Any, is_layer: Callable[[str], bool], unet_config: object = None) -> Lora:
    """`is_layer` tells the names that need no converter."""
    files = StoredTensors(source.locate())
    tensors = {key: value for key, value in files.items() if isinstance(value, Tensor)}
    metadata = _metadata_in(files)
    if loader is None or all(is_layer(key.partition(".lora_")[0]) for key in tensors):
        return Lora(tensors, None, metadata)
    options = {"unet_config": unet_config}
    if "return_alphas" in inspect.signature(loader.lora_state_dict).parameters:
        options["return_alphas"] = True
    try:
        with _Origins(tensors) as origins:
            result = loader.lora_state_dict(dict(tensors), **options)
    except (AssertionError, KeyError, NotImplementedError, ValueError) as error:
        raise CheckpointError(
            f"diffusers' {loader.__name__} cannot read {source} ({error!r:.300}). Is it a LoRA for this model?"
        ) from error
    converted, alphas = result if isinstance(result, tuple) else (result, None)
    used = origins.of(converted.values())
    # A single number is an alpha, which the converters take out of its tensor.
    if dropped := [key for key, value in tensors.items() if key not in used and value.numel() > 1 and _acts(value)]:
        raise CheckpointError(
            f"diffusers has no layer for these tensors of {source}: {abridged(dropped)}. To merge the rest, take them "
            "out of the file."
        )
    return Lora(converted, alphas or None, metadata)


def _acts(tensor: Tensor) -> bool:
    return bool(tensor.to(torch.float32).any())


def _metadata_in(files: StoredTensors) -> Json | None:
    text = next((file.notes[_METADATA] for file in files.files.values() if _METADATA in file.notes), None)
    try:
        return None if text is None else dict(json.loads(text))
    except (TypeError, ValueError) as error:
        raise CheckpointError(f"{files.location.path} has a damaged {_METADATA}. Download it again.") from error


class _Origins(TorchFunctionMode):
    """Follows which of the given tensors each new one is computed from. The converters skip some with a log line."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._keys = WeakIdKeyDictionary({tensor: {key} for key, tensor in tensors.items()})

    def of(self, values: object) -> set[str]:
        keys: set[str] = set()
        map_arguments(lambda tensor: keys.update(self._keys.get(tensor, ())), Tensor, [*values])  # type: ignore[misc]
        return keys

    def __torch_function__(self, func: Any, types: object, args: Arguments = (), kwargs: Keywords | None = None) -> Any:
        result = func(*args, **kwargs or {})
        if keys := self.of([args, kwargs]):
            made = args[0] if func is Tensor.__setitem__ else result
            map_arguments(lambda tensor: self._keys.__setitem__(tensor, keys), Tensor, [made])
        return result
