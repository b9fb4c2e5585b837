"""Replaces several files of a folder, and of the folders inside it, as one step. Every save ends here.

Note [Saving as one step]
The libraries fix the file names, so a new checkpoint has to overwrite the old one's files, which takes many steps.
1. The new files are written into `.qrepack-writing`, with a list of what to add and what to remove, and flushed. The
   files of a subfolder, such as a pipeline's component, then move into a `.qrepack-writing` of that subfolder's own.
2. The top `.qrepack-writing` is renamed to `.qrepack-written`. This is the one step: from here on, `Folder` shows the
   new files, and the subfolders that the list names belong to the new save.
3. The old files are removed, and the new ones moved in, so that other readers miss a file rather than get a mix. The
   subfolders take steps 2 to 4 in between, while the file that a reader opens first is absent.
4. The list is removed.
The next save discards what step 1 left, and repeats steps 3 and 4, which are safe to repeat. So does the load of a
pipeline, because diffusers reads some of its components.
"""

import os
import shutil
import stat
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain
from pathlib import Path
from uuid import uuid4

from .._errors import CheckpointError
from .file_names import PIPELINE_INDEX, is_index, is_weights
from .folder import Folder, saving_alone
from .leftovers import CHANGES, WRITING, WRITTEN, record_changes

_SET_ASIDE = ".qrepack-old-"
_OPEN_FILES_STAY = sys.platform == "win32"

Stage = Callable[[Path], Collection[str] | None]
"""Fills an empty folder, and returns the paths of the old files that must go even if no new file has their name.

It raises to refuse the save, and returns None to leave the destination as it is.
"""


def replace_files(path: Path, stage: Stage, *, subfolders: Collection[str] = ()) -> None:
    """While `stage` runs, no other save changes the folder or these subfolders, and none is unfinished there."""
    finish_save_around(path)
    path.mkdir(parents=True, exist_ok=True)
    with ExitStack() as locks:
        prepared: set[Path] = set()

        def prepare(folder: Path) -> None:
            if folder not in prepared and folder.is_dir():
                prepared.add(folder)
                locks.enter_context(saving_alone(folder))
                finish_save(folder)

        for subfolder in ("", *sorted(subfolders)):
            prepare(path / subfolder)
        with ExitStack() as undo:
            writing = path / WRITING
            writing.mkdir()
            undo.callback(shutil.rmtree, writing, ignore_errors=True)
            usual_mode = stat.S_IMODE(writing.stat().st_mode)
            _change_mode(writing, usual_mode & ~0o077)  # Until each file has its permissions.
            old_files = stage(writing)
            if old_files is None:
                return
            old_names = defaultdict[str, set[str]](set)
            for old_file in old_files:
                subfolder, _, name = old_file.rpartition("/")
                old_names[subfolder].add(name)
            for subfolder in old_names:
                (writing / subfolder).mkdir(parents=True, exist_ok=True)
            inside = sorted((entry for entry in writing.rglob("*") if entry.is_dir()), reverse=True)
            changed_subfolders = [entry.relative_to(writing).as_posix() for entry in inside]
            for subfolder in changed_subfolders:
                folder = path / subfolder
                folder.mkdir(parents=True, exist_ok=True)
                prepare(folder)
                undo.callback(shutil.rmtree, folder / WRITING, ignore_errors=True)
                _change_mode(writing / subfolder, usual_mode & ~0o077)
                shutil.move(writing / subfolder, folder / WRITING)  # The subfolder may be a link to another disk.
                _seal(folder, old_names[subfolder], usual_mode, [])
            added, removed = _seal(path, old_names[""], usual_mode, changed_subfolders)
            _discard_written(path)
            undo.pop_all()  # An interrupt just after the one step must not take the subfolders' files away.
            writing.rename(path / WRITTEN)
        _publish(path, added, removed, changed_subfolders)


def _seal(folder: Path, old_names: set[str], usual_mode: int, subfolders: list[str]) -> tuple[list[str], set[str]]:
    """Make a folder's new files ready for the one step. Return them in their order, and the old ones to remove."""
    writing = folder / WRITING
    # The file that a reader opens first appears last.
    added = sorted(
        os.listdir(writing), key=lambda name: (name == PIPELINE_INDEX, is_index(name), is_weights(name), name)
    )
    if blocked := [name for name in added if (folder / name).is_dir()]:
        raise CheckpointError(f"{folder / blocked[0]} is a folder, where a file has to go. Move it away.")
    old_weights = sorted(filter(is_weights, old_names))
    for name in added:
        _flush(writing / name)
        _inherit_permissions(writing / name, folder, old_weights, usual_mode & 0o666)
    _change_mode(writing, usual_mode)
    refuse_files_in_use(folder, old_names.union(added))
    record_changes(folder, added, removed := old_names - set(added), subfolders)
    for path in (writing / CHANGES, writing, folder):
        _flush(path)
    return added, removed


def is_half_saved(path: Path) -> bool:
    """Tell whether a save into the folder was cut short after its one step, and can be finished."""
    leftovers = Folder(path).leftovers if (path / WRITTEN).is_dir() else None
    return leftovers is not None and leftovers.intruder is None


def finish_save(path: Path) -> None:
    """Finish or discard what earlier saves left. What is ignored stays until there is a checkpoint to replace it."""
    with saving_alone(path):
        if (leftovers := Folder(path).leftovers) is not None and leftovers.intruder is None:
            _publish(path, list(leftovers.waiting), leftovers.removed, leftovers.subfolders)
        shutil.rmtree(path / WRITING, ignore_errors=True)
        for old in path.glob(f"{_SET_ASIDE}*"):
            with suppress(OSError):
                old.unlink()


def finish_save_around(path: Path) -> None:
    """Finish an interrupted save of the pipeline that this folder is a component of."""
    if (path / WRITING / CHANGES).is_file() and is_half_saved(parent := path.absolute().parent):
        finish_save(parent)


def _change_mode(path: Path, mode: int) -> None:
    with suppress(PermissionError):  # Some file systems have no permissions.
        path.chmod(mode)


def refuse_files_in_use(path: Path, names: Collection[str]) -> None:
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


def _inherit_permissions(file: Path, folder: Path, old_weights: list[str], usual_mode: int) -> None:
    """From the file that it replaces. A new name takes after the old weights, so that private ones stay private."""
    models = (folder / name for name in chain([file.name], old_weights))
    old = next((model.stat() for model in models if model.exists()), None)
    if old is not None and sys.platform != "win32":
        for owner in (old.st_uid, -1):  # Only root may give a file away. Others can still keep its group.
            with suppress(OSError):
                os.chown(file, owner, old.st_gid)
                break
    _change_mode(file, usual_mode if old is None else stat.S_IMODE(old.st_mode))


def _publish(path: Path, waiting: list[str], removed: Iterable[str], subfolders: list[str]) -> None:
    _flush(path)
    for name in (*reversed(waiting), *removed):
        try:
            (path / name).unlink(missing_ok=True)
        except PermissionError:  # Windows can rename a file that is mapped without being open, but not delete it.
            (path / name).rename(path / f"{_SET_ASIDE}{uuid4().hex}")
    for folder in filter(Path.is_dir, (path / subfolder for subfolder in subfolders)):
        if (folder / WRITING / CHANGES).is_file():
            _discard_written(folder)
            (folder / WRITING).rename(folder / WRITTEN)
        finish_save(folder)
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


@contextmanager
def finishing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CheckpointError(
            f"The last save into {path} was cut short, and cannot be finished: {error}. Load it once as a user who may "
            "write there, or from a copy of the whole pipeline."
        ) from error
