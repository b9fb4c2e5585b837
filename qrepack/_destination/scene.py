"""The facts from which a save's decision about one model's folder is made. Finding them changes nothing."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from .._errors import CheckpointError, warn
from .._files.file_names import TRANSFORMERS_STEM, is_file_name, is_library_checkpoint
from .._files.folder import Folder
from .._files.sources import Location
from .._formats.checkpoint import Checkpoint
from .._formats.detection import format_of
from .._libraries.configs import CONFIG
from .companions import Companions, companions_of
from .new_model import ADAPTER_STEM, NewModel
from .record import Record, digest_of
from .weight_sets import WeightSet, weight_sets_in

FLOAT = "float"
_MAX_LINKS = 64
_RELATED = 0.8


class Scene:
    """A folder as it is, and the model that is to go there. `staged` is None until that model's files are written.

    `file_name` makes it the save of one file, into a folder that may hold any number of models.
    """

    def __init__(self, path: Path, new: NewModel, *, has_companions: bool, file_name: str | None = None) -> None:
        self.path, self.new, self.file_name = path, new, file_name
        self.has_companions = has_companions
        self.is_adapter_alone = new.stem.partition(".")[0] == ADAPTER_STEM
        self.folder = Folder(path) if path.is_dir() else None
        self.files = self.folder.files if self.folder else {}
        self.checkpoints = weight_sets_in(self.folder) if self.folder else []
        self.staged: Folder | None = None
        self.new_weights: WeightSet | None = None

    def look_at_staged(self, staging: Path) -> None:
        self.staged = Folder(staging)
        written = [found for found in weight_sets_in(self.staged) if found.is_adapter == self.is_adapter_alone]
        self.new_weights = max(written, key=lambda found: found.stem == self.new.stem, default=None)

    def has_lost_its_source(self) -> bool:
        """Tell whether another model has taken this one's place, in the folder that it was loaded from."""
        stamp = None if self.new.source is None or self.new.is_conversion else self.new.source.weights_stamp
        if stamp is None or self.source_folder is None or self.new_weights is None or self.is_adapter_alone:
            return False
        entry, stamp_at_load = stamp
        if Folder(self.source_folder).stamps.get(entry) == stamp_at_load:
            return False
        # Users delete floats to make room, and save a model back into its folder. Neither changes the tokenizer.
        has_weights = any(not found.is_adapter for found in self.source_checkpoints)
        return has_weights and not self.is_source_like(self.new_weights)

    def without_source(self) -> "Scene":
        scene = Scene(self.path, replace(self.new, source=None), has_companions=self.has_companions)
        scene.staged, scene.new_weights = self.staged, self.new_weights
        return scene

    @property
    def staged_files(self) -> dict[str, Path]:
        return self.staged.files if self.staged else {}

    @property
    def replaced(self) -> list[WeightSet]:
        """The checkpoints that would lose a file, or that a loader could take in place of the new one."""
        names = {self.file_name, *self.staged_files}
        candidates = [old for old in self.checkpoints if self.file_name or old.is_adapter == self.is_adapter_alone]
        direct = [old for old in candidates if not names.isdisjoint(old.names) or self._is_rival(old)]
        names = {name for old in direct for name in old.names}
        return [old for old in candidates if not names.isdisjoint(old.names)]  # Two indexes may list one shard.

    def _is_rival(self, old: WeightSet) -> bool:
        if self.file_name is not None:
            return False
        # transformers has another stem for pickles. Safetensors win over those, so they can stay beside them.
        stem = old.stem.replace("pytorch_model", TRANSFORMERS_STEM, 1) if old.stem.startswith("pytorch_") else old.stem
        writes_pickles = self.new_weights is not None and self.new_weights.is_pickled
        return stem == self.new.stem and (not old.is_pickled or writes_pickles or self.is_adapter_alone)

    @property
    def staying(self) -> list[WeightSet]:
        replaced = self.replaced
        return [old for old in self.checkpoints if old not in replaced and not old.is_adapter]

    @property
    def config_sharers(self) -> list[WeightSet]:
        """The checkpoints that stay, and are loaded with the same config as the new one."""
        if CONFIG not in self.files and CONFIG not in self.staged_files:
            return []
        if any(map(is_library_checkpoint, self.files)) or CONFIG not in self.files:
            return [old for old in self.staying if is_library_checkpoint(old.entry)]
        # A config without the libraries' file names belongs to the weights that are there.
        return [old for old in self.staying if not old.is_pickled]

    @cached_property
    def source_folder(self) -> Path | None:
        with suppress(CheckpointError):
            if self.new.source is not None and (path := self.new.source.fetch()).is_dir():
                return path
        return None

    @cached_property
    def is_in_place(self) -> bool:
        """Whether the model comes from this very folder."""
        return self.source_folder is not None and self.folder is not None and self.source_folder.samefile(self.path)

    @cached_property
    def source_checkpoints(self) -> list[WeightSet]:
        return weight_sets_in(Folder(self.source_folder)) if self.source_folder else []

    @cached_property
    def _source_places(self) -> set[tuple[int, int, str]]:
        files = self.new.converted_files or [
            found.folder.path / name
            for found in self.source_checkpoints
            if not found.is_adapter
            for name in found.names
        ]
        return {place for file in files for place in _places_behind(file)}

    def holds_source(self, name: str) -> bool:
        """Tell whether the source would lose a file if the folder lost this one."""
        return _place_of(self.path / name) in self._source_places

    @cached_property
    def offer(self) -> Companions:
        """The source's companions."""
        if self.new.source is None or not self.has_companions or self.is_adapter_alone:
            return {}
        try:
            return companions_of(self.new.source, with_adapter=self.new.takes_adapter)
        except CheckpointError as error:
            warn(f"The tokenizer and the other files of {self.new.source} were not copied, so save them too. {error}")
            return {}

    @cached_property
    def offered_digests(self) -> dict[str, str]:
        return {name: digest_of(file) for name, file in self.offer.items()}

    @property
    def earlier(self) -> list[WeightSet]:
        """The checkpoints that the folder's configs and companions have served so far."""
        return [old for old in (*self.replaced, *self.config_sharers) if not old.is_adapter]

    @property
    def recorded_digests(self) -> dict[str, str]:
        """The digests of the earlier copies. If two variants came with different files, the one that is here counts."""
        digests: dict[str, str] = {}
        for old in self.earlier:
            for name, digest in old.record.companions.items() if old.record else ():
                if digests.setdefault(name, digest) != digest and self._holds(name, digest):
                    digests[name] = digest
        return digests

    def _holds(self, name: str, digest: str) -> bool:
        file = self.path / name
        return all(map(is_file_name, name.split("/"))) and file.is_file() and digest_of(file) == digest

    @property
    def record(self) -> Record:
        # A save in place copies nothing, so what the user has put into the folder stays the user's.
        return Record(self.new.is_conversion, self.recorded_digests if self.is_in_place else self.offered_digests)

    def follows_earlier(self, likeness: float = _RELATED) -> bool:
        """Tell whether the new model is the earlier one, at most trained further. Until it is written, it may be."""
        return self.new_weights is None or any(old.likeness(self.new_weights) >= likeness for old in self.earlier)

    def is_source_like(self, old: WeightSet) -> bool:
        return any(old.likeness(found) >= _RELATED for found in self.source_checkpoints if not found.is_adapter)


def format_name(weights: WeightSet) -> str | None:
    """Name a checkpoint's format. None stands for one that qrepack cannot read."""
    try:
        return format_of(Checkpoint(Location(weights.folder, weights.entry))).name
    except CheckpointError:
        return None


def _place_of(file: Path) -> tuple[int, int, str]:
    """Identify a name in a folder, by whatever path the folder is reached."""
    folder = file.parent.stat()
    return folder.st_dev, folder.st_ino, os.path.normcase(file.name)


def _places_behind(file: Path) -> Iterator[tuple[int, int, str]]:
    """Yield a file's place, and that of each link on the way to its bytes."""
    with suppress(OSError):
        for _ in range(_MAX_LINKS):
            yield _place_of(file)
            file = file.parent / os.readlink(file)
