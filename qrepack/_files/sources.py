"""Resolves what the user names, a file, a folder or a hub id, to the local files of one checkpoint.

Note [Loading during a save]
A `Folder` records each file's stamp when it is listed. If the files of the checkpoint still have those stamps after
the last read, they were all there at once, and untouched. If not, that is the cause of whatever else went wrong.
"""

import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from copy import copy
from pathlib import Path, PurePosixPath

from .._errors import CheckpointError, warn
from .._libraries.configs import CONFIG, GENERATION_CONFIG
from .file_access import changed
from .file_names import choose_entry, is_index, is_weights, map_names
from .folder import Folder, settled
from .hub import HubOptions, PathLike, Repository, is_hub_id, no_such_source
from .json_files import read_index
from .replacing import finish_save_around, finishing


class Location:
    """`entry` is the name of the weights file or of the index."""

    def __init__(self, folder: Folder, entry: str) -> None:
        self.folder, self.entry = folder, entry
        self._watched = dict.fromkeys([entry, CONFIG, GENERATION_CONFIG])

    @property
    def path(self) -> Path:
        return self.folder.files[self.entry]

    def watch(self, names: Iterable[str]) -> None:
        """Counts these files as the checkpoint's too."""
        self._watched |= dict.fromkeys(names)

    def check_unchanged(self) -> None:
        now = Folder(self.folder.path)
        for name in (*self._watched, *map_names(self.folder.files, self.entry), *map_names(now.files, self.entry)):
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


class Source:
    """What the user names, with the subfolder to look into. Files of a hub id are fetched when they are asked for."""

    def __init__(self, name: PathLike, subfolder: str | None = None, hub: HubOptions | None = None) -> None:
        if not isinstance(name, str | os.PathLike):
            raise TypeError(
                f"The source must be a path or a hub id, not a {type(name).__name__}. For a state dict, use requantize."
            )
        self.name, self.subfolder, self.hub = os.fspath(name), subfolder or "", hub or HubOptions()
        self.is_local, self._root = not is_hub_id(name), Path(os.path.expanduser(name))
        self.weights_stamp: tuple[str, object] | None = None  # The file that was found here, as it was then.
        self._repository = None if self.is_local else Repository(self.name, self.hub)
        if self._repository is not None and self._repository.paths is None:  # Only the cache can answer.
            self._root, self._repository = self._repository.cached(), None

    def __str__(self) -> str:
        return str(PurePosixPath(self.name, self.subfolder))

    def inside(self, subfolder: str) -> "Source":
        (source := copy(self)).subfolder = os.path.join(self.subfolder, subfolder)
        return source

    def names(self) -> Collection[str]:
        """List the files of the folder. A source that is a file, or does not exist, has none."""
        if self._repository is not None:
            return [path.name for path in self._repository.paths or () if path.parent == PurePosixPath(self.subfolder)]
        return settled(self.fetch()).files if os.path.isdir(self.fetch()) else ()

    def fetch(self, names: Iterable[str] = ()) -> Path:
        """Return the local folder that has these files, as far as the source has them."""
        if self._repository is None:
            return self._root / self.subfolder
        return self._repository.fetch([PurePosixPath(self.subfolder, name) for name in names]) / self.subfolder

    def locate(self, variant: str | None = None, entry: str | None = None) -> Location:
        """Find one checkpoint, and fetch its files and no others. `entry` names its weights file or its index."""
        if self._repository is not None:
            entry = entry or choose_entry(self.names(), variant, self)
            path = self.fetch([entry, CONFIG, GENERATION_CONFIG, *map_names(self.names(), entry)])
            self.fetch(set(read_index(path / entry).values()) if is_index(entry) else ())
        elif os.path.isdir(path := self._root):
            path /= self.subfolder
        elif not (os.path.lexists(path) or is_weights(path.name) or is_index(path.name)):
            raise no_such_source(path)
        elif self.subfolder or variant:
            raise CheckpointError(f"{path} is one file, and has no subfolder or variant. Pass its folder instead.")
        else:
            path, entry = path.parent, path.name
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

    def around(self, location: Location) -> "Source":
        """Return the folder of a checkpoint that was found here, in a form that outlasts a change of directory."""
        if not self.is_local:
            return self
        source = Source(location.folder.path.absolute())
        source.weights_stamp = (location.entry, location.folder.stamps.get(location.entry))
        return source
