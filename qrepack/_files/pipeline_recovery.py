"""Finishes an interrupted save of a pipeline, so that diffusers finds its files. See Note [Saving as one step]."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from .._errors import CheckpointError
from .file_access import changed, stamp_of
from .file_names import PIPELINE_INDEX, is_index, is_weights, is_written_by_save, stem_of
from .folder import Folder, between_saves, saving_alone
from .json_files import read_json
from .leftovers import CHANGES, WRITING
from .replacing import finish_save, finishing, is_half_saved, replace_files

_FORMAT_2_STAGING = ".qrepack-pipeline"


@contextmanager
def whole_pipeline(path: Path) -> Iterator[None]:
    """Keep saves out of a pipeline's folder during a load. Where there are no locks, a save makes the load raise."""
    with finishing(path):
        finish_pipeline_save(path)
    with between_saves(path):
        # Every save removes this file first, and puts it back last.
        before = stamp_of(index := path / PIPELINE_INDEX)
        yield
        if stamp_of(index) != before:
            raise changed(index)


def finish_pipeline_save(path: Path) -> None:
    for folder in (path, *path.glob("[!.]*/")):
        if is_half_saved(folder):
            finish_save(folder)
    if (path / _FORMAT_2_STAGING).is_dir():
        with saving_alone(path):
            _finish_format_2(path, path / _FORMAT_2_STAGING)


def _finish_format_2(path: Path, staging: Path) -> None:
    """Format 2 wrote all components into one folder, then the index, and then moved them in one after another."""
    with suppress(CheckpointError):  # Without a whole index, it had replaced nothing yet.
        read_json(staging / PIPELINE_INDEX)
        saved = (staging / PIPELINE_INDEX).stat().st_mtime
        if any(is_weights(file.name) and file.stat().st_mtime > saved for file in path.glob("[!.]*/*")):
            return  # Someone has saved there since.
        for file in path.glob(f"[!.]*/{WRITING}/*"):
            if file.name != CHANGES and (home := staging / file.parents[1].name).is_dir():
                shutil.move(file, home / file.name)
        components = [folder.name for folder in staging.glob("*/")]
        replace_files(path, partial(_stage_format_2, staging, path), subfolders=components)
        (staging / PIPELINE_INDEX).unlink()
    shutil.rmtree(staging, ignore_errors=True)


def _stage_format_2(saved: Path, path: Path, staging: Path) -> list[str]:
    """Copy what format 2 had written, and list the files of the checkpoints that it replaces."""
    shutil.copytree(saved, staging, dirs_exist_ok=True)
    replaced = []
    for component in saved.glob("*/"):
        stems = {stem_of(file.name) for file in component.glob("*") if is_weights(file.name) or is_index(file.name)}
        names = Folder(path / component.name).files if (path / component.name).is_dir() else ()
        replaced += [f"{component.name}/{name}" for name in names for stem in stems if is_written_by_save(name, stem)]
    return replaced
