"""Fetches one checkpoint's files, and no others, from the Hugging Face hub."""

import glob
from pathlib import Path, PurePosixPath
from typing import Any

from .._errors import CheckpointError
from .file_names import CONFIG, GENERATION_CONFIG, choose_entry, is_index, map_names
from .index import read_index


def download(repository: str, subfolder: str, variant: str | None, options: dict[str, Any]) -> tuple[Path, str | None]:
    """The local folder, and the name of the weights file or index if the hub could be asked."""
    import huggingface_hub as hub

    inside = PurePosixPath(subfolder)

    def fetch(names: list[str]) -> Path:
        patterns = [glob.escape(str(inside / name)) for name in names]
        return Path(hub.snapshot_download(repository, allow_patterns=patterns, **options), subfolder)

    try:
        try:
            paths = hub.list_repo_files(repository, revision=options["revision"], token=options["token"])
        except Exception as error:  # The hub's HTTP client differs between its versions, and so do the errors.
            try:
                return Path(
                    hub.snapshot_download(repository, local_files_only=True, allow_patterns=[], **options), subfolder
                ), None
            except OSError:
                raise error from None
        names = [path.name for path in map(PurePosixPath, paths) if path.parent == inside]
        entry = choose_entry(names, variant, PurePosixPath(repository, subfolder))
        folder = fetch([entry, CONFIG, GENERATION_CONFIG, *map_names(names, entry)])
        if is_index(entry):
            folder = fetch(sorted(set(read_index(folder / entry).values())))
        return folder, entry
    except CheckpointError:
        raise
    except Exception as error:
        reason = " ".join(str(error).split())
        raise CheckpointError(
            f"{repository!r} is no local file or folder, and could not be fetched from the Hugging Face hub "
            f"({reason:.300}). Check the path, or else the name, the revision, your login and the connection."
        ) from error
