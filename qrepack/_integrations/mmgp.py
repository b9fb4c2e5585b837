"""mmgp: the ties in the headers of its files, and what importing it does to quanto. It is never imported here."""

from collections.abc import Collection, Mapping
from typing import Any

from .._errors import CheckpointError
from .._tensor.stored import ACTIVATION_SCALES, PACKED_CODES, part_keys, tensor_key


def is_its_class(cls: type) -> bool:
    """Tell whether a class is one of those that mmgp registers with quanto, for Linear and Embedding, on import."""
    return cls.__module__.startswith("mmgp.")


def scales_its_output(module: object) -> bool:
    """Tell whether a module is mmgp's stand-in for a scaled embedding, whose own class it has dropped."""
    return is_its_class(type(module)) and getattr(module, "embed_scale", None) is not None


def parse_ties(content: Mapping[str, Any], stored: Collection[str], origin: str) -> dict[str, str]:
    """Turn a `tied_weights_map` around, so that each key that was left out names the stored one."""
    for key, followers in content.items():
        if key not in stored:
            raise CheckpointError(f"{origin} ties keys to {key}, which the file lacks. Download or save it again.")
        if not isinstance(followers, list) or not all(isinstance(follower, str) for follower in followers):
            raise CheckpointError(f"{origin} has {followers!r:.80} for {key}, not a list of keys. Save the file again.")
    return {follower: key for key, followers in content.items() for follower in followers if follower not in stored}


def aliases_for(ties: Mapping[str, str], stored: Collection[str]) -> dict[str, str]:
    """Spell the ties out, tensor by tensor.

    mmgp leaves a module that shares a quantized weight unquantized, and ties its `weight` to the codes alone. Here it
    gets all the keys of a quantized module.
    """
    aliases = {}
    for follower, key in ties.items():
        weight = tensor_key(key)
        if weight == key or tensor_key(follower) != follower:
            aliases[follower] = key
            continue
        bits = 4 if key.endswith(PACKED_CODES) else 8
        aliases.update(zip(part_keys(follower, bits), part_keys(weight, bits), strict=True))
        for scale in ACTIVATION_SCALES:
            aliases[follower.removesuffix("weight") + scale] = weight.removesuffix("weight") + scale
    return {alias: key for alias, key in aliases.items() if key in stored}


def whole_ties(ties: Mapping[str, str]) -> dict[str, str]:
    """Return the ties between whole parameters or buffers. Two weights may share one part, and differ in another."""
    return {follower: tensor_key(key) for follower, key in ties.items() if tensor_key(follower) == follower}
