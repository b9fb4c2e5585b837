"""The entries that mmgp adds to the header of a safetensors file: the model's config, its map and its ties."""

from .._errors import CheckpointError
from .._files.file_contents import refuse_oversized
from .._files.json_files import parse_json
from .._files.safetensors_files import decoded_note
from .._files.weight_files import WeightFile
from .._libraries.configs import Json
from .quanto_keys import ACTIVATION_SCALES, StoredParts, is_part, tensor_key

_MAP, _CONFIG, _TIES = "quantization_map_base64", "config_base64", "tied_weights_map_base64"


def _entry(file: WeightFile, name: str) -> Json | None:
    if name not in file.notes:
        return None
    return parse_json(decoded_note(file.path, file.notes, name), f"{name} in {file.path}")


def config_in(file: WeightFile) -> Json | None:
    return _entry(file, _CONFIG)


def map_in(file: WeightFile) -> object:
    """Return the file's quantization map. A pickle has it beside the state dict."""
    return file.siblings.get("quantization_map", _entry(file, _MAP))


def ties_in(file: WeightFile) -> tuple[dict[str, str], dict[str, str]]:
    """Map each tensor that was left out to the stored one, and likewise each whole parameter or buffer.

    The two differ, because two weights may share one part and not another. Also, mmgp leaves a module that shares a
    quantized weight unquantized, and ties its `weight` to the codes alone. Here it gets all keys of a quantized module.
    """
    stored, origin, aliases, ties = file.headers, f"{_TIES} in {file.path}", {}, {}
    for key, followers in (_entry(file, _TIES) or {}).items():
        if key not in stored:
            raise CheckpointError(f"{origin} ties keys to {key}, which the file lacks. Download or save it again.")
        if not isinstance(followers, list) or not all(isinstance(follower, str) for follower in followers):
            raise CheckpointError(f"{origin} has {followers!r:.80} for {key}, not a list of keys. Save the file again.")
        for follower in (follower for follower in followers if follower not in stored):
            refuse_oversized(origin, follower)
            if not is_part(follower):
                ties[follower] = tensor_key(key)
            if is_part(follower) or not is_part(key):
                aliases[follower] = key
                continue
            weight = tensor_key(key)
            aliases |= {follower + part[len(weight) :]: part for part in StoredParts(weight, stored.get).parts}
            for scale in ACTIVATION_SCALES:
                aliases[follower.removesuffix("weight") + scale] = weight.removesuffix("weight") + scale
    return {alias: key for alias, key in aliases.items() if key in stored}, ties
