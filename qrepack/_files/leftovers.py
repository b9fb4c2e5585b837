"""What a save leaves when it is cut short after its one step, and whether that still belongs to the folder.

See Note [Saving as one step]. Someone may since have copied a backup into the folder, or saved there with another
library. The waiting files would then be mixed with those, so they count only while the folder is as the save left it.
"""

import os
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from .._errors import CheckpointError
from .file_access import Stamp, stamp_of
from .file_names import is_file_name, is_index, is_weights, is_written_by_save, stem_of
from .json_files import read_json, write_json

WRITING, WRITTEN, CHANGES = ".qrepack-writing", ".qrepack-written", "changes.json"


def record_changes(folder: Path, added: list[str], removed: Collection[str], subfolders: list[str]) -> None:
    writing = folder / WRITING

    def stamps(place: Path, names: Iterable[str]) -> dict[str, Stamp]:
        return {name: stamp for name in names if (stamp := stamp_of(place / name))}

    changes = {"added": added, "removed": sorted(removed), "subfolders": subfolders}
    write_json(writing / CHANGES, changes | {"old": stamps(folder, [*added, *removed]), "new": stamps(writing, added)})


class Leftovers:
    """`present` has the stamps of the files that are in the folder itself."""

    def __init__(self, folder: Path, changes: dict[str, Any], present: Mapping[str, Stamp | None]) -> None:
        self._folder, written = folder, folder / WRITTEN
        lists = changes.get("added"), changes.get("removed")
        # The first format has no stamps, and the second no subfolders.
        self.subfolders: list[str] = changes.get("subfolders", [])
        self._old, self._new = changes.get("old", {}), changes.get("new", {})
        if not (
            all(isinstance(names, list) and all(map(is_file_name, names)) for names in lists)
            and isinstance(self.subfolders, list)
            and all(isinstance(path, str) and all(map(is_file_name, path.split("/"))) for path in self.subfolders)
            and all(isinstance(table, dict) and all(map(_is_stamp, table.values())) for table in (self._old, self._new))
        ):
            raise CheckpointError(
                f"{written / CHANGES} is damaged. Move the other files beside it into {folder}, and delete it."
            )
        self.added: list[str] = changes["added"]
        self.removed: list[str] = changes["removed"]
        self.waiting = {name: stamp for name in self.added if (stamp := stamp_of(written / name))}
        self.intruder = next((name for name, stamp in sorted(present.items()) if self._intrudes(name, stamp)), None)
        # A load warns of the interrupted save, unless another checkpoint has replaced every weights file of it.
        self.is_worth_a_warning = self.intruder is None or any(
            is_weights(name) and self._was_written(name, stamp) for name, stamp in present.items()
        )

    def _intrudes(self, name: str, stamp: Stamp | None) -> bool:
        """Whether the save cannot have left this file so."""
        if name not in self.added and name not in self.removed:
            stems = {stem_of(entry) for entry in self.added[-1:] if is_index(entry) or is_weights(entry)}
            return any(is_written_by_save(name, stem) for stem in stems)
        is_old = name in self.waiting or name in self.removed
        if is_old and len(self.waiting) < len(self.added):  # No file is moved in before all the old ones are gone.
            return True
        # In a copy of the whole folder every stamp is new, and tells nothing.
        if not self.waiting or any(self._new.get(key) != list(own) for key, own in self.waiting.items()):
            return False
        if is_old:
            return stamp is None or self._old.get(name) != list(stamp)
        return not self._was_written(name, stamp)

    def _was_written(self, name: str, stamp: Stamp | None) -> bool:
        """Whether it is the save's own file. Moving it in has changed the rest of its stamp."""
        return stamp is not None and self._new.get(name, [])[:2] == [stamp.size, stamp.modified]

    def explanation(self) -> str:
        if self.intruder is None:
            return (
                f"The last save into {self._folder} was cut short once its files were written. qrepack reads them, but "
                "other libraries cannot until you save there again."
            )
        return (
            f"The last save into {self._folder} was cut short, and {self.intruder} has been put there since. The rest "
            f"of that save, in {WRITTEN}, is ignored, and the next save deletes it. Check that the folder holds one "
            "checkpoint's files alone."
        )


def find_leftovers(folder: Path, present: Mapping[str, Stamp | None]) -> Leftovers | None:
    path = folder / WRITTEN / CHANGES
    try:
        return Leftovers(folder, read_json(path), present) if os.path.isfile(path) else None
    except CheckpointError:
        if os.path.isfile(path):
            raise
        return None  # A save has just finished.


def _is_stamp(value: object) -> bool:
    return isinstance(value, list) and len(value) == len(Stamp._fields)
