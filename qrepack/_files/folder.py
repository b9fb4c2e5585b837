"""Lists the files of a folder, as the last save meant them, and keeps saves into it apart."""

import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from contextvars import ContextVar
from hashlib import sha256
from pathlib import Path
from tempfile import gettempdir

from .._runtime.scoped import set_to
from .file_access import stamp_of, unreadable
from .leftovers import WRITTEN, find_leftovers


class Folder:
    """The files of a folder, by name, and the stamp that each had. Nothing is changed."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            # macOS leaves a `._` file beside each file on a foreign disk.
            self.files = {e.name: Path(e) for e in os.scandir(path) if e.is_file() and not e.name.startswith("._")}
        except OSError as error:
            raise unreadable(path, error) from error
        self.stamps = {name: stamp_of(file) for name, file in self.files.items()}
        self.leftovers = find_leftovers(path, self.stamps)
        if self.leftovers is not None and self.leftovers.intruder is None:
            for name in self.leftovers.removed:
                self.files.pop(name, None)
                self.stamps.pop(name, None)
            self.files |= {name: path / WRITTEN / name for name in self.leftovers.waiting}
            self.stamps |= self.leftovers.waiting


def saving_alone(path: Path) -> AbstractContextManager[None]:
    """Saves into one folder take turns, where the file system has locks. That leaves no lock file behind."""
    return _locked(path, is_exclusive=True)


def between_saves(path: Path) -> AbstractContextManager[None]:
    """Waits for a save that is under way."""
    return _locked(path, is_exclusive=False)


_held = ContextVar[frozenset[Path]]("qrepack_locked_folders", default=frozenset())
_descriptors: set[int] = set()


@contextmanager
def _locked(path: Path, is_exclusive: bool) -> Iterator[None]:
    if (path := Path(os.path.realpath(path))) in _held.get():
        yield
        return
    with ExitStack() as stack:
        if sys.platform == "win32":  # It cannot lock a folder, so a temporary file stands for it.
            from filelock import FileLock

            name = sha256(os.fsencode(os.path.normcase(path))).hexdigest()[:32]
            stack.enter_context(FileLock(Path(gettempdir(), f"qrepack-{name}.lock")))
        else:
            import fcntl

            with suppress(OSError):
                stack.callback(_unlock, descriptor := os.open(path, os.O_RDONLY))
                _descriptors.add(descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX if is_exclusive else fcntl.LOCK_SH)
        with set_to(_held, _held.get() | {path}):
            yield


def _unlock(descriptor: int) -> None:
    if descriptor in _descriptors:
        _descriptors.remove(descriptor)
        os.close(descriptor)


def _forget_locks() -> None:
    """A lock lasts while any process has its descriptor, so a forked worker closes those that it has inherited."""
    _held.set(frozenset())
    for descriptor in list(_descriptors):
        _unlock(descriptor)


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_forget_locks)


def settled(path: Path) -> Folder:
    """Lists a folder. If a save is moving its files in, which takes a moment, it waits for that."""
    folder = Folder(path)
    if folder.leftovers is None and Folder(path).files == folder.files:
        return folder
    with between_saves(path):
        return Folder(path)
