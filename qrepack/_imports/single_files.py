"""Gives a single file what a folder of diffusers has: the model's names, and a config."""

from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from .._errors import CheckpointError
from .._files.json_files import read_json
from .._files.sources import HubOptions, PathLike, Source
from .._formats.checkpoint import Checkpoint
from .._formats.comfy import PREFIX
from .._formats.detection import format_of
from .._formats.lazy import Entries
from .._formats.quanto_keys import ACTIVATION_SCALES, tensor_key
from .._libraries import diffusers_single_files as library
from .._libraries.configs import CONFIG, Json
from .._libraries.wrappers import bare_name, unwrapped
from .._model.inventory import modules_in, slots_in
from .tracing import as_entries, as_state_dict

GivenConfig = Mapping[str, Any] | PathLike | None


def under_model_names(
    model: nn.Module, checkpoint: Checkpoint, describe: Callable[[], Entries], strict: bool
) -> Entries | None:
    """Return the checkpoint's entries under the model's names, or None if its own names fit the model as well."""
    convert = library.converter_of(unwrapped(model))
    has_prefix = any(key.startswith(PREFIX) for key in checkpoint)
    if convert is None and not has_prefix:
        return None
    slots = (slot for slot in slots_in(modules_in(model)) if slot.is_persistent and slot.name not in ACTIVATION_SCALES)
    wanted = {bare_name(slot.key, model) for slot in slots}

    def placed(keys: Collection[str]) -> int:
        return len(wanted.intersection(keys) if wanted.issubset(keys) else wanted.intersection(map(bare_name, keys)))

    if placed({tensor_key(key) for key in checkpoint}) == len(wanted):
        return None
    entries, best, failure = describe(), None, None
    count = placed(entries)
    for candidate in _candidates(entries, has_prefix, convert):
        try:
            found = candidate()
        except Exception as error:  # Any code of the library may run here.
            failure = failure or error
            continue
        if placed(found) > count:
            best, count = found, placed(found)
        if count == len(wanted):
            break
    if failure is not None and strict and 2 * count < len(wanted):
        reason = f"it lacks {failure}" if isinstance(failure, KeyError) else f"{type(failure).__name__}: {failure}"
        raise CheckpointError(
            f"{checkpoint.location.path} does not have the names of a {type(unwrapped(model)).__name__}, and diffusers "
            f"cannot convert them ({reason:.200}). Check that the file is whole, and the class and the config."
        ) from failure
    return best


def _candidates(
    entries: Entries, has_prefix: bool, convert: library.Converter | None
) -> Iterator[Callable[[], Entries]]:
    """List the ways to rename, the plainest first. Some converters need the prefix, and some do not remove it."""
    # The file may hold a whole pipeline, whose other models have other prefixes.
    bare = {key.removeprefix(PREFIX): value for key, value in entries.items() if key.startswith(PREFIX)}
    if has_prefix:
        yield lambda: bare
    if convert is not None:
        for given in (bare, entries) if has_prefix else (entries, {PREFIX + k: value for k, value in entries.items()}):
            yield partial(_converted, convert, given)


def _converted(convert: library.Converter, entries: Entries) -> Entries:
    return as_entries(convert(as_state_dict(entries)))


def read_given_config(
    config: Mapping[str, Any] | PathLike, subfolder: str | None, hub: HubOptions, cls: object
) -> Json:
    """Read a config from a dict, a file, or the folder or hub id of a model or of its pipeline."""
    if isinstance(config, Mapping):
        return dict(config)
    source = Source(config, subfolder, hub)
    if source.is_local and (file := source.fetch()).is_file():
        return read_json(file)
    for found in (source, *map(source.inside, library.usual_subfolders(cls))):
        if CONFIG in found.names():
            return read_json(found.fetch([CONFIG]) / CONFIG)
    raise CheckpointError(
        f"{source} has no {CONFIG}. As `config`, pass the model's folder or hub id in diffusers' format."
    )


def choose_config(cls: object, checkpoint: Checkpoint, hub: HubOptions) -> Json | None:
    """Fetch the config that diffusers chooses for a single file, unless it has one that suits the class."""
    if not library.has_converter(cls) or (checkpoint.has_config and library.suits(cls, checkpoint.read_config())):
        return None
    path = checkpoint.location.path
    try:
        name, subfolder = library.config_source(cls, as_state_dict(format_of(checkpoint).entries(torch.float32)))
    except (KeyError, IndexError) as error:
        raise CheckpointError(f"diffusers cannot tell which model {path} holds. Pass `config`.") from error
    try:
        return read_given_config(name, subfolder, hub, cls)
    except CheckpointError as error:
        raise CheckpointError(
            f"{path} has no {CONFIG} for this class, and diffusers chooses that of {name}. {error} Or pass the model's "
            "folder or hub id as `config`."
        ) from error
