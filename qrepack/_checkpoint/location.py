"""From what the user names to the files of one checkpoint.

Note [Loading during a save]
A `Folder` records each file's stamp when it is listed. If the files of the checkpoint still have those stamps after
the last read, they were all there at once, and untouched. If not, that is the cause of whatever else went wrong.
"""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from .._errors import CheckpointError, warn
from .file_access import changed
from .file_names import CONFIG, GENERATION_CONFIG, choose_entry, is_index, is_weights, map_names
from .folder import Folder, between_saves
from .hub import download
from .replacing import finish_save_around

PathLike = str | os.PathLike[str]
_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)


def is_hub_id(source: PathLike) -> bool:
    """Tell whether a source names a repository. One that ends like a file does only if its folder does not exist."""
    if not isinstance(source, str) or not _HUB_ID.fullmatch(source) or os.path.lexists(source):
        return False
    return not (is_weights(source) or is_index(source)) or not Path(source).parent.is_dir()


class Location:
    """`entry` is the name of the weights file or of the index."""

    def __init__(self, folder: Folder, entry: str) -> None:
        self.folder, self.entry = folder, entry
        self._watched = dict.fromkeys([entry, CONFIG, GENERATION_CONFIG, *map_names(folder.files, entry)])

    @property
    def path(self) -> Path:
        return self.folder.files[self.entry]

    def watch(self, names: Iterable[str]) -> None:
        """Counts these files as the checkpoint's too."""
        self._watched |= dict.fromkeys(names)

    def check_unchanged(self) -> None:
        now = Folder(self.folder.path)
        for name in (*self._watched, *map_names(now.files, self.entry)):
            if now.stamps.get(name) != self.folder.stamps.get(name):
                raise changed(self.folder.path / name) from None

    @contextmanager
    def blaming_changes(self) -> Iterator[None]:
        """If the block raises and the files have changed, the error says so instead."""
        try:
            yield
        except Exception:
            self.check_unchanged()
            raise


def locate(
    source: PathLike,
    subfolder: str | None = None,
    variant: str | None = None,
    revision: str | None = None,
    token: str | bool | None = None,
    cache_dir: PathLike | None = None,
    local_files_only: bool = False,
) -> Location:
    if not isinstance(source, str | os.PathLike):
        raise TypeError(
            f"The source must be a path or a hub id, not a {type(source).__name__}. For a state dict, use requantize."
        )
    path, entry = Path(os.path.expanduser(source)), None
    if os.path.isdir(path):
        path /= subfolder or ""
    elif not is_hub_id(source) and (os.path.lexists(path) or is_weights(path.name) or is_index(path.name)):
        if subfolder or variant:
            raise CheckpointError(f"{path} is one file, and has no subfolder or variant. Pass its folder instead.")
        path, entry = path.parent, path.name
    elif is_hub_id(source):
        options = {"revision": revision, "token": token, "cache_dir": cache_dir}
        path, entry = download(str(source), subfolder or "", variant, options, local_files_only)
    else:
        raise CheckpointError(f"{path} does not exist. Pass a checkpoint's file or folder, or a hub id.")
    with finishing(path):
        finish_save_around(path)
    folder = settled(path)
    if folder.leftovers is not None and folder.leftovers.is_worth_a_warning:
        warn(folder.leftovers.explanation())
    try:
        entry = entry or choose_entry(folder.files, variant, path)
    except CheckpointError as error:
        if folder.leftovers is None:
            raise
        raise CheckpointError(f"{error} {folder.leftovers.explanation()}") from None
    if entry not in folder.files:
        raise CheckpointError(f"{path / entry} does not exist, or is not a file. Check the path.")
    return Location(folder, entry)


@contextmanager
def finishing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CheckpointError(
            f"The last save into {path} was cut short, and cannot be finished: {error}. Load it once as a user who may "
            "write there, or from a copy of the whole pipeline."
        ) from error


def settled(path: Path) -> Folder:
    """Lists a folder. If a save is moving its files in, which takes a moment, it waits for that."""
    folder = Folder(path)
    if folder.leftovers is None and Folder(path).files == folder.files:
        return folder
    with between_saves(path):
        return Folder(path)
