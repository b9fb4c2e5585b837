"""Replaces several files of a folder as one step.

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
import stat
import sys
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from pathlib import Path
from uuid import uuid4

from .._errors import CheckpointError
from .file_names import is_weights
from .folder import Folder, saving_alone
from .leftovers import CHANGES, WRITTEN, record_changes

_WRITING, _SET_ASIDE = ".qrepack-writing", ".qrepack-old-"
_OPEN_FILES_STAY = sys.platform == "win32"


def replace_files(
    path: Path, write: Callable[[Path], list[str]], superseded: Callable[[Folder], Iterable[str]]
) -> None:
    """`write` fills an empty folder, and lists its files in the order in which they should appear."""
    path.mkdir(parents=True, exist_ok=True)
    with saving_alone(path):
        _tidy(path)
        old_names = set(superseded(Folder(path)))
        _refuse_files_in_use(path, old_names)  # It may spare a long wait.
        (writing := path / _WRITING).mkdir()
        try:
            usual_mode = stat.S_IMODE(writing.stat().st_mode)
            with suppress(PermissionError):  # Until each file has its permissions.
                writing.chmod(usual_mode & ~0o077)
            added = write(writing)
            if blocked := [name for name in added if (path / name).is_dir()]:
                raise CheckpointError(f"{path / blocked[0]} is a folder, where a file has to go. Move it away.")
            for name in added:
                _flush(writing / name)
                _inherit_permissions(writing / name, path, old_names, usual_mode & 0o666)
            with suppress(PermissionError):
                writing.chmod(usual_mode)
            _refuse_files_in_use(path, old_names.union(added))
            record_changes(path, writing, added, removed := old_names - set(added))
            _flush(writing / CHANGES)
            _flush(writing)
            _discard_written(path)
            writing.rename(path / WRITTEN)
        except BaseException:
            shutil.rmtree(writing, ignore_errors=True)
            raise
        _publish(path, added, removed)


def _tidy(path: Path) -> None:
    """Finishes or discards what earlier saves left. What is ignored stays until there is a checkpoint to replace it."""
    if (leftovers := Folder(path).leftovers) is not None and leftovers.intruder is None:
        _publish(path, list(leftovers.waiting), leftovers.removed)
    shutil.rmtree(path / _WRITING, ignore_errors=True)
    for old in path.glob(f"{_SET_ASIDE}*"):
        with suppress(OSError):
            old.unlink()


def _refuse_files_in_use(path: Path, names: Collection[str]) -> None:
    """Windows does not let go of a file that is open. Renaming one to its own name tells, and changes nothing."""
    for file in (path / name for name in sorted(names) if _OPEN_FILES_STAY):
        try:
            if file.exists():
                os.replace(file, file)
        except PermissionError as error:
            raise CheckpointError(
                f"{file} is in use, and cannot be replaced. A model that was loaded from it with mmap=True, or with "
                "'disk' in its device_map, keeps it so. Save into another folder, or close what uses the file."
            ) from error


def _inherit_permissions(file: Path, folder: Path, old_names: Collection[str], usual_mode: int) -> None:
    """From the file that it replaces. A new name takes after the old weights, so that private ones stay private."""
    models = (folder / name for name in (file.name, *sorted(filter(is_weights, old_names))))
    old = next((model.stat() for model in models if model.exists()), None)
    if old is not None and sys.platform != "win32":
        for owner in (old.st_uid, -1):  # Only root may give a file away. Others can still keep its group.
            with suppress(OSError):
                os.chown(file, owner, old.st_gid)
                break
    with suppress(PermissionError):  # Some file systems have no permissions.
        file.chmod(usual_mode if old is None else stat.S_IMODE(old.st_mode))


def _publish(path: Path, waiting: list[str], removed: Iterable[str]) -> None:
    _flush(path)
    for name in (*reversed(waiting), *removed):
        try:
            (path / name).unlink(missing_ok=True)
        except PermissionError:  # Windows can rename a file that is mapped without being open, but not delete it.
            (path / name).rename(path / f"{_SET_ASIDE}{uuid4().hex}")
    for name in waiting:
        (path / WRITTEN / name).replace(path / name)
    _flush(path)
    _discard_written(path)


def _discard_written(path: Path) -> None:
    """The list goes first, since the files mean nothing without it. A file manager may have added its own."""
    if (written := path / WRITTEN).is_dir():
        (written / CHANGES).unlink(missing_ok=True)
        shutil.rmtree(written)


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
