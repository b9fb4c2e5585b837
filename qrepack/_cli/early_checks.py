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
    inputs = given.get("quantization_map"), given.get("text"), given.get("calibrate"), *(given.get("samples") or ())
    for file in filter(None, inputs):
        if not os.path.exists(os.path.expanduser(file)):
            raise CheckpointError(f"{file} does not exist. Check the path.")
    for file in (given.get("json"), given.get("plot"), given.get("save_recipe")):
        if isinstance(file, Path) and (file.is_dir() or not file.parent.is_dir()):
            raise QRepackError(f"Cannot write {file}. Name a file in a folder that exists.")
    if "max_shard_size" in given:
        parse_size(options.max_shard_size, "max_shard_size")
    if options.command == "quantize":
        _check_calibration(options)


def _check_calibration(options: Namespace) -> None:
    if options.calibrate is None and (options.max_size or options.save_recipe):
        raise QRepackError("--max-size and --save-recipe work only with --calibrate. Pass that, with a text file.")
    if options.calibrate is not None and options.to not in ("quanto", "compressed-tensors"):
        raise QRepackError(f"--calibrate is for quanto or compressed-tensors, not {options.to}. Leave one out.")
    if options.max_size is not None:
        parse_size(options.max_size, "max_size")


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
