"""Finds a wrong path before torch is imported, which takes seconds."""

import os
from argparse import Namespace
from pathlib import Path

from .._errors import CheckpointError, QRepackError
from .._files.hub import HubOptions, Repository, cached_snapshot, is_hub_id, no_such_source
from .._sizes import parse_size
from .spellings import with_strength


def check_paths(options: Namespace) -> None:
    given = vars(options)
    for adapter, _ in map(with_strength, given.get("merge") or ()):
        _check_source(adapter)
    if given.get("config") is not None:
        _check_source(options.config)
    if options.command == "compare":  # Its options for finding files are those of the float model.
        _check_source(options.reference, options.subfolder, options.revision)
        _check_source(options.source)
    elif given.get("source") is not None:
        _check_source(options.source, options.subfolder, options.revision)
    for file in filter(None, (given.get("quantization_map"), given.get("text"), *(given.get("samples") or ()))):
        if not os.path.exists(os.path.expanduser(file)):
            raise CheckpointError(f"{file} does not exist. Check the path.")
    for file in (given.get("json"), given.get("plot")):
        if isinstance(file, Path) and (file.is_dir() or not file.parent.is_dir()):
            raise QRepackError(f"Cannot write {file}. Name a file in a folder that exists.")
    if "max_shard_size" in given:
        parse_size(options.max_shard_size, "max_shard_size")


def _check_source(name: str, subfolder: str | None = None, revision: str | None = None) -> None:
    if is_hub_id(name):
        # A mistyped relative path looks like a hub id, and only the hub can tell them apart.
        hub = HubOptions(revision)
        if cached_snapshot(name, hub) is None:
            Repository(name, hub)
        return
    path = Path(os.path.expanduser(name))
    if subfolder and path.is_dir():
        path /= subfolder
    # What an interrupted save has left beside it may still become this file or folder.
    if not os.path.lexists(path) and not any(path.parent.glob(".qrepack-*")):
        raise no_such_source(path)


def unreadable_report(source: str, error: Exception) -> dict[str, object]:
    """Say in the form of `verify --json` that a source cannot be opened."""
    return {"source": source, "ok": False, "layers": 0, "faults": [str(error)], "notes": []}
