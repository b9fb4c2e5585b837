"""Tells a hub id from a path, and fetches a repository's files. The command line uses it before it imports torch."""

import os
import re
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from .._errors import CheckpointError
from .file_names import is_index, is_weights

PathLike = str | os.PathLike[str]
_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_DOWNLOADS_AT_ONCE = 8


def is_hub_id(source: PathLike) -> bool:
    """Tell whether a source names a repository. One that ends like a file does only if its folder does not exist."""
    if not isinstance(source, str) or not _HUB_ID.fullmatch(source) or os.path.lexists(source):
        return False
    return not (is_weights(source) or is_index(source)) or not Path(source).parent.is_dir()


def no_such_source(path: Path) -> CheckpointError:
    return CheckpointError(f"{path} does not exist. Pass a checkpoint's file or folder, or a hub id.")


class HubOptions(NamedTuple):
    revision: str | None = None
    token: str | bool | None = None
    cache_dir: PathLike | None = None
    local_files_only: bool | None = False

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> "HubOptions":
        """Pick the hub's options out of a call's arguments."""
        return cls(*map(arguments.get, cls._fields))


def cached_snapshot(name: str, hub_options: HubOptions) -> Path | None:
    """Find a revision's folder in the cache, without any request."""
    import huggingface_hub as hub

    options = hub_options._replace(local_files_only=True)._asdict()
    try:
        return Path(hub.snapshot_download(name, allow_patterns=[], **options))
    except (OSError, ValueError):
        return None


class Repository:
    """One revision of a repository on the hub."""

    def __init__(self, name: str, hub_options: HubOptions) -> None:
        import huggingface_hub as hub

        self._name, self._options = name, (options := hub_options._asdict())
        local_files_only = options.pop("local_files_only")
        self.paths: list[PurePosixPath] | None = None  # None if the hub was not asked, or did not answer.
        self._snapshot = cached_snapshot(name, hub_options)
        if local_files_only:
            return
        try:
            # One request, with `hf_hub_download`'s patience. `list_repo_files` has no time limit, and tries again.
            timeout = hub.constants.HF_HUB_ETAG_TIMEOUT
            info = hub.model_info(name, revision=options["revision"], token=options["token"], timeout=timeout)
        except Exception as error:  # The hub's HTTP client differs between its versions, and so do the errors.
            if self._snapshot is None:
                raise self._unavailable(error) from error
            return
        self.paths = [PurePosixPath(file.rfilename) for file in info.siblings or ()]
        if self._snapshot is not None and self._snapshot.name != info.sha:
            self._snapshot = None

    def cached(self) -> Path:
        """The folder that has the revision's files, as far as they have been fetched."""
        if self._snapshot is None:
            raise CheckpointError(
                f"{self._name!r} is no local file or folder, and is not in the Hugging Face cache. Check the path, or "
                "load it once without local_files_only."
            )
        return self._snapshot

    def fetch(self, paths: list[PurePosixPath]) -> Path:
        """Fetches those that the repository has and the cache lacks. All calls get the same commit."""
        wanted = sorted(set(paths).intersection(self.paths or ()))
        if wanted and self._snapshot is None:
            # Only a download by the revision's name records where that name points, for use without a connection.
            first = wanted[0]
            self._snapshot = self._download(first, self._options["revision"]).parents[len(first.parts) - 1]
        snapshot = self.cached()
        absent = [path for path in wanted if not (snapshot / path).is_file()]
        # `snapshot_download` would list the files again, and silently leave some out if that request failed.
        with ThreadPoolExecutor(_DOWNLOADS_AT_ONCE, "qrepack-download") as pool:
            list(pool.map(partial(self._download, revision=snapshot.name), absent))
        return snapshot

    def _download(self, path: PurePosixPath, revision: str | None) -> Path:
        import huggingface_hub as hub

        options: dict[str, Any] = self._options | {"revision": revision}
        try:
            return Path(hub.hf_hub_download(self._name, str(path), **options))
        except Exception as error:
            raise self._unavailable(error) from error

    def _unavailable(self, error: Exception) -> CheckpointError:
        reason = " ".join(str(error).split())
        return CheckpointError(
            f"{self._name!r} is no local file or folder, and could not be fetched from the Hugging Face hub "
            f"({reason:.300}). Check the path, or else the name, the revision, your login and the connection."
        )
