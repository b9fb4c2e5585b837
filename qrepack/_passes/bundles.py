"""Picks one model out of a file that holds several, so that its format and its dtype are judged alone."""

from collections.abc import Callable, Collection

from torch import nn

from .._formats.bundles import AUTOENCODERS, DENOISER, keys_by_prefix
from .._formats.checkpoint import Checkpoint
from .._formats.quanto_keys import tensor_key
from .._libraries import diffusers_single_files
from .._libraries.wrappers import bare_name
from .._model.inventory import modules_in, slots_in

_CONTROLNET = "control_model."


def one_model(checkpoint: Checkpoint, cls: object, build: Callable[[], nn.Module]) -> Checkpoint:
    """Narrow a checkpoint down to the model of a class. That is built only if its class does not tell its part."""
    parts = keys_by_prefix(checkpoint)
    if len(parts) < 2:
        return checkpoint
    if diffusers_single_files.has_converter(cls):
        prefix = next((prefix for prefix in (*_prefixes_for(cls), "") if prefix in parts), None)
    else:
        prefix = _prefix_that_fits(build(), parts)
    return checkpoint if prefix is None else checkpoint.only(parts[prefix])


def main_model(checkpoint: Checkpoint) -> Checkpoint:
    """Narrow a checkpoint down to its denoiser, if it has one beside other models."""
    parts = keys_by_prefix(checkpoint)
    return checkpoint.only(parts[DENOISER]) if len(parts) > 1 and DENOISER in parts else checkpoint


def _prefixes_for(cls: object) -> Collection[str]:
    if diffusers_single_files.usual_subfolders(cls) == ["vae"]:
        return AUTOENCODERS
    return (_CONTROLNET, DENOISER) if "ControlNet" in getattr(cls, "__name__", "") else (DENOISER,)


def _prefix_that_fits(model: nn.Module, parts: dict[str, list[str]]) -> str | None:
    """Choose the part that has most of the model's tensors, or None if the model is made of several parts."""
    wanted = {bare_name(slot.key, model) for slot in slots_in(modules_in(model))}

    def count_placed(keys: list[str], prefix: str) -> int:
        return len(wanted.intersection(tensor_key(key).removeprefix(prefix) for key in keys))

    counts = {prefix: count_placed(keys, prefix) for prefix, keys in parts.items()}
    best = max(counts, key=counts.__getitem__)
    as_a_whole = sum(count_placed(keys, "") for keys in parts.values())
    return best if counts[best] >= max(as_a_whole, 1) else None
