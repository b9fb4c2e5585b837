"""Gives a single file what a folder of diffusers has: the model's names, and a config."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .._entries.lazy import Entries
from .._entries.state import stored_tensors
from .._entries.tracing import as_entries, as_state_dict
from .._errors import CheckpointError
from .._files.json_files import read_json
from .._files.sources import HubOptions, PathLike, Source
from .._formats.bundles import DENOISER, keys_by_prefix
from .._formats.checkpoint import Checkpoint
from .._formats.detection import format_of
from .._formats.quanto_keys import ACTIVATION_SCALES, tensor_key
from .._libraries import diffusers_single_files as library
from .._libraries.configs import CONFIG, Json
from .._libraries.wrappers import bare_name, unwrapped
from .._model.inventory import modules_in, slots_in

GivenConfig = Mapping[str, Any] | PathLike | None


def from_original_names(
    model: nn.Module, checkpoint: Checkpoint, describe: Callable[[], Entries], *, strict: bool
) -> Entries | None:
    """Return the checkpoint's entries under the model's names, or None if its own names fit the model as well."""
    convert = library.converter_of(unwrapped(model))
    prefixes = keys_by_prefix(checkpoint)
    prefix = DENOISER if DENOISER in prefixes else next(iter(prefixes)) if len(prefixes) == 1 else ""
    if convert is None and not prefix:
        return None
    slots = (slot for slot in slots_in(modules_in(model)) if slot.is_persistent and slot.name not in ACTIVATION_SCALES)
    wanted = {bare_name(slot.key, model) for slot in slots}

    def placed(keys: Collection[str]) -> int:
        return len(wanted.intersection(keys) if wanted.issubset(keys) else wanted.intersection(map(bare_name, keys)))

    if placed({tensor_key(key) for key in checkpoint}) == len(wanted):
        return None
    entries = describe()
    best = None
    failure = None
    count = placed(entries)
    for candidate in _candidates(entries, prefix, convert):
        try:
            found = candidate()
        except Exception as error:  # Any code of the library may run here.
            failure = failure or error
            continue
        if placed(found) > count:
            best = found
            count = placed(found)
        if count == len(wanted):
            break
    if failure is not None and strict and 2 * count < len(wanted):
        reason = f"it lacks {failure}" if isinstance(failure, KeyError) else f"{type(failure).__name__}: {failure}"
        raise CheckpointError(
            f"{checkpoint.location.path} does not have the names of a {type(unwrapped(model)).__name__}, and diffusers "
            f"cannot convert them ({reason:.200}). Check that the file is whole, and the class and the config."
        ) from failure
    return best


def _candidates(entries: Entries, prefix: str, convert: library.Converter | None) -> Iterator[Callable[[], Entries]]:
    """List the ways to rename, the plainest first. Some converters need the prefix, and some do not remove it."""
    bare = {key.removeprefix(prefix): entry for key, entry in entries.items() if key.startswith(prefix)}
    if prefix:
        yield lambda: bare
    if convert is not None:
        yield partial(_converted, convert, bare)
        yield partial(_converted, convert, {(prefix or DENOISER) + key: entry for key, entry in bare.items()})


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


def outline_of_file(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """Describe all models of a file to diffusers, which tells a pipeline by the keys and shapes of any of them."""
    entries = stored_tensors(checkpoint)
    for keys in keys_by_prefix(checkpoint).values():
        with suppress(CheckpointError):  # A model that qrepack cannot read need not be the one that is wanted.
            entries |= format_of(checkpoint.only(keys)).entries(torch.float32)
    return as_state_dict(entries)


def choose_config(cls: object, checkpoint: Checkpoint, hub: HubOptions) -> Json | None:
    """Fetch the config that diffusers chooses for a single file, unless it has one that suits the class."""
    if not library.has_converter(cls) or (checkpoint.has_config and library.suits(cls, checkpoint.read_config())):
        return None
    path = checkpoint.location.path
    try:
        name, subfolder = library.config_source(cls, outline_of_file(checkpoint))
    except (KeyError, IndexError) as error:
        raise CheckpointError(f"diffusers cannot tell which model {path} holds. Pass `config`.") from error
    try:
        return read_given_config(name, subfolder, hub, cls)
    except CheckpointError as error:
        raise CheckpointError(
            f"{path} has no {CONFIG} for this class, and diffusers chooses that of {name}. {error} Or pass the model's "
            "folder or hub id as `config`."
        ) from error
