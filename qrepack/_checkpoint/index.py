"""The index of a checkpoint in shards."""

from pathlib import Path

from .._errors import CheckpointError
from .file_contents import refuse_oversized
from .file_names import is_file_name
from .json_files import read_json


def read_index(path: Path) -> dict[str, str]:
    """The name of each key's shard. Shards may be links, as in the hub's cache, but their names must be local."""
    weight_map = read_json(path).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise CheckpointError(f"{path}: expected a 'weight_map' from keys to shards, found none. Download it again.")
    for key, name in weight_map.items():
        refuse_oversized(path, key)
        if not is_file_name(name):
            raise CheckpointError(
                f"{path} puts {key!r} in {name!r:.200}, which is not a file name inside its folder. Put the shards "
                "beside the index, and list them by name alone."
            )
    return weight_map
