"""From what the user names to the files of one checkpoint."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from .._errors import CheckpointError, warn
from .file_names import choose_entry, is_index, is_weights
from .folder import Folder
from .hub import download

PathLike = str | os.PathLike[str]
_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)


@dataclass(frozen=True)
class Location:
    folder: Folder
    entry: str  # The name of the weights file or of the index.

    @property
    def path(self) -> Path:
        return self.folder.files[self.entry]


def locate(
    source: PathLike,
    subfolder: str | None = None,
    variant: str | None = None,
    revision: str | None = None,
    token: str | bool | None = None,
    cache_dir: PathLike | None = None,
) -> Location:
    if not isinstance(source, str | os.PathLike):
        raise TypeError(
            f"The source must be a path or a hub id, not a {type(source).__name__}. For a state dict, use requantize."
        )
    path, entry = Path(os.path.expanduser(source)), None
    if os.path.isdir(path):
        path /= subfolder or ""
    elif os.path.lexists(path) or is_weights(path.name) or is_index(path.name):
        if subfolder or variant:
            raise CheckpointError(f"{path} is one file, and has no subfolder or variant. Pass its folder instead.")
        path, entry = path.parent, path.name
    elif isinstance(source, str) and _HUB_ID.fullmatch(source):
        options = {"revision": revision, "token": token, "cache_dir": cache_dir}
        path, entry = download(source, subfolder or "", variant, options)
    else:
        raise CheckpointError(f"{path} does not exist. Pass a checkpoint's file or folder, or a hub id.")
    folder = Folder(path)
    entry = entry or choose_entry(folder.files, variant, path)
    if entry not in folder.files:
        raise CheckpointError(f"{path / entry} does not exist, or is not a file. Check the path.")
    if folder.is_half_saved:
        warn(
            f"The last save into {path} was cut short once its files were written. qrepack reads them, but other "
            "libraries cannot until you save there again."
        )
    return Location(folder, entry)
