"""Replaces several files of a folder as one step, and reads a folder in which that step was cut short.

Note [Saving as one step]
The libraries fix the file names, so a new checkpoint has to overwrite the old one's files, which takes many steps.
1. The new files are written into `.qrepack-writing`, with a list of what to add and what to remove, and flushed.
2. That folder is renamed to `.qrepack-written`. This is the one step: from here on, `Folder` shows the new files.
3. The old files are removed, and the new ones moved in, so that other readers miss a file rather than get a mix.
4. The list is removed.
The next save discards what step 1 left, and repeats steps 3 and 4, which are safe to repeat.
"""

import os
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from .._errors import CheckpointError
from .json_files import read_json, write_json

_WRITING, _WRITTEN, _CHANGES = ".qrepack-writing", ".qrepack-written", "changes.json"


def is_file_name(name: object) -> bool:
    """Whether it names something directly inside a folder, on every system."""
    return isinstance(name, str) and name not in ("", ".", "..") and not set(name) & set("/\\:\0")


class Folder:
    """The files of a folder, by name. Nothing is changed."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            # macOS leaves a `._` file beside each file on a foreign disk.
            self.files = {e.name: Path(e) for e in os.scandir(path) if e.is_file() and not e.name.startswith("._")}
        except OSError as error:
            raise CheckpointError(
                f"Cannot read {path}: {error.strerror}. Check the path and its permissions."
            ) from error
        self.is_half_saved = (path / _WRITTEN / _CHANGES).is_file()
        if self.is_half_saved:
            added, removed = _read_changes(path)
            for name in removed:
                self.files.pop(name, None)
            self.files |= {name: new for name in added if (new := path / _WRITTEN / name).is_file()}


def _read_changes(folder: Path) -> tuple[list[str], list[str]]:
    changes = read_json(folder / _WRITTEN / _CHANGES)
    lists = changes.get("added"), changes.get("removed")
    if not all(isinstance(names, list) and all(map(is_file_name, names)) for names in lists):
        raise CheckpointError(
            f"{folder / _WRITTEN / _CHANGES} is damaged. Move the other files beside it into {folder}, and delete it."
        )
    return changes["added"], changes["removed"]


def replace_files(
    path: Path, write: Callable[[Path], list[str]], superseded: Callable[[Folder], Iterable[str]]
) -> None:
    """`write` fills an empty folder, and lists its files in the order in which they should appear."""
    path.mkdir(parents=True, exist_ok=True)
    with _locked(path):
        _publish(path)
        old_names = set(superseded(Folder(path)))
        writing = path / _WRITING
        shutil.rmtree(writing, ignore_errors=True)
        writing.mkdir()
        try:
            added = write(writing)
            if blocked := [name for name in added if (path / name).is_dir()]:
                raise CheckpointError(f"{path / blocked[0]} is a folder, where a file has to go. Move it away.")
            write_json(writing / _CHANGES, {"added": added, "removed": sorted(old_names - set(added))})
            for name in added:
                with suppress(PermissionError):  # safetensors leaves its files private, whatever the umask.
                    shutil.copymode(writing / _CHANGES, writing / name)
            for name in (*added, _CHANGES, "."):
                _flush(writing / name)
            writing.rename(path / _WRITTEN)
        except BaseException:
            shutil.rmtree(writing, ignore_errors=True)
            raise
        _publish(path)


def _publish(path: Path) -> None:
    written = path / _WRITTEN
    if not written.is_dir():
        return
    if (written / _CHANGES).is_file():
        _flush(path)
        added, removed = _read_changes(path)
        waiting = [name for name in added if (written / name).is_file()]
        for name in (*reversed(waiting), *removed):
            (path / name).unlink(missing_ok=True)
        for name in waiting:
            (written / name).replace(path / name)
        _flush(path)
        (written / _CHANGES).unlink()
    written.rmdir()


def _flush(path: Path) -> None:
    if path.is_dir():
        with suppress(OSError):  # Windows and some network file systems cannot flush a folder.
            _fsync(path, os.O_RDONLY)
    else:
        _fsync(path, os.O_RDWR)


def _fsync(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Saves into one folder take turns, where the system can lock a folder. That leaves no lock file behind."""
    if sys.platform == "win32":
        yield
        return
    import fcntl

    descriptor = os.open(path, os.O_RDONLY)
    try:
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
