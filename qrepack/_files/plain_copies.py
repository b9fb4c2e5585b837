"""Stand-ins for the files that other libraries read for qrepack. They take JSON only as UTF-8 without a BOM.

The user's files are never changed. A stand-in lasts as long as the process, because a tokenizer keeps its files' paths.
"""

import atexit
import json
import os
import shutil
import tempfile
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from .json_files import as_plain_utf8, read_bytes

_TELLING_BYTES = 4


def plain_config(given: object) -> object:
    """Return a `config` argument, or a stand-in for the local file or folder that it names."""
    if not isinstance(given, str | os.PathLike) or not os.path.exists(given):
        return given
    path = Path(given)
    return str(plain_folder(path) if path.is_dir() else plain_file(path))


def plain_file(file: Path) -> Path:
    """Return the JSON file itself if the libraries can read it, and otherwise a copy that they can."""
    if not _needs_recoding(file):
        return file
    copy = _new_folder() / file.name
    _mirror(file, copy)
    return copy


def plain_folder(folder: Path, subfolders: Collection[str] = ()) -> Path:
    """Return the folder itself if the libraries can read its JSON, and otherwise one of links and of recoded copies."""
    files = [file for name in ("", *subfolders) for file in _files_in(folder / name, is_deep=bool(name))]
    if not any(map(_needs_recoding, files)):
        return folder
    mirror = _new_folder()
    for file in files:
        _mirror(file, mirror / file.relative_to(folder))
    return mirror


def _files_in(folder: Path, *, is_deep: bool) -> list[Path]:
    return [path for path in folder.glob("**/*" if is_deep else "*") if path.is_file()]


def _needs_recoding(file: Path) -> bool:
    is_json = file.suffix == ".json" and os.access(file, os.R_OK)
    return is_json and json.detect_encoding(read_bytes(file, _TELLING_BYTES)) != "utf-8"


def _new_folder() -> Path:
    folder = tempfile.mkdtemp(prefix="qrepack-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def _mirror(file: Path, copy: Path) -> None:
    copy.parent.mkdir(parents=True, exist_ok=True)
    if _needs_recoding(file):
        copy.write_bytes(as_plain_utf8(file.read_bytes()))
        return
    # On Windows, a symbolic link needs a privilege, and a hard one the same drive.
    for link in (os.symlink, os.link):
        with suppress(OSError):
            link(file.resolve(), copy)
            return
    shutil.copyfile(file, copy)
