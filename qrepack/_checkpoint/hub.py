"""Fetches one checkpoint's files, and no others, from the Hugging Face hub."""

import glob
from pathlib import Path, PurePosixPath
from typing import Any

from .._errors import CheckpointError
from .file_names import CONFIG, GENERATION_CONFIG, choose_entry, is_index, map_names
from .index import read_index


class Repository:
    """One revision of a repository. `options` has the revision, the token and the cache's folder."""

    def __init__(self, name: str, options: dict[str, Any], local_files_only: bool) -> None:
        import huggingface_hub as hub

        self._name, self._options = name, options
        self.paths: list[PurePosixPath] | None = None  # None if the hub was not asked, or did not answer.
        try:
            self._snapshot: Path | None = Path(
                hub.snapshot_download(name, local_files_only=True, allow_patterns=[], **options)
            )
        except (OSError, ValueError):
            self._snapshot = None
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
        import huggingface_hub as hub

        wanted = set(paths).intersection(self.paths or ())
        if absent := [path for path in wanted if self._snapshot is None or not (self._snapshot / path).is_file()]:
            # Only a download by the revision's name records where that name points, for use without a connection.
            options = dict(self._options)
            if self._snapshot is not None:
                options["revision"] = self._snapshot.name
            patterns = [glob.escape(str(path)) for path in absent]
            try:
                self._snapshot = Path(hub.snapshot_download(self._name, allow_patterns=patterns, **options))
            except Exception as error:
                raise self._unavailable(error) from error
        return self.cached()

    def _unavailable(self, error: Exception) -> CheckpointError:
        reason = " ".join(str(error).split())
        return CheckpointError(
            f"{self._name!r} is no local file or folder, and could not be fetched from the Hugging Face hub "
            f"({reason:.300}). Check the path, or else the name, the revision, your login and the connection."
        )


def download(
    name: str, subfolder: str, variant: str | None, options: dict[str, Any], local_files_only: bool = False
) -> tuple[Path, str | None]:
    """The local folder, and the name of the weights file or index if the hub could be asked."""
    repository, inside = Repository(name, options, local_files_only), PurePosixPath(subfolder)
    if repository.paths is None:
        return repository.cached() / subfolder, None
    names = [path.name for path in repository.paths if path.parent == inside]
    entry = choose_entry(names, variant, PurePosixPath(name, subfolder))
    root = repository.fetch([inside / name for name in (entry, CONFIG, GENERATION_CONFIG, *map_names(names, entry))])
    if is_index(entry):
        root = repository.fetch([inside / shard for shard in set(read_index(root / subfolder / entry).values())])
    return root / subfolder, entry
